"""Convolutions, with weights of [output channel, input channel of the group, ...], and transposed ones."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, input_at, op_of
from qtool.numerics.layouts import Layout
from qtool.numerics.moments import patches
from qtool.ops.layer import Layer, LayerKind, with_bias_input, with_input
from qtool.ops.sizes import Sizes
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec

CONVOLUTION = "conv"


def has_one_position(node: ir.Node, shape: Sequence[int | None] | None) -> bool:
    """Return whether the node is a convolution, and an input of this shape has one value for each channel."""
    return op_of(node) in Convolution.operators and {*(shape or ())[2:]} == {1}


class Convolution(LayerKind):
    name = CONVOLUTION
    operators: ClassVar[Mapping[str, OpSpec]] = {
        "Conv": OpSpec(layer=name, has_bias_input=True),
        "ConvInteger": OpSpec(layer=name),
        "QLinearConv": OpSpec(layer=name, weight=3),
        f"{RUNTIME_DOMAIN}.QLinearConv": OpSpec(layer=name, weight=3),
        f"{RUNTIME_DOMAIN}.FusedConv": OpSpec(layer=name),
        f"{RUNTIME_DOMAIN}.nchwc.Conv": OpSpec(layer=name),
    }

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        if len(shape) < 3:
            return None
        groups = attribute(node, "group", 1)
        depthwise = shape[1] == 1 and shape[0] == groups
        return Layout(shape, (0, *range(2, len(shape)), 1), paired=not depthwise, groups=groups)

    def describe(self, node: ir.Node, spec: OpSpec, layer: Layer) -> Layer | None:
        fed = with_input(node, layer, channel_axis=1)
        return fed and with_bias_input(node, fed)

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        return sizes.elements(node.outputs[0]) * math.prod(sizes.shape(input_at(node, spec.weight))[1:])

    def input_vectors(
        self, node: ir.Node, layer: Layer, array: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        kernel = layer.weights[0].layout.shape[2:]
        return patches(array, kernel, tuple(attribute(node, "dilations", [1] * len(kernel))), count, rng)


class TransposedConvolution(LayerKind):
    """Its weights are [input channel, output channel of the group, ...]."""

    name = "transposed-conv"
    operators: ClassVar[Mapping[str, OpSpec]] = {"ConvTranspose": OpSpec(layer=name, has_bias_input=True)}

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        channels = (1, 0) if attribute(node, "group", 1) == 1 else (0, 1)
        return Layout(shape, (*channels, *range(2, len(shape)))) if len(shape) > 2 else None

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        return sizes.elements(node.inputs[0]) * math.prod(sizes.shape(input_at(node, spec.weight))[1:])
