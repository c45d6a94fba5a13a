"""Keeps empty tensors away from the kernels that cannot take them.

On an empty batch, MultiHeadAttention ends the process up to onnxruntime 1.28. In older releases QLinearSoftmax gives
no output for one, and overflows over an axis of length 1.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant,
    constant_at,
    input_at,
    name_of,
    op_of,
    operand,
    producer,
    rank_of,
    shape_of,
    sole_reader,
)
from qtool.numerics.ranges import QuantParams
from qtool.ops.spec import RUNTIME_DOMAIN

_QUERY, _KEYS, _VALUES, _BIAS, _KEY_MASK, _SCORE_BIAS, _PAST_KEYS, _PAST_VALUES = range(8)
_WITH_HEADS = 4  # the rank of [batch, head, position, channel]


def _may_be_empty(value: ir.Value | None) -> bool:
    return (shape := shape_of(value)) is None or not all(shape)


def guard_attention(editor: Editor, node: ir.Node) -> None:
    """Move a MultiHeadAttention into an If, whose other branch gives the results for empty inputs."""
    if op_of(node) != f"{RUNTIME_DOMAIN}.MultiHeadAttention" or not _has_plain_inputs(node):
        return
    watched = [operand(node, index) for index in ((_QUERY,) if input_at(node, _PAST_KEYS) else (_QUERY, _KEYS))]
    if not any(map(_may_be_empty, watched)) or _fails_before(node):
        return
    name, op = name_of(node), editor.at(node).builder(f"{node.name}_guard")
    sizes = [op("Size", value) for value in watched]
    filled = op("Cast", op("Mul", *sizes) if len(sizes) > 1 else sizes[0], to=ir.DataType.BOOL)
    outputs = [value for value in node.outputs if value.name]
    otherwise = _branch(editor, node, lambda: _without_attending(editor, node))
    choice = editor.node("If", [filled], f"{name}_guard", len(outputs), else_branch=otherwise)
    for old, new in zip(outputs, choice.outputs, strict=True):
        editor.take_over(old, new)
        old.name, old.type, old.shape = editor.values.claim(f"{new.name}_filled"), new.type, None
    assert node.graph is not None
    node.graph.remove(node)
    editor.set_attributes(choice, then_branch=ir.Graph([], outputs, nodes=[node], name=f"{name}_filled"))


def _has_plain_inputs(node: ir.Node) -> bool:
    """Return whether it has a form that rewrites write. With another, the float model has the same kernel."""
    apart = input_at(node, _VALUES) is not None and input_at(node, _BIAS) is None
    return apart and len(node.inputs) <= _PAST_VALUES + 1 and len(node.outputs) in (1, 3)


def _fails_before(node: ir.Node) -> bool:
    """Return whether an empty batch gets an error from the Reshape of the queries, and nothing else can do harm.

    With a mask or a cache, the kernel takes any other empty input. A decoder's step is short, and an If would show.
    """
    reshape = producer(node.inputs[_QUERY], "Reshape")
    target = constant(reshape.inputs[1]) if reshape else None
    return target is not None and target[0] == 0 and -1 in target and any(node.inputs[_KEY_MASK:])


def _branch(editor: Editor, beside: ir.Node, build: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
    """Return a graph of the nodes that `build` adds, and leave the editor at `beside`."""
    graph = ir.Graph([], [], nodes=[end := ir.node("Identity", [None])], name=f"{beside.name}_empty")
    end.meta.update(beside.meta)
    editor.at(end)
    graph.outputs.extend(build())
    graph.remove(end)
    for value in graph.outputs:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    editor.at(beside)
    return graph


def _without_attending(editor: Editor, node: ir.Node) -> list[ir.Value]:
    """Return the outputs for no queries, when the result is empty, or for no keys, when it is a sum of nothing."""
    op, integers = editor.builder(f"{node.name}_empty"), editor.integers
    keys, values = operand(node, _KEYS), operand(node, _VALUES)
    if split := rank_of(values) == _WITH_HEADS:
        total = op("Reshape", op("ReduceSum", values, integers(0, 2), keepdims=0), integers(-1))
    else:
        total = op("ReduceSum", values, integers(0, 1), keepdims=0)
    # Written so, the result has the shape that onnxruntime infers for the kernel's, which later fusions go by.
    results = [op("Mul", op("Slice", operand(node, _QUERY), integers(0), integers(1), integers(2)), total)]
    for present, new, position in zip(node.outputs[1:], (keys, values), (_PAST_KEYS, _PAST_VALUES), strict=False):
        if not present.name:
            continue
        if not split:
            heads = integers(attribute(node, "num_heads"))
            size = op("Div", op("Gather", op("Shape", new), integers(2)), heads)
            new = op(
                "Transpose", op("Reshape", new, op("Concat", integers(0, 0), heads, size, axis=0)), perm=[0, 2, 1, 3]
            )
        results.append(op("Concat", *filter(None, [input_at(node, position), new]), axis=2))
    return results


def guard_softmax(editor: Editor, node: ir.Node) -> None:
    """Pad the codes before a Softmax between a DQ and a Q to a length of 1 on each empty axis, and cut that off again.

    An If would hide that the result is in 8 bits.
    """
    if op_of(node) != "Softmax" or not _may_be_empty(node.outputs[0]):
        return
    before, after = producer(node.inputs[0], "DequantizeLinear"), sole_reader(node.outputs[0], "QuantizeLinear")
    if before is None or after is None:
        return
    op = editor.at(node).builder(f"{node.name}_guard")
    shape = op("Shape", codes := operand(before, 0))
    zeros = op("Sub", shape, shape)
    widths = op("Concat", zeros, op("Cast", op("Equal", shape, zeros), to=ir.DataType.INT64), axis=0)
    editor.set_input(node, 0, op("DequantizeLinear", op("Pad", codes, widths), *filter(None, before.inputs[1:])))
    padded, readers = after.outputs[0], list(after.outputs[0].uses())
    cut = editor.after(after).op("Slice", [padded, zeros, shape], f"{padded.name}_cut")
    axis = attribute(node, "axis", -1)
    if (known := shape_of(node.outputs[0])) is None or known[axis] in (None, 1):
        cut = _with_sole_share(editor, cut, after, op("Gather", shape, editor.constant(np.int64(axis), "axis")))
    for reader, index in readers:
        reader.replace_input_with(index, cut)


def _with_sole_share(editor: Editor, codes: ir.Value, quantize: ir.Node, length: ir.Value) -> ir.Value:
    """Raise a Softmax's codes to that of 1, if its axis has a length of 1."""
    scale, zero_point = constant_at(quantize, 1), constant_at(quantize, 2)
    params = QuantParams(scale.item(), zero_point.item(), zero_point.dtype.type)
    op = editor.builder(name_of(codes))
    floors = editor.constant(params.encode(np.array([0, 1], np.float32)), "floors")
    single = op("Cast", op("Equal", length, editor.constant(np.int64(1), "one")), to=ir.DataType.INT64)
    return op("Clip", codes, op("Gather", floors, single))
