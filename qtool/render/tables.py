"""Builds a report's tables as rows of text, for the terminal, Markdown and HTML alike."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from qtool.analysis.fidelity.comparison import ChangedAnswer, Comparison
from qtool.analysis.report import UNDECIDED, Report
from qtool.analysis.wording import amount, in_decibels, interval, percent
from qtool.programs.criteria import ProgramResult
from qtool.render import fidelity
from qtool.render.headlines import sqnr_of

T = TypeVar("T")
Kind = Literal["name", "word", "number", "prose", "text"]  # a name comes from the model, and keeps its end when cut


@dataclass(frozen=True)
class TextTable:
    title: str
    headings: tuple[str, ...]
    kinds: tuple[Kind, ...]
    rows: tuple[tuple[str, ...], ...]
    note: str = ""


def table_of(
    title: str, items: Iterable[T], *columns: tuple[str, Kind, Callable[[T], str]], note: str = ""
) -> TextTable:
    """Build a table with a row for each item, leaving out the columns that are empty."""
    items = list(items)
    filled = [(heading, kind, cells) for heading, kind, cell in columns if any(cells := [*map(cell, items)])]
    rows = tuple(zip(*(cells for _, _, cells in filled), strict=True))
    return TextTable(title, tuple(column[0] for column in filled), tuple(column[1] for column in filled), rows, note)


def _number(value: float | None, form: str) -> str:
    return format(value, form) if value is not None else ""


def changes_table(program: ProgramResult | None) -> list[TextTable]:
    """Return the table of a program's changed lines, if it has any."""
    if not (program and program.changes):
        return []
    cut = f" (first {len(program.changes)} of {program.changed_lines:,})" * (
        program.changed_lines > len(program.changes)
    )
    rows = tuple((f"{line.number:,}", line.reference or "", line.model or "") for line in program.changes)
    return [TextTable(f"Changed lines{cut}", ("Line", "Float", "Quantized"), ("number", "text", "text"), rows)]


def detail_tables(report: Report) -> list[TextTable]:
    """Return the tables that go between the findings and the node table, without the empty ones."""
    measured = _comparison_tables(report.comparison) if report.comparison else ()
    return [table for table in (*measured, *_model_tables(report), *group_tables(report)) if table.rows]


def _comparison_tables(comparison: Comparison) -> Iterator[TextTable]:
    yield table_of(
        f"Outputs, over {comparison.feeds:,} feeds",
        comparison.outputs,
        ("Output", "name", lambda output: output.name),
        ("Kind", "word", lambda output: output.kind),
        ("Answers", "word", fidelity.answers_of),
        ("KL", "number", fidelity.divergence_of),
        ("SQNR", "number", sqnr_of),
        ("Cosine", "number", lambda output: _number(output.cosine, ".5f")),
        ("Largest error", "number", lambda output: _number(output.max_error, ".3g")),
    )
    readings = [reading for output in comparison.outputs if not output.is_carried for reading in output.readings]
    yield table_of(
        "Readings",
        readings,
        ("Output", "name", lambda reading: reading.name),
        ("Read as", "word", lambda reading: f"{reading.kind}, {reading.aspect}".rstrip(", ")),
        (
            "Answers",
            "word",
            lambda reading: "; ".join(filter(None, [fidelity.answers_of(reading), *fidelity.finer_answers(reading)])),
        ),
        ("SQNR", "number", lambda reading: "" if reading.sqnr_db is None else fidelity.sqnr_of(reading)),
        ("From", "word", lambda reading: reading.source),
        ("Evidence", "prose", lambda reading: reading.evidence),
    )
    several = len({change.output for change in comparison.changes}) > 1
    yield table_of(
        "Answers that changed",
        comparison.changes,
        ("File", "name", lambda change: change.file or ""),
        ("Sample", "number", lambda change: _number(change.sample, "d")),
        ("Feed", "number", lambda change: str(change.feed)),
        ("Place", "number", lambda change: str(change.place)),
        ("Output", "name", lambda change: change.output * several),
        ("Label", "number", lambda change: _number(change.label, "d")),
        ("Reference", "prose", lambda change: change.reference),
        ("Model", "prose", lambda change: change.model),
        ("Effect", "word", _effect),
        note="Up to 50, and the first few of each feed. Samples, feeds and places count from 0.",
    )
    yield table_of(
        "Layers that add most error",
        comparison.worst_layers,
        ("Node", "name", lambda layer: layer.node),
        ("Op", "word", lambda layer: layer.op),
        ("Before", "number", lambda layer: in_decibels(layer.input_sqnr_db)),
        ("After", "number", lambda layer: in_decibels(layer.sqnr_db)),
        ("Range", "number", lambda layer: interval(layer.range) if layer.range else "float"),
    )
    total = sum(time.ms for time in comparison.kernel_times)
    yield table_of(
        "Time by kernel, per feed",
        comparison.kernel_times,
        ("Kernel", "word", lambda time: time.kernel),
        ("Calls", "number", lambda time: f"{time.calls:g}" if time.calls else ""),
        ("ms", "number", lambda time: f"{time.ms:.3f}" if time.calls else ""),
        ("Share", "number", lambda time: percent(time.ms, total) if time.calls else ""),
        ("Ref. calls", "number", lambda time: f"{time.reference_calls:g}" if time.reference_calls else ""),
        ("Ref. ms", "number", lambda time: f"{time.reference_ms:.3f}" if time.reference_calls else ""),
    )


