"""Merges the three projections before a decoder's fused attention into one, which quantizes its input once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, prune
from qtool.graph.modules import record_former_names
from qtool.graph.query import (
    constant,
    constant_at,
    is_constant,
    op_of,
    operand,
    other_operand,
    producer,
    rank_of,
    shape_of,
    sole_reader,
)
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import Edit, whole_graph

_BETWEEN = ("Reshape", "Transpose", f"{RUNTIME_DOMAIN}.RotaryEmbedding")


@dataclass(frozen=True)
class Projection:
    product: ir.Node
    bias: ir.Value | None
    output: ir.Value

    @property
    def weight(self) -> ir.Value:
        return operand(self.product, 1)

    @property
    def width(self) -> int:
        return (shape_of(self.weight) or (0, 0))[1] or 0

    @property
    def offsets(self) -> np.ndarray:
        array = constant(self.bias)
        return np.zeros(self.width, np.float32) if array is None else array


@whole_graph
def match(graph: ir.Graph) -> Edit | None:
    sharing: dict[tuple[tuple[ir.Value, bytes], ...], list[tuple[Projection, ...]]] = {}
    for node in graph.all_nodes():
        if triple := _projections(node):
            sharing.setdefault(tuple((part.weight, part.offsets.tobytes()) for part in triple), []).append(triple)
    # A weight that anything else reads would be stored twice.
    groups = [triples for key, triples in sharing.items() if all(len(w.uses()) == len(triples) for w, _ in key)]

    def edit(editor: Editor) -> None:
        for triples in groups:
            weight, bias = _packed(editor, triples[0])
            for triple in triples:
                _replace(editor.at(triple[0].product), triple, weight, bias)
        graph.sort()

    return edit if groups else None


def _projections(node: ir.Node) -> tuple[Projection, ...]:
    if op_of(node) != f"{RUNTIME_DOMAIN}.MultiHeadAttention" or len(node.inputs) < 3:
        return ()
    if not any(value and value.is_graph_output() for value in (node.inputs[1], *node.outputs[1:2])):
        return ()
    found = tuple(part for value in node.inputs[:3] if (part := _projection(value)))
    sources = {(part.product.inputs[0], part.product.graph) for part in found}
    return found if len({part.product for part in found}) == 3 and len(sources) == 1 else ()


def _projection(value: ir.Value | None) -> Projection | None:
    while step := producer(value, *_BETWEEN):
        value = step.inputs[0]
    add = producer(value, "Add")
    product = next(filter(None, (producer(part, "MatMul") for part in (add.inputs if add else [value]))), None)
    if value is None or product is None or not is_constant(product.inputs[1]) or rank_of(product.inputs[1]) != 2:
        return None
    found = Projection(product, other_operand(add, product.outputs[0]) if add else None, value)
    plain_bias = is_constant(found.bias) and shape_of(found.bias) == (found.width,) and sole_reader(product.outputs[0])
    return found if not value.is_graph_output() and (add is None or plain_bias) else None


def _packed(editor: Editor, triple: tuple[Projection, ...]) -> tuple[ir.Value, ir.Value | None]:
    name = f"{triple[0].weight.name}_qkv"
    weight = editor.constant(np.concatenate([constant_at(part.product, 1) for part in triple], axis=1), name)
    if not any(part.bias for part in triple):
        return weight, None
    return weight, editor.constant(np.concatenate([part.offsets for part in triple]), f"{name}_bias")


def _replace(editor: Editor, triple: tuple[Projection, ...], weight: ir.Value, bias: ir.Value | None) -> None:
    name = f"{triple[0].product.name}_qkv"
    product = editor.node("MatMul", [triple[0].product.inputs[0], weight], name)
    record_former_names(product, [part.product for part in triple])
    packed = editor.op("Add", [product.outputs[0], bias], f"{name}_bias") if bias else product.outputs[0]
    widths = editor.integers(*(part.width for part in triple))
    split = editor.node("Split", [packed, widths], f"{name}_split", len(triple), axis=-1)
    for part, piece in zip(triple, split.outputs, strict=True):
        editor.take_over(part.output, piece)
        prune(part.output)
