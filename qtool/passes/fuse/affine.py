"""Folds BatchNormalization, and Adds and Muls of constants, into the weights of the layer before them."""

import functools

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant_after,
    constant_at,
    input_at,
    is_constant,
    op_of,
    operand,
    sole_reader,
    weight_shape,
)
from qtool.passes.pattern import at_each

Affine = tuple[np.ndarray, np.ndarray]  # a gain and a shift per output channel


def _fold(editor: Editor, layer: ir.Node, *, scalars: bool) -> None:
    """Fold what follows the layer. A scalar Add or Mul has a rule of its own, so it is folded only with `scalars`."""
    axis, weight, bias = _output_axis(layer), operand(layer, 1), input_at(layer, 2)
    if axis is None or not (shape := weight_shape(weight)):
        return
    if bias is not None and len(weight_shape(bias)) != 1:
        return
    gain, shift = np.ones(shape[axis]), np.zeros(shape[axis])
    last = layer.outputs[0]
    while (reader := sole_reader(last)) and (step := _as_affine(reader, last, len(shape), shape[axis], scalars)):
        gain, shift, last = gain * step[0], shift * step[0] + step[1], reader.outputs[0]
    # Scaling a shared weight would store it twice.
    if last is layer.outputs[0] or (len(weight.uses()) > 1 and np.any(gain != 1)):
        return
    total = shift if bias is None else shift + gain * constant_at(layer, 2)
    editor.set_input(layer, 2, editor.constant(total.astype(np.float32), f"{layer.name}_bias"))
    if np.any(gain != 1):
        along = gain.astype(np.float32).reshape([-1 if i == axis else 1 for i in range(len(shape))])
        editor.set_input(layer, 1, editor.constant(constant_at(layer, 1) * along, f"{weight.name}_folded"))
    editor.replace(last, layer.outputs[0])


_at_each_layer = at_each("Conv", "ConvTranspose", "Gemm")
rewrite, rewrite_with_scalars = (_at_each_layer(functools.partial(_fold, scalars=scalars)) for scalars in (False, True))


def _output_axis(layer: ir.Node) -> int | None:
    op = layer.op_type
    if op == "Gemm" and attribute(layer, "alpha", 1.0) == attribute(layer, "beta", 1.0) == 1:
        return 0 if attribute(layer, "transB", 0) else 1
    if op == "ConvTranspose" and attribute(layer, "group", 1) == 1:
        return 1
    return 0 if op == "Conv" else None


def _as_affine(node: ir.Node, x: ir.Value, rank: int, channels: int, scalars: bool) -> Affine | None:
    if op_of(node) == "BatchNormalization":
        if len(node.outputs) > 1 or node.inputs[0] is not x or not all(map(is_constant, node.inputs[1:])):
            return None
        scale, offset, mean, variance = (constant_at(node, index).astype(np.float64) for index in range(1, 5))
        gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return (gain, offset - mean * gain) if gain.shape == (channels,) else None
    if not (applied := constant_after(x, "Add") or constant_after(x, "Mul")) or (array := applied[1]).ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    per_channel = array.size == shape[1] == channels
    if not (per_channel or (scalars and array.size == 1)) or not np.all(np.abs(array) < 1e30):
        return None
    values = np.broadcast_to(array.ravel(), channels).astype(np.float64)
    return (np.ones(channels), values) if node.op_type == "Add" else (values, np.zeros(channels))