def _effect(change: ChangedAnswer) -> str:
    if change.label is None:
        return ""
    return {change.reference: "now wrong", change.model: "now right"}.get(str(change.label), "still wrong")


def _model_tables(report: Report) -> Iterator[TextTable]:
    yield table_of(
        "What each fallback bought and cost",
        report.fallbacks,
        ("Node", "name", lambda group: group.nodes[0]),
        ("With", "number", lambda group: f"{len(group.nodes) - 1:,} more" * (len(group.nodes) > 1)),
        ("Noise removed", "number", lambda group: f"{group.noise_percent:.1f}%"),
        ("Cost", "number", lambda group: f"{group.cost_percent:.1f}% of the {group.cost_of}"),
        ("Reason", "prose", lambda group: group.reason.partition(":")[0]),
        note="The search's estimates when it made each move: the nodes' share of the noise that was left.",
    )
    yield table_of(
        "Kernels that run",
        () if report.comparison else report.kernels,
        ("Kernel", "word", lambda kernel: kernel.kernel),
        ("Nodes", "number", lambda kernel: f"{kernel.count:,}"),
        ("Works on", "word", lambda kernel: "8 bits" if kernel.int8 else ""),
    )


def group_tables(report: Report) -> Iterator[TextTable]:
    total, ruled = sum(group.multiply_adds for group in report.operators), report.config is not None
    for heading, groups in (("Family", report.families), ("Operator", report.operators)):
        yield table_of(
            f"By {heading.lower()}",
            groups,
            (heading, "word", lambda group: group.name),
            ("int8", "number", lambda group: f"{group.int8_nodes}/{group.nodes}"),
            ("Work", "number", lambda group: percent(group.multiply_adds, total) if group.multiply_adds else ""),
            ("Weights", "number", lambda group: amount(group.weight_bytes, "B") if group.weight_bytes >= 1000 else ""),
            ("Rule", "word", lambda group: ", ".join(group.rules[:2]) if ruled else ""),
            ("Reason", "prose", lambda group: group.reason if ruled else ""),
        )


def item_table(report: Report, *, marked_first: bool = False) -> TextTable:
    """Return the long table: a calibration file's tensors, or a model's nodes."""
    if report.calibration:
        return table_of(
            "Ranges",
            sorted(report.calibration.tensors, key=lambda found: marked_first and not (found.outliers or found.masked)),
            ("Tensor", "name", lambda tensor: tensor.name),
            ("Seen", "number", lambda tensor: interval(tensor.seen)),
            ("Chosen", "number", lambda tensor: interval(tensor.chosen)),
            ("Marks", "word", lambda tensor: " ".join(["outliers"] * tensor.outliers + ["mask"] * tensor.masked)),
        )
    previewed = report.is_preview
    return table_of(
        "Nodes",
        report.nodes,
        ("Node", "name", lambda row: row.name),
        ("Op", "word", lambda row: row.op),
        ("Would run as", "word", lambda row: (row.planned_kernel or "") if previewed else ""),
        ("Kernel", "word", lambda row: "" if previewed else row.kernel),
        ("int8", "word", lambda row: "yes" if row.state(planned=previewed) == "int8" else "no"),
        ("Work", "number", lambda row: amount(row.multiply_adds) if row.multiply_adds else ""),
        ("Weights", "number", lambda row: amount(row.weight_bytes, "B") if row.weight_bytes >= 1000 else ""),
        ("ms", "number", lambda row: _number(row.ms, ".3f")),
        ("Family", "word", lambda row: row.family),
        ("Rule", "word", lambda row: row.rule if report.config is not None else ""),
        ("Findings", "word", lambda row: " ".join(row.findings)),
        ("Reason", "prose", lambda row: row.reason if row.rule not in UNDECIDED or row.findings else ""),
    )
