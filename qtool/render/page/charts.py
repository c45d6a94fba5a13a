"""Computes the coordinates of the page's charts, which `templates/charts.html` draws."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from qtool.analysis.fidelity.comparison import Distribution, KernelTime, LayerError

_WIDTH = 540
_LOWEST_DB, _HIGHEST_DB = -20, 60  # beyond these, nothing is worse or better in practice
_BARS = 14


@dataclass(frozen=True)
class ErrorDot:
    """One tensor's dot. `rank` is the layer's place among the worst, or 0."""

    layer: LayerError
    x: float
    y: float
    rank: int


@dataclass(frozen=True)
class ErrorChart:
    levels: list[tuple[int, float]]
    dots: list[ErrorDot]
    radius: float
    width: ClassVar = _WIDTH
    height: ClassVar = 290
    left: ClassVar = 48
    right: ClassVar = _WIDTH - 14


def error_chart(layers: Sequence[LayerError], worst: Sequence[LayerError]) -> ErrorChart:
    """Plot the SQNR of each compared tensor in graph order, with the worst layers numbered as in their table."""
    top, bottom = 18, ErrorChart.height - 28
    values = [min(max(layer.sqnr_db, _LOWEST_DB), _HIGHEST_DB) for layer in layers]
    low = min(10 * math.floor(min(values) / 10), 0)
    high = max(10 * math.ceil(max(values) / 10), low + 30)

    def height_of(db: float) -> float:
        return bottom - (db - low) / (high - low) * (bottom - top)

    step = (ErrorChart.right - ErrorChart.left - 16) / max(len(layers) - 1, 1)
    ranks = {layer.tensor: rank for rank, layer in enumerate(worst, 1)}
    dots = [
        ErrorDot(layer, ErrorChart.left + 8 + index * step, height_of(value), ranks.get(layer.tensor, 0))
        for index, (layer, value) in enumerate(zip(layers, values, strict=True))
    ]
    return ErrorChart([(db, height_of(db)) for db in range(low, high + 1, 10)], dots, min(max(step / 2, 1.2), 3.0))


@dataclass(frozen=True)
class TimeBar:
    label: str
    side: str
    ms: float
    y: float
    length: float


@dataclass(frozen=True)
class TimeChart:
    bars: list[TimeBar]
    height: float
    width: ClassVar = _WIDTH
    left: ClassVar = 170


def time_chart(times: Sequence[KernelTime]) -> TimeChart:
    """Plot for each operator the reference's kernels, then those that replaced them. The slowest come first."""
    alike: dict[str, list[tuple[str, str, float]]] = defaultdict(list)
    for time in sorted(times, key=lambda time: -time.reference_ms):
        alike[time.computes] += [(time.kernel, "reference", time.reference_ms)] * bool(time.reference_ms)
    for time in times:
        alike[time.computes] += [(time.kernel, "model", time.ms)] * bool(time.ms)
    groups = sorted(filter(None, alike.values()), key=lambda group: -sum(ms for _, _, ms in group))
    shown = sum(count <= _BARS for count in itertools.accumulate(map(len, groups))) or 1
    if rest := [bar for group in groups[shown:] for bar in group]:
        totals = {side: sum(ms for _, of, ms in rest if of == side) for side in ("reference", "model")}
        groups[shown:] = [[("all others", side, ms) for side, ms in totals.items() if ms]]
    scale = (_WIDTH - TimeChart.left - 64) / max((ms for group in groups for _, _, ms in group), default=1)
    bars, y = [], 28.0
    for group in groups:
        for kernel, side, ms in group:
            bars.append(TimeBar(kernel, side, ms, y, max(ms * scale, 1.0)))
            y += 13
        y += 9
    return TimeChart(bars, y)


@dataclass(frozen=True)
class HistogramBar:
    x: float
    width: float
    height: float
    clipped: bool = False


@dataclass(frozen=True)
class HistogramChart:
    """A histogram. `band` is the quantized range, and `beyond` says which of its ends lie outside the picture."""

    bins: list[HistogramBar]
    band: HistogramBar | None
    beyond: tuple[bool, bool]
    width: ClassVar = 260
    top: ClassVar = 16
    bottom: ClassVar = 96


def histogram_chart(found: Distribution, chosen: tuple[float, float] | None) -> HistogramChart:
    """Plot a tensor's values on a log scale, over a band for the quantized range."""
    span, room = found.high - found.low, HistogramChart.bottom - HistogramChart.top
    ends = chosen or (found.low, found.high)
    low = min(found.low, max(ends[0], found.low - span)) - span / 40
    high = max(found.high, min(ends[1], found.high + span)) + span / 40

    def place(value: float) -> float:
        return (min(max(value, low), high) - low) / (high - low) * HistogramChart.width

    bins = []
    tallest, size = math.log1p(max(*found.counts, 1)), span / len(found.counts)
    for index, count in enumerate(found.counts):
        if count:
            start = found.low + index * size
            across = place(start + size) - place(start) + 0.2  # overlapping, so that rounding leaves no seam
            clipped = start + size < ends[0] or start > ends[1]
            bins.append(HistogramBar(place(start), across, math.log1p(count) / tallest * (room - 4), clipped))
    band = HistogramBar(place(ends[0]), max(place(ends[1]) - place(ends[0]), 1.0), room) if chosen else None
    return HistogramChart(bins, band, (ends[0] < low, ends[1] > high))
