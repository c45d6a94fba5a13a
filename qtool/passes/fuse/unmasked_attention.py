"""Fuses an attention without a mask into onnxruntime's MultiHeadAttention, which never holds all scores at once.

With a mask that kernel takes another path, which is slower than the separate nodes.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qtool.graph.edit import Editor, inherit_name
from qtool.graph.query import attribute, constant, is_float, name_of, op_of, operand, producer, scalar, sole_reader
from qtool.graph.sizes import same, same_shape
from qtool.passes.decoder.attention_pattern import before_nan_guard, untransposed_keys
from qtool.passes.decoder.heads import (
    HEADS_THEN_LAST,
    SWAP_HEADS,
    keeps_cache,
    runtime_node,
    tokens_before_split,
    transposed,
)
from qtool.passes.pattern import Edit, unscaled, whole_graph
from qtool.passes.shapes.symbolic import SymbolicShapes


@dataclass(frozen=True)
class _Unmasked:
    """An attention whose `inputs` (queries, keys and values) and `result` are [batch, token, heads * size]."""

    inputs: list[ir.Value]
    result: ir.Value
    heads: int
    scale: float


@whole_graph
def match(graph: ir.Graph) -> Edit | None:
    if keeps_cache(graph) or not any(op_of(node) == "Softmax" for node in graph):
        return None
    shapes = SymbolicShapes(graph)
    every = {node: found for node in graph if (found := _find(node, shapes))}

    def edit(editor: Editor) -> None:
        # Last first: one attention's result may be the input of the next.
        for mix, found in reversed(every.items()):
            name = name_of(mix)
            settings = {"num_heads": found.heads, "scale": found.scale}
            node = runtime_node(editor.at(mix), "MultiHeadAttention", found.inputs, f"{name}_attention", 1, **settings)
            editor.replace(found.result, node.outputs[0])
            if mix.graph is None:
                inherit_name(node, name)

    return edit if every else None


def _find(mix: ir.Node, shapes: SymbolicShapes) -> _Unmasked | None:
    if op_of(mix) != "MatMul" or not is_float(mix.outputs[0]):
        return None
    softmax = producer(before_nan_guard(operand(mix, 0)) or mix.inputs[0], "Softmax")
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    # Weights that the model gives out would have to be computed twice.
    if not sole_reader(operand(mix, 0)) or softmax.outputs[0].is_graph_output():
        return None
    scores, scale = unscaled(_without_constant_mask(operand(softmax, 0), shapes))
    if (product := producer(scores, "MatMul")) is None:
        return None
    (query, query_scale), (flipped, key_scale) = unscaled(operand(product, 0)), unscaled(operand(product, 1))
    q, k, v = (shapes.shape(value) or () for value in (query, flipped, mix.inputs[1]))
    if len(q) != 4 or len(k) != 4 or not same_shape((*k[:2], k[3], k[2]), v) or not same_shape(q[:2], k[:2]):
        return None
    queries, values = tokens_before_split(query, shapes), tokens_before_split(operand(mix, 1), shapes)
    inputs = [tokens for tokens in (queries, _keys_before_split(flipped, shapes), values) if tokens]
    result = _merged_heads(mix.outputs[0], shapes)
    if len(inputs) < 3 or result is None or not isinstance(q[1], int):
        return None
    for position in (0, 1):
        inputs[position], factor = unscaled(inputs[position])
        scale *= factor
    scale *= query_scale * key_scale
    return _Unmasked(inputs, result, q[1], scale) if scale > 0 else None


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
