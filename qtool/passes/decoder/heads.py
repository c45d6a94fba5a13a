"""Converts between attention's layouts: tokens [batch, token, heads * size] and heads [batch, head, token, size]."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, op_of, operand, producer
from qtool.graph.sizes import Size, same_shape
from qtool.ops.spec import RUNTIME_DOMAIN
from qtool.passes.shapes.symbolic import SymbolicShapes

SWAP_HEADS, SWAP_LAST, HEADS_THEN_LAST = (0, 2, 1, 3), (0, 1, 3, 2), (0, 2, 3, 1)
_REARRANGING = ("Unsqueeze", "Expand", "Reshape", "Transpose")


def keeps_cache(main: ir.Graph) -> bool:
    """Whether the model gives out keys or values that it also attends to, as a decoder does for its next step."""
    outputs = (value for graph in (main, *main.subgraphs()) for value in graph.outputs)
    return any(producer(value, "Concat", "Transpose") and _is_attended(value) for value in outputs)


def _is_attended(value: ir.Value) -> bool:
    for reader, index in value.uses():
        if op_of(reader) == "MatMul" and index == 1 and producer(reader.inputs[0], "Softmax", "Where"):
            return True
        if op_of(reader) in _REARRANGING and index == 0 and _is_attended(reader.outputs[0]):
            return True
    return False


def transposed(value: ir.Value | None, order: Sequence[int]) -> ir.Value | None:
    """Return `x`, if the value is `x` with its axes in this order."""
    node = producer(value, "Transpose")
    return node.inputs[0] if node and tuple(attribute(node, "perm", ())) == tuple(order) else None


def tokens_before_split(heads: ir.Value, shapes: SymbolicShapes, order: Sequence[int] = SWAP_HEADS) -> ir.Value | None:
    """Return the tokens that were split into these heads."""
    split = producer(transposed(heads, order), "Reshape")
    before, after = (shapes.shape(split.inputs[0]), shapes.shape(split.outputs[0])) if split else (None, None)
    if split and before and after and len(before) == 3 and same_shape(before[:2], after[:2]):
        return operand(split, 0)
    return None


def as_tokens(editor: Editor, heads: ir.Value, shapes: SymbolicShapes) -> ir.Value:
    if tokens := tokens_before_split(heads, shapes):
        return tokens
    split = transposed(heads, SWAP_HEADS) or transpose(editor, heads, SWAP_HEADS)
    _, count, _, size = shapes.shape(heads) or (None,) * 4
    return reshape(editor, split, 0, 0, count * size if isinstance(count, int) and isinstance(size, int) else -1)


def as_heads(editor: Editor, tokens: ir.Value, count: Size, size: int) -> ir.Value:
    split = reshape(editor, tokens, 0, 0, count if isinstance(count, int) else -1, size)
    return transpose(editor, split, SWAP_HEADS)


def with_rows_of(editor: Editor, value: ir.Value, other: ir.Value, rank: int) -> ir.Value:
    """Broadcast a batch of one to that of `other`, as a MatMul does and the attention kernel does not."""
    op = editor.builder(f"{value.name}_batch")
    rows = op("Gather", op("Shape", other), editor.integers(0))
    return op("Expand", value, op("Concat", rows, editor.integers(*[1] * (rank - 1)), axis=0))


def reshape(editor: Editor, value: ir.Value, *sizes: int) -> ir.Value:
    """A size of 0 keeps an axis. Beside an empty axis, a size of -1 is an error."""
    return editor.op("Reshape", [value, editor.integers(*sizes)], f"{value.name}_reshaped")


def transpose(editor: Editor, value: ir.Value, order: Sequence[int]) -> ir.Value:
    return editor.op("Transpose", [value], f"{value.name}_transposed", perm=list(order))


def runtime_node(
    editor: Editor, op: str, inputs: Sequence[ir.Value | None], name: str, outputs: int = 1, **attributes: Any
) -> ir.Node:
    """Add one of onnxruntime's own operators, and set its output types, which onnx cannot infer."""
    node = editor.node(f"{RUNTIME_DOMAIN}.{op}", inputs, name, outputs, **attributes)
    for value in node.outputs:
        value.type = ir.TensorType(ir.DataType.FLOAT)
    return node
