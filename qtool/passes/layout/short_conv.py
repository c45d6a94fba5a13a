"""Rewrites a 1-D convolution over a few positions as a MatMul.

onnxruntime convolves each item of a batch apart, so with few positions it does many tiny products. As a MatMul
the whole batch is one.
"""

import math

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant_at, input_at, name_of, shape_of, weight_shape
from qtool.passes.pattern import at_each

MAX_POSITIONS = 8


@at_each("Conv")
def rewrite(editor: Editor, conv: ir.Node) -> None:
    shape, kernel = shape_of(conv.inputs[0]) or (), weight_shape(conv.inputs[1])
    if len(shape) != 3 or len(kernel) != 3 or attribute(conv, "group", 1) != 1:
        return
    if attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID") or not (length := shape[2]):
        return
    (stride,), (dilation,) = attribute(conv, "strides", [1]), attribute(conv, "dilations", [1])
    before, after = attribute(conv, "pads", [0, 0])
    offsets = dilation * np.arange(kernel[2])
    starts = range(-before, length + after - int(offsets.max(initial=0)), max(stride, 1))
    if not 0 < len(starts) <= MAX_POSITIONS:
        return
    windows = np.add.outer(starts, offsets)
    taps = ((windows >= 0) & (windows < length)).any(axis=0)  # the others only ever see padding
    if not taps.any():
        return
    name, weight = name_of(conv), constant_at(conv, 1)[:, :, taps]
    x = editor.op("Transpose", conv.inputs[:1], f"{name}_positions", perm=[0, 2, 1])
    x = _gather_windows(editor, x, windows[:, taps], length, weight.shape[1], name)
    matrix = editor.constant(weight.transpose(2, 1, 0).reshape(-1, len(weight)), f"{name}_weight")
    y = product = editor.op("MatMul", [x, matrix], f"{name}_product")
    if (bias := input_at(conv, 2)) is not None:
        y = editor.op("Add", [y, bias], f"{name}_bias")
    editor.replace_node(conv, editor.op("Transpose", [y], f"{name}_channels", perm=[0, 2, 1]), product)


def _gather_windows(
    editor: Editor, x: ir.Value, windows: np.ndarray, length: int, channels: int, name: str
) -> ir.Value:
    """Turn [batch, length, channels] into [batch, window, tap * channels]."""
    before, after = max(-int(windows.min()), 0), max(int(windows.max()) + 1 - length, 0)
    if before or after:
        x = editor.op("Pad", [x, editor.integers(0, before, 0, 0, after, 0)], f"{name}_padded")
    windows, length = windows + before, length + before + after
    if not np.array_equal(windows.ravel(), np.arange(length)):
        # Gather copies one entry at a time, so make the entries as long as the windows allow.
        adjacent = np.all(np.diff(windows) == 1)
        run = math.gcd(length, windows.shape[1], *windows[:, 0].tolist()) if adjacent else 1
        if run > 1:
            x = editor.op("Reshape", [x, editor.integers(0, length // run, run * channels)], f"{name}_runs")
        x = editor.op("Gather", [x, editor.integers(*(windows[:, ::run].ravel() // run))], f"{name}_taps", axis=1)
    return editor.op("Reshape", [x, editor.integers(0, len(windows), windows.shape[1] * channels)], f"{name}_windows")
