"""Splits the layers that onnxruntime's optimizers fused with their neighbours into plain nodes.

The runtime fuses them anew as it loads the model, in float or in int8. Fused nodes without weights stay.
"""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant_at, input_at, op_of, operand, rank_of, weight_shape
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.pattern import at_each

_ADDEND = 3
_GEMM_ATTRIBUTES = ("alpha", "beta", "transA", "transB")
# The activations that can be fused, each with the attributes that its parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish", "Clip"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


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


def unfuse_convolution(editor: Editor, node: ir.Node) -> None:
    kept = {name: found for name, found in node.attributes.items() if not name.startswith("activation")}
    inputs = [value for value in node.inputs[:_ADDEND] if value is not None]
    total = layer = editor.op("Conv", inputs, f"{node.name}_conv", **kept)
    if (addend := input_at(node, _ADDEND)) is not None:
        total = editor.op("Add", [layer, addend], f"{node.name}_add")
    editor.replace_node(node, _activated(editor, node, total), layer)


def _gemm(editor: Editor, node: ir.Node) -> None:
    kept = {name: found for name, found in node.attributes.items() if name in _GEMM_ATTRIBUTES}
    layer = editor.op("Gemm", node.inputs, f"{node.name}_gemm", **kept)
    editor.replace_node(node, _activated(editor, node, layer), layer)


def _product(editor: Editor, node: ir.Node) -> None:
    moves_batch, transposes = attribute(node, "transBatchA", 0), attribute(node, "transA", 0)
    rank = rank_of(node.inputs[0])
    if rank_of(node.inputs[1]) != 2 or attribute(node, "transBatchB", 0) or ((moves_batch or transposes) and not rank):
        return
    x, weight, alpha = operand(node, 0), operand(node, 1), attribute(node, "alpha", 1.0)
    if rank and rank > 1 and (moves_batch or transposes):
        order = [*range(1, rank - 1), 0, rank - 1] if moves_batch else [*range(rank)]
        order[-2:] = order[-2:][:: -1 if transposes else 1]
        x = editor.op("Transpose", [x], f"{node.name}_rows", perm=order)
    if alpha != 1 or attribute(node, "transB", 0):
        array = constant_at(node, 1).T if attribute(node, "transB", 0) else constant_at(node, 1)
        weight = editor.constant(np.float32(alpha) * array, f"{weight.name}_plain")
    editor.replace_node(node, editor.op("MatMul", [x, weight], f"{node.name}_product"))


_UNFUSE = {
    f"{RUNTIME_DOMAIN}.FusedConv": unfuse_convolution,
    f"{RUNTIME_DOMAIN}.FusedGemm": _gemm,
    f"{RUNTIME_DOMAIN}.FusedMatMul": _product,
    f"{RUNTIME_DOMAIN}.TransposeMatMul": _product,
}


@at_each(*_UNFUSE, exact=True)
def rewrite(editor: Editor, node: ir.Node) -> None:
    if weight_shape(input_at(node, 1)) and attribute(node, "activation", "") in _ACTIVATIONS:
        _UNFUSE[op_of(node)](editor, node)
