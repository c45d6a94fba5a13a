"""An LSTM as onnxruntime's DynamicQuantizeLSTM. No other recurrent layer has an int8 kernel."""

from __future__ import annotations

from operator import methodcaller

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Choice, Rule
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters
from qtool.formats.writer import GraphWriter
from qtool.graph.edit import inherit_name
from qtool.graph.query import name_of
from qtool.ops.layer import Layer
from qtool.ops.layers.recurrent import INTEGER_LSTM
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec

_FLOAT_INPUTS = 8  # the scales and zero points follow these


class IntegerLSTM(LayerFormat):
    name = "lstm"
    description = "an LSTM has no observer: its kernel finds ranges at run time"

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return spec.integer_op == INTEGER_LSTM

    def is_chosen(self, choice: Choice) -> bool:
        return True

    def kernels(self, rule: Rule, op_type: str) -> tuple[str, ...]:
        return rule.kernels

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
            if old.uses() or old.is_graph_output():
                editor.replace(old, value)
        inherit_name(new, name)
        editor.model.opset_imports[RUNTIME_DOMAIN] = 1


LSTM = IntegerLSTM()
