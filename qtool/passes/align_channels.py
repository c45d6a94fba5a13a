"""Padding float convolutions to a whole number of channel blocks.

onnxruntime's fast float kernels work on blocks of channels. With a part-filled block it falls back to slower
kernels, and converts the layout there and back. The added channels meet zero weights, and so change nothing.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_constant, op_of, operand, producer, scalar, shape_of
from qtool.runtime.session import open_optimized

_MIN_CHANNELS = 8
# These treat each channel alone, and keep finite values finite.
CHANNEL_WISE = {
    "Relu", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh", "Gelu", "Add", "Mul", "MaxPool",
    "AveragePool", "GlobalAveragePool",
}  # fmt: skip


@dataclass
class _Strand:
    """Tensors whose channels correspond, with the convolutions that make, filter and read them."""

    channels: int
    values: dict[ir.Value, None] = field(default_factory=dict)
    makers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)
    exits: list[tuple[ir.Node, int]] = field(default_factory=list)
    closed: bool = True


@functools.cache
def channel_block() -> int:
    """The block of this CPU's kernels, read off how the runtime pads a convolution with one output channel."""
    weight = ir.val("w", const_value=ir.Tensor(np.ones((1, 1, 3, 3), np.float32), name="w"))
    x = ir.val("x", ir.DataType.FLOAT, [1, 1, 4, 4])
    conv = ir.node("Conv", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT)])
    graph = ir.Graph([x], conv.outputs, nodes=[conv], initializers=[weight], opset_imports={"": 13}, name="probe")
    optimized = open_optimized(ir.Model(graph, ir_version=8), threads=1)[1]
    return max((tensor.dims[0] for tensor in optimized.initializer if len(tensor.dims) == 4), default=1)


def align_channels(model: ir.Model) -> bool:
    """Takes a model with inferred shapes."""
    seen: set[ir.Value] = set()
    strands = []
    for node in model.graph.all_nodes():
        channels = _channels(node.outputs[0]) if _is_float_conv(node) else None
        if channels and channels >= _MIN_CHANNELS and channels % channel_block() and node.outputs[0] not in seen:
            strands.append(_follow(node.outputs[0], channels))
            seen.update(strands[-1].values)
    editor = Editor(model)
    for strand in strands:
        if strand.closed:
            _widen(editor, strand, -strand.channels % channel_block())
    return any(strand.closed for strand in strands)


def _channels(value: ir.Value | None) -> int | None:
    shape = shape_of(value) or ()
    return shape[1] if len(shape) == 4 else None


def _is_float_conv(node: ir.Node) -> bool:
    def is_fixed(value: ir.Value | None) -> bool:
        cast = producer(stored.inputs[0], "Cast") if (stored := producer(value, "Mul")) else None
        return value is None or is_constant(cast.inputs[0] if cast else value)

    return op_of(node) == "Conv" and all(map(is_fixed, node.inputs[1:])) and len(shape_of(node.inputs[1]) or ()) == 4


def _is_dense(node: ir.Node) -> bool:
    return _is_float_conv(node) and attribute(node, "group", 1) == 1


def _passes_channels(node: ir.Node, channels: int) -> list[ir.Value] | None:
    """The inputs whose channels become the output's, if the node treats each alone."""
    if _is_float_conv(node):
        return [operand(node, 0)] if attribute(node, "group", 1) == channels == _channels(node.outputs[0]) else None
    if op_of(node) not in CHANNEL_WISE or len(node.outputs) > 1:
        return None
    tensors = [value for value in node.inputs if value is not None and scalar(value) is None]
    return tensors if all(_channels(value) == channels and not is_constant(value) for value in tensors) else None


def _follow(start: ir.Value, channels: int) -> _Strand:
    strand, pending = _Strand(channels), [start]
    while pending:
        value = pending.pop()
        if value in strand.values:
            continue
        strand.values[value] = None
        source = value.producer()
        passed = _passes_channels(source, channels) if source else None
        if source and _is_float_conv(source) and (passed or _is_dense(source)):
            strand.makers.append(source)
        strand.closed &= not value.is_graph_output() and source is not None and bool(passed or _is_dense(source))
        pending += passed or ()
        for reader, position in value.uses():
            if _passes_channels(reader, channels):
                pending.append(reader.outputs[0])
            elif _is_dense(reader):
                strand.readers.append(reader)
            else:
                strand.exits.append((reader, position))
                # Cutting the added channels off again is only cheap after pooling.
                strand.closed &= (shape_of(value) or ())[2:] == (1, 1)
    return strand


def _widen(editor: Editor, strand: _Strand, extra: int) -> None:
    def pad(conv: ir.Node, position: int, *after: int) -> None:
        # The runtime folds the Pad as it loads the model, so the file does not grow by the zeros.
        if (value := input_at(conv, position)) is not None:
            widths = editor.integers(*[0] * len(after), *after)
            conv.replace_input_with(position, editor.at(conv).op("Pad", [value, widths], f"{value.name}_wide"))

    for conv in strand.makers:
        pad(conv, 1, extra, 0, 0, 0)
        pad(conv, 2, extra)
        if attribute(conv, "group", 1) > 1:
            conv.attributes["group"] = ir.AttrInt64("group", strand.channels + extra)
    for conv in strand.readers:
        pad(conv, 1, 0, extra, 0, 0)
    for reader, position in strand.exits:
        value = operand(reader, position)
        bounds = [editor.integers(number) for number in (0, strand.channels, 1)]
        reader.replace_input_with(position, editor.at(reader).op("Slice", [value, *bounds], f"{value.name}_narrow"))
    for value in strand.values:
        value.name = editor.values.claim(f"{value.name}_wide")
