"""Rewrites the token-wise nodes to work on [1, kept token, feature]."""

import functools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, prune_all
from qtool.graph.query import attribute, is_constant, is_float, nodes_under, op_of, operand, producer, sole_reader
from qtool.graph.shapes import infer_shapes
from qtool.ops.patterns.attention import computed_from
from qtool.passes.decoder.heads import HEADS_THEN_LAST, SWAP_HEADS, SWAP_LAST, transposed
from qtool.passes.padding.masks import Mask
from qtool.passes.padding.region import TokenShapes, token_wise_nodes
from qtool.passes.padding.tokens import head_slots, index_tokens, kept_heads

# Suffixes for tensors that lack their padded positions, and for those that hold a real token's values there.
PACKED, BORROWED = "_packed", "_borrowed"
_ZEROED = "_zeroed"


def zeroes_padding(model: ir.Model) -> bool:
    """Return whether `packed` has zeroed an output of this model, which it does only on the user's word."""
    names = {f"{output.name}{_ZEROED}" for output in model.graph.outputs}
    return any(node.name in names for node in model.graph)


def packed(original: ir.Model, mask: Mask, shapes: TokenShapes, zeroed: Collection[str]) -> ir.Model:
    """Return a copy in which padded positions take the values of a real token, or zero in the `zeroed` outputs."""
    model = original.clone()
    region = token_wise_nodes(model.graph, mask, shapes)
    new_names = _new_names(model.graph, region, shapes)
    packer = _Packer(Editor(model), region, mask, shapes)
    for node in region:
        packer.pack_inputs(node)
    for node in region:
        for value in node.outputs:
            packer.unpack(value, node)
    for output in list(model.graph.outputs):
        if output.name in zeroed:
            packer.zero_padding(output)
    prune_all(model)
    model.graph.sort()  # the places of heads are worked out beside their first use, not before all
    for value, name in new_names.items():
        if not value.is_graph_output():
            value.name = packer.editor.values.claim(name)
    infer_shapes(model)
    return model


def _new_names(graph: ir.Graph, region: Sequence[ir.Node], shapes: TokenShapes) -> dict[ir.Value, str]:
    """Return a new name for each tensor that will hold other values, since calibration files go by name."""
    inside = [value for node in region for value in node.outputs]
    after = list(computed_from(graph, inside))
    holders = filter(None, dict.fromkeys(value.producer() for value in after))
    after += [value for node in holders for part in nodes_under(node) for value in part.outputs]
    names = {value: f"{value.name}{BORROWED}" for value in after if is_float(value) and shapes.may_span_tokens(value)}
    return names | {value: f"{value.name}{PACKED}" for value in inside if value.name}


class _Packer:
    def __init__(self, editor: Editor, region: Sequence[ir.Node], mask: Mask, shapes: TokenShapes) -> None:
        self.editor, self._region, self._shapes = editor, set(region), shapes
        first = next(value for value in region[0].inputs if value is not None and not is_constant(value))
        self._index = index_tokens(editor.at(region[0]), mask, first)
        self._integers = functools.cache(editor.integers)
        self._head_slots = functools.cache(functools.partial(head_slots, editor, self._index))
        self._kept_heads = functools.cache(functools.partial(kept_heads, editor, self._index))

    def pack_inputs(self, node: ir.Node) -> None:
        for position, value in enumerate(node.inputs):
            if value is not None and not is_constant(value) and value.producer() not in self._region:
                kept = self.editor.once(value, functools.partial(self._kept_rows, self.editor.at(node), value))
                node.replace_input_with(position, kept)

    def _kept_rows(self, editor: Editor, value: ir.Value) -> ir.Value:
        """Gather the kept tokens. For an attention's merged heads, the Gather replaces their Transpose too."""
        width, name = self._shapes.width(value), f"{value.name}_kept"
        merge = producer(value, "Reshape")
        swap = producer(merge.inputs[0], "Transpose") if merge else None
        if swap and transposed(swap.outputs[0], SWAP_HEADS) and (split := self._shapes.of(swap.outputs[0])):
            heads = self._rows(editor, operand(swap, 0), split[1], self._kept_heads(split[0]), f"{name}_heads")
            return editor.op("Reshape", [heads, self._integers(1, -1, width)], name)
        return self._rows(editor, value, width, self._index.kept, name)

    def unpack(self, value: ir.Value, node: ir.Node) -> None:
        """Give the readers outside the region a tensor of the shape that they expect."""
        editor, width = self.editor, self._shapes.width(value)
        outside = [use for use in value.uses() if use.node not in self._region]
        whole = self._rows(editor.after(node), value, width, self._index.slots, f"{value.name}_spread")
        for reader, position in outside:
            reader.replace_input_with(position, whole)
            if op_of(reader) == "Shape":
                editor.take_over(reader.outputs[0], self._shape(editor.at(reader), reader, width))
            elif swap := self._swap_into_heads(reader):
                swap.outputs[0].replace_all_uses_with(self._heads(editor.after(node), value, swap))
        if value.is_graph_output():
            editor.replace_output(value, whole, f"{value.name}_inner")

    def _swap_into_heads(self, reader: ir.Node) -> ir.Node | None:
        """Return the Transpose after a Reshape to [batch, token, head, feature], which one Gather can replace too."""
        if op_of(reader) != "Reshape" or len(self._shapes.of(reader.outputs[0]) or ()) != 2:
            return None
        swap = sole_reader(reader.outputs[0], "Transpose")
        fits = swap and any(transposed(swap.outputs[0], order) for order in (SWAP_HEADS, HEADS_THEN_LAST))
        return swap if swap and fits and not swap.outputs[0].is_graph_output() else None

    def _heads(self, editor: Editor, value: ir.Value, swap: ir.Node) -> ir.Value:
        count, width = self._shapes.of(swap.inputs[0]) or ()
        heads = self._rows(editor, value, width, self._head_slots(count), f"{value.name}_heads")
        if transposed(swap.outputs[0], SWAP_HEADS):
            return heads
        # onnxruntime leaves this Transpose to the product that follows.
        return editor.op("Transpose", [heads], f"{value.name}_flipped", perm=list(SWAP_LAST))

    def zero_padding(self, output: ir.Value) -> None:
        editor = self.editor.after(self.editor.model.graph[-1])
        where = self._index.is_padding
        if self._shapes.of(output) != ():
            where = editor.op("Unsqueeze", [where, self._integers(2)], f"{output.name}_padding")
        zero = editor.constant(np.zeros((), (output.dtype or ir.DataType.FLOAT).numpy()), "zero")
        zeroed = editor.op("Where", [where, zero, output], f"{output.name}{_ZEROED}")
        editor.replace_output(output, zeroed, f"{output.name}_inner")

    def _rows(self, editor: Editor, value: ir.Value, width: int, indices: ir.Value, name: str) -> ir.Value:
        rows = editor.op("Reshape", [value, self._integers(-1, width)], f"{name}_rows")
        return editor.op("Gather", [rows, indices], name)

    def _shape(self, editor: Editor, reader: ir.Node, width: int) -> ir.Value:
        """Return what the Shape node would give, without computing the unpacked tensor."""
        shape = editor.op("Concat", [self._index.size, self._integers(width)], f"{reader.name}_sizes", axis=0)
        if not reader.attributes:
            return shape
        bounds = self._integers(attribute(reader, "start", 0)), self._integers(attribute(reader, "end", 3))
        return editor.op("Slice", [shape, *bounds], f"{reader.name}_axes")
