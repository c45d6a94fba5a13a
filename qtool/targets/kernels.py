"""Which of onnxruntime's kernels runs a layer of some shape, and how much of each priced thing it does there."""

import math
from typing import Literal, NamedTuple, get_args

from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.layers.recurrent import RECURRENT

Kernel = Literal[
    "product",
    "batched",
    "recurrent",
    "dense",
    "pointwise",
    "stem",
    "unfolded",
    "grouped",
    "multiplied",
    "depthwise",
    "odd-depthwise",
]
Term = Literal["call", "multiply_add", "weight", "read", "written", "row", "gathered", "reread", "group"]
Terms = dict[Term, float]
KERNELS: tuple[Kernel, ...] = get_args(Kernel)
TERMS: tuple[Term, ...] = get_args(Term)

BATCHED = "batched"  # a product of two activations
_FLOAT_ALIGNMENT = 4  # the blocked float kernels take channel counts that are multiples of this
_INT8_BLOCK = 16
_FILTER_BLOCKS = 4  # the blocked float kernels read their input once for so many blocks of outputs
GROUPED: tuple[Kernel, ...] = ("grouped", "multiplied")  # the second has one input channel in each group
_UNFOLDING = ("unfolded", *GROUPED)


class LayerShape(NamedTuple):
    """The sizes of a layer. `rows` and `read` are totals over all `calls`. A convolution has a row per position."""

    kind: str
    rows: float
    inputs: int  # channels of one group
    outputs: int
    read: float  # elements of the input
    calls: float = 1
    groups: int = 1  # or directions, or matrices in a batch
    taps: int = 1
    planar: bool = False  # a convolution over two axes
    steps: float = 0  # of a recurrent layer, which reads its weights again at each


def is_blocked(shape: LayerShape, block: int) -> bool:
    """Return whether the float kernel keeps its channels in blocks, a layout that the runtime converts to."""
    if shape.kind != CONVOLUTION or not shape.planar or block == 1:
        return False
    if shape.groups == 1:
        return shape.inputs < block or shape.inputs % _FLOAT_ALIGNMENT == 0
    if _is_depthwise(shape):
        return shape.groups % _FLOAT_ALIGNMENT == 0
    return shape.inputs % block == shape.outputs % block == 0


def kernel_terms(shape: LayerShape, block: int, *, int8: bool) -> tuple[Kernel, Terms]:
    """Return the kernel and its count of each priced term. Channels that are padded to the `block` count too."""
    kernel: Kernel = "recurrent" if shape.kind == RECURRENT else "product" if shape.kind == PRODUCT else "batched"
    if shape.kind == CONVOLUTION:
        kernel, shape = _int8_convolution(shape) if int8 else _float_convolution(shape, block)
    weights = shape.groups * shape.outputs * shape.inputs * shape.taps
    terms: Terms = {
        "call": shape.calls * (shape.groups if kernel == BATCHED else 1),
        "multiply_add": shape.rows * weights,
        "weight": shape.calls * weights,
        "read": shape.read,
        "written": shape.rows * shape.groups * shape.outputs,
    }
    if shape.kind == RECURRENT:
        terms["reread"] = shape.steps * weights
    if shape.kind == CONVOLUTION:
        terms["row"] = shape.rows * shape.taps * (shape.groups if kernel in _UNFOLDING else 1)
    windows = shape.rows * shape.groups * shape.inputs * shape.taps
    if shape.taps > 1 and (kernel in _UNFOLDING or (kernel == "odd-depthwise" and shape.planar and not int8)):
        terms["gathered"] = windows
    elif kernel in ("dense", "pointwise") and not int8:
        terms["gathered"] = windows * math.ceil(shape.outputs / (_FILTER_BLOCKS * block))
    if kernel in GROUPED:
        terms["group"] = shape.calls * shape.groups
    return kernel, terms


def _float_convolution(shape: LayerShape, block: int) -> tuple[Kernel, LayerShape]:
    if not is_blocked(shape, block):
        return "odd-depthwise" if _is_depthwise(shape) else _unfolding(shape), shape
    if _is_depthwise(shape):
        return "depthwise", shape._replace(groups=_padded(shape.groups, block))
    shape = shape._replace(outputs=_padded(shape.outputs, block))
    if shape.inputs < block:
        return "stem", shape
    return "dense" if shape.taps > 1 else "pointwise", shape._replace(inputs=_padded(shape.inputs, block))


def _int8_convolution(shape: LayerShape) -> tuple[Kernel, LayerShape]:
    if _is_depthwise(shape):
        return "odd-depthwise" if shape.groups % _INT8_BLOCK else "depthwise", shape
    padded = shape._replace(outputs=_padded(shape.outputs, _INT8_BLOCK))
    if shape.groups == 1 and shape.inputs < 4:
        return "stem", padded
    symmetric = shape.groups == 1 and shape.inputs % 4 == 0 and shape.outputs >= _INT8_BLOCK and shape.outputs % 8 == 0
    return _unfolding(shape) if not symmetric else "dense" if shape.taps > 1 else "pointwise", padded


def _unfolding(shape: LayerShape) -> Kernel:
    return "unfolded" if shape.groups == 1 else "multiplied" if shape.inputs == 1 else "grouped"


def _is_depthwise(shape: LayerShape) -> bool:
    return shape.groups > 1 and shape.inputs == shape.outputs == 1


def _padded(channels: int, block: int) -> int:
    return math.ceil(channels / block) * block
