"""An LSTM as onnxruntime's DynamicQuantizeLSTM. No other recurrent layer has an int8 kernel."""

from operator import methodcaller

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Rule
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters
from qtool.formats.writer import GraphWriter
from qtool.graph.query import is_read, name_of
from qtool.ops.layer import Layer
from qtool.ops.layers.recurrent import INTEGER_LSTM
from qtool.ops.spec import OpSpec

_FLOAT_INPUTS = 8  # the scales and zero points follow these


class IntegerLSTM(LayerFormat):
    name = "lstm"
    description = "an LSTM has no observer: its kernel finds ranges at run time"
    fused = is_default = shares_range = True

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return spec.integer_op == INTEGER_LSTM

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        editor, name = writer.editor.at(node), name_of(node)
        inputs = [*node.inputs, *[None] * (_FLOAT_INPUTS - len(node.inputs))]
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            shape = weight.layout.shape[:2]
            inputs[weight.position] = writer.constant(quantized.codes, f"{weight.name}_int8", np.matrix_transpose)
            inputs.append(writer.constant(quantized.scales, f"{weight.name}_scale", methodcaller("reshape", shape)))
            inputs.append(writer.zero_points(quantized.scales, weight.name, shape))
        attributes = {key: found for key, found in node.attributes.items() if key != "layout"}
        new = editor.node(INTEGER_LSTM, inputs, f"{name}_int8", len(node.outputs), **attributes)
        for old, value in zip(node.outputs, new.outputs, strict=True):
            if is_read(old):
                editor.replace(old, value, heir=value)


LSTM = IntegerLSTM()
