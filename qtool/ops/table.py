"""The spec of each operator. Those of layers stand with their kind, in `layers/`."""

import math
from dataclasses import replace

import onnx_ir as ir

from qtool.graph.query import op_of
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.spec import RUNTIME_DOMAIN, Movement, OpSpec

_NO_ROLE = OpSpec()
_ELEMENTWISE = OpSpec(channel_wise=True, fuses_into_convolution=True, keeps_layout=True)
_POOL = OpSpec(channel_wise=True, homogeneous=True, keeps_layout=True)
_RESHAPE = OpSpec(movement=Movement.RESHAPES, passes_qdq=True)

SPECS: dict[str, OpSpec] = {
    **{op: spec for kind in LAYER_KINDS.values() for op, spec in kind.operators.items()},
    "Reshape": _RESHAPE,
    "Squeeze": _RESHAPE,
    "Unsqueeze": _RESHAPE,
    "Identity": replace(_RESHAPE, homogeneous=True),
    "Flatten": OpSpec(movement=Movement.RESHAPES),
    "Transpose": OpSpec(movement=Movement.PERMUTES, passes_qdq=True),
    "Slice": OpSpec(movement=Movement.SELECTS, passes_qdq=True),
    "GatherElements": OpSpec(movement=Movement.SELECTS),
    "Concat": OpSpec(movement=Movement.JOINS, keeps_layout=True),
    "Split": OpSpec(keeps_layout=True),
    "Resize": OpSpec(keeps_layout=True),
    "Pad": OpSpec(keeps_layout=True, fill_input=2),
    "Shape": OpSpec(reads_shape=True),
    "Size": OpSpec(reads_shape=True),
    "Add": _ELEMENTWISE,
    "Mul": _ELEMENTWISE,
    "Sub": OpSpec(keeps_layout=True),
    "Div": OpSpec(keeps_layout=True),
    "Relu": replace(_ELEMENTWISE, homogeneous=True, clamps=True),
    "LeakyRelu": replace(_ELEMENTWISE, homogeneous=True),
    "Clip": replace(_ELEMENTWISE, clamps=True),
    "HardSigmoid": replace(_ELEMENTWISE, is_ramp=True),
    "HardSwish": replace(_ELEMENTWISE, flat_outside=(-3.0, math.inf)),
    "Sigmoid": replace(_ELEMENTWISE, flat_outside=(-11.0, 11.0)),
    "Tanh": replace(_ELEMENTWISE, flat_outside=(-5.0, 5.0)),
    "Gelu": OpSpec(channel_wise=True, keeps_layout=True, flat_outside=(-4.0, math.inf)),
    "MaxPool": replace(_POOL, passes_qdq=True),
    "AveragePool": _POOL,
    "GlobalAveragePool": replace(_POOL, keeps_layout=False),
    "LayerNormalization": OpSpec(gain_inputs=(1, 2)),
    "SimplifiedLayerNormalization": OpSpec(gain_inputs=(1,)),
    "RMSNormalization": OpSpec(gain_inputs=(1,)),
    f"{RUNTIME_DOMAIN}.SkipSimplifiedLayerNormalization": OpSpec(gain_inputs=(2,)),
    f"{RUNTIME_DOMAIN}.SkipLayerNormalization": OpSpec(gain_inputs=(2, 3)),
    "QuantizeLinear": OpSpec(converts=True),
    "DequantizeLinear": OpSpec(converts=True),
    "DynamicQuantizeLinear": OpSpec(converts=True),
}


def spec_of(node: ir.Node | None) -> OpSpec:
    return _NO_ROLE if node is None else SPECS.get(op_of(node), _NO_ROLE)


def spec_of_kernel(op_type: str) -> OpSpec:
    """Return the spec of a node in onnxruntime's optimized graph, where the domain only tells the data's layout."""
    return SPECS.get(op_type) or SPECS.get(f"{RUNTIME_DOMAIN}.{op_type}", _NO_ROLE)
