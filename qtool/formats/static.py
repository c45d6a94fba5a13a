"""A layer between DequantizeLinear and QuantizeLinear, with calibrated ranges. The runtime fuses the three."""

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.dynamic import matrix_codes
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.writer import GraphWriter
from qtool.graph.query import attribute, operand
from qtool.numerics.weights import bias_codes
from qtool.ops.layer import Layer
from qtool.ops.spec import OpSpec


class Static(LayerFormat):
    name = "static"
    fused = is_default = observes = smooths = True

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return bool(layer.input)

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, editor = layer.weights[0], parameters.weights[0], writer.editor
        node.replace_input_with(0, writer.activations.dequantized(operand(node, 0), node))
        inputs = self.weight_inputs(writer, layer, quantized)
        restored = editor.at(node).op("DequantizeLinear", inputs, f"{weight.name}_dq", axis=weight.layout.axis)
        editor.set_input(node, weight.position, restored)
        if parameters.bias is not None:
            scales = quantized.scales * np.float32(writer.parameters.quant_params[layer.input].scale)
            codes = editor.constant(bias_codes(parameters.bias, scales), f"{node.name}_bias")
            bias = [codes, editor.constant(scales, f"{node.name}_bias_scale")]
            writer.set_bias(node, layer, lambda: editor.op("DequantizeLinear", bias, f"{node.name}_bias_dq", axis=0))

    def weight_inputs(self, writer: GraphWriter, layer: Layer, quantized: QuantizedWeight) -> list[ir.Value]:
        """Return the codes, scales and zero points that the weight's DequantizeLinear reads."""
        name = layer.weights[0].name
        return [
            writer.constant(quantized.codes, f"{name}_int8"),
            writer.constant(quantized.scales, f"{name}_scale"),
            writer.zero_points(quantized.scales, name),
        ]


class Untransposed(Static):
    """The same for a product, with its weights turned to [input, output] in the file or as the model loads."""

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        super().write_layer(writer, node, layer, parameters)
        weight = layer.weights[0]
        if attribute(node, "transB", 0) and (restored := operand(node, weight.position).producer()):
            writer.editor.set_input(restored, 0, matrix_codes(writer, weight, parameters.weights[0]))
            writer.editor.set_attributes(restored, axis=1)
            writer.editor.set_attributes(node, transB=None)


STATIC, UNTRANSPOSED = Static(), Untransposed()
