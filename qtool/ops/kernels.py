"""What is known of the kernels in onnxruntime's optimized graph: the integer ones, the fused ones, and their kin.

Kernels go by operator name alone, since their domain only tells the layout of their data.
"""

import functools
import re
from dataclasses import dataclass, replace
from enum import Enum, auto

import onnx

from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of_kernel

QUANTIZE, DEQUANTIZE, DYNAMIC_QUANTIZE = "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"
INT8_ACCURACY_LEVEL = 4  # a kernel on blocks of weights then quantizes its input and multiplies integers
_VARIANT = re.compile(r"^(?:QLinear|Nhwc|Fused)+")


class OutputType(Enum):
    """Where a kernel's first output gets its type from."""

    INPUT = auto()  # its data input
    CODES = auto()  # it is always 8-bit
    SCALE = auto()  # it is 8-bit if the kernel is given an output scale
    ATTRIBUTE = auto()
    OTHER = auto()  # it is never 8-bit


class QdqFusion(Enum):
    """What onnxruntime makes of DQ, the operator, Q."""

    NONE = auto()
    KERNEL = auto()  # an int8 kernel
    SAME_SCALE = auto()  # the operator itself on the codes, if both sides have one scale and zero point


@dataclass(frozen=True)
class KernelSpec:
    computes: str = ""  # the plain operator, whatever the number format, layout or fused neighbours

    # Numbers.
    integer: bool = False  # it always computes on integers
    saturates: bool = False  # without VNNI, it adds two neighbouring products in 16 bits
    blocked: bool = False  # its weights are stored in blocks of few bits, each with a scale
    output_type: OutputType = OutputType.INPUT
    output_scale: int | None = None  # the position of its output's scale; the zero point follows
    data_input: int = 0
    casts: bool = False
    splits: bool = False  # all its outputs have its input's type
    qdq: QdqFusion = QdqFusion.NONE

    # Fusion.
    fused_from: tuple[str, ...] = ()  # it replaces a pattern of small nodes, which holds one of these
    holds_layers: bool = False  # that pattern includes products
    ends_pattern: bool = False  # it can be among a pattern's last nodes
    joins_branches: bool = False  # as a residual Add does, so it may belong to the pattern on either side
    takes_before: tuple[str, ...] = ()  # operators that it takes in from before it
    takes_after: bool = False  # it takes in the elementwise operators after it
    clamps: bool = False  # a Q after it takes it in, if the Q's range lies within its bounds
    vanishes: bool = False
    changes_layout: bool = False
    inserted: bool = False  # the optimizer adds such nodes of its own

    # Roles that explain a model's time or its ranges.
    holds_graphs: bool = False
    ignores_masked: bool = False  # very low inputs come out as nothing


_PLAIN = KernelSpec()
_OTHER_TYPE = KernelSpec(output_type=OutputType.OTHER)
_INTEGER = replace(_OTHER_TYPE, integer=True)
_PAIRED = replace(_INTEGER, saturates=True)
_QLINEAR = KernelSpec(integer=True, output_type=OutputType.CODES)
_ARITHMETIC = KernelSpec(qdq=QdqFusion.KERNEL)
_ON_CODES = KernelSpec(qdq=QdqFusion.SAME_SCALE)
_REORDER = KernelSpec(changes_layout=True, inserted=True)
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_ONE_INPUT_QLINEAR = ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")

