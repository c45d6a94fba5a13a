"""Writing the layers with weights, in each of their forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor, inherit_name
from qtool.graph.query import name_of, operand
from qtool.numerics.weights import bias_codes
from qtool.parameters.solver import LayerParameters, Parameters
from qtool.plan.types import Form, Layer, NodePlan, Plan
from qtool.rewrite.activations import Activations

RUNTIME_DOMAIN = "com.microsoft"
_LSTM_INPUTS = 8


class LayerWriter:
    def __init__(
        self, editor: Editor, activations: Activations, plan: Plan, parameters: Parameters, nodes: Mapping[str, ir.Node]
    ) -> None:
        self._editor, self._activations, self._nodes = editor, activations, nodes
        self._plan, self._parameters = plan, parameters
        self._stored: dict[tuple[int, str], ir.Value] = {}
        self._zeros: dict[int, np.ndarray] = {}

    def write(self, node: ir.Node, planned: NodePlan, layer: Layer) -> None:
        forms: dict[Form, Callable[[ir.Node, Layer, LayerParameters], None]] = {
            Form.QDQ: self._static,
            Form.DYNAMIC: self._dynamic,
            Form.LSTM: self._lstm,
            Form.TABLE: self._table,
            Form.STORED: self._stored_only,
        }
        forms[planned.form](node, layer, self._parameters.layers[name_of(node)])

    def _once(self, array: np.ndarray, name: str, arrange: Callable[[np.ndarray], np.ndarray] = np.asarray) -> ir.Value:
        """Layers that share a weight share its codes."""
        if (id(array), name) not in self._stored:
            self._stored[id(array), name] = self._editor.constant(arrange(array), name)
        return self._stored[id(array), name]

    def _zero_points(self, scales: np.ndarray, name: str, shape: tuple[int, ...] = (-1,)) -> ir.Value:
        zeros = self._zeros.setdefault(id(scales), np.zeros(scales.shape, np.int8).reshape(shape))
        return self._once(zeros, f"{name}_zero_point")

    def _set_bias(self, node: ir.Node, layer: Layer, make: Callable[[], ir.Value]) -> None:
        holder, position = (self._nodes[layer.bias[0]], layer.bias[1]) if layer.bias else (node, 2)
        self._editor.at(holder).set_input(holder, position, make())

    def _static(self, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, editor = layer.weights[0], parameters.weights[0], self._editor
        node.replace_input_with(0, self._activations.dequantized(operand(node, 0), node))
        inputs = [
            self._once(quantized.codes, f"{weight.name}_int8"),
            self._once(quantized.scales, f"{weight.name}_scale"),
            self._zero_points(quantized.scales, weight.name),
        ]
        restored = editor.at(node).op("DequantizeLinear", inputs, f"{weight.name}_dq", axis=weight.layout.axis)
        editor.set_input(node, weight.position, restored)
        if parameters.bias is not None:
            scales = quantized.scales * np.float32(self._parameters.quant_params[layer.input].scale)
            codes = editor.constant(bias_codes(parameters.bias, scales), f"{node.name}_bias")
            bias = [codes, editor.constant(scales, f"{node.name}_bias_scale")]
            self._set_bias(node, layer, lambda: editor.op("DequantizeLinear", bias, f"{node.name}_bias_dq", axis=0))

    def _dynamic(self, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, editor, name = layer.weights[0], parameters.weights[0], self._editor, name_of(node)
        per_row = self._plan.nodes[name].choice.per_row is True
        x, x_scale, x_zero_point, *row_peaks = self._activations.dynamic(operand(node, 0), node, per_row=per_row)
        codes = self._once(
            quantized.codes, f"{weight.name}_matrix", np.transpose if weight.layout.axis == 0 else np.asarray
        )
        inputs = [x, codes, x_zero_point, self._zero_points(quantized.scales, weight.name)]
        product = editor.at(node).op("MatMulInteger", inputs, f"{name}_integer")
        scales = editor.op("Mul", [x_scale, self._once(quantized.scales, f"{weight.name}_scale")], f"{name}_scales")
        y = editor.op(
            "Mul", [editor.op("Cast", [product], f"{name}_cast", to=ir.DataType.FLOAT), scales], f"{name}_scaled"
        )
        if row_peaks:
            y = editor.op("Mul", [y, *row_peaks], f"{name}_rows")
        if parameters.bias is not None:
            bias = editor.constant(parameters.bias, f"{name}_bias")
            if layer.bias and layer.bias[0] != name:
                self._set_bias(node, layer, lambda: bias)
            else:
                y = editor.op("Add", [y, bias], f"{name}_biased")
        editor.replace(node.outputs[0], y)
        inherit_name(product, name)

    def _lstm(self, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        editor, name = self._editor.at(node), name_of(node)
        inputs = [*node.inputs, *[None] * (_LSTM_INPUTS - len(node.inputs))]
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            shape = weight.layout.shape[:2]
            inputs[weight.position] = self._once(quantized.codes, f"{weight.name}_int8", lambda c: c.swapaxes(1, 2))
            inputs.append(self._once(quantized.scales, f"{weight.name}_scale", lambda s, to=shape: s.reshape(to)))  # type: ignore[misc]
            inputs.append(self._zero_points(quantized.scales, weight.name, shape))
        attributes = {key: found for key, found in node.attributes.items() if key != "layout"}
        new = editor.node(
            f"{RUNTIME_DOMAIN}.DynamicQuantizeLSTM", inputs, f"{name}_int8", len(node.outputs), **attributes
        )
        for old, value in zip(node.outputs, new.outputs, strict=True):
            if old.uses() or old.is_graph_output():
                editor.replace(old, value)
        inherit_name(new, name)
        editor.model.opset_imports[RUNTIME_DOMAIN] = 1

    def _table(self, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        """Rows are converted after the look-up; before it, the whole table would be, on every run."""
        weight, quantized, editor, name = layer.weights[0], parameters.weights[0], self._editor.at(node), name_of(node)
        scales = self._once(quantized.scales, f"{weight.name}_row_scale", weight.layout.broadcast)
        rows = editor.op("Gather", [self._once(quantized.codes, f"{weight.name}_int8"), node.inputs[1]], f"{name}_rows")
        factors = [
            editor.op("Cast", [rows], f"{name}_cast", to=ir.DataType.FLOAT),
            editor.op("Gather", [scales, node.inputs[1]], f"{name}_scales"),
        ]
        editor.replace(node.outputs[0], editor.op("Mul", factors, f"{name}_scaled"))
        inherit_name(rows, name)

    def _stored_only(self, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        """The runtime folds Cast and Mul as it loads the model, which it would not do for a DequantizeLinear."""
        editor = self._editor
        for weight, quantized in zip(layer.weights, parameters.weights, strict=True):
            key = id(quantized.codes), "restored"
            if key not in self._stored:
                codes = self._once(quantized.codes, f"{weight.name}_int8")
                scales = editor.constant(weight.layout.broadcast(quantized.scales), f"{weight.name}_scale")
                cast = editor.at(editor.model.graph[0]).op("Cast", [codes], f"{weight.name}_cast", to=ir.DataType.FLOAT)
                if quantized.input_scales is not None:
                    factors = [scales, editor.constant(quantized.input_scales, f"{weight.name}_input_scale")]
                    scales = editor.op("Mul", factors, f"{weight.name}_scales")
                self._stored[key] = editor.op("Mul", [cast, scales], f"{weight.name}_restored")
            editor.set_input(node, weight.position, self._stored[key])
        if (bias := parameters.bias) is not None:
            self._set_bias(node, layer, lambda: editor.constant(bias, f"{node.name}_bias"))
