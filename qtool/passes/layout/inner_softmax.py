"""Writes a float Softmax over the channels of a feature map as its formula.

onnxruntime swaps that axis with the last one and back, element by element. The formula takes a quarter of the time.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from qtool.graph.edit import Editor, inherit_name
from qtool.graph.query import attribute, is_float, name_of, op_of, operand, producer, shape_of, sole_reader
from qtool.passes.exactness import must_be_exact
from qtool.passes.pattern import reduce_along

_LEAST_RUN = 64  # of elements after the axis; over shorter runs the reductions are the slower way


class _Softmax(NamedTuple):
    x: ir.Value
    axis: int
    y: ir.Value


def may_be_inner(node: ir.Node) -> bool:
    """Return whether the node may be a float Softmax over an inner axis, as far as can be told without shapes."""
    if op_of(node) != "Softmax" or must_be_exact(node) or (found := _as_it_runs(node)).axis in (-1, -2):
        return False
    return not (producer(found.x, "DequantizeLinear") and sole_reader(found.y, "QuantizeLinear"))


def spell_out_softmaxes(model: ir.Model) -> bool:
    """Rewrite the slow Softmaxes, and return whether there were any. The model's shapes must be inferred."""
    nodes = [node for node in model.graph.all_nodes() if may_be_inner(node) and _is_slow(_as_it_runs(node))]
    editor = Editor(model)
    for node in nodes:
        (x, axis, y), name = _as_it_runs(node), name_of(node)
        axes = editor.at(node).integers(axis)
        peak = reduce_along(editor, "ReduceMax", x, axis, f"{name}_peak")
        powers = editor.op("Exp", [editor.op("Sub", [x, peak], f"{name}_shifted")], f"{name}_powers")
        shares = editor.op("Div", [powers, editor.op("ReduceSum", [powers, axes], f"{name}_sum")], f"{name}_shares")
        editor.replace(y, shares)
        inherit_name(shares, name)
    return bool(nodes)


def _as_it_runs(node: ir.Node) -> _Softmax:
    """Return the Softmax as the runtime sees it, which takes out a Transpose before it and its inverse after it."""
    x, axis, y = operand(node, 0), attribute(node, "axis", -1), node.outputs[0]
    if (before := producer(x, "Transpose")) and (after := sole_reader(y, "Transpose")):
        there, back = attribute(before, "perm"), attribute(after, "perm")
        if there and back and [there[index] for index in back] == sorted(there):
            return _Softmax(operand(before, 0), there[axis], after.outputs[0])
    return _Softmax(x, axis, y)


def _is_slow(softmax: _Softmax) -> bool:
    if not is_float(softmax.x) or not (shape := shape_of(softmax.x)):
        return False
    after = shape[softmax.axis % len(shape) + 1 :]
    return len(after) > 1 and math.prod(_LEAST_RUN if size is None else size for size in after) >= _LEAST_RUN
