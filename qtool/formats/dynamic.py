"""An integer product whose input's range is found at run time, for the whole tensor or for each row."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Choice, Rule
from qtool.formats.format import LayerFormat
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.writer import GraphWriter
from qtool.graph.query import name_of, operand
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers.product import PRODUCT
from qtool.ops.spec import OpSpec


class Dynamic(LayerFormat):
    name = "dynamic"
    description = "its input's range is found at run time"
    quantizes_input = shares_range = smooths = True
    kernel_names = "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger"
    next_rungs: ClassVar[Mapping[str, float]] = {"blocks8": 0.15}

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return layer.kind == PRODUCT and rule.float_output

    def is_chosen(self, choice: Choice) -> bool:
        return choice.ranges == "dynamic" and (choice.per_row is True) == self.ranges_by_row

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        weight, quantized, editor, name = layer.weights[0], parameters.weights[0], writer.editor, name_of(node)
        x, x_scale, x_zero_point, *row_peaks = writer.activations.dynamic(
            operand(node, 0), node, per_row=self.ranges_by_row, shared=self.shares_range
        )
        inputs = [
            x,
            matrix_codes(writer, weight, quantized),
            x_zero_point,
            writer.zero_points(quantized.scales, weight.name, code=quantized.zero_point),
        ]
        product = editor.at(node).op("MatMulInteger", inputs, f"{name}_integer")
        scales = editor.op(
            "Mul", [x_scale, writer.constant(quantized.scales, f"{weight.name}_scale")], f"{name}_scales"
        )
        cast = editor.op("Cast", [product], f"{name}_cast", to=ir.DataType.FLOAT)
        y = editor.op("Mul", [cast, scales], f"{name}_scaled")
        if row_peaks:
            y = editor.op("Mul", [y, *row_peaks], f"{name}_rows")
        writer.finish_product(node, layer, y, parameters.bias, product)


def matrix_codes(writer: GraphWriter, weight: Weight, quantized: QuantizedWeight) -> ir.Value:
    """Return the codes as [input, output]. Shared codes are stored once, and transposed as the model loads."""
    if weight.layout.axis == 1:
        return writer.codes(quantized, f"{weight.name}_int8")
    if not writer.is_shared(quantized.codes):
        return writer.codes(quantized, f"{weight.name}_matrix", np.transpose)
    editor, stored = writer.editor, writer.codes(quantized, f"{weight.name}_int8")
    editor = editor.after(maker) if (maker := stored.producer()) else editor.at(editor.model.graph[0])
    key = id(quantized.codes), "turned"
    return editor.once(key, lambda: editor.op("Transpose", [stored], f"{weight.name}_matrix"))


class PerRow(Dynamic):
    """Each row is divided by its peak. The rows then share a range, which hardly depends on which rows there are."""

    name = "per-row"
    description = "a range for each row of its input is found at run time"
    ranges_by_row = True


class OwnRows(PerRow):
    """The same with a fixed range from -1 to 1, so that no row depends on another. A row of one sign loses a bit."""

    shares_range = False

    def is_chosen(self, choice: Choice) -> bool:
        return choice.ranges == "dynamic"


class Routed(Dynamic):
    """What an expert gets in place of a static range, since the data may bring it too few rows to find one from."""

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        return bool(layer.router) and super().suits(layer, spec, rule)

    def is_chosen(self, choice: Choice) -> bool:
        return True


DYNAMIC, PER_ROW, OWN_ROWS, ROUTED = Dynamic(), PerRow(), OwnRows(), Routed()
