"""Merges the three projections before a decoder's fused attention into one, which quantizes its input once."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, prune
from qtool.graph.modules import record_former_names
from qtool.graph.query import behind, constant_after, constant_at, op_of, operand, producer, weight_shape
from qtool.ops.spec import RUNTIME_DOMAIN

_BETWEEN = ("Reshape", "Transpose", f"{RUNTIME_DOMAIN}.RotaryEmbedding")


class Projection(NamedTuple):
    product: ir.Node
    weight: ir.Value
    bias: np.ndarray  # zeros, if `output` is the product's
    output: ir.Value


def rewrite(editor: Editor) -> None:
    sharing: dict[tuple[tuple[ir.Value, bytes], ...], list[tuple[Projection, ...]]] = {}
    for node in editor.model.graph.all_nodes():
        if triple := _projections(node):
            sharing.setdefault(tuple((part.weight, part.bias.tobytes()) for part in triple), []).append(triple)
    # A weight that anything else reads would be stored twice.
    for triples in [triples for key, triples in sharing.items() if all(len(w.uses()) == len(triples) for w, _ in key)]:
        weight, bias = _packed(editor, triples[0])
        for triple in triples:
            _replace(editor.at(triple[0].product), triple, weight, bias)
    if editor.changed:
        editor.model.graph.sort()


def _projections(node: ir.Node) -> tuple[Projection, ...]:
    if op_of(node) != f"{RUNTIME_DOMAIN}.MultiHeadAttention" or len(node.inputs) < 3:
        return ()
    if not any(value and value.is_graph_output() for value in (node.inputs[1], *node.outputs[1:2])):
        return ()
    found = tuple(part for value in node.inputs[:3] if (part := _projection(value)))
    sources = {(part.product.inputs[0], part.product.graph) for part in found}
    return found if len({part.product for part in found}) == 3 and len(sources) == 1 else ()


def _projection(value: ir.Value | None) -> Projection | None:
    add = producer(value := behind(value, *_BETWEEN), "Add")
    product = next(filter(None, (producer(part, "MatMul") for part in (add.inputs if add else [value]))), None)
    if value is None or product is None or len(shape := weight_shape(product.inputs[1])) != 2:
        return None
    biased = constant_after(product.outputs[0], "Add") if add else (product, np.zeros(shape[1], np.float32))
    if biased is None or biased[1].shape != shape[1:] or value.is_graph_output():
        return None
    return Projection(product, operand(product, 1), biased[1], value)


def _packed(editor: Editor, triple: tuple[Projection, ...]) -> tuple[ir.Value, ir.Value | None]:
    name = f"{triple[0].weight.name}_qkv"
    weight = editor.constant(np.concatenate([constant_at(part.product, 1) for part in triple], axis=1), name)
    if all(part.output.producer() is part.product for part in triple):
        return weight, None
    return weight, editor.constant(np.concatenate([part.bias for part in triple]), f"{name}_bias")


def _replace(editor: Editor, triple: tuple[Projection, ...], weight: ir.Value, bias: ir.Value | None) -> None:
    name = f"{triple[0].product.name}_qkv"
    product = editor.node("MatMul", [triple[0].product.inputs[0], weight], name)
    record_former_names(product, [part.product for part in triple])
    packed = editor.op("Add", [product.outputs[0], bias], f"{name}_bias") if bias else product.outputs[0]
    widths = editor.integers(*(part.bias.size for part in triple))
    split = editor.node("Split", [packed, widths], f"{name}_split", len(triple), axis=-1)
    for part, piece in zip(triple, split.outputs, strict=True):
        editor.take_over(part.output, piece)
        prune(part.output)
