"""What the templates are given. The page loads nothing, and its content security policy lets it load nothing."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator

import jinja2

from qtool.analysis.execution import FOLDED
from qtool.analysis.report import NodeRow, Report
from qtool.analysis.wording import amount, counted, in_decibels, interval, milliseconds, percent, shorten, visible
from qtool.ops.table import spec_of_kernel
from qtool.render.gates import verdict
from qtool.render.headlines import facts_of, machine_of, subtitle_of, title_of
from qtool.render.page.charts import error_chart, histogram_chart, time_chart
from qtool.render.tables import detail_tables, item_table
from qtool.version import __version__

_FILTERS = (counted, in_decibels, interval, machine_of, milliseconds, percent, shorten, verdict)


def render_html(report: Report) -> str:
    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {function.__name__: function for function in _FILTERS}
    style, script = (loader.get_source(templates, name)[0] for name in ("page.css", "page.js"))
    return templates.get_template("report.html").render(
        report=report,
        policy=f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'",
        style=style,
        script=script,
        title=title_of(report),
        subtitle=subtitle_of(report),
        tiles=_tiles(report),
        facts=facts_of(report),
        tables=detail_tables(report),
        items=item_table(report),
        marks=_marks(report),
        version=__version__,
        **{chart.__name__: chart for chart in (error_chart, histogram_chart, time_chart)},
    )


def _printable(value: object) -> object:
    """Applied to all that a template prints: coordinates get one decimal, and control characters are spelled out."""
    if isinstance(value, float):
        return f"{value:.1f}"
    return visible(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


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


def _is_minor(row: NodeRow) -> bool:
    return spec_of_kernel(row.op).converts or row.kernel == FOLDED.op


def _marks(report: Report) -> list[tuple[str, str]]:
    """For each row of the long table, its classes and the numbers of the findings that name it."""
    numbers: dict[str, list[str]] = {}
    for number, finding in enumerate(report.findings):
        for name in finding.nodes:
            numbers.setdefault(name, []).append(str(number))
    if report.calibration:
        rows = [(tensor.name, "") for tensor in report.calibration.tensors]
    else:
        rows = [(row.name, row.state(planned=report.is_preview) + " minor" * _is_minor(row)) for row in report.nodes]
    return [(classes, " ".join(numbers.get(name, ()))) for name, classes in rows]
