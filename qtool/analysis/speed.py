"""Latency against the reference, and where the time goes according to onnxruntime's profiler."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qtool.analysis.report import KernelTime, Latency, Spread
from qtool.feeds import Feed
from qtool.ops.kernels import kernel_spec
from qtool.ops.table import spec_of_kernel
from qtool.runtime.cpu import cpu_name, int8_features
from qtool.runtime.scratch import scratch_folder
from qtool.runtime.session import Session
from qtool.runtime.timing import alternate

_TIMING_SECONDS = 6.0
_ROUNDS, _MOST_ROUNDS = 9, 576
_DOUBT_SECONDS = 30.0
_RISK = 0.0025  # of a wrong bound, on each side; so small because up to seven looks add theirs up
_PROFILED_MS = 1000.0
_PROFILED_PASSES = (3, 15)  # the fewest and the most passes over the feeds


@dataclass
class Profile:
    """Calls and milliseconds per feed."""

    calls: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    kernel_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    node_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def measure_latency(
    reference: Session, model: Session, feeds: list[Feed], threads: int, limit: float | None = None
) -> Latency:
    """With a `limit`, the rounds are doubled until the speed-up is surely on one side of it, or the time is up."""
    sessions, deadline = [reference, model], time.perf_counter() + _DOUBT_SECONDS
    times = alternate(sessions, feeds, _TIMING_SECONDS if limit is None else math.inf, _ROUNDS)

    def bounds() -> tuple[float, float] | None:
        return median_bounds(times[:, 0] / times[:, 1])

    while limit is not None and (ends := bounds()) and ends[0] < limit <= ends[1]:
        if len(times) >= _MOST_ROUNDS or (left := deadline - time.perf_counter()) <= 0:
            break
        times = np.concatenate([times, alternate(sessions, feeds, left, len(times))])
    before, after = times.T
    spreads = _spread(after), _spread(before), _spread(before / after)
    return Latency(*spreads, len(times), threads, cpu_name(), int8_features(), bounds())


def median_bounds(values: np.ndarray) -> tuple[float, float] | None:
    """The sign test's interval for the median, which assumes nothing about the noise. Too few values have none."""
    ordered, count = np.sort(values), len(values)
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count // 2))
    rank = sum(chance <= _RISK for chance in chances)
    return (float(ordered[rank - 1]), float(ordered[-rank])) if rank else None


def _spread(values: np.ndarray) -> Spread:
    return Spread(float(np.median(values)), float(values.min()), float(values.max()))


def profile(model: ir.Model | Path, feeds: list[Feed], threads: int, feed_ms: float) -> Profile:
    passes = int(np.clip(_PROFILED_MS / (feed_ms * len(feeds)), *_PROFILED_PASSES))
    with scratch_folder() as folder:

        def enable(options: ort.SessionOptions) -> None:
            options.enable_profiling = True
            options.profile_file_prefix = str(folder / "profile")

        session = Session(model, threads, enable)
        for feed in feeds * (passes + 1):  # the first pass only warms up
            session.run(feed)
        events = list(_events(Path(session.runtime.end_profiling())))

    # Each node's median over the passes, so that one interruption does not pass for a slow kernel.
    micros: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * passes)
    result, runs = Profile(), 0
    for name, op, duration in events:
        if op is None:
            runs += 1
        elif runs >= len(feeds):
            own = 0 if kernel_spec(op).holds_graphs else duration  # a body's nodes are listed too
            micros[name, op][min(runs // len(feeds), passes) - 1] += own
            result.calls[op] += 1
    for (name, op), durations in micros.items():
        ms = float(np.median(durations)) / 1000 / len(feeds)
        result.kernel_ms[op] += ms
        result.node_ms[name] += ms
    result.calls = {op: count / (passes * len(feeds)) for op, count in result.calls.items()}
    return result


def _events(path: Path) -> Iterator[tuple[str, str | None, float]]:
    """Name, operator and microseconds of each kernel call; the end of a run has no operator."""
    with path.open(errors="replace") as file:
        for line in file:
            try:
                event: dict[str, Any] = json.loads(line.strip().rstrip(","), strict=False)
            except ValueError:  # the file's brackets, or a node name that the profiler wrote unescaped
                continue
            if event["name"] == "model_run":
                yield "", None, 0.0
            elif event["name"].endswith("_kernel_time"):
                yield event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"]


def kernel_times(reference: Profile, model: Profile) -> tuple[KernelTime, ...]:
    """Both profiles side by side, the model's slowest kernel first."""
    times = (
        KernelTime(
            op,
            model.calls.get(op, 0),
            model.kernel_ms[op],
            reference.calls.get(op, 0),
            reference.kernel_ms[op],
            "conversion" if spec_of_kernel(op).converts else kernel_spec(op).computes,
        )
        for op in sorted({*model.calls, *reference.calls})
    )
    return tuple(sorted(times, key=lambda kernel: (-kernel.ms, -kernel.reference_ms)))
