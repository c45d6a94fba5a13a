"""What the checks have to go on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.analysis.kernels import Step
from qtool.analysis.report import Comparison
from qtool.analysis.subject import Subject, Work
from qtool.analysis.wording import percent
from qtool.decisions import Decision
from qtool.graph.query import name_of


@dataclass(frozen=True)
class Evidence:
    """`step_ms` is the profiler's time for each step, and is empty unless there is a comparison."""

    subject: Subject
    work: Work
    quantized: bool
    decisions: Mapping[str, Decision]
    comparison: Comparison | None = None
    step_ms: Mapping[Step, float] = field(default_factory=dict)

    def time_share(self, steps: Iterable[Step]) -> float | None:
        total = sum(self.step_ms.values())
        return sum(self.step_ms.get(step, 0.0) for step in set(steps)) / total if total else None

    def weigh(self, nodes: list[ir.Node]) -> tuple[float, str]:
        """The nodes' share of the time where it was measured, or else of the multiply-adds; also in words."""
        step_of = self.subject.execution.step_of
        if (share := self.time_share(step_of[node] for node in nodes if node in step_of)) is not None:
            return share, f" ({percent(share)} of the time)"
        share = self.work.share(nodes)
        return share, f" ({percent(share)} of the work)" if share else ""

    def float_by_choice(self, node: ir.Node) -> bool:
        decision = self.decisions.get(name_of(node))
        return decision is not None and not decision.int8


def names(nodes: Iterable[ir.Node | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name_of(node) for node in nodes if node is not None))
