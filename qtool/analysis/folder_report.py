"""What `inspect` finds for a folder, as plain data. Field names are its documented JSON keys."""

from dataclasses import asdict, dataclass
from typing import Any

from qtool.analysis.report import Gate, Report
from qtool.programs.criteria import ProgramResult, Timing


@dataclass(frozen=True)
class InspectedFile:
    """`name` is the path inside the folder, and `reference` that of its float model."""

    name: str
    reference: str
    reference_size_bytes: int
    report: Report
    timing: Timing | None


@dataclass(frozen=True)
class FolderReport:
    """`gates` has those of the program, and those of each model under its name."""

    path: str
    reference: str
    models: tuple[InspectedFile, ...]
    gates: tuple[Gate, ...]
    notes: tuple[str, ...]
    program: ProgramResult | None

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates) and (self.program is None or self.program.passed)

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = asdict(self) | {"kind": "folder", "passed": self.passed}
        for entry, model in zip(document["models"], self.models, strict=True):
            entry["report"] = model.report.to_dict()
        return document
