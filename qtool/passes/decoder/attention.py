"""Fuses a decoder's attention, and the appending to its KV cache, into onnxruntime's MultiHeadAttention.

The kernel adds whatever mask the model computed, so padding, holes and windows give what they gave. It knows no
grouped heads. A group's queries go in as further tokens of their kv head, so the cache is never repeated.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, prune
from qtool.graph.query import attribute, operand, producer, sole_reader
from qtool.graph.sizes import by_name, from_inputs, same, same_shape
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
    for node, found in [(node, found) for node, found in every.items() if _kernel_takes(found, shapes)]:
        sizes = by_name(found.tokens), by_name(found.positions), found.kv_heads, found.group
        key = node.graph, found.mask, found.zeroes_hidden, sizes
        mask, visible = editor.once(key, partial(_mask_and_visible, editor.at(node), found, shapes))
        _fuse(editor, node, found, shapes, mask, visible)
    if editor.changed:
        graph.sort()  # the keys may have been laid out for the cache only after their use
        merge_repeats(editor)


def _kernel_takes(found: Attention, shapes: SymbolicShapes) -> bool:
    if not found.keys.is_graph_output():  # keys that the caller supplies have a quicker form
        return False
    if found.mask is None:
        return True
    shape = shapes.shape(found.mask)
    if shape is None or len(shape) > 4 or not from_inputs(found.tokens) or not from_inputs(found.positions):
        return False
    for_all_heads = len(shape) < 3 or shape[-3] == 1
    return for_all_heads or (found.group == 1 and not found.zeroes_hidden)


def _fuse(
    editor: Editor,
    mix: ir.Node,
    found: Attention,
    shapes: SymbolicShapes,
    mask: ir.Value | None,
    visible: ir.Value | None,
) -> None:
    query, scale = unscaled(as_tokens(editor, found.query, shapes))
    if found.group > 1:
        grouped = transpose(editor, reshape(editor, query, 0, 0, found.kv_heads, found.group, found.size), _SWAP_GROUP)
        query = reshape(editor, grouped, 0, -1, found.kv_heads * found.size)
    inputs = [query, found.keys, found.values, *([None, None, mask] if mask else [])]
    settings: dict[str, Any] = {"num_heads": found.kv_heads, "scale": scale * found.scale}
    node = runtime_node(editor, "MultiHeadAttention", inputs, f"{mix.name}_attention", **settings)
    result = node.outputs[0]
    if found.group > 1:
        grouped = reshape(editor, result, 0, -1, found.group, found.kv_heads, found.size)
        result = reshape(editor, transpose(editor, grouped, _SWAP_GROUP), 0, 0, -1)
    if visible:
        result = editor.op("Mul", [result, visible], f"{mix.name}_visible")
    if merged := _merged_heads(found, shapes):
        editor.replace(merged, result)
    else:
        editor.replace(found.result, as_heads(editor, result, found.size))
    _fuse_cache(editor.at(node), node, found, shapes)


def _mask_and_visible(editor: Editor, found: Attention, shapes: SymbolicShapes) -> tuple[ir.Value | None, ...]:
    """Return the mask as the kernel takes it, and any factor [batch or 1, token, 1] that zeroes fully masked tokens."""
    mask, visible = found.mask, None
    if mask is None:
        return None, None
    shape = shapes.shape(mask) or ()
    if len(shape) < 4 or not same_shape(shape[2:], (found.tokens, found.positions)):
        mask = editor.op("Expand", [mask, vector_of(editor, [1, 1, found.tokens, found.positions])], "mask")
    if found.zeroes_hidden:
        peak = editor.reduce("ReduceMax", mask, 3, "mask_peak")
        sees = editor.op("Greater", [peak, editor.constant(np.float32(-np.inf), "hidden")], "mask_sees")
        mask = editor.op("Where", [sees, mask, editor.constant(np.float32(0), "shown")], "mask")
        visible = reshape(editor, editor.op("Cast", [sees], "mask_visible", to=ir.DataType.FLOAT), 0, -1, 1)
    if found.group > 1:
        mask = editor.op("Tile", [mask, editor.integers(1, 1, 1, found.group)], "mask")
        mask = editor.op("Reshape", [mask, vector_of(editor, [0, 1, -1, found.positions])], "mask")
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
