"""Fuses a decoder's attention, and the appending to its KV cache, into onnxruntime's MultiHeadAttention.

The kernel adds whatever mask the model computed, so padding, holes and windows give what they gave. It knows no
grouped heads. A group's queries go in as further tokens of their kv head, so the cache is never repeated.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, prune
from qtool.graph.query import attribute, op_of, operand, producer, sole_reader
from qtool.graph.sizes import Size, by_name, from_inputs, identical, multiply, same, same_shape
from qtool.passes.decoder.attention_pattern import Attention, find_attention
from qtool.passes.decoder.heads import (
    SWAP_HEADS,
    as_heads,
    as_tokens,
    keeps_cache,
    reshape,
    runtime_node,
    transpose,
    transposed,
    with_rows_of,
)
from qtool.passes.pattern import unscaled
from qtool.passes.shapes.symbolic import SymbolicShapes
from qtool.passes.simplify.repeats import merge_repeats
from qtool.passes.simplify.shape_arithmetic import vector_of

_SWAP_GROUP = (0, 1, 3, 2, 4)


def rewrite(editor: Editor) -> None:
    if not keeps_cache(graph := editor.model.graph):
        return
    shapes = SymbolicShapes(graph)
    every = {node: found for node in graph.all_nodes() if (found := find_attention(node, shapes))}
    fusable = {node: found for node, found in every.items() if _kernel_takes(found, shapes)}
    # This is asked first, since fusing removes the Reshapes that tell.
    takes_empty = {node: not _refuses_empty_batch(node, found, shapes) for node, found in fusable.items()}
    for node, found in fusable.items():
        sizes = by_name(found.tokens), by_name(found.positions), found.kv_heads, found.group
        key = node.graph, found.mask, found.zeroes_hidden, sizes
        mask, visible = editor.once(key, partial(_mask_and_visible, editor.at(node), found, shapes))
        _fuse(editor.at(node), node, found, shapes, mask, visible, takes_empty=takes_empty[node])
    if editor.changed:
        graph.sort()  # the keys may have been laid out for the cache only after their use
        merge_repeats(editor)


def _kernel_takes(found: Attention, shapes: SymbolicShapes) -> bool:
    if not found.keys.is_graph_output():  # keys that the caller supplies have a quicker form
        return False
    if found.mask is None:
        return found.group == 1 or from_inputs(found.tokens)
    shape = shapes.shape(found.mask)
    if shape is None or len(shape) > 4 or not from_inputs(found.tokens) or not from_inputs(found.positions):
        return False
    for_all_heads = len(shape) < 3 or shape[-3] == 1
    return for_all_heads or (found.group == 1 and not found.zeroes_hidden)


def _refuses_empty_batch(mix: ir.Node, found: Attention, shapes: SymbolicShapes) -> bool:
    """Return whether a Reshape in the same graph has to resolve a -1 beside the batch."""
    batch = (shapes.shape(found.query) or (None,))[0]
    for node in (node for node in mix.graph or () if op_of(node) == "Reshape"):
        target, before = shapes.content(node.inputs[1]) or (), shapes.shape(node.inputs[0]) or (None,)
        if -1 in target and not attribute(node, "allowzero", 0) and same(target[0] or before[0], batch):
            return True
    return False


def _fuse(
    editor: Editor,
    mix: ir.Node,
    found: Attention,
    shapes: SymbolicShapes,
    mask: ir.Value | None,
    visible: ir.Value | None,
    *,
    takes_empty: bool,
) -> None:
    def reshaped(value: ir.Value, *sizes: Size) -> ir.Value:
        return editor.op("Reshape", [value, vector_of(editor, sizes)], f"{value.name}_reshaped")

    heads, width = found.kv_heads * found.group, found.kv_heads * found.size
    query, scale = unscaled(as_tokens(editor, found.query, shapes))
    if found.group > 1:
        query = transpose(editor, reshape(editor, query, 0, 0, found.kv_heads, found.group, found.size), _SWAP_GROUP)
    if not takes_empty:  # the -1 keeps the model's own error, so the kernel needs no guard against an empty batch
        query = reshape(editor, query, 0, -1, width)
    elif found.group > 1:
        query = reshaped(query, 0, _queries(found), width)
    cache = [found.keys, found.values]
    own, given = ((shapes.shape(value) or (None,))[0] for value in (found.query, found.keys))
    if not identical(own, given) and not producer(found.keys, "Concat"):  # another input's keys may have one row
        query = with_rows_of(editor, query, found.keys, 3)
        cache = [with_rows_of(editor, value, query, 4) for value in cache]
    inputs = [query, *cache, *([None, None, mask] if mask else [])]
    settings: dict[str, Any] = {"num_heads": found.kv_heads, "scale": scale * found.scale}
    node = runtime_node(editor, "MultiHeadAttention", inputs, f"{mix.name}_attention", **settings)
    result = node.outputs[0]
    if found.group > 1:
        grouped = reshaped(result, 0, found.tokens if takes_empty else -1, found.group, found.kv_heads, found.size)
        result = reshape(editor, transpose(editor, grouped, _SWAP_GROUP), 0, 0, heads * found.size)
    if visible:
        result = editor.op("Mul", [result, visible], f"{mix.name}_visible")
    if merged := _merged_heads(found, shapes):
        editor.replace(merged, result)
    else:
        editor.replace(found.result, as_heads(editor, result, heads, found.size))
    _fuse_cache(editor.at(node), node, found, shapes)


def _queries(found: Attention) -> Size:
    """Return the number of queries for each kv head."""
    return multiply(found.tokens, found.group) or 0


def _mask_and_visible(editor: Editor, found: Attention, shapes: SymbolicShapes) -> tuple[ir.Value | None, ...]:
    """Return the mask as the kernel takes it, and any factor [batch or 1, token, 1] that zeroes fully masked tokens."""
    mask, visible = found.mask, None
    if mask is None:
        return None, None
    shape = shapes.shape(mask) or ()
    # A mask whose axes have the right names may still have a length of 1 on them.
    mask = editor.op("Expand", [mask, vector_of(editor, [1, 1, found.tokens, found.positions])], "mask")
    if found.zeroes_hidden:
        peak = editor.reduce("ReduceMax", mask, 3, "mask_peak")
        sees = editor.op("Greater", [peak, editor.constant(np.float32(-np.inf), "hidden")], "mask_sees")
        mask = editor.op("Where", [sees, mask, editor.constant(np.float32(0), "shown")], "mask")
        visible = editor.op("Squeeze", [sees, editor.integers(1)], "mask_visible")
        visible = editor.op("Cast", [visible], "mask_visible", to=ir.DataType.FLOAT)
    if found.group > 1:
        mask = editor.op("Tile", [mask, editor.integers(1, 1, 1, found.group)], "mask")
        mask = editor.op("Reshape", [mask, vector_of(editor, [0, 1, _queries(found), found.positions])], "mask")
    if len(shape) == 4 and shape[0] != 1 and shape[1] == 1:
        mask = _for_each_head_in_a_batch(editor, mask, found.kv_heads)
    return mask, visible


def _for_each_head_in_a_batch(editor: Editor, mask: ir.Value, heads: int) -> ir.Value:
    """Expand the mask to all heads if the batch has several rows. onnxruntime 1.20 misreads it otherwise."""
    batch = editor.op("Gather", [editor.op("Shape", [mask], "mask_shape"), editor.integers(0)], "mask_batch")
    several = editor.op("Greater", [batch, editor.integers(1)], "mask_several")
    shape = editor.op("Where", [several, editor.integers(heads, 1, 1), editor.integers(1)], "mask_heads")
    return editor.op("Expand", [mask, shape], "mask")


def _merged_heads(found: Attention, shapes: SymbolicShapes) -> ir.Value | None:
    """Return the result as tokens, if merging the heads is all that the model does with it."""
    swap = sole_reader(found.result, "Transpose")
    merge = sole_reader(swap.outputs[0], "Reshape") if swap and transposed(swap.outputs[0], SWAP_HEADS) else None
    batch, width = (shapes.shape(found.query) or (None,))[0], found.kv_heads * found.group * found.size
    merged = merge.outputs[0] if merge else None
    return merged if same_shape(shapes.shape(merged), (batch, found.tokens, width)) else None


def _fuse_cache(editor: Editor, node: ir.Node, found: Attention, shapes: SymbolicShapes) -> None:
    """Let the kernel append the new keys and values itself, if nothing else reads the result."""
    caches = found.keys, found.values
    joins = [join for cache in caches if (join := producer(cache, "Concat")) and join.graph is node.graph]
    if len(joins) != 2 or any(len(join.inputs) != 2 or attribute(join, "axis") not in (2, -2) for join in joins):
        return
    lengths = [(shapes.shape(join.inputs[0]) or (None,) * 4)[2] for join in joins]
    # With a fixed past, the runtime would count a group's queries as new positions when it infers shapes.
    if any(len(cache.uses()) != 1 for cache in caches) or not same(*lengths) or isinstance(lengths[0], int):
        return
    new = [as_tokens(editor, operand(join, 1), shapes) for join in joins]
    mask = node.inputs[5] if len(node.inputs) > 5 else None
    inputs = [node.inputs[0], *new, None, None, mask, *(join.inputs[0] for join in joins)]
    whole = runtime_node(editor, "MultiHeadAttention", inputs, f"{node.name}_cached", 3, **node.attributes)
    editor.replace(node.outputs[0], whole.outputs[0])
    for cache, present in zip(caches, whole.outputs[1:], strict=True):
        editor.take_over(cache, present)
        prune(cache)
