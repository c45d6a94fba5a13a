"""Renders a report as GitHub-flavoured Markdown, for a CI job summary."""

import re
from collections.abc import Iterator, Sequence

from qtool.analysis.report import Finding, Gate, Report
from qtool.errors import listed, printable
from qtool.render.gates import verdict
from qtool.render.headlines import caveats_of, fidelity_facts, other_facts, subtitle_of, title_of
from qtool.render.overview import Overview
from qtool.render.program import program_caveats
from qtool.render.tables import TextTable, changes_table, detail_tables, item_table

_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~#$!]")
# GitHub makes links of these even when they are escaped; in a code span it does not.
_LINKED = re.compile(r"(\S*(?:://|www\.|@)\S*)", re.IGNORECASE)
_FOLDED_ROWS = 40


def render_markdown(report: Report, *, with_nodes: bool = False) -> str:
    facts = (*fidelity_facts(report), *other_facts(report), *caveats_of(report))
    blocks = [f"## qtool inspect: {_code(title_of(report))}", _text(subtitle_of(report))]
    blocks.append("\n".join(f"- **{label}**: {_text(text)}" for label, text in facts))
    blocks += _gates(report.gates, passed=report.passed)
    blocks += [block for table in changes_table(report.program) for block in _folded(table)]
    blocks += ["### Findings", "\n".join(map(_finding, report.findings)) or "None."]
    for index, table in enumerate(detail_tables(report)):
        blocks += [f"### {table.title}", _table(table)] if report.comparison and not index else _folded(table)
    if with_nodes:
        blocks += _folded(item_table(report), most=None)
    elif report.calibration:
        blocks += _folded(item_table(report, marked_first=True))
    return "\n\n".join(blocks) + "\n"


def render_overview_markdown(overview: Overview, *, passed: bool) -> str:
    facts = (*overview.facts(), *program_caveats(overview.program))
    models, *changes = overview.tables()
    blocks = [f"## qtool inspect: {_code(overview.title)}", _table(models)]
    blocks.append("\n".join(f"- **{label.capitalize()}**: {_text(text)}" for label, text in facts))
    blocks += [*_gates(overview.gates, passed=passed), *(block for table in changes for block in _folded(table))]
    return "\n\n".join(blocks) + "\n"


def _gates(gates: Sequence[Gate], *, passed: bool) -> list[str]:
    rows = tuple(("passed" if gate.passed else "MISSED", verdict(gate)) for gate in gates)
    table = TextTable("Gates " + ("passed" if passed else "MISSED"), ("Result", "Gate"), ("word",) * 2, rows)
    return [f"### {table.title}", _table(table)] if gates else []


def _text(text: str) -> str:
    parts = _LINKED.split(printable(text))
    return "".join(_code(part) if index % 2 else _SPECIAL.sub(r"\\\g<0>", part) for index, part in enumerate(parts))


def _code(name: str) -> str:
    """Return the name as a code span that it cannot break out of. A pipe would end a table's cell, so it is escaped."""
    name = printable(name).replace("|", r"\x7c")
    longest = max(map(len, re.findall("`+", name)), default=0)
    fence, pad = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{pad}{name}{pad}{fence}" if name else ""


def _finding(finding: Finding) -> str:
    lines = [f"- **{finding.severity.capitalize()}: {_text(finding.title)}**"]
    lines += [f"  - Cause: {_text(finding.cause)}", f"  - Remedy: {_text(finding.remedy)}"]
    if finding.nodes:
        lines.append(f"  - At: {listed(map(_code, finding.nodes), quote='')}")
    return "\n".join(lines)


def _table(table: TextTable, most: int | None = None) -> str:
    def lines() -> Iterator[list[str]]:
        yield list(table.headings)
        yield ["--:" if kind == "number" else "---" for kind in table.kinds]
        for row in table.rows[:most]:
            yield [_code(cell) if kind == "name" else _text(cell) for cell, kind in zip(row, table.kinds, strict=True)]

    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines()) if table.rows else "None."


def _folded(table: TextTable, most: int | None = _FOLDED_ROWS) -> list[str]:
    cut = f" (first {most} of {len(table.rows):,})" if most and len(table.rows) > most else ""
    return [f"<details><summary>{table.title}{cut}</summary>", _table(table, most), "</details>"]
