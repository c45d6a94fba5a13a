"""How large each tensor is on real feeds, and how many multiply-adds each node does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, name_of, shape_of

_CONVOLUTIONS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}  # operator: position of the weight
_PRODUCTS = {
    "MatMul", "FusedMatMul", "MatMulInteger", "QLinearMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul",
    "MatMulNBits", "Gemm", "FusedGemm", "QGemm",
}  # fmt: skip
_RECURRENT = {"LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"}
_ATTENTION = {"Attention", "QAttention"}


@dataclass(frozen=True)
class Sizes:
    """Shapes and elements per feed, as `trace_shapes` gives them. Without a trace, dynamic axes count as 1."""

    traced: Mapping[str, tuple[tuple[int, ...], float]] = field(default_factory=dict)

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


def multiply_adds(node: ir.Node, sizes: Sizes) -> float:
    """Multiply-adds per feed, for float and quantized operators alike."""
    if not node.outputs or not (first := sizes.shape(input_at(node, 0))):
        return 0.0
    read, written = sizes.elements(node.inputs[0]), sizes.elements(node.outputs[0])
    if node.op_type in _CONVOLUTIONS:
        return written * math.prod(sizes.shape(input_at(node, _CONVOLUTIONS[node.op_type]))[1:])
    if node.op_type == "ConvTranspose":
        return read * math.prod(sizes.shape(input_at(node, 1))[1:])
    if node.op_type in _PRODUCTS:
        return written * first[-2 if attribute(node, "transA", 0) and len(first) > 1 else -1]
    steps = read / max(first[-1], 1)
    if node.op_type in _RECURRENT:
        return steps * sum(math.prod(sizes.shape(input_at(node, index))) for index in (1, 2))
    if node.op_type in _ATTENTION and node.domain:
        return steps * math.prod(sizes.shape(input_at(node, 1)))
    return 0.0
