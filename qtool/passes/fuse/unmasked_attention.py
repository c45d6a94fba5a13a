"""Fuses an attention without a mask into onnxruntime's MultiHeadAttention, which never holds all scores at once.

With a mask that kernel takes another path, which is slower than the separate nodes.
"""

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import constant, op_of, operand, producer, scalar
from qtool.graph.sizes import identical, same, same_shape
from qtool.passes.decoder.attention_pattern import scaled_product, softmax_before, untransposed_keys
from qtool.passes.decoder.heads import (
    HEADS_THEN_LAST,
    SWAP_HEADS,
    keeps_cache,
    runtime_node,
    tokens_before_split,
    transposed,
    with_rows_of,
)
from qtool.passes.pattern import unscaled
from qtool.passes.shapes.symbolic import SymbolicShapes


def rewrite(editor: Editor) -> None:
    if not keeps_cache(graph := editor.model.graph) and any(op_of(node) == "Softmax" for node in graph):
        shapes = SymbolicShapes(graph)
        for mix in reversed(list(graph)):  # last first: one attention's result may be the input of the next
            if mix.graph is not None:
                _fuse(editor.at(mix), mix, shapes)


def _fuse(editor: Editor, mix: ir.Node, shapes: SymbolicShapes) -> None:
    # Weights that the model gives out would have to be computed twice.
    if (softmax := softmax_before(mix)) is None or softmax.outputs[0].is_graph_output():
        return
    if (product := scaled_product(_without_constant_mask(operand(softmax, 0), shapes))) is None:
        return
    query, flipped, scale = product
    q, k, v = (shapes.shape(value) or () for value in (query, flipped, mix.inputs[1]))
    if len(q) != 4 or len(k) != 4 or not same_shape((*k[:2], k[3], k[2]), v) or not same_shape(q[:2], k[:2]):
        return
    queries, values = tokens_before_split(query, shapes), tokens_before_split(operand(mix, 1), shapes)
    inputs = [tokens for tokens in (queries, _keys_before_split(flipped, shapes), values) if tokens]
    result = _merged_heads(mix.outputs[0], shapes)
    if len(inputs) < 3 or result is None or not isinstance(q[1], int):
        return
    for position in (0, 1):
        inputs[position], factor = unscaled(inputs[position])
        scale *= factor
    if scale > 0:
        if not (identical(q[0], k[0]) and identical(q[0], v[0])):  # an input may have one row
            inputs[0] = with_rows_of(editor, inputs[0], inputs[1], 3)
            inputs[1:] = (with_rows_of(editor, value, inputs[0], 3) for value in inputs[1:])
        fused = runtime_node(editor, "MultiHeadAttention", inputs, f"{mix.name}_attention", num_heads=q[1], scale=scale)
        editor.replace(result, fused.outputs[0])
        if mix.graph is None:
            fused.name = mix.name


def _without_constant_mask(scores: ir.Value, shapes: SymbolicShapes) -> ir.Value:
    """Return the scores before the Add of a mask that hides nothing, which exports without a mask can still have."""
    total = producer(scores, "Add")
    choice = producer(total.inputs[1], "Where") if total else None
    spread = producer(choice.inputs[0], "Expand") if choice and scalar(choice.inputs[1]) == 0 else None
    if total and spread and (shown := constant(spread.inputs[0])) is not None and shown.all():
        return operand(total, 0) if same_shape(shapes.shape(scores), shapes.shape(total.inputs[0])) else scores
    return scores


def _keys_before_split(flipped: ir.Value, shapes: SymbolicShapes) -> ir.Value | None:
    if transposed(flipped, HEADS_THEN_LAST):
        return tokens_before_split(flipped, shapes, HEADS_THEN_LAST)
    heads = untransposed_keys(flipped, shapes)
    return heads and tokens_before_split(heads, shapes)


def _merged_heads(heads: ir.Value, shapes: SymbolicShapes) -> ir.Value | None:
    """Return the tokens that the heads are merged into, looking through a TorchScript Reshape that changes nothing."""
    own = shapes.shape(heads) or ()
    for reader in heads.consumers():
        output = reader.outputs[0]
        if op_of(reader) == "Reshape" and same_shape(shapes.shape(output), own):
            return _merged_heads(output, shapes)
        if transposed(output, SWAP_HEADS) and len(own) == 4:
            for merge in (node for node in output.consumers() if op_of(node) == "Reshape"):
                merged = shapes.shape(merge.outputs[0]) or ()
                if merge.graph is heads.graph and len(merged) == 3 and all(map(same, merged, (own[0], own[2]))):
                    return merge.outputs[0]
    return None
