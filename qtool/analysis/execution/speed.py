"""Measures latency against the reference, and where the time goes according to onnxruntime's profiler."""

import itertools
import math
import time
from collections import Counter, defaultdict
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
from qtool.runtime.timing import Timed, alternate

_PHASE_SECONDS = 0.5
_ROUNDS, _MOST_ROUNDS = 9, 576
_MOST_SECONDS, _SETTLING_SECONDS = 30.0, 3.0
_RISK = 0.0025  # of a wrong bound, on each side; so small because up to seven looks add theirs up
_PROFILED_MS = 1000.0
_PROFILED_PASSES = (3, 15)  # the fewest and the most passes over the feeds

Profile = dict[tuple[str, str], tuple[float, float]]  # calls and milliseconds per feed, by kernel and node


def measure_speed(
    reference: Timed, model: Session, calls: list[Feed], workload: Workload, seconds: float, limit: float | None
) -> tuple[Latency, tuple[Rate, ...], list[Feed]]:
    """Return both models' latency, a language model's tokens per second in each phase, and the calls that were timed.

    A phase is timed on its first call. A language model's latency is that of a step, since a reply takes many.
    """
    phases, timed = _phases(calls, workload)
    times = _rounds([reference, model], timed, seconds, limit)
    rates = []
    for phase, (tokens, call) in sorted(phases.items()):
        own = times if call is timed[0] else alternate([reference, model], [call], _PHASE_SECONDS)
        rates.append(Rate(phase, *(1000 * tokens / np.median(own, axis=0)).tolist()))
    before, after = times.T
    spreads = _spread(after), _spread(before), _spread(before / after)
    threads = model.runtime.get_session_options().intra_op_num_threads
    latency = Latency(*spreads, len(times), threads, cpu_name(), int8_features(), median_bounds(before / after))
    return latency, tuple(rates), timed


def is_below(reference: Timed, model: Session, calls: list[Feed], workload: Workload, limit: float) -> bool:
    """Return whether the speed-up is below the limit: by its interval, or by its median once time is up."""
    times = _rounds([reference, model], _phases(calls, workload)[1], 0, limit, _SETTLING_SECONDS)
    return bool(np.median(times[:, 0] / times[:, 1]) < limit)


def _phases(calls: list[Feed], workload: Workload) -> tuple[dict[str, tuple[int, Feed]], list[Feed]]:
    """Return the tokens and the first call of each phase, and the calls whose time is the latency."""
    phases = {found[0]: (found[1], call) for call in reversed(calls) if (found := workload.phase_of(call))}
    return phases, [phases["step" if "step" in phases else "prompt"][1]] if phases else calls


def _rounds(
    sessions: list[Timed], feeds: list[Feed], seconds: float, limit: float | None, most_seconds: float = _MOST_SECONDS
) -> np.ndarray:
    """Time both models. With a `limit`, double the rounds until the speed-up is surely on one side, or time is up."""
    deadline = time.perf_counter() + most_seconds
    times = alternate(sessions, feeds, seconds if limit is None else math.inf, _ROUNDS)
    while limit is not None and (ends := median_bounds(times[:, 0] / times[:, 1])) and ends[0] < limit <= ends[1]:
        if len(times) >= _MOST_ROUNDS or (left := deadline - time.perf_counter()) <= 0:
            break
        times = np.concatenate([times, alternate(sessions, feeds, left, len(times))])
    return times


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
    micros: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * passes)
    calls: Counter[tuple[str, str]] = Counter()
    for run, name, op, duration, _ in profile_calls(model, feeds * (passes + 1), threads):
        if run >= len(feeds):  # the first pass only warms up
            own = 0 if kernel_spec(op).holds_graphs else duration  # a body's nodes are listed too
            micros[op, name][min(run // len(feeds), passes) - 1] += own
            calls[op, name] += 1
    # Each node's median over the passes, so that one interruption does not pass for a slow kernel.
    return {key: (calls[key] / passes / len(feeds), float(np.median(micros[key])) / 1000 / len(feeds)) for key in calls}


def kernel_times(reference: Profile, model: Profile) -> tuple[KernelTime, ...]:
    """Return both profiles side by side, the model's slowest kernel first."""

    def totals(found: Profile, op: str) -> tuple[float, float]:
        nodes = [figures for (kernel, _), figures in found.items() if kernel == op]
        return math.fsum(calls for calls, _ in nodes), math.fsum(ms for _, ms in nodes)

    times = []
    for op in sorted({op for op, _ in model | reference}):
        computes = "conversion" if spec_of_kernel(op).converts else kernel_spec(op).computes
        times.append(KernelTime(op, *totals(model, op), *totals(reference, op), computes))
    return tuple(sorted(times, key=lambda kernel: (-kernel.ms, -kernel.reference_ms)))
