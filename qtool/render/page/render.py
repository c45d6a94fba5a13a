"""The page's sections. It loads nothing, and its content security policy lets it load nothing."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator
from importlib import resources

from qtool.analysis.kernels import FOLDED
from qtool.analysis.report import Comparison, Finding, LayerError, NodeRow, Report
from qtool.analysis.wording import amount, counted, in_decibels, milliseconds, percent, shorten
from qtool.ops.table import spec_of_kernel
from qtool.render.gates import verdict
from qtool.render.headlines import facts_of, machine_of, subtitle_of, title_of
from qtool.render.page.charts import error_chart, histogram_chart, time_chart
from qtool.render.page.markup import Content, Markup, tag
from qtool.render.tables import TextTable, detail_tables, item_table
from qtool.version import __version__


def render_html(report: Report) -> str:
    style, script = (resources.files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title_of(report)} - qtool inspect"),
        tag("style", Markup(style)),
    )
    body = tag("main", _sections(report)), tag("script", Markup(script))
    return "<!DOCTYPE html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n"


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _sections(report: Report) -> Iterator[Content]:
    yield tag("header", tag("h1", title_of(report)), tag("p", subtitle_of(report), class_="muted"))
    yield tag("div", (_tile(*tile) for tile in _tiles(report)), class_="tiles")
    if report.gates:
        verdicts = (tag("li", verdict(gate), class_="passed" if gate.passed else "missed") for gate in report.gates)
        yield tag("ul", verdicts, class_="gates")
    findings = [_finding(finding, number) for number, finding in enumerate(report.findings)]
    yield _section("Findings", findings or tag("p", "None.", class_="muted"), id="findings")
    if report.comparison:
        yield from _charts(report.comparison)
    for table in detail_tables(report):
        yield tag(
            "details", tag("summary", table.title), _table(table), open="" if _starts_open(table, report) else None
        )
    yield _searchable(report)
    facts = [f"{label}: {text}" for label, text in facts_of(report)]
    if report.comparison:
        facts += [f"Reference: {report.comparison.reference}", f"CPU: {report.comparison.latency.cpu}"]
    yield tag("footer", (tag("p", fact) for fact in [*facts, f"Written by qtool {__version__}"]), class_="muted")


def _starts_open(table: TextTable, report: Report) -> bool:
    return len(table.rows) <= (8 if report.comparison else 16)


def _section(title: str, *content: Content, **attributes: str) -> Markup:
    return tag("section", tag("h2", title), content, **attributes)


def _tile(figure: str, label: str, detail: str) -> Markup:
    return tag("div", tag("span", label), tag("strong", figure), tag("span", detail, class_="muted"), class_="tile")


def _tiles(report: Report) -> Iterator[tuple[str, str, str]]:
    if found := report.calibration:
        yield f"{found.feeds:,}", "Feeds", f"for {found.model}"
        yield f"{len(found.tensors):,}", "Tensors", f"{sum(t.outliers for t in found.tensors):,} with outliers"
        return
    work = f"of {amount(report.multiply_adds)} multiply-adds"
    if report.planned_int8_percent is None:
        yield percent(report.int8_percent, 100), "On int8 kernels", work
    else:
        yield percent(report.planned_int8_percent, 100), "Would run in int8", work
    if not (comparison := report.comparison):
        yield amount(report.size_bytes, "B"), "Size", counted(len(report.nodes), "node")
        return
    latency, answer = comparison.latency, comparison.outputs[0]
    worst = min(comparison.outputs, key=lambda output: output.sqnr_db)
    times = f"{milliseconds(latency.reference_ms.median)} → {milliseconds(latency.model_ms.median)}"
    yield f"{comparison.speedup:.2f}x", "Speed-up", times
    yield in_decibels(worst.sqnr_db), "SQNR", f"of {shorten(worst.name, 22)}"
    if answer.agreement is not None:
        yield percent(answer.agreement, 100), "Top-1 agreement", f"over {counted(comparison.feeds, 'feed')}"
    if accuracy := comparison.accuracy:
        yield f"{accuracy.model:.1f}%", "Accuracy", f"reference {accuracy.reference:.1f}%"
    yield amount(report.size_bytes, "B"), "Size", f"reference {amount(comparison.reference_size_bytes, 'B')}"


def _finding(finding: Finding, number: int) -> Markup:
    show = tag("button", f"Show {len(finding.nodes):,} in the table", type="button", data_finding=number)
    return tag(
        "article",
        tag("h3", tag("span", finding.severity, class_="badge"), finding.title),
        tag("dl", tag("dt", "Cause"), tag("dd", finding.cause), tag("dt", "Remedy"), tag("dd", finding.remedy)),
        show if finding.nodes else None,
        class_=f"finding {finding.severity}",
    )


def _charts(comparison: Comparison) -> Iterator[Markup]:
    errors = tag("p", "No inner tensor has the same name in both models.", class_="muted")
    if comparison.layers:
        note = tag("p", "SQNR against the reference. Numbers mark the layers that add most error.", class_="muted")
        errors = Markup(note + error_chart(comparison.layers, comparison.worst_layers))
    panels = [_section("Error along the graph", errors, id="errors", class_="card")]
    if comparison.kernel_times:
        note = tag("p", f"Per feed, from onnxruntime's profiler; {machine_of(comparison.latency)}.", class_="muted")
        panels.append(_section("Time by kernel", note, time_chart(comparison.kernel_times), id="times", class_="card"))
    yield tag("div", panels, class_="pair")
    if comparison.worst_layers:
        note = tag("p", "The reference's values, on a log scale, over the range chosen for them.", class_="muted")
        figures = (_histogram(layer, rank) for rank, layer in enumerate(comparison.worst_layers, 1))
        yield _section("Worst tensors", note, tag("div", figures, class_="histograms"), id="histograms")


def _histogram(layer: LayerError, rank: int) -> Markup | None:
    if layer.histogram is None:
        return None
    clipped = layer.histogram.clipped_percent
    detail = f"{in_decibels(layer.input_sqnr_db)} → {in_decibels(layer.sqnr_db)}, "
    detail += "float output" if clipped is None else f"{percent(clipped, 100)} clipped"
    name = tag("code", shorten(layer.node, 58), title=f"{layer.node}, tensor {layer.tensor}", data_node=layer.node)
    caption = tag("figcaption", tag("span", str(rank), class_="rank"), name, tag("p", detail, class_="muted"))
    return tag("figure", caption, histogram_chart(layer.histogram, layer.range), class_="card")


def _table(table: TextTable, marks: list[dict[str, str | None]] | None = None) -> Markup:
    headings = (
        tag("th", text, class_=kind, scope="col") for text, kind in zip(table.headings, table.kinds, strict=True)
    )
    rows = (
        tag("tr", (tag("td", cell, class_=kind) for cell, kind in zip(row, table.kinds, strict=True)), **attributes)
        for row, attributes in zip(table.rows, marks or [{}] * len(table.rows), strict=True)
    )
    return tag("div", tag("table", tag("thead", tag("tr", headings)), tag("tbody", rows)), class_="scroll")


def _is_minor(row: NodeRow) -> bool:
    return spec_of_kernel(row.op).converts or row.kernel == FOLDED.op


def _searchable(report: Report) -> Markup:
    table = item_table(report)
    numbers: dict[str, list[str]] = {}
    for number, finding in enumerate(report.findings):
        for name in finding.nodes:
            numbers.setdefault(name, []).append(str(number))
    views = {"": "All", "flagged": "With findings"}
    if report.calibration:
        items = [(tensor.name, "") for tensor in report.calibration.tensors]
    else:
        views = {"main": "Without Q, DQ and constants", **views, "int8": "int8", "float": "Float"}
        items = [(row.name, row.state(planned=report.is_preview) + " minor" * _is_minor(row)) for row in report.nodes]
    marks = [
        {"class_": state or None, "data_findings": " ".join(numbers.get(name, ())) or None} for name, state in items
    ]
    controls = (
        tag("input", type="search", id="search", placeholder="Search any column", aria_label="Search"),
        tag(
            "select", (tag("option", label, value=view) for view, label in views.items()), id="view", aria_label="Show"
        ),
        tag("output", id="count", class_="muted"),
    )
    return _section(table.title, tag("div", controls, class_="controls"), _table(table, marks), id="items")
