"""Holds all that was measured on a model. The findings and the node table are drawn from it."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.analysis.execution.estimates import Estimates
from qtool.analysis.execution.inspected import InspectedModel
from qtool.analysis.execution.runs import Execution, OptimizedNode
from qtool.analysis.execution.work import Work
from qtool.analysis.fidelity.comparison import Comparison
from qtool.analysis.wording import percent
from qtool.decisions import Decisions
from qtool.graph.query import name_of
from qtool.rewrite.emulation import is_foreign
from qtool.targets.target import Target


@dataclass(frozen=True)
class Inspection:
    """The measurements. `kernel_ms` has the profiler's times, and is empty unless there is a comparison."""

    inspected: InspectedModel
    work: Work
    quantized: bool
    decisions: Decisions
    comparison: Comparison | None = None
    kernel_ms: Mapping[OptimizedNode, float] = field(default_factory=dict)
    target: Target | None = None  # the one that the user asked about

    @property
    def execution(self) -> Execution:
        return self.inspected.execution

    @property
    def is_foreign(self) -> bool:
        return is_foreign(self.decisions.codes)

    @functools.cached_property
    def estimates(self) -> Estimates:
        return Estimates(self.inspected, self.work.sizes, self.decisions.target)

    def time_share(self, kernel_nodes: Iterable[OptimizedNode]) -> float | None:
        total = sum(self.kernel_ms.values())
        return sum(self.kernel_ms.get(kernel_node, 0.0) for kernel_node in set(kernel_nodes)) / total if total else None

    def weigh(self, nodes: list[ir.Node]) -> tuple[float, str]:
        """Return the nodes' share of the measured time, or else of the multiply-adds, and a phrase that states it."""
        optimized_of = self.execution.optimized_of
        if (share := self.time_share(optimized_of[node] for node in nodes if node in optimized_of)) is not None:
            return share, f" ({percent(share)} of the time)"
        share = self.work.share(nodes)
        return share, f" ({percent(share)} of the work)" if share else ""

    def float_by_choice(self, node: ir.Node) -> bool:
        decision = self.decisions.nodes.get(name_of(node))
        return decision is not None and not decision.int8


def names(nodes: Iterable[ir.Node | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name_of(node) for node in nodes if node is not None))
