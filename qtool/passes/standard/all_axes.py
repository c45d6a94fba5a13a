"""Rewrites a Pad or Resize that has `axes` as one over all axes.

onnxruntime overlooks `axes` when it moves such a node into the channels-last layout of int8 convolutions.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, input_at, operand, rank_of, shape_of

_WIDTHS, _FILL, _AXES = 1, 2, 3
_REGION, _SCALES, _SIZES = 1, 2, 3


def complete_pad(editor: Editor, node: ir.Node) -> None:
    given, rank = input_at(node, _AXES), rank_of(node.inputs[0])
    if given is None or not rank:
        return
    none, name = np.zeros((2, rank), np.int64), f"{node.name}_all_axes"
    if (axes := constant(given)) is not None:
        _complete(editor, node, _WIDTHS, axes.tolist(), none)
    else:
        table = editor.constant(np.arange(2 * rank, dtype=np.int64).reshape(2, rank), name)
        places = editor.op("Reshape", [editor.op("Gather", [table, given], name, axis=1), editor.integers(-1)], name)
        inputs = [editor.constant(none.ravel(), name), places, operand(node, _WIDTHS)]
        editor.set_input(node, _WIDTHS, editor.op("ScatterElements", inputs, name))
    editor.set_input(node, _AXES, None)
    node.resize_inputs(_FILL if node.inputs[_FILL] is None else _AXES)


def complete_resize(editor: Editor, node: ir.Node) -> None:
    axes, shape = attribute(node, "axes"), shape_of(node.inputs[0])
    if axes is None or not shape or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return
    ones = np.ones(len(shape), np.float32)
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        _complete(editor, node, _REGION, axes, np.stack([0 * ones, ones]))
    if input_at(node, _SIZES) is None:
        _complete(editor, node, _SCALES, axes, ones)
    elif None not in shape:
        _complete(editor, node, _SIZES, axes, np.array(shape, np.int64))
    else:
        sizes = editor.op("Shape", node.inputs[:1], f"{node.name}_shape")
        inputs = [sizes, editor.integers(*axes), operand(node, _SIZES)]
        editor.set_input(node, _SIZES, editor.op("ScatterElements", inputs, f"{node.name}_sizes"))
    editor.set_attributes(node, axes=None)


def _complete(editor: Editor, node: ir.Node, position: int, axes: Sequence[int], neutral: np.ndarray) -> None:
    """Extend an input to all axes, with `neutral` for the others. That is [axis], or [2, axis] for starts and ends."""
    given, name = operand(node, position), f"{node.name}_all_axes"
    places = np.arange(neutral.size).reshape(neutral.shape)[..., list(axes)].ravel()
    whole = neutral.astype(given.dtype.numpy() if given.dtype else neutral.dtype).ravel()
    if (known := constant(given)) is not None:
        whole[places] = known
        editor.set_input(node, position, editor.constant(whole, name))
    else:
        inputs = [editor.constant(whole, name), editor.integers(*places), given]
        editor.set_input(node, position, editor.op("ScatterElements", inputs, name))
