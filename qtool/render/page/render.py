"""Fills the page's templates. The page loads nothing, and its content security policy enforces that."""

import base64
import hashlib
import re
import shlex

import jinja2

from qtool.analysis.execution.runs import FOLDED
from qtool.analysis.report import NodeRow, Report
from qtool.analysis.wording import in_decibels, interval, milliseconds, percent, shorten
from qtool.errors import counted, printable
from qtool.ops.table import spec_of_kernel
from qtool.render.gates import verdict
from qtool.render.headlines import caveats_of, fidelity_facts, other_facts, subtitle_of, title_of
from qtool.render.overview import Overview
from qtool.render.page.charts import error_chart, histogram_chart, time_chart
from qtool.render.program import program_caveats
from qtool.render.tables import changes_table, detail_tables, item_table
from qtool.version import __version__

_FILTERS = (counted, in_decibels, interval, milliseconds, percent, shorten, verdict)


def render_html(report: Report) -> str:
    return _filled(
        "report.html",
        report=report,
        title=title_of(report),
        subtitle=subtitle_of(report),
        tiles=[_tile(*fact) for fact in (*fidelity_facts(report), *other_facts(report))],
        caveats=caveats_of(report),
        changes=changes_table(report.program),
        tables=detail_tables(report),
        items=item_table(report),
        marks=_marks(report),
        **{chart.__name__: chart for chart in (error_chart, histogram_chart, time_chart)},
    )


def render_overview(overview: Overview) -> str:
    program = overview.program
    caveats = (*program_caveats(program), *overview.other_models())
    return _filled(
        "overview.html",
        overview=overview,
        title=overview.title,
        subtitle=shlex.join(program.command) if program else "",
        tiles=[_tile(label.capitalize(), text) for label, text in overview.facts()],
        caveats=[*(text for _, text in caveats), *overview.notes],
    )


def _filled(template: str, **content: object) -> str:
    loader = jinja2.PackageLoader(__package__)
    templates = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_formatted,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {function.__name__: function for function in _FILTERS}
    style, script = (loader.get_source(templates, name)[0] for name in ("page.css", "page.js"))
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    return templates.get_template(template).render(
        policy=policy, style=style, script=script, version=__version__, **content
    )


def _tile(label: str, text: str) -> tuple[str, str, str]:
    """Return a fact's label, the figure that its text begins with, and the rest of the text."""
    figure = re.split(r" (?:of |on |in |by |\()", text)[0]
    return label, figure, text.removeprefix(figure)


def _formatted(value: object) -> object:
    """Format whatever a template prints: coordinates get one decimal, and control characters are escaped."""
    if isinstance(value, float):
        return f"{value:.1f}"
    return printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _is_minor(row: NodeRow) -> bool:
    return spec_of_kernel(row.op).converts or row.kernel == FOLDED.op


def _marks(report: Report) -> list[tuple[str, str]]:
    """Return, for each row of the long table, its CSS classes and the numbers of the findings that name it."""
    numbers: dict[str, list[str]] = {}
    for number, finding in enumerate(report.findings):
        for name in finding.nodes:
            numbers.setdefault(name, []).append(str(number))
    if report.calibration:
        rows = [(tensor.name, "") for tensor in report.calibration.tensors]
    else:
        rows = [(row.name, row.state(planned=report.is_preview) + " minor" * _is_minor(row)) for row in report.nodes]
    return [(classes, " ".join(numbers.get(name, ()))) for name, classes in rows]
