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
    if quantized.rotation:  # the codes are those of an integer product with the same weight
        order = list(weight.layout.order)
        rows = editor.op("Transpose", [cast], f"{weight.name}_rows", perm=order)
        rows = rotate(editor, rows, 2, weight.layout.depth, quantized.rotation, back=True)
        cast = editor.op("Transpose", [rows], f"{weight.name}_unrotated", perm=order)
    if quantized.input_scales is not None:
        factors = [scales, editor.constant(quantized.input_scales, f"{weight.name}_input_scale")]
        scales = editor.op("Mul", factors, f"{weight.name}_scales")
    return editor.op("Mul", [cast, scales], f"{weight.name}_restored")


STORED = Stored()
