"""Removes nodes that change nothing."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, input_at, is_float, is_read, op_of, operand, scalar, shape_of
from qtool.passes.pattern import at_each
from qtool.passes.standard.default_inputs import reads_default

_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}


@at_each("Identity", "Concat", "Dropout", "Cast", *_NEUTRAL, exact=True)
def rewrite(editor: Editor, node: ir.Node) -> None:
    if (source := _unchanged_input(node)) and not reads_default(node):
        editor.bypass(node, source)


def _unchanged_input(node: ir.Node) -> ir.Value | None:
    op, first = op_of(node), input_at(node, 0)
    if first is None or any(map(is_read, node.outputs[1:])):
        return None
    if op == "Identity" or (op == "Concat" and len(node.inputs) == 1):
        return first
    if op == "Dropout" and (input_at(node, 2) is None or scalar(node.inputs[2]) == 0):
        return first
    if op == "Cast" and first.type is not None and first.dtype == attribute(node, "to"):
        return first
    if op in _NEUTRAL and is_float(node.outputs[0]):
        for index in (1, 0) if op in ("Add", "Mul") else (1,):
            kept, neutral = operand(node, 1 - index), operand(node, index)
            if _fits_within(neutral, kept) and (array := constant(neutral)) is not None:
                return kept if np.all(array == _NEUTRAL[op]) else None
    return None


def _fits_within(small: ir.Value, large: ir.Value) -> bool:
    """Return whether broadcasting `small` against `large` is sure to keep the shape of `large`."""
    inner, outer = shape_of(small), shape_of(large)
    if inner is None or outer is None or len(inner) > len(outer):
        return inner == ()
    return all(a in (1, b) for a, b in zip(inner[::-1], outer[::-1], strict=False))
