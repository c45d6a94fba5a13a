"""Rewrites convolutions with very narrow groups so that they reach a quick kernel.

onnxruntime runs them as one tiny matrix product for each group, which in int8 is up to ten times slower than in float.
"""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant_at, name_of, operand, weight_shape
from qtool.ops.patterns.trained import has_trained_weights
from qtool.passes.pattern import at_each

_MOST_REPEATS = 4  # more copies of the input take longer than the depthwise kernel saves
_ALIGNMENT = 4  # of the channels that the quick float depthwise kernel takes
_BLOCK, _NARROW = 16, (2, 4)


@at_each("Conv")
def rewrite(editor: Editor, conv: ir.Node) -> None:
    shape, groups = weight_shape(conv.inputs[1]), attribute(conv, "group", 1)
    if len(shape) != 4 or groups < 2 or shape[0] % groups or has_trained_weights(conv):
        return
    inputs, outputs = shape[1], shape[0] // groups
    has_window = shape[2] * shape[3] > 1  # without one, the float kernel is quicker than the copies are
    if inputs == 1 and has_window and 1 < outputs <= _MOST_REPEATS and shape[0] % _ALIGNMENT == 0:
        _repeat_channels(editor, conv, groups, outputs)
    elif inputs == outputs and inputs in _NARROW:  # with more outputs, the zeros would slow the float kernel down
        _merge_groups(editor, conv, groups, _BLOCK // inputs)


def _repeat_channels(editor: Editor, conv: ir.Node, channels: int, repeats: int) -> None:
    """Give each output channel a copy of its input channel, which makes the convolution a plain depthwise one."""
    order = editor.integers(*np.repeat(np.arange(channels), repeats))
    editor.set_input(conv, 0, editor.op("Gather", [operand(conv, 0), order], f"{name_of(conv)}_repeated", axis=1))
    editor.set_attributes(conv, group=channels * repeats)


def _merge_groups(editor: Editor, conv: ir.Node, groups: int, merged: int) -> None:
    """Join neighbouring groups until they fill a block of inputs. Each output has zeros for the others' inputs."""
    if groups % merged:
        return
    weight = constant_at(conv, 1)
    places = np.arange(len(weight)) // (len(weight) // groups) % merged
    wider = np.zeros((len(weight), merged, *weight.shape[1:]), weight.dtype)
    wider[np.arange(len(weight)), places] = weight
    editor.set_input(
        conv, 1, editor.constant(wider.reshape(len(weight), -1, *weight.shape[2:]), f"{name_of(conv)}_merged")
    )
    editor.set_attributes(conv, group=groups // merged)
