"""Splits onnxruntime's Attention into a MatMul, which can be quantized, and a MultiHeadAttention."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, input_at, is_read, name_of, rank_of, weight_shape
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import at_each

_WEIGHT, _BIAS, _MASK, _PAST, _SCORE_BIAS = range(1, 6)
_KEPT = ("num_heads", "scale", "mask_filter_value", "unidirectional")
_UNMATCHED = ("do_rotary", "past_present_share_buffer")


@at_each(f"{RUNTIME_DOMAIN}.Attention")
def rewrite(editor: Editor, node: ir.Node) -> None:
    shape, mask = weight_shape(input_at(node, _WEIGHT)), input_at(node, _MASK)
    if len(shape) != 2 or (rank_of(mask) or 0) > 3 or any(attribute(node, name, 0) for name in _UNMATCHED):
        return
    name = name_of(node)
    projected = product = editor.op("MatMul", node.inputs[:2], f"{name}_product")
    if (bias := input_at(node, _BIAS)) is not None:
        projected = editor.op("Add", [product, bias], f"{name}_bias")
    widths = attribute(node, "qkv_hidden_sizes") or [shape[1] // 3] * 3
    parts = editor.node("Split", [projected, editor.integers(*widths)], f"{name}_parts", 3, axis=2).outputs
    inputs = [*parts, None, _key_mask(editor, node), input_at(node, _SCORE_BIAS)]
    if (past := input_at(node, _PAST)) is not None:  # the keys and the values, stacked
        inputs += [editor.op("Gather", [past, editor.constant(np.int64(i), "half")], f"{name}_past") for i in (0, 1)]
    while inputs[-1] is None:
        inputs.pop()
    present = next(filter(is_read, node.outputs[1:]), None)
    kept = {key: found for key, found in node.attributes.items() if key in _KEPT}
    count = 1 if past is None and present is None else 3
    mixed, *cache = editor.node(f"{RUNTIME_DOMAIN}.MultiHeadAttention", inputs, f"{name}_heads", count, **kept).outputs
    if present is not None:
        halves = [editor.op("Unsqueeze", [half, editor.integers(0)], f"{name}_present") for half in cache]
        editor.replace(present, editor.op("Concat", halves, f"{name}_present", axis=0))
    editor.replace_node(node, mixed, product)


def _key_mask(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Return the mask as MultiHeadAttention takes it. A 1-D mask holds each row's end, and may then hold its start."""
    mask, name = input_at(node, _MASK), f"{node.name}_mask"
    source = None if mask is None else mask.producer()
    counted = rank_of(mask) == 1 and source is not None and source.op_type in ("EmbedLayerNormalization", "ReduceSum")
    if mask is None or rank_of(mask) not in (1, 2) or counted:
        return mask
    op = editor.builder(name, numbered=True)

    def size(value: ir.Value | None, axis: int) -> ir.Value:
        return op("Gather", op("Shape", value), editor.constant(np.int64(axis), "axis"))

    length = size(node.inputs[0], 1)
    if (past := input_at(node, _PAST)) is not None:
        length = op("Add", length, size(past, 3))
    rows = op("Unsqueeze", size(node.inputs[0], 0), editor.integers(0))
    if rank_of(mask) == 2:  # Attention broadcasts a mask of one column
        return op("Expand", mask, op("Concat", rows, op("Unsqueeze", length, editor.integers(0)), axis=0))
    places = op("Range", editor.constant(np.int64(0), "zero"), length, editor.constant(np.int64(1), "one"))
    # Zeros follow, to be the starts if there are none.
    bounds = op("Pad", op("Cast", mask, to=ir.DataType.INT64), op("Concat", editor.integers(0), rows, axis=0))
    bounds = op("Unsqueeze", bounds, editor.integers(1))
    ends, starts = op("Slice", bounds, editor.integers(0), rows), op("Slice", bounds, rows, op("Add", rows, rows))
    return op("Cast", op("And", op("Less", places, ends), op("GreaterOrEqual", places, starts)), to=ir.DataType.INT32)
