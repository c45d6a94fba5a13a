"""A look-up in a table of codes. Rows are converted after it; before it, the whole table would be, on every run."""

from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.blocks import Blocks4, Blocks8
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.rotation import rotate
from qtool.formats.writer import GraphWriter
from qtool.graph.edit import Editor
from qtool.graph.query import name_of, operand, rank_of
from qtool.numerics.blocks import BLOCK
from qtool.ops.layer import TABLE, Layer, Weight
from qtool.ops.spec import OpSpec


class Lookup(LayerFormat):
    name = "table"
    description = "looks up rows of an int8 table, each with its own scale"
    own_kernel = False
    is_default = True

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == TABLE

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, name = layer.weights[0], parameters.weights[0], name_of(node)
        scales = writer.constant(quantized.scales, f"{weight.name}_row_scale", weight.layout.broadcast)
        codes, editor = writer.codes(quantized, f"{weight.name}_int8"), writer.editor.at(node)
        rows = editor.op("Gather", [codes, node.inputs[1]], f"{name}_rows")
        steps = editor.op("Cast", [rows], f"{name}_cast", to=ir.DataType.FLOAT)
        if quantized.zero_point:
            steps = editor.builder(name)("Sub", steps, quantized.zero_point)
        factors = [steps, editor.op("Gather", [scales, node.inputs[1]], f"{name}_scales")]
        _finish(editor, node, weight, quantized, editor.op("Mul", factors, f"{name}_scaled"), rows)


class Lookup4(Blocks4):
    """Its codes are those that a head in blocks multiplies with, so that the two can share them."""

    description = f"looks up rows of a 4-bit table, in blocks of {BLOCK}"
    own_kernel = quantizes_input = smooths = False
    kernel_names = Lookup.kernel_names
    next_rungs: ClassVar[Mapping[str, float]] = {"six-bit": 0.12, Lookup.name: 0.01}

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == TABLE and layer.has_whole_blocks(BLOCK)

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, editor = layer.weights[0], parameters.weights[0], writer.editor
        codes, scales = self.stored(writer, weight, quantized)
        op, indices = editor.at(node).builder(name_of(node)), operand(node, 1)
        rows = op("Gather", codes, indices)
        factors = op("Gather", op("Reshape", scales, editor.integers(*quantized.scales.shape, 1, 1)), indices)
        values = op("Mul", self.unpacked(op, op("Unsqueeze", rows, editor.integers(-1))), factors)
        shape = op("Concat", op("Shape", indices), editor.integers(weight.layout.depth), axis=0)
        _finish(editor, node, weight, quantized, op("Reshape", values, shape), rows)


class Lookup8(Lookup4, Blocks8):
    description = f"looks up rows of an 8-bit table, in blocks of {BLOCK}"
    next_rungs, needs_release = Lookup.next_rungs, Lookup.needs_release


def _finish(
    editor: Editor, node: ir.Node, weight: Weight, quantized: QuantizedWeight, found: ir.Value, heir: ir.Value
) -> None:
    """Undo what a head that shares the codes did to them, and put the rows in the place of the node's output."""
    if quantized.rotation:
        rank = (rank_of(node.inputs[1]) or 0) + 1
        found = rotate(editor, found, rank, weight.layout.depth, quantized.rotation, back=True)
    if quantized.input_scales is not None:
        gains = editor.constant(quantized.input_scales, f"{weight.name}_gains")
        found = editor.op("Mul", [found, gains], f"{name_of(node)}_unsmoothed")
    editor.replace_node(node, found, heir)


LOOKUP, LOOKUP4, LOOKUP8 = Lookup(), Lookup4(), Lookup8()
