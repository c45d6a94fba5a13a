"""Transposed convolutions, with weights of [input channel, output channel of the group, ...]."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import attribute, input_at
from qtool.numerics.layouts import Layout
from qtool.ops.layer import LayerKind
from qtool.ops.sizes import Sizes
from qtool.ops.spec import OpSpec


class TransposedConvolution(LayerKind):
    name = "transposed-conv"
    operators: ClassVar[Mapping[str, OpSpec]] = {"ConvTranspose": OpSpec(layer=name, has_bias_input=True)}

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        channels = (1, 0) if attribute(node, "group", 1) == 1 else (0, 1)
        return Layout(shape, (*channels, *range(2, len(shape)))) if len(shape) > 2 else None

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        return sizes.elements(node.inputs[0]) * math.prod(sizes.shape(input_at(node, spec.weight))[1:])


KIND = TransposedConvolution()