_KERNELS: dict[str, KernelSpec] = {
    # Conversions.
    QUANTIZE: KernelSpec(output_type=OutputType.CODES, output_scale=1, inserted=True),
    DYNAMIC_QUANTIZE: KernelSpec(output_type=OutputType.CODES, inserted=True),
    DEQUANTIZE: replace(_OTHER_TYPE, inserted=True),
    # Integer kernels.
    "QLinearConv": replace(_QLINEAR, saturates=True, output_scale=6),
    "QLinearMatMul": replace(_QLINEAR, saturates=True, output_scale=6),
    "QGemm": replace(_PAIRED, output_type=OutputType.SCALE, output_scale=7),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), _PAIRED),
    "ConvInteger": replace(_INTEGER, computes="Conv"),
    "DynamicQuantizeLSTM": replace(_PAIRED, computes="LSTM"),
    "QAttention": replace(_PAIRED, holds_layers=True),
    "QEmbedLayerNormalization": _INTEGER,
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), replace(_QLINEAR, output_scale=6)),
    **{f"QLinear{op}": replace(_QLINEAR, output_scale=3) for op in _ONE_INPUT_QLINEAR},
    "QLinearSoftmax": replace(_QLINEAR, output_scale=3, ignores_masked=True),
    "QLinearWhere": replace(_QLINEAR, output_scale=7),
    "QLinearConcat": replace(_QLINEAR, output_scale=0),
    "QLinearReduceMean": _QLINEAR,
    # Weights in blocks.
    "MatMulNBits": KernelSpec(blocked=True),
    "QMoE": KernelSpec(computes="MoE", blocked=True),
    "GatherBlockQuantized": _OTHER_TYPE,
    # Fused patterns.
    "Gelu": KernelSpec(fused_from=("Erf",)),
    "BiasGelu": KernelSpec(fused_from=("Erf", "Gelu")),
    "FastGelu": KernelSpec(fused_from=("Tanh", "Gelu")),
    "QuickGelu": KernelSpec(fused_from=("Sigmoid",)),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), KernelSpec(fused_from=("Sqrt",))),
    "SkipLayerNormalization": KernelSpec(fused_from=("Sqrt", "LayerNormalization")),
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), KernelSpec(holds_layers=True)),
    # Plain operators.
    "Add": replace(_ARITHMETIC, ends_pattern=True, joins_branches=True),
    "Mul": replace(_ARITHMETIC, ends_pattern=True),
    "Div": KernelSpec(ends_pattern=True),
    **dict.fromkeys(("Concat", "Sigmoid", "LeakyRelu", "GlobalAveragePool"), _ARITHMETIC),
    "Softmax": replace(_ARITHMETIC, ignores_masked=True),
    "LogSoftmax": KernelSpec(ignores_masked=True),
    "AveragePool": replace(_ARITHMETIC, takes_before=("Pad",)),
    "MaxPool": replace(_ON_CODES, takes_before=("Pad",)),
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze", "Slice", "Expand", "Tile"), _ON_CODES),
    "Split": replace(_ON_CODES, splits=True),
    "Reshape": replace(_ON_CODES, inserted=True),
    "Transpose": replace(_REORDER, qdq=QdqFusion.SAME_SCALE),
    **dict.fromkeys(("ReorderInput", "ReorderOutput"), _REORDER),
    **dict.fromkeys(("Relu", "Clip"), KernelSpec(clamps=True)),
    **dict.fromkeys(("Identity", "Dropout"), KernelSpec(vanishes=True, ends_pattern=True)),
    "Cast": KernelSpec(output_type=OutputType.ATTRIBUTE, casts=True),
    "ConstantOfShape": KernelSpec(output_type=OutputType.ATTRIBUTE),
    **dict.fromkeys(("Where", "CastLike"), KernelSpec(data_input=1)),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin", "NonZero", *_COMPARISONS), _OTHER_TYPE),
    **dict.fromkeys(("If", "Loop", "Scan"), KernelSpec(holds_graphs=True)),
    "Upsample": KernelSpec(computes="Resize"),
}
CLAMPS = tuple(op for op, kernel in _KERNELS.items() if kernel.clamps)


@functools.cache
def kernel_spec(op_type: str) -> KernelSpec:
    """Return a kernel's spec. All kernels of one kind of layer compute the same, and fuse the same neighbours."""
    plain = _VARIANT.sub("", op_type)
    row, layer = _KERNELS.get(op_type, _PLAIN), spec_of_kernel(op_type).layer or spec_of_kernel(plain).layer
    if layer == PRODUCT:
        return replace(row, computes="MatMul", takes_before=("Transpose", "Mul", "Div"), takes_after=True)
    if layer == CONVOLUTION:
        return replace(row, computes="Conv", takes_before=("Pad",), takes_after=True)
    return replace(row, computes=row.computes or plain, takes_before=_KERNELS.get(plain, _PLAIN).takes_before)


def is_layer(op_type: str) -> bool:
    """Return whether the kernel is one convolution, product or recurrent layer."""
    kernel = kernel_spec(op_type)
    return bool(spec_of_kernel(kernel.computes).layer) and not kernel.holds_layers


def multiplies_integers(node: onnx.NodeProto) -> bool:
    kernel = kernel_spec(node.op_type)
    levels = (found.i for found in node.attribute if found.name == "accuracy_level")
    return kernel.integer or (kernel.blocked and INT8_ACCURACY_LEVEL in levels)
