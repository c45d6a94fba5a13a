"""The cost model: what a node takes on a target, in float and in int8.

It does not read the clock, so that a search gives the same model everywhere.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from qtool.graph.query import attribute, op_of
from qtool.ops.layer import Layer
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.sizes import Sizes
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of
from qtool.ops.work import multiply_adds
from qtool.targets.target import Target


def node_costs(target: Target, node: ir.Node, layer: Layer | None, sizes: Sizes) -> tuple[float, float]:
    """In float and in int8, without the passes that convert between them."""
    runs, spec = sizes.runs(node), spec_of(node)
    written = max((sizes.elements(value) for value in node.outputs), default=0.0)
    read = sizes.elements(node.inputs[0]) if node.inputs else 0.0
    work = multiply_adds(node, sizes)
    if not work:
        is_view = spec.movement == Movement.RESHAPES or spec.reads_shape
        elements = written if spec.movement == Movement.SELECTS else max(read, written)
        in_float, in_int8 = (0.0, 0.0) if is_view else target.operators.get(op_of(node), target.other_operators)
        return runs * target.node + in_float * elements, runs * target.node + in_int8 * elements
    weights = runs * layer.size if layer else 0.0
    in_float, in_int8 = (
        work * each + weights * load for each, load in zip(target.multiply_add, target.weight, strict=True)
    )
    if layer and layer.kind == CONVOLUTION:
        in_float, in_int8 = _convolution(target, layer, work, written, weights)
    elif spec.integer_twin:
        in_int8 += (
            target.int8_lstm_step * written / max(attribute(node, "hidden_size", 1) * sizes.shape(node.inputs[0])[1], 1)
        )
    else:
        in_int8 += 0.05 * read + 0.15 * written  # summing the input's rows, and scaling the result
    return runs * target.node + in_float, runs * target.int8_layer + in_int8


def _convolution(target: Target, layer: Layer, work: float, written: float, weights: float) -> tuple[float, float]:
    layout = layer.weights[0].layout
    outputs, inputs = layout.shape[0] // layout.groups, layout.shape[1]
    positions = written / outputs  # counted once per group
    if not layout.paired:
        slower = 1.5 if layout.groups % 16 else 1.0
        return work * target.depthwise[0] + 0.1 * written, slower * work * target.depthwise[
            1
        ] + 10 * written / layout.groups
    in_float = work * target.multiply_add[0] * _padding(outputs, 8) + weights * target.weight[0] + 0.15 * written
    in_int8 = work * target.multiply_add[1] * _padding(outputs, 16) + weights * target.weight[1] + 0.1 * written
    unfolding = 0.3 * positions * layout.depth if layout.depth > inputs else 0.0
    if len(layout.shape) != 4:  # only 2-D convolutions have the blocked float kernel
        in_float += unfolding
    if layout.groups > 1 or inputs % 4 or outputs < 16 or outputs % 8:  # no symmetric kernel
        in_int8 += unfolding + 0.3 * written + 10 * positions
    return in_float, in_int8


def _padding(channels: int, block: int) -> float:
    return math.ceil(channels / block) * block / channels
