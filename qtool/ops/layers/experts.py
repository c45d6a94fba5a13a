"""Weights of several experts in one tensor: a stack of matrices, and onnxruntime's mixture of experts."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import attribute, input_at, shape_of
from qtool.numerics.layouts import Layout
from qtool.ops.layer import Layer, LayerKind
from qtool.ops.sizes import Sizes
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec
from qtool.runtime.probe import takes_attribute

STACK, MIXTURE = "stack", "mixture"
INTEGER_MIXTURE = f"{RUNTIME_DOMAIN}.QMoE"
ROUTER, GATE_WEIGHTS = 1, 6  # positions among the inputs of MoE


class Stack(LayerKind):
    """Matrices that a node picks from or multiplies with. No kernel is worth it, so they can only be stored."""

    name = STACK
    needs_weights = False

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        readers = node.outputs[0].uses()
        return stack_layout(shape, inputs_last=not any(r.op_type == "MatMul" and at == 1 for r, at in readers))

    def describe(self, node: ir.Node, spec: OpSpec, layer: Layer) -> Layer | None:
        return as_stack(layer)


class Mixture(LayerKind):
    """It routes each token to `k` experts, each of two products. Its weights are [expert, output, input]."""

    name = MIXTURE
    operators: ClassVar[Mapping[str, OpSpec]] = {
        f"{RUNTIME_DOMAIN}.MoE": OpSpec(layer=name, weight=2),
        INTEGER_MIXTURE: OpSpec(layer=name, weight=2),
    }

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        return stack_layout(shape, inputs_last=True) if len(shape) == 3 else None

    def describe(self, node: ir.Node, spec: OpSpec, layer: Layer) -> Layer | None:
        _, _, width = layer.weights[0].layout.shape
        # MoE also takes shapes that name the last two axes the other way round.
        is_plain = (shape_of(node.inputs[0]) or (None,))[-1] == width and input_at(node, GATE_WEIGHTS) is None
        # Releases without this attribute restore the experts to float on every run.
        is_quick = takes_attribute(INTEGER_MIXTURE, "accuracy_level")
        return layer if is_plain and is_quick else as_stack(layer)

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        _, hidden, _ = sizes.shape(input_at(node, spec.weight)) or (0, 0, 0)
        halves = 2 if attribute(node, "swiglu_fusion", 0) else 1  # the first product also gives the gates
        return attribute(node, "k", 1) * sizes.elements(node.inputs[0]) * (hidden + hidden / halves)


def stack_layout(shape: tuple[int, ...], *, inputs_last: bool) -> Layout | None:
    """Return a row for each output channel of each matrix."""
    if len(shape) < 3:
        return None
    *matrices, first, last = range(len(shape))
    return Layout(shape, (*matrices, *((first, last) if inputs_last else (last, first))), len(shape) - 1)


def as_stack(layer: Layer) -> Layer | None:
    return replace(layer, kind=STACK) if layer.worth_storing else None


def experts_reached(picks: float, experts: int) -> float:
    """Return how many experts that many random picks reach on average."""
    return experts * (1 - math.pow(1 - 1 / experts, picks))
