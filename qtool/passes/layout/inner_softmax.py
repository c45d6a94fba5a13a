"""Writes a float Softmax over the channels of a feature map as its formula.

onnxruntime swaps that axis with the last one and back, element by element. The formula takes a quarter of the time.
"""

import math

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, is_float, op_of, operand, producer, shape_of, sole_reader
from qtool.passes.exactness import must_be_exact
from qtool.passes.pattern import at_each

_LEAST_RUN = 64  # of elements after the axis; over shorter runs the reductions are the slower way


def may_be_inner(node: ir.Node) -> bool:
    """Return whether the node may be a float Softmax over an inner axis, as far as can be told without shapes."""
    if op_of(node) != "Softmax" or must_be_exact(node):
        return False
    x, axis, y = _as_it_runs(node)
    return axis not in (-1, -2) and not (producer(x, "DequantizeLinear") and sole_reader(y, "QuantizeLinear"))


@at_each("Softmax")
def spell_out_softmaxes(editor: Editor, node: ir.Node) -> None:
    """Rewrite a Softmax if it is slow. The model's shapes must be inferred."""
    (x, axis, y), name = _as_it_runs(node), node.name
    if may_be_inner(node) and _is_slow(x, axis):
        axis %= len(shape_of(x) or ())  # onnxruntime 1.20 misreads a negative one for an empty tensor
        peak = editor.reduce("ReduceMax", x, axis, f"{name}_peak")
        powers = editor.op("Exp", [editor.op("Sub", [x, peak], f"{name}_shifted")], f"{name}_powers")
        shares = editor.op("Div", [powers, editor.reduce("ReduceSum", powers, axis, f"{name}_sum")], f"{name}_shares")
        editor.replace(y, shares, heir=shares)


def _as_it_runs(node: ir.Node) -> tuple[ir.Value, int, ir.Value]:
    """Return the input, axis and output once the runtime takes out a Transpose before it and its inverse after it."""
    x, axis, y = operand(node, 0), attribute(node, "axis", -1), node.outputs[0]
    if (before := producer(x, "Transpose")) and (after := sole_reader(y, "Transpose")):
        there, back = attribute(before, "perm"), attribute(after, "perm")
        if there and back and [there[index] for index in back] == sorted(there):
            return operand(before, 0), there[axis], after.outputs[0]
    return x, axis, y


def _is_slow(x: ir.Value, axis: int) -> bool:
    if not is_float(x) or not (shape := shape_of(x)):
        return False
    after = shape[axis % len(shape) + 1 :]
    return len(after) > 1 and math.prod(_LEAST_RUN if size is None else size for size in after) >= _LEAST_RUN
