"""Measures latency against the reference, and where the time goes according to onnxruntime's profiler."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qtool.analysis.fidelity.comparison import KernelTime, Latency, Rate, Spread
from qtool.feeds import Feed, Workload
from qtool.ops.kernels import kernel_spec
from qtool.ops.table import spec_of_kernel
from qtool.runtime.cpu import cpu_name, int8_features
from qtool.runtime.profiler import profile_calls
from qtool.runtime.session import Session
from qtool.runtime.timing import alternate

_TIMING_SECONDS = 6.0
_PHASE_SECONDS = 0.5
_ROUNDS, _MOST_ROUNDS = 9, 576
_MOST_SECONDS = 30.0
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
    """Time both models. With a `limit`, double the rounds until the speed-up is surely on one side, or time is up."""
    sessions, deadline = [reference, model], time.perf_counter() + _MOST_SECONDS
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


def token_rates(reference: Session, model: Session, feeds: list[Feed], workload: Workload) -> tuple[Rate, ...]:
    """Return a language model's tokens per second in each phase, timed on the phase's first call."""
    phases = {found[0]: (found[1], feed) for feed in reversed(feeds) if (found := workload.phase_of(feed))}
    rates = []
    for phase, (tokens, feed) in sorted(phases.items()):
        before, after = np.median(alternate([reference, model], [feed], _PHASE_SECONDS), axis=0)
        rates.append(Rate(phase, float(1000 * tokens / before), float(1000 * tokens / after)))
    return tuple(rates)


def median_bounds(values: np.ndarray) -> tuple[float, float] | None:
    """Return the sign test's interval for the median, which assumes nothing of the noise. Too few values have none."""
    ordered, count = np.sort(values), len(values)
    chances = itertools.accumulate(math.comb(count, below) / 2**count for below in range(count // 2))
    rank = sum(chance <= _RISK for chance in chances)
    return (float(ordered[rank - 1]), float(ordered[-rank])) if rank else None


def _spread(values: np.ndarray) -> Spread:
    return Spread(float(np.median(values)), float(values.min()), float(values.max()))


def profile(model: ir.Model | Path, feeds: list[Feed], threads: int, feed_ms: float) -> Profile:
    passes = int(np.clip(_PROFILED_MS / (feed_ms * len(feeds)), *_PROFILED_PASSES))
    calls = profile_calls(model, feeds * (passes + 1), threads)  # the first pass only warms up

    # Each node's median over the passes, so that one interruption does not pass for a slow kernel.
    micros: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * passes)
    result = Profile()
    for run, name, op, duration, _ in calls:
        if run >= len(feeds):
            own = 0 if kernel_spec(op).holds_graphs else duration  # a body's nodes are listed too
            micros[name, op][min(run // len(feeds), passes) - 1] += own
            result.calls[op] += 1
    for (name, op), durations in micros.items():
        ms = float(np.median(durations)) / 1000 / len(feeds)
        result.kernel_ms[op] += ms
        result.node_ms[name] += ms
    result.calls = {op: count / (passes * len(feeds)) for op, count in result.calls.items()}
    return result


def kernel_times(reference: Profile, model: Profile) -> tuple[KernelTime, ...]:
    """Return both profiles side by side, the model's slowest kernel first."""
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
