"""Embedding tables, with one row for each token."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import attribute
from qtool.numerics.layouts import Layout
from qtool.ops.layer import LayerKind
from qtool.ops.spec import Movement, OpSpec

TABLE = "table"


class EmbeddingTable(LayerKind):
    name = TABLE
    needs_weights = False
    operators: ClassVar[Mapping[str, OpSpec]] = {"Gather": OpSpec(movement=Movement.SELECTS)}

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        return Layout(shape, (0, 1)) if len(shape) == 2 and attribute(node, "axis", 0) == 0 else None
