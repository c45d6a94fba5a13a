"""Describes what onnxruntime runs for a model, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from qtool.ops.kernels import KernelSpec, kernel_spec


@dataclass(frozen=True)
class Kernel:
    """An operator of the optimized graph, and whether it works on 8-bit numbers.

    A node that was fused has the kernel that took it in. `op` is "folded" for a node computed once, at load, and
    "removed" for one that the runtime found it can do without.
    """

    op: str
    int8: bool

    @property
    def runs(self) -> bool:
        return self.op not in (FOLDED.op, REMOVED.op)


FOLDED = Kernel("folded", False)
REMOVED = Kernel("removed", False)


@dataclass(frozen=True, eq=False)
class OptimizedNode:
    """A node of the optimized graph, and the model's node that it chiefly stands for.

    `dequantized_weight` is the shape of the stored integers that it turns into floats on every run, if it does.
    """

    node: onnx.NodeProto
    kernel: Kernel
    origin: ir.Node | None
    writes_codes: bool
    dequantized_weight: tuple[int, ...] = ()

    @property
    def spec(self) -> KernelSpec:
        return kernel_spec(self.kernel.op)


@dataclass(frozen=True)
class Execution:
    """All that the runtime does for a model.

    `optimized_of` lacks the nodes that were folded or removed. `constants` are the nodes that depend on no input.
    """

    nodes: list[OptimizedNode]
    optimized_of: Mapping[ir.Node, OptimizedNode]
    kernels: Mapping[ir.Node, Kernel]
    constants: set[ir.Node]

    def is_fixed(self, value: ir.Value | None) -> bool:
        """Return whether the value is a weight, or is computed from weights alone."""
        return value is not None and (value.const_value is not None or value.producer() in self.constants)

    def int8_percent(self, work: Mapping[ir.Node, float]) -> float:
        """Return the percentage of these multiply-adds that int8 kernels do."""
        in_int8 = sum(amount for node, amount in work.items() if self.kernels[node].int8)
        return 100 * (in_int8 / (sum(work.values()) or 1))
