"""Renders a report for the terminal. The summary fits 80 columns by 24 lines; findings get what room is left."""

import sys
import textwrap
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.text import Text

from qtool.analysis.report import Finding, Report
from qtool.analysis.wording import in_decibels, percent, shorten
from qtool.errors import listed, printable
from qtool.ops.kernels import is_layer
from qtool.ops.table import spec_of_kernel
from qtool.programs.criteria import ProgramResult
from qtool.render.gates import verdict
from qtool.render.headlines import Fact, caveats_of, fidelity_facts, other_facts, subtitle_of, title_of
from qtool.render.overview import Overview
from qtool.render.program import change_lines, program_caveats
from qtool.render.tables import TextTable, detail_tables, group_tables, item_table

_SCREEN_LINES = 23  # and one for the prompt
_FEWEST_FOR_FINDINGS = 7  # lines, for which the highlights make way
_WIDEST = 110
_LABEL = 9
_COLOURS = {"error": "red", "MISSED": "red", "warning": "yellow", "note": "cyan", "passed": "green"}
_NARROWEST = 26  # a column of names or prose is not cut below this
_DROPPED_FIRST = ("Family", "Weights", "ms", "Findings", "Work")


def render_terminal(report: Report, chosen: Report | None, columns: int | None, *, full: bool) -> Text:
    """Return the summary, or with `full` all details. `chosen` holds the nodes to list before it, if any.

    `columns` is None for a pipe, where tables are for grep and nothing in them is cut.
    """
    width, table_width = (min(columns, _WIDEST), columns) if columns else (80, sys.maxsize)
    about = printable(subtitle_of(report))
    title = Text.assemble((shorten(title_of(report), max(width - len(about) - 2, 20)), "bold"), f": {about}")
    fidelity = _labelled([*fidelity_facts(report), *_changes(report.program)], width)
    head = [_cut(title, width), Text(), *fidelity, *[Text()] * bool(fidelity)]
    gates = (("passed" if gate.passed else "MISSED", verdict(gate)) for gate in report.gates)
    before, after = list(other_facts(report)), [*caveats_of(report), *gates]
    facts = _labelled([*before, *_highlights(report), *after], width)
    if full:
        lines = [*head, *(line for found in report.findings for line in _finding(found, width, full=True)), *facts]
        for table in [item_table(report)] if report.calibration else detail_tables(report):
            lines += [Text(), Text(table.title, "bold"), *_table(table, table_width, whole=True)]
    else:
        hint = "tensors" if report.calibration else "nodes"
        foot = [Text(), Text(f"More: --full for all details, --nodes for all {hint}, --html FILE for a page", "dim")]
        if _SCREEN_LINES - len(head) - len(facts) - len(foot) < _FEWEST_FOR_FINDINGS * bool(report.findings):
            facts = _labelled([*before, *after], width)
        room = _SCREEN_LINES - len(head) - len(facts) - len(foot)
        findings = _fit_findings(report.findings, width, room - 1)
        if findings or report.kind == "quantized":
            findings = [*(findings or [Text("No findings.", "green")]), Text()]
        lines = [*head, *findings, *facts, *_fit_tables(report, width, room - len(findings)), *foot]
    if chosen:
        table = item_table(chosen)
        count = Text(f"{len(table.rows):,} of {len(item_table(report).rows):,} listed", "dim")
        lines = [*_table(table, table_width, whole=True), count, Text(), *lines]
    return Text("\n").join(lines)


def render_overview_text(overview: Overview, heading: str, verdicts: Iterable[Fact], columns: int | None) -> Text:
    width = min(columns, _WIDEST) if columns else _WIDEST
    facts = [
        *overview.facts(),
        *_changes(overview.program),
        *program_caveats(overview.program),
        *overview.other_models(),
    ]
    gates = (("passed" if gate.passed else "MISSED", verdict(gate)) for gate in overview.gates)
    table = _table(overview.tables()[0], columns or sys.maxsize)
    labelled = _labelled([*((label.capitalize(), text) for label, text in (*facts, *verdicts)), *gates], width)
    return Text("\n").join([Text(printable(heading), "bold"), Text(), *table, Text(), *labelled])


