"""Places the marks of the page's charts, in percent of the area that `templates/charts.html` draws them in."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from qtool.analysis.fidelity.comparison import Distribution, KernelTime, LayerError
from qtool.analysis.report import grouped

_LOWEST_DB, _HIGHEST_DB = -20, 60  # beyond these, nothing is worse or better in practice
_BARS = 16
Span = tuple[float, float]


def error_chart(layers: Sequence[LayerError]) -> tuple[dict[int, float], list[tuple[LayerError, float, float]]]:
    """Return the y of each grid line by its decibels, and each tensor with its x and y."""
    values = np.clip([layer.sqnr_db for layer in layers], _LOWEST_DB, _HIGHEST_DB)
    low = min(10 * math.floor(values.min() / 10), 0)
    high = max(10 * math.ceil(values.max() / 10), low + 30)
    levels = {db: 100 * (high - db) / (high - low) for db in range(low, high + 1, 10)}
    xs, ys = np.linspace(2, 98, len(layers)), np.interp(values, (low, high), (100, 0))
    return levels, list(zip(layers, xs, ys, strict=True))


def time_chart(times: Sequence[KernelTime]) -> list[list[tuple[str, str, float, float]]]:
    """Return each of the slowest operators' bars, the reference's first: the kernel, side, milliseconds and length."""
    longest = max(max(time.ms, time.reference_ms) for time in times)
    groups = []
    for alike in grouped(times, lambda time: time.computes).values():
        bars = [(time.kernel, "reference", time.reference_ms) for time in alike]
        bars += [(time.kernel, "model", time.ms) for time in alike]
        groups.append([(kernel, side, ms, 100 * ms / longest) for kernel, side, ms in bars if ms])
    groups.sort(key=lambda bars: -sum(ms for _, _, ms, _ in bars))
    return groups[: sum(count <= _BARS for count in itertools.accumulate(map(len, groups))) or 1]


def histogram_chart(found: Distribution, chosen: Span | None) -> tuple[list[tuple[Span, float, bool]], Span]:
    """Return each bin's ends, its height on a log scale and whether it is clipped; and the chosen range's ends."""
    span, ends = found.high - found.low, chosen or (found.low, found.high)
    low = min(found.low, max(ends[0], found.low - span)) - span / 40
    high = max(found.high, min(ends[1], found.high + span)) + span / 40
    edges = np.linspace(found.low, found.high, len(found.counts) + 1)
    start, end, *places = np.interp([*ends, *edges], (low, high), (0, 100)).tolist()
    heights = 95 * np.log1p(found.counts) / math.log1p(max(*found.counts, 1))
    clipped = (edges[1:] < ends[0]) | (edges[:-1] > ends[1])
    return list(zip(itertools.pairwise(places), heights, clipped, strict=True)), (start, end)
