"""Finding the layers: the nodes whose row names weights that they really have."""

from __future__ import annotations

import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.graph.query import (
    attribute,
    input_at,
    is_constant,
    is_float,
    name_of,
    op_of,
    operand,
    other_operand,
    shape_of,
    sole_reader,
)
from qtool.numerics.layouts import layout_for
from qtool.plan.types import Layer, Weight

# Below this, the scales and the nodes that apply them take about as much room as 8 bits save.
MIN_STORED_WEIGHTS = 1024
_BIAS = 2


def find_layer(node: ir.Node, rule: Rule) -> Layer | None:
    weights = []
    for position in rule.weights:
        value = input_at(node, position)
        if value is None or value.const_value is None or not is_float(value):
            return None
        options = {"transposed": bool(attribute(node, "transB", 0)), "groups": attribute(node, "group", 1)}
        if not (layout := layout_for(rule.layout, tuple(value.const_value.shape.numpy()), **options)):
            return None
        weights.append(Weight(position, name_of(value), layout))
    if not weights:
        return None
    output = name_of(node.outputs[0]) if node.outputs else ""
    if rule.layout == "table":
        return Layer(tuple(weights), "", 0, output) if attribute(node, "axis", 0) == 0 else None
    if rule.layout not in ("conv", "matrix"):
        return Layer(tuple(weights), "", 0, output)
    x = operand(node, 0)
    if is_constant(x) or attribute(node, "transA", 0) or attribute(node, "alpha", 1) != 1:
        return None
    axis, channels = 1 if rule.layout == "conv" else -1, weights[0].layout.channels
    if op_of(node) == "MatMul":
        add = sole_reader(node.outputs[0], "Add")
        addend = other_operand(add, node.outputs[0]) if add else None
        if add and is_constant(addend) and shape_of(addend) == (channels,):
            bias = name_of(add), add.inputs.index(addend)
            return Layer(tuple(weights), name_of(x), axis, name_of(add.outputs[0]), bias)
        return Layer(tuple(weights), name_of(x), axis, output)
    if (given := input_at(node, _BIAS)) is None:
        return Layer(tuple(weights), name_of(x), axis, output, takes_bias=True)
    if is_constant(given) and shape_of(given) == (channels,) and attribute(node, "beta", 1) == 1:
        return Layer(tuple(weights), name_of(x), axis, output, (name_of(node), _BIAS))
    return None


def worth_storing(layer: Layer) -> bool:
    return all(w.layout.channels * w.layout.depth >= MIN_STORED_WEIGHTS and w.layout.depth > 6 for w in layer.weights)
