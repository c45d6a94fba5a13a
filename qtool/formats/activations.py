"""The 8-bit form of each activation, and the way back to float."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qtool.formats.parameters import Parameters
from qtool.formats.rotation import rotate
from qtool.graph.edit import Editor
from qtool.graph.query import name_of, rank_of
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

    def params_inputs(self, params: QuantParams) -> list[ir.Value]:
        numbers = {"scale": np.float32(params.scale), "zero_point": params.dtype(params.zero_point)}
        return self._editor.once(params, lambda: [self._editor.constant(x, name) for name, x in numbers.items()])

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
        return self._convert("QuantizeLinear", inputs, f"{value.name}_q", reader)[0]

    def dequantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        inputs = [self.codes(value, reader), *self.params_inputs(self._parameters.quant_params[name_of(value)])]
        return self._convert("DequantizeLinear", inputs, f"{value.name}_dq", reader)[0]

    def dynamic(self, value: ir.Value, reader: ir.Node, *, per_row: bool, shared: bool) -> Sequence[ir.Value]:
        """Return the codes, scale and zero point found at run time. With `per_row`, each row's divisor follows.

        Unless `shared`, the divided rows have a fixed range.
        """
        x = self.smoothed(value, reader)
        if not per_row:
            return self._convert("DynamicQuantizeLinear", [x], f"{value.name}_dynamic", reader, 3)
        editor = self._editor.at(reader)
        return editor.once(("rows", value.name, reader.graph), lambda: _by_rows(editor, x, rank_of(value), shared))

    def restore_outputs(self) -> None:
        """Dequantize the graphs' outputs, and give them back their names."""
        for value, (name, codes) in self._int8_only.items():
            if value.is_graph_output() and (source := codes.producer()):
                inputs = [codes, *self.params_inputs(self._parameters.quant_params[name])]
                restored = self._editor.after(source).op("DequantizeLinear", inputs, f"{name}_dq")
                self._editor.replace_output(value, restored, f"{name}_q" if codes is value else f"{name}_float")
            elif codes is value:
                value.name = self._editor.values.claim(f"{name}_q")

    def smoothed(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the float tensor as a layer should read it, with its SmoothQuant gains and its rotation applied."""
        if value in self._int8_only:
            return self.dequantized(value, reader)
        editor, name = self._editor.at(reader), f"{value.name}_smoothed"

        def transformed() -> ir.Value:
            x = value
            if (gains := self._parameters.gains.get(name_of(value))) is not None:
                x = editor.op("Mul", [x, editor.constant(gains, f"{value.name}_gains")], name)
            if found := self._parameters.rotations.get(name_of(value)):
                x = rotate(editor, x, rank_of(value) or 0, *found)
            return x

        return editor.once((name, reader.graph), transformed)

    def _convert(self, op: str, inputs: list[ir.Value], name: str, reader: ir.Node, count: int = 1) -> list[ir.Value]:
        editor = self._editor.at(reader)
        return editor.once((op, name, reader.graph), lambda: list(editor.node(op, inputs, name, count).outputs))


def _by_rows(editor: Editor, x: ir.Value, rank: int | None, shared: bool) -> tuple[ir.Value, ...]:
    """Divide each row by its peak, and return the codes, their scale and zero point, and the peaks."""
    # For an empty tensor, onnxruntime 1.20 reduces nothing if the axis is counted from the end.
    high, low = (editor.reduce(op, x, (rank or 0) - 1, f"{x.name}_row_end") for op in ("ReduceMax", "ReduceMin"))
    ends = [high, editor.op("Neg", [low], f"{x.name}_row_end"), editor.constant(_LEAST_PEAK, "least_peak")]
    peaks = editor.op("Max", ends, f"{x.name}_row_peaks")
    if not rank:
        peaks = editor.op("Slice", [peaks, *map(editor.integers, (0, 1, -1))], f"{x.name}_row_peaks")
    even = editor.op("Mul", [x, editor.op("Reciprocal", [peaks], f"{x.name}_row_gains")], f"{x.name}_even")
    if shared:
        return (*editor.node("DynamicQuantizeLinear", [even], f"{x.name}_dynamic", 3).outputs, peaks)
    params = editor.constant(np.float32(1 / 127), "row_scale"), editor.constant(np.uint8(128), "row_zero_point")
    return editor.op("QuantizeLinear", [even, *params], f"{x.name}_codes"), *params, peaks
