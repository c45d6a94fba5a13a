"""qtool's made-up kernels for a runtime that is not onnxruntime, and knows int8 only as Q and DQ nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.ops.layers.product import PRODUCT
from qtool.targets.benchmarks import BenchmarkModel
from qtool.targets.kernels import LayerShape


class StandardModel(BenchmarkModel):
    """Writes each of onnxruntime's int8 operators as the float operator between DQ and Q that it stands for."""

    def fresh(self, *shape: int, codes: bool = False) -> ir.Value:
        label, self.label = self.label, ""
        value = self.input(*shape)
        # Codes that no Q has made would not be taken for a quantized tensor.
        value = self.op("QuantizeLinear", value, *self.params()) if codes else value
        self.label = label
        return value

    def params(self, code: int = 128) -> tuple[ir.Value, ir.Value]:
        return super().params(128)  # a Q and its DQ must agree

    def keep(self, value: ir.Value) -> None:
        self.graph.outputs.append(value)

    def op(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Value:
        name = op.rpartition(".")[2]
        if attributes.pop("channels_last", False) or name.startswith("Nhwc"):
            self._put_channels_first(inputs[0].producer().inputs[0])
        if name == "MatMulIntegerToFloat":
            return self.op("MatMul", self._floats(*inputs[0::2]), self._floats(*inputs[1::2], axis=1))
        if name == "QLinearConv":
            operands = self._floats(*inputs[:3]), self._floats(*inputs[3:6]), self.weights(*inputs[8].shape)
            return self._codes(self.op("Conv", *operands, **attributes))
        if not name.startswith(("QLinear", "Nhwc")):
            return super().op(op, *inputs, outputs=outputs, **attributes)
        operands = [self._floats(value, *self.params()) for value in inputs if value.const_value is None]
        attributes.pop("opset", None)
        return self._codes(self.op(name.removeprefix("QLinear").removeprefix("Nhwc"), *operands, **attributes))

    def _put_channels_first(self, given: ir.Value) -> None:
        self.feed[given.name] = np.moveaxis(self.feed[given.name], -1, 1)
        given.shape = ir.Shape(self.feed[given.name].shape)

    def _floats(self, codes: ir.Value, scale: ir.Value, zero_point: ir.Value, axis: int = 0) -> ir.Value:
        return self.op("DequantizeLinear", codes, scale, zero_point, axis=axis)

    def _codes(self, value: ir.Value) -> ir.Value:
        return self.op("QuantizeLinear", value, *self.params())


def stored_product(net: BenchmarkModel, shape: LayerShape) -> ir.Value:
    """Write a float product whose weights are stored in 8 bits. Some runtimes keep them so in memory."""
    assert shape.kind == PRODUCT
    codes = net.op("Cast", net.weights(shape.inputs, shape.outputs, dtype=np.int8), to=ir.DataType.FLOAT)
    return net.op(
        "MatMul", net.fresh(1, int(shape.rows), shape.inputs), net.op("Mul", codes, net.weights(1, shape.outputs))
    )
