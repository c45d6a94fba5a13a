"""Renders a report for the terminal. The summary fits 80 columns by 24 lines; findings get what room is left."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rich.cells import cell_len
from rich.text import Text

from qtool.analysis.report import Finding, Report
from qtool.analysis.wording import in_decibels, percent, shorten, visible
from qtool.errors import counted
from qtool.ops.kernels import is_layer
from qtool.ops.table import spec_of_kernel
from qtool.render.gates import verdict
from qtool.render.headlines import answer_facts, facts_of, subtitle_of, title_of
from qtool.render.tables import TextTable, detail_tables, family_table, item_table, operator_table, tensor_table

_SCREEN_LINES = 23  # and one for the prompt
_WIDEST = 110
_LABEL = 9
_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_NARROWEST = 26  # a column of names or prose is not cut below this
_DROPPED_FIRST = ("Family", "Weights", "ms", "Findings", "Work")


def render_terminal(report: Report, listed: Report | None, columns: int | None, *, full: bool) -> Text:
    """Return the summary, or with `full` all details. `listed` holds the nodes to put before it, if any.

    `columns` is None for a pipe, where tables are for grep and nothing in them is cut.
    """
    width, table_width = (min(columns, _WIDEST), columns) if columns else (80, sys.maxsize)
    lines = [*_details(report, width, table_width)] if full else _summary(report, width)
    if listed:
        table = item_table(listed)
        count = Text(f"{len(table.rows):,} of {len(item_table(report).rows):,} listed", "dim")
        lines = [*_table(table, table_width, whole=True), count, Text(), *lines]
    return Text("\n").join(lines)


def _summary(report: Report, width: int) -> list[Text]:
    head = [_heading(report, width), Text(), *_answers(report, width)]
    facts = [*_facts(report, width), *_gates(report, width)]
    hint = "tensors" if report.calibration else "nodes"
    foot = [Text(), Text(f"More: --full for all details, --nodes for all {hint}, --html FILE for a page", "dim")]
    room = _SCREEN_LINES - len(head) - len(facts) - len(foot)
    findings = _fit_findings(report.findings, width, room - 1)
    if findings or report.kind == "quantized":
        findings = [*(findings or [Text("No findings.", "green")]), Text()]
    room -= len(findings)
    tables = [tensor_table(report, marked_first=True)] if report.calibration else []
    if report.kind == "float" and not report.comparison:
        tables = [family_table(report), operator_table(report)]
    extra: list[Text] = []
    for table in tables:
        most = min(room - len(extra) - 2, _SCREEN_LINES if table is tables[-1] else 3)
        if table.rows and most > 1:
            cut = len(table.rows) > most
            extra += [Text(), *_table(replace(table, rows=table.rows[: most - cut]), width)]
            extra += [Text(f"and {len(table.rows) - most + 1:,} more", "dim")] * cut
    return [*head, *findings, *facts, *extra, *foot]


def _details(report: Report, width: int, table_width: int) -> Iterator[Text]:
    yield from (_heading(report, width), Text(), *_answers(report, width))
    for finding in report.findings:
        yield from _finding(finding, width)
        if finding.nodes:
            more = f" and {len(finding.nodes) - 3:,} more" if len(finding.nodes) > 3 else ""
            yield from _wrapped("  at", ", ".join(finding.nodes[:3]) + more, width, "dim")
        yield Text()
    yield from _facts(report, width)
    for table in [item_table(report)] if report.calibration else detail_tables(report):
        yield from (Text(), Text(table.title, "bold"), *_table(table, table_width, whole=True))
    if report.gates:
        yield from (Text(), *_gates(report, width))


def _heading(report: Report, width: int) -> Text:
    about = visible(subtitle_of(report))
    return _cut(
        Text.assemble((shorten(title_of(report), max(width - len(about) - 2, 20)), "bold"), f": {about}"), width
    )


def _answers(report: Report, width: int) -> list[Text]:
    facts = answer_facts(report.comparison) if report.comparison else ()
    lines = [line for label, text in facts for line in _wrapped(label, text, width, "bold")]
    return [*lines, Text()] if lines else []


def _cut(line: Text, width: int) -> Text:
    if line.cell_len > width:
        line.truncate(width - 3)
        line.append("...")
    return line


def _wrapped(label: str, text: str, width: int, style: str, text_style: str = "") -> list[Text]:
    lines = textwrap.wrap(visible(text), max(width - _LABEL, 20), break_on_hyphens=False) or [""]
    labels = [label, *[""] * (len(lines) - 1)]
    return [Text.assemble((a.ljust(_LABEL), style), (b, text_style)) for a, b in zip(labels, lines, strict=True)]


def _finding(finding: Finding, width: int) -> list[Text]:
    title = _wrapped(finding.severity, finding.title, width, _STYLES[finding.severity], "bold")
    return [
        *title,
        *_wrapped("  cause", finding.cause, width, "dim"),
        *_wrapped("  remedy", finding.remedy, width, "dim"),
    ]


def _fit_findings(findings: tuple[Finding, ...], width: int, room: int) -> list[Text]:
    """Return the most severe findings in full, and the titles of the rest, as far as the room goes."""
    lines: list[Text] = []
    explaining = True
    for index, finding in enumerate(findings):
        block, after = _finding(finding, width), len(findings) - index - 1
        explaining = explaining and (not index or len(lines) + len(block) + min(after, 4) <= room)
        if explaining:
            lines += block
        elif len(lines) + 1 + bool(after) <= room:
            label = (finding.severity.ljust(_LABEL), _STYLES[finding.severity])
            lines.append(_cut(Text.assemble(label, (visible(finding.title), "bold")), width))
        else:
            lines.append(Text(f"{'':{_LABEL}}and {counted(after + 1, 'more finding')}", "dim"))
            break
    return lines


def _facts(report: Report, width: int) -> Iterator[Text]:
    def line(label: str, text: str) -> Text:
        return _cut(Text.assemble((label.ljust(_LABEL), "bold"), visible(text)), width)

    def listing(label: str, items: Iterable[str]) -> Iterator[Text]:
        kept: list[str] = []
        for item in items:
            if kept and len(", ".join([*kept, item])) > width - _LABEL:
                break
            kept.append(item)
        yield from [line(label, ", ".join(kept))] * bool(kept)

    for label, text in facts_of(report):
        yield from _wrapped(label, text, width, "bold")
    if not (comparison := report.comparison):
        if report.kind == "quantized":
            kernels = sorted(
                report.kernels, key=lambda k: (not is_layer(k.kernel), not spec_of_kernel(k.kernel).converts)
            )
            yield from listing("Kernels", (f"{kernel.count} {kernel.kernel}" for kernel in kernels))
        heaviest = sorted((row for row in report.nodes if row.multiply_adds), key=lambda row: -row.multiply_adds)
        total = sum(row.multiply_adds for row in heaviest)
        yield from listing("Heaviest", (f"{shorten(r.name, 28)} {percent(r.multiply_adds, total)}" for r in heaviest))
        return
    total_ms = sum(time.ms for time in comparison.kernel_times)
    yield from listing("Time", (f"{t.kernel} {t.ms / total_ms:.0%}" for t in comparison.kernel_times if t.ms))
    for layer in comparison.worst_layers[:1]:
        figures = f" adds most error: {in_decibels(layer.input_sqnr_db)} -> {in_decibels(layer.sqnr_db)}"
        yield line("Layer", shorten(layer.node, max(width - _LABEL - len(figures), 12)) + figures)


def _gates(report: Report, width: int) -> Iterator[Text]:
    for gate in report.gates:
        label = ("passed".ljust(_LABEL), "bold green") if gate.passed else ("MISSED".ljust(_LABEL), "bold red")
        yield _cut(Text.assemble(label, visible(verdict(gate))), width)


def _table(table: TextTable, width: int, *, whole: bool = False) -> Iterator[Text]:
    """Yield aligned rows. Prose that does not fit is cut, or with `whole` goes below its row unless it repeats."""
    if not table.rows:
        return
    rows = [tuple(map(visible, row)) for row in (table.headings, *table.rows)]
    widths = {index: max(cell_len(row[index]) for row in rows) for index in range(len(table.kinds))}
    elastic = [index for index, kind in enumerate(table.kinds) if kind in ("name", "prose")]

    def excess() -> int:
        return sum(widths.values()) + 2 * len(widths) - 2 - width

    def slack() -> int:
        return sum(max(widths[index] - _NARROWEST, 0) for index in elastic if index in widths)

    below = whole and table.kinds[-1] == "prose" and excess() > 0
    if below:
        del widths[len(table.kinds) - 1]
    for heading in _DROPPED_FIRST if table.kinds[0] == "name" else ():
        if heading in table.headings and excess() > slack():
            del widths[table.headings.index(heading)]
    for index in reversed(elastic):
        if index in widths and excess() > 0:
            widths[index] = max(widths[index] - excess(), min(widths[index], _NARROWEST // 2))

    previous = rows[0][-1]
    for row in rows:
        cells = (_cell(row[index], table.kinds[index], size) for index, size in widths.items())
        yield Text("  ".join(cells).rstrip(), "dim" if row is rows[0] else "")
        if below and row[-1] != previous:
            yield from (Text(f"    {line}", "dim") for line in textwrap.wrap(row[-1], max(width - 4, 20)))
        previous = row[-1]


def _cell(text: str, kind: str, size: int) -> str:
    if cell_len(text) > size:
        text = shorten(text, size) if kind == "name" else _cut(Text(text), size).plain
    padding = " " * (size - cell_len(text))
    return padding + text if kind == "number" else text + padding
