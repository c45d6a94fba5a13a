"""The two products of activations in an attention layer."""

from __future__ import annotations

import onnx_ir as ir

from qtool.graph.query import op_of, producer


def in_attention(product: ir.Node) -> bool:
    """Return whether a product of two activations makes or applies the scores of a Softmax."""
    between = ("Add", "Mul", "Div", "Sub", "Where", "Reshape", "Cast", "Transpose", "Flatten", "Tanh", "Max")
    before, after = [product.inputs[0]], list(product.successors())
    for _ in range(8):
        if any(producer(value, "Softmax") for value in before) or any(op_of(node) == "Softmax" for node in after):
            return True
        before = [source for value in before if (node := producer(value, *between)) for source in node.inputs][:16]
        after = [reader for node in after if op_of(node) in between for reader in node.successors()][:16]
    return False
