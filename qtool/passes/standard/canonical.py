"""Rewrites what exporters write in several ways into the form that the rule table and the kernels know."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_float,
    op_of,
    operand,
    rank_of,
    scalar,
    shape_of,
)
from qtool.passes.exactness import must_be_exact
from qtool.passes.pattern import Edit, axes_of, replace_node
from qtool.passes.standard import all_axes

_INEXACT = ("ReduceMean", "Div", "Pow", "MatMul", "Gemm")  # their canonical form may round differently


def match(node: ir.Node) -> Edit | None:
    matcher = _MATCHERS.get(op_of(node))
    if op_of(node) in _INEXACT and must_be_exact(node):
        return None
    return matcher(node) if matcher and is_float(node.outputs[0]) else None


def _spatial_mean(node: ir.Node) -> Edit | None:
    """Turn a mean over height and width into a GlobalAveragePool, which has int8 and blocked-layout kernels."""
    axes = axes_of(node)
    if rank_of(node.inputs[0]) != 4 or axes is None or sorted(axis % 4 for axis in axes) != [2, 3]:
        return None

    def edit(editor: Editor) -> None:
        pooled = editor.op("GlobalAveragePool", node.inputs[:1], f"{node.name}_pool")
        keep = attribute(node, "keepdims", 1)
        replace_node(editor, node, pooled if keep else editor.op("Flatten", [pooled], f"{node.name}_flat"))

    return edit


def _plain_average_pool(node: ir.Node) -> Edit | None:
    """Drop a `dilations` attribute that dilates nothing, since the int8 kernel refuses any."""

    def edit(_: Editor) -> None:
        node.attributes.pop("dilations")

    return edit if set(attribute(node, "dilations", ())) == {1} else None


def _expanded_scalar(node: ir.Node) -> Edit | None:
    """Turn the Expand of a scalar into a ConstantOfShape."""
    fill = scalar(node.inputs[0])
    if fill is None or rank_of(node.inputs[0]) != 0:
        return None
    tensor = ir.Tensor(np.array([fill], np.float32))
    return lambda e: replace_node(e, node, e.op("ConstantOfShape", node.inputs[1:], f"{node.name}_fill", value=tensor))


def _inverse_of_constant(node: ir.Node) -> Edit | None:
    """Turn `x - c` and `x / c` into an Add and a Mul, which have int8 kernels."""
    array = constant(node.inputs[1])
    if array is None or array.size > 1 << 16 or (node.op_type == "Div" and not np.all(np.abs(array) > 1e-30)):
        return None
    op, inverse = ("Add", -array) if node.op_type == "Sub" else ("Mul", 1 / array)

    def edit(editor: Editor) -> None:
        inputs = [node.inputs[0], editor.constant(inverse, f"{operand(node, 1).name}_inverse")]
        replace_node(editor, node, editor.op(op, inputs, f"{node.name}_{op}"))

    return edit


def _square(node: ir.Node) -> Edit | None:
    """Turn `x ** 2` into the much faster `x * x`, except in a normalization, which onnxruntime fuses by its Pow."""
    if scalar(node.inputs[1]) != 2 or rank_of(node.inputs[1]) != 0:
        return None
    if any(reader.op_type == "ReduceMean" for reader in node.successors()):
        return None
    return lambda e: replace_node(e, node, e.op("Mul", [node.inputs[0], node.inputs[0]], f"{node.name}_square"))


def _sum_of_two(node: ir.Node) -> Edit | None:
    if len(node.inputs) != 2:
        return None
    return lambda e: replace_node(e, node, e.op("Add", node.inputs, f"{node.name}_add"))


def _matrix_product(node: ir.Node) -> Edit | None:
    """Turn a 2-D MatMul into a Gemm. Otherwise onnxruntime would fuse it and any Add after it into a float Gemm."""
    if rank_of(node.inputs[0]) != 2 or rank_of(node.inputs[1]) != 2:
        return None
    return lambda e: replace_node(e, node, e.op("Gemm", node.inputs, f"{node.name}_gemm"))


def _plain_gemm(node: ir.Node) -> Edit | None:
    """Bring a Gemm to what the int8 kernel takes: no alpha, beta or transA, and a constant bias for each column."""
    weight, bias = operand(node, 1), input_at(node, 2)
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    if weight.const_value is None or rank_of(weight) != 2:
        return None
    columns = weight.const_value.shape.numpy()[0 if attribute(node, "transB", 0) else 1]
    offsets = constant(bias)
    per_column = offsets is not None and offsets.shape in ((), (1,), (1, 1), (columns,), (1, columns))
    plain_bias = bias is None or (beta == 1 and per_column and shape_of(bias) == (columns,))
    if alpha == 1 and plain_bias and not attribute(node, "transA", 0):
        return None

    def edit(editor: Editor) -> None:
        x, scaled, addend = operand(node, 0), weight, bias
        if attribute(node, "transA", 0):
            x = editor.op("Transpose", [x], f"{x.name}_transposed", perm=[1, 0])
        if alpha != 1:
            scaled = editor.constant(np.float32(alpha) * np.asarray(constant(weight)), f"{weight.name}_scaled")
        inside = []
        if offsets is not None and per_column:
            row = np.float32(beta) * np.broadcast_to(offsets.ravel(), columns)
            inside, addend = [editor.constant(row, f"{node.name}_bias")], None
        product = editor.op("Gemm", [x, scaled, *inside], f"{node.name}_plain", transB=attribute(node, "transB", 0))
        if addend is not None and beta != 1:
            addend = editor.op("Mul", [addend, editor.constant(np.float32(beta), "beta")], f"{node.name}_beta")
        total = product if addend is None else editor.op("Add", [product, addend], f"{node.name}_add")
        replace_node(editor, node, total, product)

    return edit


_MATCHERS = {
    "ReduceMean": _spatial_mean,
    "AveragePool": _plain_average_pool,
    "Pad": all_axes.match_pad,
    "Resize": all_axes.match_resize,
    "Expand": _expanded_scalar,
    "Sub": _inverse_of_constant,
    "Div": _inverse_of_constant,
    "Pow": _square,
    "Sum": _sum_of_two,
    "MatMul": _matrix_product,
    "Gemm": _plain_gemm,
}
