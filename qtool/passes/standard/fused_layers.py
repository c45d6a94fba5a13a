"""Splits the layers that onnxruntime's optimizers fused with their neighbours into plain nodes.

The runtime fuses them anew as it loads the model, in float or in int8. Fused nodes without weights stay.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant_at, input_at, is_constant, is_float, op_of, operand, rank_of
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import Edit, replace_node

_ADDEND = 3
_GEMM_ATTRIBUTES = ("alpha", "beta", "transA", "transB")
# The activations that can be fused, each with the attributes that its parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish", "Clip"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def match(node: ir.Node) -> Edit | None:
    unfuse = _UNFUSE.get(op_of(node))
    if unfuse is None or not is_constant(input_at(node, 1)) or not is_float(node.inputs[1]):
        return None
    return unfuse(node) if attribute(node, "activation", "") in _ACTIVATIONS else None


def _activated(editor: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    """Apply the fused node's activation to `x`, as nodes of its own."""
    op, name = attribute(node, "activation", ""), f"{node.name}_activation"
    listed = attribute(node, "activation_params", ())
    if op == "Clip":
        return editor.op(op, [x, *(editor.constant(np.float32(bound), f"{name}_bound") for bound in listed)], name)
    if op == "HardSwish":  # an operator only from opset 14 on
        return editor.op("Mul", [x, editor.op("HardSigmoid", [x], f"{name}_gate", alpha=1 / 6, beta=0.5)], name)
    named = {key: attribute(node, f"activation_{key}") for key in _ACTIVATIONS[op]}
    return editor.op(op, [x], name, **named | dict(zip(named, listed, strict=False))) if op else x


def unfuse_convolution(node: ir.Node) -> Edit:
    def edit(editor: Editor) -> None:
        kept = {name: found for name, found in node.attributes.items() if not name.startswith("activation")}
        inputs = [value for value in node.inputs[:_ADDEND] if value is not None]
        total = layer = editor.op("Conv", inputs, f"{node.name}_conv", **kept)
        if (addend := input_at(node, _ADDEND)) is not None:
            total = editor.op("Add", [layer, addend], f"{node.name}_add")
        replace_node(editor, node, _activated(editor, node, total), layer)

    return edit


def _gemm(node: ir.Node) -> Edit:
    def edit(editor: Editor) -> None:
        kept = {name: found for name, found in node.attributes.items() if name in _GEMM_ATTRIBUTES}
        layer = editor.op("Gemm", node.inputs, f"{node.name}_gemm", **kept)
        replace_node(editor, node, _activated(editor, node, layer), layer)

    return edit


def _product(node: ir.Node) -> Edit | None:
    moves_batch, transposes = attribute(node, "transBatchA", 0), attribute(node, "transA", 0)
    rank = rank_of(node.inputs[0])
    if rank_of(node.inputs[1]) != 2 or attribute(node, "transBatchB", 0) or ((moves_batch or transposes) and not rank):
        return None

    def edit(editor: Editor) -> None:
        x, weight, alpha = operand(node, 0), operand(node, 1), attribute(node, "alpha", 1.0)
        if rank and rank > 1 and (moves_batch or transposes):
            order = [*range(1, rank - 1), 0, rank - 1] if moves_batch else [*range(rank)]
            order[-2:] = order[-2:][:: -1 if transposes else 1]
            x = editor.op("Transpose", [x], f"{node.name}_rows", perm=order)
        if alpha != 1 or attribute(node, "transB", 0):
            array = constant_at(node, 1).T if attribute(node, "transB", 0) else constant_at(node, 1)
            weight = editor.constant(np.float32(alpha) * array, f"{weight.name}_plain")
        replace_node(editor, node, editor.op("MatMul", [x, weight], f"{node.name}_product"))

    return edit


_UNFUSE = {
    f"{RUNTIME_DOMAIN}.FusedConv": unfuse_convolution,
    f"{RUNTIME_DOMAIN}.FusedGemm": _gemm,
    f"{RUNTIME_DOMAIN}.FusedMatMul": _product,
    f"{RUNTIME_DOMAIN}.TransposeMatMul": _product,
}
