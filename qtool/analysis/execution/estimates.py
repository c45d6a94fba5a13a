"""Estimates kernels' times from a target's prices, in nanoseconds per feed, for use where none was measured."""

from __future__ import annotations

import functools

import msgspec
import onnx_ir as ir

from qtool.config.read import target_names
from qtool.graph.query import input_at
from qtool.ops.kernels import DEQUANTIZE
from qtool.ops.layer import Layer, Weight
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of
from qtool.targets.costs import node_costs
from qtool.targets.target import Target, shipped_target

_DEFAULT_CLASS = "avx2"  # the same everywhere, so that findings do not depend on the machine


@functools.cache
def prices_for(made_for: str | None) -> Target:
    """Return the prices of the CPU class that a model was made for, if it names one, without the cost of a call."""
    # Made-up input is a batch of one, on which the fixed price of a call would hide what the model's form costs.
    target = shipped_target(made_for if made_for in target_names() else _DEFAULT_CLASS)
    kernels = {
        kernel: {name: prices | {"call": 0.0} for name, prices in formats.items()}
        for kernel, formats in target.kernels.items()
    }
    return msgspec.structs.replace(target, node=0.0, kernels=kernels)


def conversion_ns(target: Target, op: str, elements: float) -> float:
    return elements * (target.passes.dequantize if op == DEQUANTIZE else target.passes.quantize)


def float_and_int8_ns(target: Target, node: ir.Node, sizes: Sizes) -> tuple[float, float]:
    spec, layer = spec_of(node), None
    shape = sizes.shape(input_at(node, spec.weight))
    if spec.layer and all(shape) and (layout := LAYER_KINDS[spec.layer].layout(node, shape)):
        layer = Layer(spec.layer, (Weight(spec.weight, "", layout),), "")
    return node_costs(target, node, layer, sizes)
