"""How large each tensor is on real feeds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.graph.query import is_constant, name_of, shape_of


@dataclass(frozen=True)
class Sizes:
    """Shapes, and elements and runs per feed, from `trace_shapes`. Without a trace, dynamic axes count as 1."""

    traced: Mapping[str, tuple[tuple[int, ...], float, float]] = field(default_factory=dict)

    def shape(self, value: ir.Value | None) -> tuple[int, ...]:
        if value is not None and value.name in self.traced:
            return self.traced[name_of(value)][0]
        return tuple(1 if size is None else size for size in shape_of(value) or ())

    def elements(self, value: ir.Value | None) -> float:
        if value is None:
            return 0.0
        if value.name in self.traced:
            return self.traced[name_of(value)][1]
        return 0.0 if self.traced and not is_constant(value) else float(math.prod(self.shape(value)))

    def runs(self, node: ir.Node) -> float:
        """Return how often a node runs per feed: more than once in a loop, less in a branch."""
        counts = (self.traced[name_of(value)][2] for value in node.outputs if value.name in self.traced)
        return next(counts, 0.0 if self.traced else 1.0)
