"""LSTM, GRU and RNN, with two weights of [direction, gate and unit, input]."""

import math
from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import input_at
from qtool.numerics.layouts import Layout
from qtool.ops.layer import LayerKind
from qtool.ops.sizes import Sizes
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec

RECURRENT = "recurrent"
INTEGER_LSTM = f"{RUNTIME_DOMAIN}.DynamicQuantizeLSTM"


class Recurrent(LayerKind):
    name = RECURRENT
    operators: ClassVar[Mapping[str, OpSpec]] = {
        "LSTM": OpSpec(layer=name, integer_op=INTEGER_LSTM),
        "GRU": OpSpec(layer=name),
        "RNN": OpSpec(layer=name),
        INTEGER_LSTM: OpSpec(layer=name),
    }

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        return Layout(shape, (0, 1, 2), channel_axes=2, paired=True) if len(shape) == 3 else None

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        steps = sizes.elements(node.inputs[0]) / max(sizes.shape(node.inputs[0])[-1], 1)
        return steps * sum(math.prod(sizes.shape(input_at(node, position))) for position in (1, 2))
