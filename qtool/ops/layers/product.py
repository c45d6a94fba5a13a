"""Matrix products. With a constant matrix on the right, a product is a layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import attribute, constant_after, input_at, name_of, producer, rank_of
from qtool.numerics.layouts import Layout
from qtool.ops.layer import Layer, LayerKind, with_bias_input, with_input
from qtool.ops.layers.experts import as_stack, stack_layout
from qtool.ops.sizes import Sizes
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec

PRODUCT = "matrix"
_RUNTIME_PRODUCTS = ("FusedMatMul", "FusedGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits")


class Product(LayerKind):
    name = PRODUCT
    needs_weights = False
    operators: ClassVar[Mapping[str, OpSpec]] = {
        "MatMul": OpSpec(layer=name, unfused_bias=True),
        "Gemm": OpSpec(layer=name, has_bias_input=True),
        "MatMulInteger": OpSpec(layer=name),
        "QLinearMatMul": OpSpec(layer=name, weight=3),
        f"{RUNTIME_DOMAIN}.QGemm": OpSpec(layer=name, weight=3),
        **{f"{RUNTIME_DOMAIN}.{op}": OpSpec(layer=PRODUCT) for op in _RUNTIME_PRODUCTS},
    }

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        order = (0, 1) if attribute(node, "transB", 0) else (1, 0)
        return Layout(shape, order, paired=True) if len(shape) == 2 else stack_layout(shape, inputs_last=False)

    def describe(self, node: ir.Node, spec: OpSpec, layer: Layer) -> Layer | None:
        if len(layer.weights[0].layout.shape) > 2:
            return as_stack(layer)
        fed = with_input(node, layer, channel_axis=-1)
        if fed is None or attribute(node, "transA", 0) or attribute(node, "alpha", 1) != 1:
            return None
        if (split := producer(node.inputs[0], "Split")) and _deals_out_rows(split):
            fed = replace(layer, router=name_of(split))
        if not spec.unfused_bias:
            return with_bias_input(node, fed)
        if (found := constant_after(node.outputs[0], "Add")) and found[1].shape == (fed.weights[0].layout.channels,):
            add, position = found[0], int(found[0].inputs[0] is node.outputs[0])
            return replace(fed, output=name_of(add.outputs[0]), bias=(name_of(add), position))
        return fed

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        left = sizes.shape(node.inputs[0])
        return sizes.elements(node.outputs[0]) * left[-2 if attribute(node, "transA", 0) and len(left) > 1 else -1]


def _deals_out_rows(split: ir.Node) -> bool:
    """Return whether a Split cuts a matrix into runs of rows whose lengths are counted from the data."""
    lengths = input_at(split, 1)
    return attribute(split, "axis", 0) == 0 and rank_of(split.inputs[0]) == 2 and bool(producer(lengths, "ReduceSum"))
