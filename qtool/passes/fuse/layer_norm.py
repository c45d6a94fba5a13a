"""Fuses the nodes of a layer normalization into one, which survives a DequantizeLinear and can absorb smoothing."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant_after, is_float, operand, producer, rank_of, shape_of
from qtool.passes.pattern import at_each, axes_of, undo, with_scalar

OPSET = 17


@at_each("Div")
def rewrite(editor: Editor, divide: ir.Node) -> None:
    if not (root := producer(divide.inputs[1], "Sqrt")):
        return
    x = _uncentred(divide.inputs[0])
    variance, epsilon = with_scalar(root.inputs[0], "Add") or (None, 0.0)
    if x is None or not is_float(x) or _uncentred(_base_of_square(_averaged(variance))) is not x:
        return
    scaled, gain = _then(divide.outputs[0], "Mul")
    result, shift = _then(scaled, "Add")
    width = next((a.size for a in (gain, shift) if a is not None), (shape_of(x) or (None,))[-1])
    if width is None or (shift is not None and shift.size != width):
        return
    inputs = [
        x,
        editor.constant(np.ones(width, np.float32) if gain is None else gain, f"{divide.name}_gain"),
        editor.constant(np.zeros(width, np.float32) if shift is None else shift, f"{divide.name}_shift"),
    ]
    editor.replace(result, editor.op("LayerNormalization", inputs, f"{divide.name}_norm", epsilon=epsilon))


def _averaged(value: ir.Value | None) -> ir.Value | None:
    """Return `x`, if the value is its mean over the last axis."""
    mean = producer(value, "ReduceMean")
    if mean is None or not attribute(mean, "keepdims", 1):
        return None
    return mean.inputs[0] if axes_of(mean) in ([-1], [(rank_of(mean.inputs[0]) or 0) - 1]) else None


def _uncentred(value: ir.Value | None) -> ir.Value | None:
    """Return `x`, if the value is `x - mean(x)`."""
    subtract = producer(value, "Sub")
    return subtract.inputs[0] if subtract and _averaged(subtract.inputs[1]) is subtract.inputs[0] else None


def _base_of_square(value: ir.Value | None) -> ir.Value | None:
    product = producer(value, "Mul")
    return operand(product, 0) if product and product.inputs[0] is product.inputs[1] else undo(value, "Pow", 2)


def _then(value: ir.Value, op: str) -> tuple[ir.Value, np.ndarray | None]:
    """Return the result and vector of `value op vector` if only that reads the value, or else the value and None."""
    found = constant_after(value, op)
    return (found[0].outputs[0], found[1]) if found and found[1].ndim == 1 and found[1].size != 1 else (value, None)
