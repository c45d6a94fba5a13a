"""Turns a quantization-aware export into a float model that remembers the scales which training chose.

Such an export rounds weights and activations with Q and DQ pairs, in a form that onnxruntime runs largely in float.
Here its weights become the rounded values, and each pair on an activation becomes the Clip that it implies. This
is the one rewrite that changes the outputs: it leaves out the rounding of activations, which quantizing puts back.
"""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    behind,
    constant,
    input_at,
    is_constant,
    is_float,
    op_of,
    operand,
    producer,
    scalar,
    sole_reader,
)
from qtool.graph.shapes import infer_shapes
from qtool.numerics.ranges import QuantParams
from qtool.ops.patterns.constants import clamp_bounds
from qtool.ops.patterns.trained import mark_trained_params, mark_trained_weights
from qtool.passes.pattern import apply, at_each
from qtool.passes.simplify.constants import fold_constants

NAME = "trained-scales"
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_CODES = (ir.DataType.INT8, ir.DataType.UINT8)
_KEEP_SIGN = (
    "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Flatten", "Reshape", "Transpose",
    "Squeeze", "Unsqueeze", "Slice", "Split", "Identity", "Dropout",
)  # fmt: skip


def keep_trained_scales(model: ir.Model) -> bool:
    """Rewrite such an export, and return whether it was one. One that already reaches int8 kernels is left alone."""
    layers = {node: source for node in model.graph.all_nodes() if (source := _weight_source(node))}
    if all(_is_fusable(node, source) for node, source in layers.items()):
        return False
    for node in layers:
        mark_trained_weights(node)
    fold_constants(model, conversions_too=True)
    apply(_pairs_to_clips, model)
    infer_shapes(model, outputs_too=True)
    return True


def _weight_source(node: ir.Node) -> ir.Node | None:
    """Return the DQ that makes a layer's weight from 8-bit codes that are known ahead."""
    value = behind(input_at(node, 1), "Transpose", "Reshape", "Identity") if op_of(node) in _LAYERS else None
    if (source := producer(value, "DequantizeLinear")) is None or operand(source, 0).dtype not in _CODES:
        return None
    known = all(is_constant(given) for given in (_quantizer(source) or source).inputs if given is not None)
    return source if known and "block_size" not in source.attributes else None


def _quantizer(dequantize: ir.Node) -> ir.Node | None:
    """Return the Q before a DQ. PyTorch puts a Cast between the two, and a Clip if it trained on fewer codes."""
    return producer(behind(dequantize.inputs[0], "Cast", "Clip"), "QuantizeLinear")


def _is_fusable(layer: ir.Node, source: ir.Node) -> bool:
    if not is_constant(source.inputs[0]) or source.outputs[0] is not layer.inputs[1]:
        return False
    if (data := producer(layer.inputs[0], "DequantizeLinear")) is None:
        return op_of(layer) != "Conv"  # a product has a kernel for weights alone
    codes = operand(data, 0)
    if codes.dtype == ir.DataType.INT8 and len(codes.uses()) + len(data.outputs[0].uses()) > 2:
        return False  # signed codes with several readers
    last = sole_reader(layer.outputs[0], "Relu", "Clip") or layer
    return op_of(layer) != "Conv" or sole_reader(last.outputs[0], "QuantizeLinear") is not None


@at_each("DequantizeLinear")
def _pairs_to_clips(editor: Editor, node: ir.Node) -> None:
    if (quantize := _quantizer(node)) is None:
        return
    x, dtype = operand(quantize, 0), quantize.outputs[0].dtype
    scale, zero = _scale_and_zero(node)
    if dtype not in _CODES or not is_float(x) or (scale, zero) != _scale_and_zero(quantize) or zero is None:
        return
    if not scale or not 0 < scale < np.inf or not (codes := _codes_in_use(node, np.iinfo(dtype.numpy()))):
        return
    low, high = (_outward((code - zero) * scale) for code in codes)
    # Without negative values the codes can start at 0. Signed ones then end at 127, where no product can saturate.
    unsigned = low <= 0 and _is_never_negative(x)
    params = QuantParams(scale, 0 if unsigned else int(zero) - int(np.iinfo(dtype.numpy()).min))
    low = 0.0 if unsigned else low
    while (clamp := producer(x, "Relu", "Clip")) and len(x.uses()) == 1 and (bounds := clamp_bounds(clamp)):
        if bounds[0] > high or bounds[1] < low or x.is_graph_output():
            break
        x, low, high = operand(clamp, 0), max(low, bounds[0]), min(high, bounds[1])
    ends = [editor.constant(np.float32(end), f"{node.name}_bound") for end in (low, high)]
    clip = editor.node("Clip", [x, *ends], f"{node.name}_range")
    mark_trained_params(clip, params)
    editor.replace(node.outputs[0], clip.outputs[0])


def _scale_and_zero(node: ir.Node) -> tuple[float | None, float | None]:
    """Return the scale and the zero point. Each is None unless it is one constant for the whole tensor."""
    scale, zero = (_only_value(input_at(node, position)) for position in (1, 2))
    return scale, 0 if input_at(node, 2) is None else zero


def _only_value(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.flat[0]) if array is not None and array.size and (array == array.flat[0]).all() else None


def _codes_in_use(dequantize: ir.Node, limits: np.iinfo) -> tuple[float, float] | None:
    low, high, value = float(limits.min), float(limits.max), operand(dequantize, 0)
    while between := producer(value, "Cast", "Clip"):
        bounds = clamp_bounds(between) if op_of(between) == "Clip" else (low, high)
        if bounds is None or operand(between, 0).dtype != value.dtype:
            return None
        low, high, value = max(low, bounds[0]), min(high, bounds[1]), operand(between, 0)
    return low, high


def _outward(bound: float) -> float:
    """Round a bound away from zero to a float32, so that it clips no code."""
    rounded = np.float32(bound)
    return float(rounded if abs(float(rounded)) >= abs(bound) else np.nextafter(rounded, 2 * rounded))


def _is_never_negative(value: ir.Value | None) -> bool:
    value = behind(value, *_KEEP_SIGN)
    if joined := producer(value, "Concat"):
        return all(map(_is_never_negative, joined.inputs))
    least = scalar(input_at(clip, 1)) if (clip := producer(value, "Clip")) else None
    return producer(value, "Relu", "Sigmoid", "Softmax") is not None or (least is not None and least >= 0)
