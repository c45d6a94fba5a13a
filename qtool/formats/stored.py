"""A float layer whose weights are in 8 bits in the file.

The runtime folds their Cast and Mul as it loads the model, which it would not do for a DequantizeLinear.
"""

from functools import partial

import onnx_ir as ir

from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.rotation import rotate
from qtool.formats.writer import GraphWriter
from qtool.ops.layer import Layer, Weight


class Stored(LayerFormat):
    name = "stored"
    int8 = own_kernel = pairs = False

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        editor = writer.editor
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            restored = editor.once((id(quantized.codes), "restored"), partial(_restored, writer, weight, quantized))
            editor.set_input(node, weight.position, restored)
        if (bias := parameters.bias) is not None:
            writer.set_bias(node, layer, lambda: editor.constant(bias, f"{node.name}_bias"))


def _restored(writer: GraphWriter, weight: Weight, quantized: QuantizedWeight) -> ir.Value:
    editor, codes = writer.editor, writer.constant(quantized.codes, f"{weight.name}_int8")
    scales = editor.constant(weight.layout.broadcast(quantized.scales), f"{weight.name}_scale")
    cast = editor.at(editor.model.graph[0]).op("Cast", [codes], f"{weight.name}_cast", to=ir.DataType.FLOAT)
    restored = editor.op("Mul", [cast, scales], f"{weight.name}_restored")
    if quantized.rotation:  # the codes are those of an integer product with the same weight
        rows = editor.op("Transpose", [restored], f"{weight.name}_rows", perm=list(weight.layout.order))
        rows = rotate(editor, rows, 2, weight.layout.depth, quantized.rotation, back=True)
        restored = editor.op("Transpose", [rows], f"{weight.name}_restored", perm=list(weight.layout.order))
    if quantized.input_scales is not None:
        gains = editor.constant(quantized.input_scales, f"{weight.name}_input_scale")
        restored = editor.op("Mul", [restored, gains], f"{weight.name}_unsmoothed")
    return restored


STORED = Stored()