def _changes(program: ProgramResult | None) -> Iterator[Fact]:
    return (("" if at else "Changed", line) for at, line in enumerate(change_lines(program)))


def _highlights(report: Report) -> Iterator[Fact]:
    """Yield the top of the tables that a summary has no room for."""
    if comparison := report.comparison:
        if total_ms := sum(time.ms for time in comparison.kernel_times):
            yield "Time", ", ".join(f"{t.kernel} {t.ms / total_ms:.0%}" for t in comparison.kernel_times[:3] if t.ms)
        for layer in comparison.worst_layers[:1]:
            figures = f"{in_decibels(layer.input_sqnr_db)} -> {in_decibels(layer.sqnr_db)}"
            yield "Layer", f"{shorten(layer.node, 34)} adds most error: {figures}"
        return
    if report.kind == "quantized" and report.kernels:
        kernels = sorted(report.kernels, key=lambda k: (not is_layer(k.kernel), not spec_of_kernel(k.kernel).converts))
        yield "Kernels", ", ".join(f"{kernel.count} {kernel.kernel}" for kernel in kernels[:4])
    if heaviest := sorted((row for row in report.nodes if row.multiply_adds), key=lambda row: -row.multiply_adds):
        total = sum(row.multiply_adds for row in heaviest)
        yield "Heaviest", ", ".join(f"{shorten(r.name, 28)} {percent(r.multiply_adds, total)}" for r in heaviest[:2])


def _cut(line: Text, width: int) -> Text:
    if line.cell_len > width:
        line.truncate(width - 3)
        line.append("...")
    return line


def _labelled(facts: Iterable[Fact], width: int) -> list[Text]:
    """Return each text wrapped beside its label. An indented label is dim."""
    lines = []
    for label, text in facts:
        style = "dim" if label.startswith(" ") else f"bold {_COLOURS.get(label, '')}"
        for index, line in enumerate(textwrap.wrap(printable(text), max(width - _LABEL, 20), break_on_hyphens=False)):
            lines.append(Text.assemble((("" if index else label).ljust(_LABEL), style), line))
    return lines


def _finding(finding: Finding, width: int, *, full: bool = False) -> list[Text]:
    facts = (finding.severity, finding.title), ("  cause", finding.cause), ("  remedy", finding.remedy)
    if full:
        return [*_labelled([*facts, ("  at", listed(finding.nodes, quote=""))], width), Text()]
    return _labelled(facts, width)


def _fit_findings(findings: tuple[Finding, ...], width: int, room: int) -> list[Text]:
    """Return the most severe findings in full, and the titles of the rest, as far as the room goes."""
    lines: list[Text] = []
    for index, finding in enumerate(findings):
        block, after = _finding(finding, width), len(findings) - index - 1
        if index and len(lines) + len(block) + min(after, 4) > room:
            titles = [_cut(_finding(other, sys.maxsize)[0], width) for other in findings[index:]]
            return lines + _fit(titles, room - len(lines))
        lines += block
    return lines


def _fit_tables(report: Report, width: int, room: int) -> list[Text]:
    """Return the first rows of a calibration file's ranges or of a preview, as far as the room goes."""
    if report.kind == "quantized" or report.comparison:
        return []
    tables = [item_table(report, marked_first=True)] if report.calibration else [*group_tables(report)]
    lines: list[Text] = []
    for table in tables:
        most = min(room - len(lines) - 1, _SCREEN_LINES if table is tables[-1] else 4)
        if table.rows and most > 2:
            lines += [Text(), *_fit([*_table(table, width)], most)]
    return lines


def _fit(lines: list[Text], room: int) -> list[Text]:
    kept = lines[: max(room - 1, 0)]
    return lines if len(lines) <= room else [*kept, Text(f"and {len(lines) - len(kept):,} more", "dim")]


def _table(table: TextTable, width: int, *, whole: bool = False) -> Iterator[Text]:
    """Yield aligned rows. Prose that does not fit is cut, or with `whole` goes below its row unless it repeats."""
    if not table.rows:
        return
    rows = [tuple(map(printable, row)) for row in (table.headings, *table.rows)]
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
