"""Keeping onnxruntime's optimizer from undoing the plan.

A Sum of one input changes nothing, and is the one such node that the optimizer neither removes nor looks through.
"""

from __future__ import annotations

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import input_at, is_constant, op_of, operand, producer

# The optimizer moves Q and DQ across these.
_TRANSPARENT = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Identity")
_SELF_QUANTIZED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def add_fences(editor: Editor) -> None:
    for node in list(editor.model.graph.all_nodes()):
        if _would_be_quantized(node) or _would_unfuse(node):
            node.replace_input_with(0, editor.at(node).op("Sum", node.inputs[:1], f"{node.name}_fence"))


def _would_be_quantized(node: ir.Node) -> bool:
    """A float layer between a DQ and a Q has its weights quantized by the runtime, crudely."""
    if op_of(node) not in _SELF_QUANTIZED or producer(node.inputs[1], "DequantizeLinear"):
        return False
    if not is_constant(node.inputs[1]) and not _is_stored(node.inputs[1]):
        return False
    value = node.inputs[0]
    while source := producer(value, *_TRANSPARENT):
        value = source.inputs[0]
    return producer(value, "DequantizeLinear") is not None and _reaches_quantize(node)


def _is_stored(value: ir.Value | None) -> bool:
    cast = producer(scaled.inputs[0], "Cast") if (scaled := producer(value, "Mul")) else None
    return cast is not None and is_constant(cast.inputs[0])


def _reaches_quantize(layer: ir.Node) -> bool:
    passes = (*_TRANSPARENT, "Relu", "Clip")
    pending = [(reader, op_of(layer) == "MatMul") for reader in layer.successors()]
    while pending:
        node, may_add = pending.pop()
        if op_of(node) == "QuantizeLinear":
            return True
        if op_of(node) in passes or (may_add and op_of(node) == "Add"):
            pending += [(reader, False) for reader in node.successors()]
    return False


def _would_unfuse(node: ir.Node) -> bool:
    """An int8 product with a float output falls back to float if a Q is one of several readers of that output."""
    if op_of(node) != "QuantizeLinear":
        return False
    value, shared = operand(node, 0), False
    while True:
        shared |= len(value.uses()) > 1 or value.is_graph_output()
        if source := producer(value, *_TRANSPARENT):
            value = operand(source, 0)
            continue
        if add := producer(value, "Add"):
            value = next((x for x in add.inputs if x is not None and producer(x, "MatMul")), value)
        product = producer(value, "Gemm", "MatMul")
        return shared and product is not None and producer(input_at(product, 1), "DequantizeLinear") is not None
