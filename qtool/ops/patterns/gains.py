"""Which nodes a positive gain per channel passes through, and which can apply one for free."""

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, op_of, operand, producer, rank_of, shape_of, sole_reader
from qtool.ops.table import spec_of


def carries_gains(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose gains come out of the node unchanged."""
    op, inputs = op_of(node), [value for value in node.inputs if value is not None]
    if spec_of(node).homogeneous and len(node.outputs) == 1:
        return inputs
    if op == "Resize" and (shape_of(inputs[0]) or (0, 0))[1:2] == (shape_of(node.outputs[0]) or (1, 1))[1:2] != (None,):
        return inputs[:1] if attribute(node, "extrapolation_value", 0) == 0 else []
    if op == "Add" and not any(map(is_constant, inputs)):
        return inputs
    gated = [value for value in inputs if not producer(value, "Sigmoid", "HardSigmoid")]
    return gated if op == "Mul" and len(gated) == 1 else []


def before_relu(value: ir.Value) -> ir.Value:
    """Return the input of the Relu that makes the value, if nothing else reads that; otherwise the value."""
    relu = producer(value, "Relu")
    return operand(relu, 0) if relu and sole_reader(operand(relu, 0)) else value


def normalization_of(value: ir.Value) -> ir.Node | None:
    """Return the value's producer if that ends with a constant gain on the last axis, as a normalization does."""
    node = value.producer()
    if node is None or value.index() or attribute(node, "axis", -1) != -1:
        return None
    parameters = [operand(node, position) for position in gain_positions(node)]
    vectors = all(is_constant(given) and rank_of(given) == 1 and shape_of(given) != (1,) for given in parameters)
    return node if parameters and vectors else None


def gain_positions(node: ir.Node) -> list[int]:
    """Return the inputs that scale a normalization's output. One that is spelled out ends with a Mul."""
    if op_of(node) == "Mul":
        return [position for position in (0, 1) if is_constant(node.inputs[position])][:1]
    return [position for position in spec_of(node).gain_inputs if input_at(node, position) is not None]
