"""The 8-bit form of each activation, and the way back to float."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qtool.formats.parameters import Parameters
from qtool.graph.edit import Editor
from qtool.graph.query import name_of, opset_of
from qtool.numerics.ranges import QuantParams

_LEAST_PEAK = np.float32(1e-20)  # for a row of zeros


class Activations:
    """Writes the nodes that convert activations.

    Each is made once per graph, since the runtime fuses a DequantizeLinear only with readers in the same graph.
    """

    def __init__(self, editor: Editor, parameters: Parameters) -> None:
        self._editor, self._parameters = editor, parameters
        # By the float value: its name in the plan, and its codes.
        self._int8_only: dict[ir.Value, tuple[str, ir.Value]] = {}
        self._made: dict[tuple[str, str, ir.Graph | None], tuple[ir.Value, ...]] = {}
        self._quant_params: dict[QuantParams, list[ir.Value]] = {}

    def params_inputs(self, params: QuantParams) -> list[ir.Value]:
        if params not in self._quant_params:
            scale, zero_point = np.float32(params.scale), params.dtype(params.zero_point)
            self._quant_params[params] = [
                self._editor.constant(scale, "scale"),
                self._editor.constant(zero_point, "zero_point"),
            ]
        return self._quant_params[params]

    def is_int8_only(self, value: ir.Value | None) -> bool:
        return value in self._int8_only

    def quantize_output(self, value: ir.Value, node: ir.Node) -> None:
        """Quantize a node's output, so that all later readers take its codes."""
        name = name_of(value)
        inputs = [value, *self.params_inputs(self._parameters.quant_params[name])]
        self._int8_only[value] = name, self._editor.after(node).op("QuantizeLinear", inputs, f"{name}_q")

    def output_is_codes(self, value: ir.Value) -> None:
        self._int8_only[value] = name_of(value), value

    def codes(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value in self._int8_only:
            return self._int8_only[value][1]
        inputs = [self.smoothed(value, reader), *self.params_inputs(self._parameters.quant_params[name_of(value)])]
        return self._once("QuantizeLinear", inputs, f"{value.name}_q", reader)[0]

    def dequantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        inputs = [self.codes(value, reader), *self.params_inputs(self._parameters.quant_params[name_of(value)])]
        return self._once("DequantizeLinear", inputs, f"{value.name}_dq", reader)[0]

    def dynamic(self, value: ir.Value, reader: ir.Node, *, per_row: bool) -> tuple[ir.Value, ...]:
        """Return the codes, scale and zero point found at run time. With `per_row`, each row's divisor follows."""
        x = self.smoothed(value, reader)
        if not per_row:
            return self._once("DynamicQuantizeLinear", [x], f"{value.name}_dynamic", reader, outputs=3)
        key = "rows", name_of(value), reader.graph
        if key not in self._made:
            editor, peaks = self._editor.at(reader), self._row_peaks(x, reader)
            even = editor.op("Mul", [x, editor.op("Reciprocal", [peaks], f"{x.name}_row_gains")], f"{x.name}_even")
            self._made[key] = (*editor.node("DynamicQuantizeLinear", [even], f"{x.name}_dynamic", 3).outputs, peaks)
        return self._made[key]

    def _row_peaks(self, x: ir.Value, reader: ir.Node) -> ir.Value:
        editor = self._editor.at(reader)
        # The axes moved from an attribute to an input at opset 18.
        inputs, axes = ([x, editor.integers(-1)], {}) if opset_of(editor.model) >= 18 else ([x], {"axes": [-1]})
        high, low = (editor.op(op, inputs, f"{x.name}_row_end", **axes) for op in ("ReduceMax", "ReduceMin"))
        ends = [high, editor.op("Neg", [low], f"{x.name}_row_end"), editor.constant(_LEAST_PEAK, "least_peak")]
        return editor.op("Max", ends, f"{x.name}_row_peaks")

    def restore_outputs(self) -> None:
        """Dequantize the graphs' outputs, and give them back their names."""
        for value, (name, codes) in self._int8_only.items():
            graph, source = value.graph, codes.producer()
            is_codes = codes is value
            if graph is not None and source is not None and value.is_graph_output():
                inputs = [codes, *self.params_inputs(self._parameters.quant_params[name])]
                restored = self._editor.after(source).op("DequantizeLinear", inputs, f"{name}_dq")
                value.name = self._editor.values.claim(f"{name}_q" if is_codes else f"{name}_float")
                restored.name, restored.type, restored.shape = name, value.type, value.shape
                restored.doc_string = value.doc_string
                restored.metadata_props.update(value.metadata_props)
                for index, output in enumerate(list(graph.outputs)):
                    if output is value:
                        graph.outputs[index] = restored
            elif is_codes:
                value.name = self._editor.values.claim(f"{name}_q")

    def smoothed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the float tensor as a layer should read it, with its SmoothQuant gains applied."""
        if value in self._int8_only:
            return self.dequantized(value, reader)
        if (gains := self._parameters.gains.get(name_of(value))) is None:
            return value
        name = f"{value.name}_smoothed"
        if ("Mul", name, reader.graph) not in self._made:
            self._once("Mul", [value, self._editor.constant(gains, f"{value.name}_gains")], name, reader)
        return self._made["Mul", name, reader.graph][0]

    def _once(
        self, op: str, inputs: list[ir.Value], name: str, reader: ir.Node, outputs: int = 1
    ) -> tuple[ir.Value, ...]:
        key = op, name, reader.graph
        if key not in self._made:
            self._made[key] = tuple(self._editor.at(reader).node(op, inputs, name, outputs).outputs)
        return self._made[key]
