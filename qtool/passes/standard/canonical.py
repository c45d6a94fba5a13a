"""Rewrites what exporters write in several ways into the form that the rule table and the kernels know."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    is_constant,
    is_float,
    operand,
    producer,
    rank_of,
    scalar,
    shape_of,
    weight_shape,
)
from qtool.passes.exactness import must_be_exact
from qtool.passes.pattern import at_each, axes_of
from qtool.passes.standard import all_axes

_INEXACT = ("ReduceMean", "Div", "Pow", "MatMul", "Gemm")  # their canonical form may round differently


def _spatial_mean(editor: Editor, node: ir.Node) -> None:
    """Turn a mean over height and width into a GlobalAveragePool, which has int8 and blocked-layout kernels."""
    axes = axes_of(node)
    if rank_of(node.inputs[0]) != 4 or axes is None or sorted(axis % 4 for axis in axes) != [2, 3]:
        return
    if not _has_pixels(operand(node, 0)):  # a mean takes a map without any, and a pool does not
        return
    pooled = editor.op("GlobalAveragePool", node.inputs[:1], f"{node.name}_pool")
    keep = attribute(node, "keepdims", 1)
    editor.replace_node(node, pooled if keep else editor.op("Flatten", [pooled], f"{node.name}_flat"))


def _has_pixels(value: ir.Value) -> bool:
    """Return whether the map has a fixed size, or comes from a convolution, which fails on an empty one."""
    while not all((shape_of(value) or (None,) * 4)[2:]) and not producer(value, "Conv", "ConvTranspose"):
        source = value.producer()
        earlier = [x for x in source.inputs if x and not is_constant(x)] if source else []
        if not earlier:
            return False
        value = earlier[0]
    return True


def _plain_average_pool(editor: Editor, node: ir.Node) -> None:
    """Drop a `dilations` attribute that dilates nothing, since the int8 kernel refuses any."""
    if set(attribute(node, "dilations", ())) == {1}:
        editor.set_attributes(node, dilations=None)


def _expanded_scalar(editor: Editor, node: ir.Node) -> None:
    """Turn the Expand of a scalar into a ConstantOfShape."""
    fill = scalar(node.inputs[0])
    if fill is None or rank_of(node.inputs[0]) != 0:
        return
    tensor = ir.Tensor(np.array([fill], np.float32))
    editor.replace_node(node, editor.op("ConstantOfShape", node.inputs[1:], f"{node.name}_fill", value=tensor))


def _inverse_of_constant(editor: Editor, node: ir.Node) -> None:
    """Turn `x - c` and `x / c` into an Add and a Mul, which have int8 kernels."""
    array = constant(node.inputs[1])
    if array is None or array.size > 1 << 16 or (node.op_type == "Div" and not np.all(np.abs(array) > 1e-30)):
        return
    op, inverse = ("Add", -array) if node.op_type == "Sub" else ("Mul", 1 / array)
    inputs = [node.inputs[0], editor.constant(inverse, f"{operand(node, 1).name}_inverse")]
    editor.replace_node(node, editor.op(op, inputs, f"{node.name}_{op}"))


def _square(editor: Editor, node: ir.Node) -> None:
    """Turn `x ** 2` into the much faster `x * x`, except in a normalization, which onnxruntime fuses by its Pow."""
    if scalar(node.inputs[1]) != 2 or rank_of(node.inputs[1]) != 0:
        return
    if any(reader.op_type == "ReduceMean" for reader in node.successors()):
        return
    editor.replace_node(node, editor.op("Mul", [node.inputs[0], node.inputs[0]], f"{node.name}_square"))


def _sum_of_two(editor: Editor, node: ir.Node) -> None:
    if len(node.inputs) == 2:
        editor.replace_node(node, editor.op("Add", node.inputs, f"{node.name}_add"))


def _matrix_product(editor: Editor, node: ir.Node) -> None:
    """Turn a 2-D MatMul into a Gemm. Otherwise onnxruntime would fuse it and any Add after it into a float Gemm."""
    if rank_of(node.inputs[0]) == rank_of(node.inputs[1]) == 2:
        editor.replace_node(node, editor.op("Gemm", node.inputs, f"{node.name}_gemm"))


def _plain_gemm(editor: Editor, node: ir.Node) -> None:
    """Bring a Gemm to what the int8 kernel takes: no alpha, beta or transA, and a constant bias for each column."""
    weight, bias = operand(node, 1), input_at(node, 2)
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    if len(shape := weight_shape(weight)) != 2:
        return
    columns = shape[0 if attribute(node, "transB", 0) else 1]
    offsets = constant(bias)
    per_column = offsets is not None and offsets.shape in ((), (1,), (1, 1), (columns,), (1, columns))
    plain_bias = bias is None or (beta == 1 and weight_shape(bias) == (columns,))
    if alpha == 1 and plain_bias and not attribute(node, "transA", 0):
        return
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
    editor.replace_node(node, total, product)


_FORMS = {
    "ReduceMean": _spatial_mean,
    "AveragePool": _plain_average_pool,
    "Pad": all_axes.complete_pad,
    "Resize": all_axes.complete_resize,
    "Expand": _expanded_scalar,
    "Sub": _inverse_of_constant,
    "Div": _inverse_of_constant,
    "Pow": _square,
    "Sum": _sum_of_two,
    "MatMul": _matrix_product,
    "Gemm": _plain_gemm,
}


@at_each(*_FORMS, exact=True)
def rewrite(editor: Editor, node: ir.Node) -> None:
    if is_float(node.outputs[0]) and not (node.op_type in _INEXACT and must_be_exact(node)):
        _FORMS[node.op_type](editor, node)
