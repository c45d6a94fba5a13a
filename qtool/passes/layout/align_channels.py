"""Pads float convolutions to a whole number of channel blocks.

onnxruntime's fast float kernels work on blocks of channels. With a part-filled block it falls back to slower
kernels, and converts the layout there and back. The added channels meet zero weights, and so change nothing.
"""

import functools
import math

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_constant, op_of, operand, producer, rank_of, scalar, shape_of
from qtool.ops.channels import ChannelGroup, follow_channels
from qtool.ops.patterns.constants import before_scaling
from qtool.ops.table import spec_of

_MIN_CHANNELS = 8


def align_channels(editor: Editor, block: int) -> None:
    """Pad to the target CPU's `block`. The model's shapes must be inferred."""
    seen: set[ir.Value] = set()
    groups = []
    for node in editor.model.graph.all_nodes():
        channels = _channels(node.outputs[0]) if _is_float_conv(node) else None
        if channels and channels >= _MIN_CHANNELS and channels % block and node.outputs[0] not in seen:
            group = follow_channels(node.outputs[0], functools.partial(_passes_channels, channels=channels))
            seen.update(group.values)
            if _can_widen(group):
                groups.append((group, [reader for reader, _ in group.ends if _is_dense(reader)], channels))
    for group, readers, channels in groups:
        _widen(editor, group, readers, channels, -channels % block)


def _channels(value: ir.Value | None) -> int | None:
    shape = shape_of(value) or ()
    return shape[1] if len(shape) == 4 else None


def _is_float_conv(node: ir.Node) -> bool:
    fixed = all(value is None or is_constant(before_scaling(value) or value) for value in node.inputs[1:])
    return op_of(node) == "Conv" and fixed and rank_of(node.inputs[1]) == 4


def _is_dense(node: ir.Node) -> bool:
    return _is_float_conv(node) and attribute(node, "group", 1) == 1


def _passes_channels(node: ir.Node, channels: int) -> list[ir.Value]:
    """Return the inputs whose channels become the output's, if the node treats each channel alone."""
    if _is_float_conv(node):
        return [operand(node, 0)] if attribute(node, "group", 1) == channels == _channels(node.outputs[0]) else []
    if not spec_of(node).channel_wise or len(node.outputs) > 1:
        return []
    tensors = [value for value in node.inputs if value is not None and scalar(value) is None]
    return tensors if all(_channels(value) == channels and not is_constant(value) for value in tensors) else []


def _can_widen(group: ChannelGroup) -> bool:
    made = all((source := value.producer()) is not None and _is_dense(source) for value in group.origins)
    read = all(_is_dense(node) or _is_pooled(operand(node, position)) for node, position in group.ends)
    return made and read and not group.leaves_graph


def _is_pooled(value: ir.Value) -> bool:
    """Return whether pooling left at most a quarter of the map. Only then is it cheap to cut added channels off."""
    pool = producer(value, "MaxPool", "AveragePool")
    return (shape_of(value) or ())[2:] == (1, 1) or (
        pool is not None and math.prod(attribute(pool, "strides", [1])) >= 4
    )


def _widen(editor: Editor, group: ChannelGroup, readers: list[ir.Node], channels: int, extra: int) -> None:
    def pad(conv: ir.Node, position: int, *after: int) -> None:
        # The runtime folds the Pad as it loads the model, so the file does not grow by the zeros.
        if (value := input_at(conv, position)) is not None:
            widths = editor.integers(*[0] * len(after), *after)
            conv.replace_input_with(position, editor.at(conv).op("Pad", [value, widths], f"{value.name}_wide"))

    for conv in [source for value in group.values if (source := value.producer()) and op_of(source) == "Conv"]:
        pad(conv, 1, extra, 0, 0, 0)
        pad(conv, 2, extra)
        if attribute(conv, "group", 1) > 1:
            editor.set_attributes(conv, group=channels + extra)
    for conv in readers:
        pad(conv, 1, 0, extra, 0, 0)
    for reader, position in (end for end in group.ends if end[0] not in readers):
        value = operand(reader, position)
        bounds = [editor.integers(number) for number in (0, channels, 1)]
        reader.replace_input_with(position, editor.at(reader).op("Slice", [value, *bounds], f"{value.name}_narrow"))
    for value in group.values:
        value.name = editor.values.claim(f"{value.name}_wide")
