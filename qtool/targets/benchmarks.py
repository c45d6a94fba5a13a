"""Made-up kernels to time. Each is written as the operator that onnxruntime ends up running."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed
from qtool.numerics.ranges import CodeType
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.layers.recurrent import RECURRENT
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.targets.kernels import BATCHED, LayerShape
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES

_WEIGHT_BLOCK = 32


class BenchmarkModel:
    """A model of many kernels. A node's name starts with the `label` under which it was added, and a slash."""

    def __init__(self, activation_type: CodeType = np.uint8) -> None:
        self._activation_type = activation_type
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 20, RUNTIME_DOMAIN: 1}, name="benchmarks")
        self.feed: Feed = {}
        self.label = ""
        self._rng, self._count = np.random.default_rng(0), 0

    def model(self) -> ir.Model:
        return ir.Model(self.graph, ir_version=9)

    def input(self, *shape: int, codes: bool = False) -> ir.Value:
        return self.given(self._random(shape, self._activation_type if codes else np.float32))

    def given(self, array: np.ndarray) -> ir.Value:
        value = ir.val(name := self._name(), ir.DataType.from_numpy(array.dtype), list(array.shape))
        self.graph.inputs.append(value)
        self.feed[name] = array
        return value

    def fresh(self, *shape: int, codes: bool = False) -> ir.Value:
        """Return an input that an unlabelled node has just written, so that it is in the cache as inside a model."""
        label, self.label = self.label, ""
        value = self.op("Abs", self.input(*shape, codes=codes))
        self.label = label
        return value

    def weights(self, *shape: int, dtype: type = np.float32) -> ir.Value:
        return self.constant(self._random(shape, dtype))

    def constant(self, array: Any) -> ir.Value:
        value = ir.val(name := self._name(), const_value=ir.Tensor(np.asarray(array), name=name))
        self.graph.register_initializer(value)
        return value

    def params(self, code: int = 128) -> tuple[ir.Value, ir.Value]:
        """Return an activation's scale and zero point. `code` counts from the lowest that its type has."""
        dtype = self._activation_type
        return self.constant(np.float32(0.05)), self.constant(dtype(np.iinfo(dtype).min + code))

    def weight_params(self, *shape: int) -> tuple[ir.Value, ir.Value]:
        return self.constant(np.full(shape, 1e-3, np.float32)), self.constant(np.zeros(shape, np.int8))

    def op(self, op: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any) -> ir.Value:
        domain, _, op_type = op.rpartition(".")
        values = [ir.val(self._name()) for _ in range(outputs)]
        self.graph.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=self._name()))
        return values[0]

    def keep(self, value: ir.Value) -> None:
        """Make sure that the value is computed, in memory that the next kernel can use again."""
        self.label = ""
        # The runtime moves no conversion across a Flatten, and cannot fold a size that depends on an input.
        size = self.op("Size", self.op("Unsqueeze", self.op("Flatten", value), self.given(np.zeros(1, np.int64))))
        size.dtype = ir.DataType.INT64
        self.graph.outputs.append(size)

    def _name(self) -> str:
        self._count += 1
        return f"{self.label}/{self._count}"

    def _random(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        codes = self._rng.integers(1, 64, shape, np.uint8)
        return (codes - np.float32(32)) / 256 if dtype == np.float32 else codes.astype(dtype)


def runtime(op: str) -> str:
    return f"{RUNTIME_DOMAIN}.{op}"


def _product(net: BenchmarkModel, shape: LayerShape, *, int8: bool) -> ir.Value:
    x = _rows(net, shape, codes=int8)
    weight = net.weights(shape.inputs, shape.outputs, dtype=np.int8 if int8 else np.float32)
    if not int8:
        return net.op("MatMul", x, weight)
    (scale, zero), (scales, zeros) = net.params(), net.weight_params(shape.outputs)
    return net.op(runtime("MatMulIntegerToFloat"), x, weight, scale, scales, zero, zeros)


def _dynamic_product(net: BenchmarkModel, shape: LayerShape, x: ir.Value | None = None) -> ir.Value:
    weight = net.weights(shape.inputs, shape.outputs, dtype=np.int8)
    return net.op(runtime("DynamicQuantizeMatMul"), x or _rows(net, shape), weight, *net.weight_params(shape.outputs))


def _per_row_product(net: BenchmarkModel, shape: LayerShape) -> ir.Value:
    x, axes = _rows(net, shape), net.constant(np.array([-1]))
    peaks = net.op("Max", net.op("ReduceMax", x, axes), net.op("Neg", net.op("ReduceMin", x, axes)))
    return net.op("Mul", _dynamic_product(net, shape, net.op("Mul", x, net.op("Reciprocal", peaks))), peaks)


def _block_product(net: BenchmarkModel, shape: LayerShape, *, bits: int) -> ir.Value:
    blocks = shape.outputs, math.ceil(shape.inputs / _WEIGHT_BLOCK)
    codes = net.weights(*blocks, _WEIGHT_BLOCK * bits // 8, dtype=np.uint8)
    attributes = {"K": shape.inputs, "N": shape.outputs, "bits": bits, "block_size": _WEIGHT_BLOCK}
    inputs = _rows(net, shape), codes, net.weights(math.prod(blocks))
    return net.op(runtime("MatMulNBits"), *inputs, accuracy_level=4, **attributes)


def _rows(net: BenchmarkModel, shape: LayerShape, *, codes: bool = False) -> ir.Value:
    return net.fresh(shape.groups, int(shape.rows), shape.inputs, codes=codes)


def _batched(net: BenchmarkModel, shape: LayerShape, *, int8: bool) -> ir.Value:
    sides = _rows(net, shape, codes=int8), net.fresh(shape.groups, shape.inputs, shape.outputs, codes=int8)
    if not int8:
        return net.op("MatMul", *sides)
    scale, zero = net.params()
    return net.op(runtime("MatMulIntegerToFloat"), *sides, scale, scale, zero, zero)


def _lstm(net: BenchmarkModel, shape: LayerShape, *, int8: bool) -> ir.Value:
    hidden = shape.outputs // 4
    depths = shape.inputs - hidden, hidden
    x = net.fresh(int(shape.steps), int(shape.rows / shape.steps), depths[0])
    if not int8:
        return net.op("LSTM", x, *(net.weights(1, shape.outputs, depth) for depth in depths), hidden_size=hidden)
    weights = (net.weights(1, depth, shape.outputs, dtype=np.int8) for depth in depths)
    params = net.weight_params(1, shape.outputs) * 2
    return net.op(runtime("DynamicQuantizeLSTM"), x, *weights, *[None] * 5, *params, hidden_size=hidden)


def _convolution(net: BenchmarkModel, shape: LayerShape, *, int8: bool) -> ir.Value:
    axes, channels = 2 if shape.planar else 1, shape.groups * shape.inputs
    width, side, read = (round(n ** (1 / axes)) for n in (shape.taps, shape.rows, shape.read / channels))
    x = net.fresh(1, *[read] * axes, channels, codes=True) if int8 else net.fresh(1, channels, *[read] * axes)
    outputs = shape.groups * shape.outputs
    weight = net.weights(outputs, shape.inputs, *[width] * axes, dtype=np.int8 if int8 else np.float32)
    attributes: dict[str, Any] = {
        "group": shape.groups,
        "pads": [width // 2] * 2 * axes,
        "strides": [read // side] * axes,
    }
    if not int8:
        return net.op("Conv", x, weight, net.weights(outputs), **attributes)
    params = *net.weight_params(outputs), *net.params(), net.weights(outputs, dtype=np.int32)
    return net.op(runtime("QLinearConv"), x, *net.params(0), weight, *params, channels_last=1, **attributes)


# By kind of layer, and by the name that the format has in a price file.
WRITERS: dict[str, dict[str, Callable[..., ir.Value]]] = {
    kind: {FLOAT_PRICES: partial(write, int8=False), INT8_PRICES: partial(write, int8=True)}
    for kind, write in ((PRODUCT, _product), (BATCHED, _batched), (RECURRENT, _lstm), (CONVOLUTION, _convolution))
}
WRITERS[PRODUCT] |= {
    "dynamic": _dynamic_product,
    "per-row": _per_row_product,
    "blocks4": partial(_block_product, bits=4),
    "blocks8": partial(_block_product, bits=8),
}
