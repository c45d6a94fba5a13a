"""The shapes and operators on which a CPU's prices are measured."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.layers.recurrent import RECURRENT
from qtool.targets.benchmarks import BenchmarkModel, runtime
from qtool.targets.kernels import BATCHED, LayerShape

Operator = Callable[[BenchmarkModel, tuple[int, ...]], ir.Value]

MAPS = ((1, 32, 56, 56), (1, 96, 24, 24), (1, 256, 14, 14), (1, 64, 64, 64))
SEQUENCES = ((1, 128, 384), (4, 32, 768), (1, 256, 512))
_HEAD = 64
_SHAPES_EACH = 24
_MOST_WORK = 60e6  # multiply-adds of one convolution


def layer_shapes() -> Iterator[LayerShape]:
    for rows in (1, 4, 32, 128):
        for inputs, outputs in ((64, 64), (128, 512), (384, 384), (1024, 128), (576, 1536), (2048, 768)):
            yield LayerShape(PRODUCT, rows, inputs, outputs, rows * inputs)
    for matrices, tokens, width in ((12, 16, 32), (48, 32, 64), (8, 64, 16), (12, 128, 64), (3, 256, 64), (6, 96, 32)):
        for inputs, outputs in ((width, tokens), (tokens, width)):
            yield LayerShape(BATCHED, tokens, inputs, outputs, matrices * tokens * inputs, groups=matrices)
    for steps, batch in ((1, 1), (1, 16), (24, 1), (12, 8)):
        for inputs, hidden in ((32, 32), (128, 64), (128, 128), (512, 256)):
            rows = steps * batch
            yield LayerShape(RECURRENT, rows, inputs + hidden, 4 * hidden, rows * inputs, steps=steps)
    yield from _convolutions()


def _convolutions() -> Iterator[LayerShape]:
    """Yield random convolutions, from families of shapes that between them reach every kernel."""
    usual, odd = (16, 24, 32, 48, 64, 96, 128, 192, 256, 512), (10, 18, 30, 58, 118)
    families = (
        (usual, usual, (1,), (3,), True),
        (usual, usual, (1,), (1,), True),
        ((*usual, 1024), (*usual, 1024), (1,), (1,), True),
        ((1, 3, 3), (8, 16, 24, 32, 64), (1,), (3, 3, 5, 7), True),
        (odd, (*odd, 8, 64), (1, 1, 2), (1, 3), True),
        (usual, usual, (1,), (1, 3, 5), False),
        ((1,), (1,), (16, 32, 48, 64, 96, 128, 240, 384), (3, 3, 5), True),
        ((1,), (1,), (*odd, 8, 24, 40, 72, 88, 120, 200, 232, 360), (3, 3, 5), True),
        ((1,), (1,), (16, 30, 58, 64, 256, 512), (3, 5, 15, 31), False),
        ((1,), (2, 3, 4, 8), (3, 8, 16, 32, 58, 96), (3, 3, 5), True),
        ((2, 3, 4, 6, 12), (1, 2, 4, 6, 8), (4, 8, 16, 32), (1, 3, 3), True),
        ((8, 16, 24, 48, 66), (8, 16, 24, 48, 66), (2, 3, 4, 8, 16), (1, 3, 3), True),
        (usual, (1, 2, 4, 8, 12, 20), (1,), (1, 3), True),
    )
    rng = np.random.default_rng(0)
    for *options, planar in families:
        shapes: list[LayerShape] = []
        while len(shapes) < _SHAPES_EACH:
            inputs, outputs, groups, width = (int(rng.choice(option)) for option in options)
            side, stride = int(rng.choice((1, 7, 14, 14, 28, 28, 56, 96))), int(rng.choice((1, 1, 1, 2)))
            rows, taps, spread = side**2, width ** (1 + planar), stride ** (1 + planar)
            read, work = rows * spread * groups * inputs, rows * groups * inputs * outputs * taps
            if work <= _MOST_WORK and max(read, rows * groups * outputs) <= 5e5 and (side > 1 or width == stride == 1):
                shapes.append(LayerShape(CONVOLUTION, rows, inputs, outputs, read, 1, groups, taps, planar))
        yield from shapes


def _float(op: str, inputs: int = 1, **attributes: Any) -> Operator:
    return lambda net, shape: net.op(op, *(net.fresh(*shape) for _ in range(inputs)), **attributes)


def _on_codes(op: str, **attributes: Any) -> Operator:
    return lambda net, shape: net.op(op, net.fresh(*_channels_last(shape), codes=True), **attributes)


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[0], *shape[2:], shape[1]


def _linear(op: str, inputs: int = 1, *, joins: bool = False, last: bool = False, **attributes: Any) -> Operator:
    """Return a writer of a QLinear operator. With `last` it reads channels-last data, as among convolutions."""

    def write(net: BenchmarkModel, shape: tuple[int, ...]) -> ir.Value:
        shape = _channels_last(shape) if last else shape
        given = [value for _ in range(inputs) for value in (net.fresh(*shape, codes=True), *net.params(100))]
        operands = [*net.params(), *given] if joins else [*given, *net.params()]
        return net.op(runtime(f"QLinear{op}"), *operands, **attributes)

    return write


def _norm(op: str, inputs: int) -> Operator:
    return lambda net, shape: net.op(op, *(net.fresh(*shape) for _ in range(inputs)), net.weights(shape[-1]))


def _attention(net: BenchmarkModel, shape: tuple[int, ...]) -> ir.Value:
    return net.op(runtime("MultiHeadAttention"), *(net.fresh(*shape) for _ in "qkv"), num_heads=shape[-1] // _HEAD)


def _cached_attention(net: BenchmarkModel, shape: tuple[int, ...]) -> ir.Value:
    batch, tokens, heads = shape[0], shape[1], shape[2] // _HEAD
    lengths = net.given(np.full(batch, tokens - 1, np.int32)), net.given(np.array(tokens, np.int32))
    inputs = *(net.fresh(*shape) for _ in "qkv"), None, None, *lengths
    return net.op(runtime("GroupQueryAttention"), *inputs, outputs=3, num_heads=heads, kv_num_heads=heads)


_WINDOW: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2]}
# In float, and in int8 if there is such a kernel.
MAP_OPERATORS: dict[str, tuple[Operator, Operator | None]] = {
    "Add": (_float("Add", 2), _linear("Add", 2)),
    "Mul": (_float("Mul", 2), _linear("Mul", 2)),
    "Concat": (_float("Concat", 1, axis=1), _linear("Concat", joins=True, last=True, axis=3)),
    "Sigmoid": (_float("Sigmoid"), _linear("Sigmoid")),
    "LeakyRelu": (_float("LeakyRelu"), _linear("LeakyRelu")),
    "Relu": (_float("Relu"), _on_codes("Clip")),
    "Clip": (_float("Clip"), _on_codes("Clip")),
    "MaxPool": (_float("MaxPool", **_WINDOW), _on_codes(runtime("NhwcMaxPool"), **_WINDOW)),
    "AveragePool": (
        _float("AveragePool", **_WINDOW),
        _linear("AveragePool", last=True, channels_last=1, **_WINDOW),
    ),
    "GlobalAveragePool": (_float("GlobalAveragePool"), _linear("GlobalAveragePool", last=True, channels_last=1)),
    **{op: (_float(op), None) for op in ("HardSigmoid", "Tanh", "Gelu", "Erf")},
}
SEQUENCE_OPERATORS: dict[str, tuple[Operator, Operator | None]] = {
    "Softmax": (_float("Softmax"), _linear("Softmax", axis=-1, opset=13)),
    **{op: (_norm(op, 1), None) for op in ("LayerNormalization", "SimplifiedLayerNormalization")},
    **{
        runtime(op): (_norm(runtime(op), inputs), None)
        for op, inputs in (("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 2), ("BiasGelu", 1))
    },
    **{runtime(op): (_float(runtime(op)), None) for op in ("Gelu", "FastGelu", "QuickGelu")},
}
ATTENTION: dict[str, Operator] = {
    runtime("MultiHeadAttention"): _attention,
    runtime("GroupQueryAttention"): _cached_attention,
}
PASSES: dict[str, Operator] = {
    "quantize": lambda net, shape: net.op("QuantizeLinear", net.fresh(*shape), *net.params()),
    "dequantize": lambda net, shape: net.op("DequantizeLinear", net.fresh(*shape, codes=True), *net.params()),
    "transpose": _float("Transpose", perm=[0, 2, 3, 1]),
}
