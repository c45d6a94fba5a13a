"""Attention on given queries, keys and values. It has no weights: its products are between activations."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from qtool.feeds import Cache, InputSpec
from qtool.graph.query import attribute, input_at, input_specs, op_of, rank_of, shape_of
from qtool.ops.layer import LayerKind
from qtool.ops.sizes import Sizes
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec

ATTENTION = "dot-product-attention"
_WITH_HEADS = 4  # the rank of [batch, head, position, channel]


class DotProductAttention(LayerKind):
    name = ATTENTION
    operators: ClassVar[Mapping[str, OpSpec]] = {
        "Attention": OpSpec(layer=name),
        f"{RUNTIME_DOMAIN}.GroupQueryAttention": OpSpec(layer=name),
        f"{RUNTIME_DOMAIN}.MultiHeadAttention": OpSpec(layer=name),
    }

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        # The first of these that exists spans all the keys: the new cache, the keys, or the queries packed with them.
        shapes = map(sizes.shape, (*node.outputs[1:2], input_at(node, 1), input_at(node, 0)))
        keys = next((shape[2 if len(shape) == _WITH_HEADS else 1] for shape in shapes if len(shape) > 2), 0)
        return 2 * keys * sizes.elements(node.outputs[0])


class FusedAttention(LayerKind):
    """onnxruntime's operators that hold the projections to Q, K and V too. They are counted, and not quantized."""

    name = "attention"
    operators: ClassVar[Mapping[str, OpSpec]] = {
        f"{RUNTIME_DOMAIN}.Attention": OpSpec(layer=name),
        f"{RUNTIME_DOMAIN}.QAttention": OpSpec(layer=name),
    }

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        tokens = sizes.elements(node.inputs[0]) / max(sizes.shape(node.inputs[0])[-1], 1)
        return tokens * math.prod(sizes.shape(input_at(node, spec.weight)))


def is_plain_attention(node: ir.Node) -> bool:
    """Return whether the node attends on [batch, token, feature] inputs, with no mask, bias or cache."""
    if op_of(node) != f"{RUNTIME_DOMAIN}.MultiHeadAttention" or len(node.inputs) != 3 or len(node.outputs) != 1:
        return False
    causal = attribute(node, "unidirectional", 0)
    return all(rank_of(value) == 3 for value in node.inputs) and bool(attribute(node, "scale")) and not causal


def inputs_with_head_sizes(model: ir.Model, *, defaults_too: bool = False) -> tuple[InputSpec, ...]:
    """Return the model's inputs, with any open head size of a cache taken from the attention that reads it."""
    head_sizes: dict[str | None, int] = {}
    for node in model.graph.all_nodes():
        width = (shape_of(node.outputs[0]) or (None,))[-1] if op_of(node) in DotProductAttention.operators else None
        if width and (heads := attribute(node, "num_heads")):
            head_sizes |= {value.name: width // heads for value in node.inputs[1:5] if value is not None}
    specs = input_specs(model, defaults_too=defaults_too)
    known = Cache.of(specs).inputs.intersection(head_sizes)
    return tuple(
        replace(spec, shape=(*spec.shape[:-1], head_sizes[spec.name]))
        if spec.name in known and spec.shape and not isinstance(spec.shape[-1], int)
        else spec
        for spec in specs
    )
