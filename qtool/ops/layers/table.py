"""Embedding tables, with one row for each token. One with a matrix for each index is a stack."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import attribute
from qtool.numerics.layouts import Layout
from qtool.ops.layer import TABLE, Layer, LayerKind
from qtool.ops.layers.experts import Stack, as_stack
from qtool.ops.spec import Movement, OpSpec


class EmbeddingTable(LayerKind):
    name = TABLE
    needs_weights = False
    operators: ClassVar[Mapping[str, OpSpec]] = {"Gather": OpSpec(movement=Movement.SELECTS)}

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        if len(shape) > 2:
            return Stack().layout(node, shape)
        return Layout(shape, (0, 1)) if len(shape) == 2 and attribute(node, "axis", 0) == 0 else None

    def describe(self, node: ir.Node, spec: OpSpec, layer: Layer) -> Layer | None:
        return as_stack(layer) if len(layer.weights[0].layout.shape) > 2 else layer
