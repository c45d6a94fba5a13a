"""The cost model: what a node takes on a target, in float and in the format that is planned for it.

It does not read the clock, so that a search gives the same model everywhere.
"""

import math

import onnx_ir as ir

from qtool.graph.query import attribute, op_of
from qtool.ops.layer import Layer
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.experts import MIXTURE, STACK, experts_reached
from qtool.ops.layers.product import PRODUCT
from qtool.ops.layers.recurrent import RECURRENT
from qtool.ops.sizes import Sizes
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of
from qtool.ops.work import multiply_adds
from qtool.targets.kernels import BATCHED, LayerShape
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, STORED_PRICES, Target

_PASSES_OVER_SCORES, _PASSES_OVER_INPUTS, _NODES_PER_HEAD = 5, 7, 100  # the last counts a step of a Scan too


def node_costs(
    target: Target, node: ir.Node, layer: Layer | None, sizes: Sizes, format_name: str = INT8_PRICES
) -> tuple[float, float]:
    """Return the node's nanoseconds per feed in float and in that format, without conversions between the two."""
    op, spec, calls = op_of(node), spec_of(node), sizes.runs(node) * target.node
    if op in target.attention:
        return _attention_costs(target, node, sizes)
    if shape := layer_shape(node, layer, sizes):
        # Unlike a product, a float mixture packs the weights of the experts that it reaches on every run.
        packed = shape.calls * shape.inputs * shape.outputs if spec.layer == MIXTURE else 0.0
        in_float = target.layer_time(shape, FLOAT_PRICES) + target.passes.transpose * packed
        return in_float, target.layer_time(shape, format_name)
    if spec.movement == Movement.RESHAPES or spec.reads_shape:
        return calls, calls
    elements = max((sizes.elements(value) for value in node.outputs), default=0.0)
    if spec.movement != Movement.SELECTS and node.inputs:
        elements = max(elements, sizes.elements(node.inputs[0]))
    in_float, in_int8 = target.operators.get(op, target.other_operators)
    return calls + in_float * elements, calls + in_int8 * elements


def time_saved_by_storing(target: Target, node: ir.Node, layer: Layer | None, sizes: Sizes) -> float:
    """Return the nanoseconds that a float layer gains from weights in 8 bits, on a runtime that keeps them so."""
    if not (layer and layer.worth_storing and (shape := layer_shape(node, layer, sizes))):
        return 0.0
    return target.layer_time(shape, FLOAT_PRICES) - target.layer_time(shape, STORED_PRICES)


def _attention_costs(target: Target, node: ir.Node, sizes: Sizes) -> tuple[float, float]:
    """Return the float and int8 times. In int8 the products are quicker, but each head adds nodes and passes."""
    runs, work, heads = sizes.runs(node), multiply_adds(node, sizes), attribute(node, "num_heads", 1)
    products = target.attention[op_of(node)] * work
    scores = work * heads / (2 * max((sizes.shape(node.outputs[0]) or (1,))[-1], 1))
    passes = _PASSES_OVER_SCORES * scores + _PASSES_OVER_INPUTS * sum(map(sizes.elements, node.inputs[:3]))
    around = runs * heads * _NODES_PER_HEAD * target.node + passes * target.other_operators[0]
    return runs * target.node + products, products / target.int8_speedup + around


def layer_shape(node: ir.Node, layer: Layer | None, sizes: Sizes) -> LayerShape | None:
    """Return the sizes that price a node, or None if it does no multiply-adds."""
    if not (work := multiply_adds(node, sizes)):
        return None
    given = node.outputs[0]
    calls, read, written = sizes.runs(node), sizes.elements(node.inputs[0]), max(sizes.elements(given), 1.0)
    if layer and layer.kind == CONVOLUTION:
        layout = layer.weights[0].layout
        outputs, inputs, *window = layout.shape
        groups, taps = layout.groups, math.prod(window)
        rows = written / outputs
        return LayerShape(CONVOLUTION, rows, inputs, outputs // groups, read, calls, groups, taps, len(window) == 2)
    if layer and layer.kind == RECURRENT:
        directions, gates, _ = layer.weights[0].layout.shape
        inputs, rows = sum(weight.layout.depth for weight in layer.weights), work / layer.size
        steps = rows / max(sizes.shape(node.inputs[0])[1], 1)
        return LayerShape(RECURRENT, rows, inputs, gates, read, calls, directions, steps=steps)
    if layer and layer.kind == MIXTURE:  # each expert that a run reaches is a call of one product with all its weights
        experts, _, inputs = layer.weights[0].layout.shape
        rows = work * experts / layer.size
        calls *= experts_reached(rows / calls, experts)
        return LayerShape(PRODUCT, rows, inputs, layer.size // (experts * inputs), rows * inputs, calls)
    *leading, columns = sizes.shape(given) or (1,)
    columns, inputs = max(columns, 1), max(round(work / written), 1)
    if (layer is None or layer.kind == STACK) and len(leading) > 1 and len(sizes.shape(node.inputs[1])) > 2:
        matrices = max(math.prod(leading[:-1]), 1)
        return LayerShape(BATCHED, written / columns / matrices, inputs, columns, read, calls, matrices)
    return LayerShape(PRODUCT, written / columns, inputs, columns, read, calls)
