"""Ties embeddings: a head whose weight is an embedding table transposed becomes a Gemm that reads the table."""

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant,
    constant_after,
    is_constant,
    name_of,
    op_of,
    operand,
    other_operand,
    weight_shape,
)

OPSET = 14  # from which a Reshape can be given a size of 0
_ROWS_AT_ONCE = 256  # comparing with a transposed matrix is quick only while both sides stay in the cache


def rewrite(editor: Editor) -> None:
    nodes = list(editor.model.graph.all_nodes())
    tables = dict.fromkeys(operand(node, 0) for node in nodes if _looks_up_rows(node))
    weights = dict.fromkeys(operand(node, 1) for node in nodes if _is_head(node))
    tied = {weight: table for table in tables for weight in weights if _is_transposed(weight, table)}
    for head in [node for node in nodes if _is_head(node) and node.inputs[1] in tied]:
        _read_table(editor.at(head), head, tied[operand(head, 1)])


def _looks_up_rows(node: ir.Node) -> bool:
    return op_of(node) == "Gather" and attribute(node, "axis", 0) == 0 and len(weight_shape(node.inputs[0])) == 2


def _is_head(node: ir.Node) -> bool:
    if op_of(node) not in ("MatMul", "Gemm") or attribute(node, "transB", 0):
        return False
    return not is_constant(node.inputs[0]) and len(weight_shape(node.inputs[1])) == 2


def _is_transposed(weight: ir.Value, table: ir.Value) -> bool:
    if weight_shape(weight) != weight_shape(table)[::-1]:
        return False
    columns, rows = np.asarray(constant(weight)), np.asarray(constant(table))
    blocks = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows), _ROWS_AT_ONCE))
    return all(np.array_equal(columns[:, block].T, rows[block]) for block in blocks)


def _read_table(editor: Editor, head: ir.Node, table: ir.Value) -> None:
    if op_of(head) == "Gemm":
        editor.set_attributes(head, transB=1)
        editor.set_input(head, 1, table)
        return
    x, result, name = operand(head, 0), head.outputs[0], name_of(head)
    (words, width), bias = weight_shape(table), []
    if (added := constant_after(result, "Add")) and added[1].shape == (words,):
        bias, result = [other_operand(added[0], result)], added[0].outputs[0]
    rows = editor.op("Reshape", [x, editor.integers(-1, width)], f"{name}_rows")
    product = editor.op("Gemm", [rows, table, *bias], f"{name}_tied", transB=1)
    bounds = editor.integers(0), editor.integers(-1)
    leading = editor.op("Slice", [editor.op("Shape", [x], f"{name}_shape"), *bounds], f"{name}_leading")
    shape = editor.op("Concat", [leading, editor.integers(words)], f"{name}_sizes", axis=0)
    editor.replace(result, editor.op("Reshape", [product, shape], f"{name}_tokens", allowzero=1), product)
