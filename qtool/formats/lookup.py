"""A look-up in an int8 table. Rows are converted after it; before it, the whole table would be, on every run."""

import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters
from qtool.formats.rotation import rotate
from qtool.formats.writer import GraphWriter
from qtool.graph.query import name_of, rank_of
from qtool.ops.layer import Layer
from qtool.ops.layers.table import TABLE
from qtool.ops.spec import OpSpec


class Lookup(LayerFormat):
    name = "table"
    description = "looks up rows of an int8 table, each with its own scale"
    own_kernel = False
    is_default = True

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == TABLE

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, editor, name = layer.weights[0], parameters.weights[0], writer.editor.at(node), name_of(node)
        scales = writer.constant(quantized.scales, f"{weight.name}_row_scale", weight.layout.broadcast)
        codes = writer.constant(quantized.codes, f"{weight.name}_int8")
        rows = editor.op("Gather", [codes, node.inputs[1]], f"{name}_rows")
        factors = [
            editor.op("Cast", [rows], f"{name}_cast", to=ir.DataType.FLOAT),
            editor.op("Gather", [scales, node.inputs[1]], f"{name}_scales"),
        ]
        found = editor.op("Mul", factors, f"{name}_scaled")
        if quantized.rotation:
            rank = (rank_of(node.inputs[1]) or 0) + 1
            found = rotate(editor, found, rank, weight.layout.depth, quantized.rotation, back=True)
        if quantized.input_scales is not None:  # the codes are those of a smoothed head
            gains = editor.constant(quantized.input_scales, f"{weight.name}_gains")
            found = editor.op("Mul", [found, gains], f"{name}_unsmoothed")
        editor.replace_node(node, found, rows)


LOOKUP = Lookup()
