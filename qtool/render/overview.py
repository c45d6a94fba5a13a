"""One summary for a folder: a row for each model, and what its program printed. `quantize` and `inspect` share it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qtool.analysis.folder_report import FolderReport, InspectedFile
from qtool.analysis.report import Gate
from qtool.analysis.wording import amount, in_decibels, percent
from qtool.errors import listed
from qtool.metrics.assessment import OutputFidelity
from qtool.metrics.classes import Tokens
from qtool.programs.criteria import ProgramResult, Timing
from qtool.render.program import program_facts, program_misses, times_of
from qtool.render.tables import TextTable, changes_table, table_of


@dataclass(frozen=True)
class ModelRow:
    """`speedup` is from a timing of the model alone, and gives way to the program's `timing`."""

    name: str
    reference_size: int
    size: int
    int8_percent: float
    speedup: float | None
    outputs: Sequence[OutputFidelity]
    timing: Timing | None
    findings: str = ""
    estimate: float | None = None  # of the speed-up on a target that is not at hand


@dataclass(frozen=True)
class Overview:
    title: str
    rows: tuple[ModelRow, ...]
    program: ProgramResult | None
    copied: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    misses: tuple[str, ...] = ()
    gates: tuple[Gate, ...] = ()

    def facts(self) -> Iterator[tuple[str, str]]:
        yield from program_facts(self.program)
        before, after = sum(row.reference_size for row in self.rows), sum(row.size for row in self.rows)
        yield "size", f"{after / before:.2f}x in bytes, {amount(before, 'B')} -> {amount(after, 'B')}"

    def other_models(self) -> Iterator[tuple[str, str]]:
        if self.copied:
            yield "float", f"{listed(self.copied, quote='')}: copied, as there are no feeds"
        if self.left_out:
            yield "left out", f"{', '.join(self.left_out)}: not copied, as the program never opened that"

    def tables(self) -> list[TextTable]:
        models = table_of(
            "Models",
            self.rows,
            ("Model", "name", lambda row: row.name),
            ("int8", "number", lambda row: percent(row.int8_percent, 100)),
            ("Size", "number", lambda row: f"{row.size / row.reference_size:.2f}x"),
            ("SQNR", "number", _lowest_sqnr),
            ("KL", "number", _divergence),
            ("Estimated on target", "number", lambda row: f"{row.estimate:.1f}x" if row.estimate else ""),
            ("Speed here", "number", lambda row: f"{x:.2f}x" if (x := (row.timing or row).speedup) else ""),
            ("In onnxruntime", "number", lambda row: times_of(row.timing) if row.timing else ""),
            ("Findings", "prose", lambda row: row.findings),
        )
        return [models, *changes_table(self.program)]


def _lowest_sqnr(row: ModelRow) -> str:
    read = [output.sqnr_db for output in row.outputs if not output.is_carried]
    return in_decibels(min(read)) if read else ""


def _divergence(row: ModelRow) -> str:
    found = [output.kl for output in row.outputs if output.kind == Tokens.kind and output.kl is not None]
    return f"{max(found):.2g}" if found else ""


def overview_of(report: FolderReport) -> Overview:
    def row(model: InspectedFile) -> ModelRow:
        own = model.report
        serious = [finding.title for finding in own.findings if finding.severity != "note"]
        findings = "".join(serious[:1]) + f", and {len(serious) - 1} more" * (len(serious) > 1)
        sizes = model.reference_size_bytes, own.size_bytes
        return ModelRow(model.name, *sizes, own.int8_percent, own.speedup, own.outputs, model.timing, findings)

    misses = () if any(not gate.passed for gate in report.gates) else tuple(program_misses(report.program))
    rows = tuple(map(row, report.models))
    return Overview(report.path, rows, report.program, notes=report.notes, misses=misses, gates=report.gates)
