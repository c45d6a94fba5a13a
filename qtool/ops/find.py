"""Finding the layers: the nodes that really have the weights which their row of the rule table names."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qtool.graph.query import input_at, name_of, operand, producer, weight_shape
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.patterns.constants import clamp_bounds
from qtool.ops.patterns.trained import has_trained_weights
from qtool.ops.table import spec_of


def find_layer(node: ir.Node, kind: str, positions: Sequence[int], *, saturates: bool = True) -> Layer | None:
    """Return the node as a layer, or None. `saturates` is false for a CPU on which no pair of weights can overflow."""
    weights = []
    for position in positions:
        shape = weight_shape(input_at(node, position))
        if not shape or not all(shape) or not (layout := LAYER_KINDS[kind].layout(node, shape)):
            return None
        name = name_of(operand(node, position))
        weights.append(Weight(position, name, layout if saturates else replace(layout, paired=False)))
    if not weights:
        return None
    tied = len({spec_of(reader).layer for reader in operand(node, positions[0]).consumers()}) > 1
    output = name_of(node.outputs[0]) if node.outputs else ""
    layer = Layer(kind, tuple(weights), output, trained=has_trained_weights(node), tied=tied)
    if (clip := producer(input_at(node, 0), "Clip")) and (bounds := clamp_bounds(clip)):
        layer = replace(layer, input_limit=bounds[1])
    return LAYER_KINDS[kind].describe(node, spec_of(node), layer)
