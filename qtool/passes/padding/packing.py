"""Rewriting the token-wise nodes to work on [1, kept token, feature]."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import bodies, is_constant, is_float, name_of, op_of, operand
from qtool.graph.shapes import infer_shapes
from qtool.passes.padding.masks import Mask, computed_from
from qtool.passes.padding.region import TokenShapes, token_wise_nodes
from qtool.passes.padding.tokens import index_tokens

PACKED = "_packed"


def packed(original: ir.Model, mask: Mask, shapes: TokenShapes, zeroed: Collection[str]) -> ir.Model:
    """A copy in which padded positions take the values of a real token, and are zero in the `zeroed` outputs."""
    model = original.clone()
    region = token_wise_nodes(model.graph, mask, shapes)
    changed = list(computed_from(model.graph, (value for node in region for value in node.outputs)))
    makers = filter(None, dict.fromkeys(value.producer() for value in changed))
    changed += [
        value for node in makers for body in bodies(node) for part in body.all_nodes() for value in part.outputs
    ]
    packer = _Packer(Editor(model), region, mask, shapes)
    for node in region:
        packer.pack_inputs(node)
    for node in region:
        for value in node.outputs:
            packer.unpack(value, node)
    for output in list(model.graph.outputs):
        if output.name in zeroed:
            packer.zero_padding(output)
    for value in changed:
        if value.name and is_float(value) and not value.is_graph_output():
            value.name = packer.editor.values.claim(f"{value.name}{PACKED}")
    infer_shapes(model)
    return model


class _Packer:
    def __init__(self, editor: Editor, region: Sequence[ir.Node], mask: Mask, shapes: TokenShapes) -> None:
        self.editor, self._region, self._shapes = editor, set(region), shapes
        first = next(value for value in region[0].inputs if value is not None and not is_constant(value))
        self._index = index_tokens(editor.at(region[0]), mask, first)
        self._packed: dict[ir.Value, ir.Value] = {}
        self._integers = functools.cache(editor.integers)

    def pack_inputs(self, node: ir.Node) -> None:
        for position, value in enumerate(node.inputs):
            if value is not None and not is_constant(value) and value.producer() not in self._region:
                if value not in self._packed:
                    self.editor.at(node)
                    self._packed[value] = self._rows(value, self._index.kept, f"{value.name}_kept")
                node.replace_input_with(position, self._packed[value])

    def unpack(self, value: ir.Value, node: ir.Node) -> None:
        """Give the readers outside the region a tensor of the shape that they expect."""
        editor = self.editor
        for reader in value.consumers():
            if op_of(reader) == "Shape":
                sizes = [self._index.size, self._integers(self._shapes.width(value))]
                self._replace_shape(reader, editor.at(reader).op("Concat", sizes, f"{value.name}_shape", axis=0))
        outside = [use for use in value.uses() if use.node not in self._region]
        if outside or value.is_graph_output():
            editor.after(node)
            whole = self._rows(value, self._index.slots, f"{value.name}_spread")
            for reader, position in outside:
                reader.replace_input_with(position, whole)
            if value.is_graph_output():
                _give_out(editor, value, whole)

    def zero_padding(self, output: ir.Value) -> None:
        editor = self.editor.after(self.editor.model.graph[-1])
        where = self._index.is_padding
        if self._shapes.of(output) != ():
            where = editor.op("Unsqueeze", [where, self._integers(2)], f"{output.name}_padding")
        zero = editor.constant(np.zeros((), (output.dtype or ir.DataType.FLOAT).numpy()), "zero")
        _give_out(editor, output, editor.op("Where", [where, zero, output], f"{output.name}_zeroed"))

    def _rows(self, value: ir.Value, indices: ir.Value, name: str) -> ir.Value:
        rows = self.editor.op("Reshape", [value, self._integers(-1, self._shapes.width(value))], f"{name}_rows")
        return self.editor.op("Gather", [rows, indices], name)

    def _replace_shape(self, reader: ir.Node, sizes: ir.Value) -> None:
        if reader.attributes:
            start, end = (reader.attributes.get_int(key, usual) for key, usual in (("start", 0), ("end", 3)))
            bounds = self._integers(start), self._integers(end)
            sizes = self.editor.op("Slice", [sizes, *bounds], f"{operand(reader, 0).name}_axes")
        self.editor.replace(reader.outputs[0], sizes)


def _give_out(editor: Editor, old: ir.Value, new: ir.Value) -> None:
    """Let `new` be the graph's output in place of `old`, which keeps its readers."""
    name, outputs = name_of(old), editor.model.graph.outputs
    old.name = editor.values.claim(f"{name}_inner")
    new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    for position, output in enumerate(list(outputs)):
        if output is old:
            outputs[position] = new
