"""Holds all that was measured on a model. The findings and the node table are drawn from it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.analysis.execution.estimates import float_and_int8_ns, prices_for
from qtool.analysis.execution.inspected import InspectedModel
from qtool.analysis.execution.runs import Kernel, OptimizedNode
from qtool.analysis.execution.work import Work, int8_percent
from qtool.analysis.fidelity.comparison import Comparison
from qtool.analysis.wording import percent
from qtool.decisions import Decision, stored_decisions
from qtool.graph.query import name_of
from qtool.ops.table import spec_of
from qtool.targets.target import Target


@dataclass(frozen=True)
class Inspection:
    """The measurements. `kernel_ms` has the profiler's times, and is empty unless there is a comparison."""

    inspected: InspectedModel
    work: Work
    quantized: bool
    decisions: Mapping[str, Decision]
    comparison: Comparison | None = None
    kernel_ms: Mapping[OptimizedNode, float] = field(default_factory=dict)

    @property
    def work_by_name(self) -> dict[str, float]:
        return {name_of(node): work for node, work in self.work.by_node.items()}

    @property
    def kernels_by_name(self) -> dict[str, Kernel]:
        return {name_of(node): kernel for node, kernel in self.inspected.execution.kernels.items()}

    @property
    def int8_percent(self) -> float:
        return int8_percent(self.work_by_name, self.kernels_by_name)

    @functools.cached_property
    def target(self) -> Target:
        stored = stored_decisions(self.inspected.model.metadata_props, self.inspected.path)
        return prices_for(stored.target if stored else None)

    @functools.cached_property
    def computing_ns(self) -> float:
        """Return the estimated time of all kernels but the conversions."""
        inspected = self.inspected
        return sum(
            float_and_int8_ns(self.target, kernel_node.origin, self.work.sizes)[kernel_node.kernel.int8]
            for kernel_node in inspected.execution.nodes
            if kernel_node.origin is not None
            and kernel_node.origin not in inspected.constants
            and not spec_of(kernel_node.origin).converts
        )

    def time_share(self, kernel_nodes: Iterable[OptimizedNode]) -> float | None:
        total = sum(self.kernel_ms.values())
        return sum(self.kernel_ms.get(kernel_node, 0.0) for kernel_node in set(kernel_nodes)) / total if total else None

    def weigh(self, nodes: list[ir.Node]) -> tuple[float, str]:
        """Return the nodes' share of the measured time, or else of the multiply-adds, and a phrase that states it."""
        optimized_of = self.inspected.execution.optimized_of
        if (share := self.time_share(optimized_of[node] for node in nodes if node in optimized_of)) is not None:
            return share, f" ({percent(share)} of the time)"
        share = self.work.share(nodes)
        return share, f" ({percent(share)} of the work)" if share else ""

    def float_by_choice(self, node: ir.Node) -> bool:
        decision = self.decisions.get(name_of(node))
        return decision is not None and not decision.int8


def names(nodes: Iterable[ir.Node | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name_of(node) for node in nodes if node is not None))
