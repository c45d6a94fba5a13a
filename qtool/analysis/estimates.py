"""What a model's kernels take by the search's cost model, in nanoseconds per feed. A measured time replaces these."""

from __future__ import annotations

import functools

import msgspec
import onnx_ir as ir

from qtool.graph.query import input_at
from qtool.ops.kernels import DEQUANTIZE
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of
from qtool.targets.costs import node_costs
from qtool.targets.target import Target, shipped_target

_MIDDLING_CLASS = "avx2"  # the same everywhere, so that findings do not depend on who looks


@functools.cache
def _target() -> Target:
    # Made-up input is a batch of one, on which the fixed price of a call would hide what the model's form costs.
    target = shipped_target(_MIDDLING_CLASS)
    kernels = {
        kernel: {name: prices | {"call": 0.0} for name, prices in formats.items()}
        for kernel, formats in target.kernels.items()
    }
    return msgspec.structs.replace(target, node=0.0, kernels=kernels)


def conversion_ns(op: str, elements: float) -> float:
    return elements * (_target().passes.dequantize if op == DEQUANTIZE else _target().passes.quantize)


def float_and_int8_ns(node: ir.Node, sizes: Sizes) -> tuple[float, float]:
    spec, layer = spec_of(node), None
    shape = sizes.shape(input_at(node, spec.weight))
    if spec.layer and all(shape) and (layout := LAYER_KINDS[spec.layer].layout(node, shape)):
        layer = Layer(spec.layer, (Weight(spec.weight, "", layout),), "")
    return node_costs(_target(), node, layer, sizes)
