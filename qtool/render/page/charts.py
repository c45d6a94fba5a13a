"""The page's charts, as inline SVG. Colours come from the style sheet, and each mark has a tooltip."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from qtool.analysis.report import Distribution, KernelTime, LayerError
from qtool.analysis.wording import in_decibels, interval, milliseconds, shorten
from qtool.render.page.markup import Content, Markup, tag

_WIDTH = 540
_HEIGHT = 290
_LOWEST_DB, _HIGHEST_DB = -20, 60  # beyond these, nothing is worse or better in practice
_KERNELS = 9


def _svg(label: str, width: int, height: int, *marks: Content) -> Markup:
    return tag("svg", marks, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def _label(text: str, x: float, y: float, anchor: str = "start", style: str | None = None) -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor, class_=style)


def error_chart(layers: Sequence[LayerError], worst: Sequence[LayerError]) -> Markup:
    """SQNR of each compared tensor in graph order, with the worst layers numbered as in their table."""
    left, right, top, bottom = 48.0, _WIDTH - 14.0, 18.0, _HEIGHT - 28.0
    values = [min(max(layer.sqnr_db, _LOWEST_DB), _HIGHEST_DB) for layer in layers]
    low = min(10 * math.floor(min(values) / 10), 0)
    high = max(10 * math.ceil(max(values) / 10), low + 30)

    def height_of(db: float) -> float:
        return bottom - (db - low) / (high - low) * (bottom - top)

    step = (right - left - 16) / max(len(layers) - 1, 1)
    points = [(left + 8 + index * step, height_of(value)) for index, value in enumerate(values)]
    ranks = {layer.tensor: rank for rank, layer in enumerate(worst, 1)}

    def grid() -> Iterator[Markup]:
        for db in range(low, high + 1, 10):
            yield tag("line", x1=left, x2=right, y1=height_of(db), y2=height_of(db), class_="grid")
            yield _label(f"{db} dB", left - 6, height_of(db) + 4, "end")

    def dot(layer: LayerError, x: float, y: float) -> Markup:
        tip = tag("title", f"{layer.node} ({layer.op}): {in_decibels(layer.sqnr_db)}")
        if rank := ranks.get(layer.tensor):
            badge = tag("circle", cx=x, cy=y, r=8, class_="worst"), _label(str(rank), x, y + 3.5, "middle", "rank")
            return tag("g", tip, badge, data_node=layer.node)
        return tag("circle", tip, cx=x, cy=y, r=min(max(step / 2, 1.2), 3.0), class_="dot", data_node=layer.node)

    on_top_last = sorted(zip(layers, points, strict=True), key=lambda pair: -ranks.get(pair[0].tensor, math.inf))
    return _svg(
        "Error along the graph",
        _WIDTH,
        _HEIGHT,
        grid(),
        tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points), class_="trace"),
        (dot(layer, *point) for layer, point in on_top_last),
        _label("inputs", left, _HEIGHT - 6),
        _label(f"{len(layers):,} tensors in graph order", (left + right) / 2, _HEIGHT - 6, "middle"),
        _label("outputs", right, _HEIGHT - 6, "end"),
    )


def time_chart(times: Sequence[KernelTime]) -> Markup:
    """Two bars for each kernel: its time in the reference, and in the model."""
    ordered = sorted(times, key=lambda time: -max(time.ms, time.reference_ms))
    rows = [(time.kernel, time.reference_ms, time.ms) for time in ordered]
    if len(rows) > _KERNELS:
        rest = rows[_KERNELS - 1 :]
        rows[_KERNELS - 1 :] = [(f"{len(rest)} others", sum(row[1] for row in rest), sum(row[2] for row in rest))]
    left, pitch = 170.0, 29
    scale = (_WIDTH - left - 64) / (max(max(row[1:]) for row in rows) or 1)

    def bar(kernel: str, ms: float, y: float, side: str) -> Iterator[Markup]:
        if ms:
            tip = tag("title", f"{kernel} in the {side}: {milliseconds(ms)}")
            yield tag("rect", tip, x=left, y=y, width=max(ms * scale, 1.0), height=11, rx=2, class_=side)
            yield _label(milliseconds(ms), left + ms * scale + 6, y + 9.5)

    def marks() -> Iterator[Content]:
        for side, x in (("reference", left), ("model", left + 90)):
            yield tag("rect", x=x, y=3, width=11, height=11, rx=2, class_=side), _label(side, x + 16, 12.5)
        for index, (kernel, before, after) in enumerate(rows):
            y, apart = 35.0 + index * pitch, 6 if before and after else 0
            yield _label(shorten(kernel, 25), left - 8, y + 9.5, "end", "strong")
            yield bar(kernel, before, y - apart, "reference"), bar(kernel, after, y + apart, "model")

    return _svg("Time by kernel", _WIDTH, 28 + len(rows) * pitch, marks())


def histogram_chart(found: Distribution, chosen: tuple[float, float] | None) -> Markup:
    """A tensor's values on a log scale, over a band for the quantized range. An arrow marks an end far outside."""
    width, top, bottom = 260, 16.0, 96.0
    span = found.high - found.low
    ends = chosen or (found.low, found.high)
    low = min(found.low, max(ends[0], found.low - span)) - span / 40
    high = max(found.high, min(ends[1], found.high + span)) + span / 40

    def place(value: float) -> float:
        return (min(max(value, low), high) - low) / (high - low) * width

    def band() -> Iterator[Markup]:
        if chosen:
            start, stop = map(place, chosen)
            tip = tag("title", f"quantized range: {interval(chosen)}")
            yield tag("rect", tip, x=start, y=top, width=max(stop - start, 1.0), height=bottom - top, class_="band")
            text = f"{'← ' * (chosen[0] < low)}range {interval(chosen)}{' →' * (chosen[1] > high)}"
            yield _label(text, width / 2, top - 5, "middle", "accent")

    def bars() -> Iterator[Markup]:
        tallest, size = math.log1p(max(*found.counts, 1)), span / len(found.counts)
        for index, count in enumerate(found.counts):
            start, height = found.low + index * size, math.log1p(count) / tallest * (bottom - top - 4)
            if count:
                style = "clipped" if chosen and (start + size < chosen[0] or start > chosen[1]) else "values"
                across = place(start + size) - place(start) + 0.2  # overlapping, so that rounding leaves no seam
                yield tag("rect", x=place(start), y=bottom - height, width=across, height=height, class_=style)

    axis = tag("line", x1=0, x2=width, y1=bottom, y2=bottom, class_="grid")
    caption = _label(f"values {interval((found.low, found.high))}", width / 2, bottom + 15, "middle")
    return _svg("Histogram", width, 114, band(), bars(), axis, caption)
