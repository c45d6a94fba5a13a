"""Finding the layers: the nodes that really have the weights which their row of the rule table names."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from qtool.graph.query import input_at, is_float, name_of
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.table import spec_of


def find_layer(node: ir.Node, kind: str, positions: Sequence[int]) -> Layer | None:
    weights = []
    for position in positions:
        value = input_at(node, position)
        if value is None or value.const_value is None or not is_float(value):
            return None
        shape = tuple(value.const_value.shape.numpy())
        if not all(shape) or not (layout := LAYER_KINDS[kind].layout(node, shape)):
            return None
        weights.append(Weight(position, name_of(value), layout))
    if not weights:
        return None
    output = name_of(node.outputs[0]) if node.outputs else ""
    return LAYER_KINDS[kind].describe(node, spec_of(node), Layer(kind, tuple(weights), output))
