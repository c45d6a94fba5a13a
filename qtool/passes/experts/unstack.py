"""Gives each expert of a stack a product of its own, which then is a layer like any other.

onnxruntime packs only a constant matrix for its kernels, and a Gather copies a whole matrix for every token. Here the
tokens are sorted by expert instead, and an expert that none picks gets an empty tensor.
"""

import math

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.modules import record_former_names
from qtool.graph.query import constant, op_of, shape_of, weight_shape
from qtool.passes.experts.pattern import StackedProduct, stacked_product
from qtool.passes.pattern import at_each

OPSET = 14  # for a Reshape that allows sizes of zero
# Every expert's nodes take time, picked or not. For a single token to be no slower, the smallest run must use this
# many weights for each expert of the stack.
_LEAST_ROUTED = 1 << 15
_LEAST_BATCHED = 1 << 18  # the same where every run uses all experts, and no copying is saved
_LEAST_STACKED = 1 << 10  # weights in a matrix that is worth moving its product's operands for
_SPARE = "?"  # the label of an axis that only makes a vector a matrix


@at_each("MatMul", "Einsum")
def rewrite(editor: Editor, node: ir.Node) -> None:
    if not (found := stacked_product(node)):
        return
    *counts, height, width = weight_shape(found.stack)
    size, count = height * width, math.prod(counts)
    depth = (shape_of(found.x) or ())[found.given.index(found.summed)]
    if depth not in (None, width if found.is_transposed else height):  # an Einsum can broadcast that axis
        return
    if found.picks is not None:
        least_picks = math.prod(length or 1 for length in shape_of(found.picks) or ())
        if least_picks * size >= _LEAST_ROUTED * count:
            _finish(editor, node, found, _routed(editor, node, found, found.picks), found.rows)
    elif size >= _LEAST_BATCHED and count > 1 and count in counts:
        _finish(editor, node, found, *_split(editor, node, found, found.experts[counts.index(count)]))
    elif size >= _LEAST_STACKED and (op_of(node) == "Einsum" or node.inputs[1] is not found.stack):
        _finish(editor, node, found, *_batched(editor, node, found))


def _routed(editor: Editor, node: ir.Node, found: StackedProduct, picks: ir.Value) -> ir.Value:
    op, integers, count = editor.builder(f"{node.name}_routing"), editor.integers, weight_shape(found.stack)[0]
    x = _aligned(editor, node, found.x, found.given, found.rows + found.summed)
    picks = _aligned(editor, node, op("Cast", picks, to=ir.DataType.INT64), found.experts, found.rows)
    picks = op("Expand", picks, op("Slice", op("Shape", x), integers(0), integers(-1)))
    shape = op("Shape", picks)
    rows = op("Flatten", op("Expand", x, op("Concat", shape, integers(1), axis=0)), axis=len(found.rows))
    picks = op("Mod", op("Reshape", picks, integers(-1)), integers(count))  # an index can count from the end

    def sorting(numbers: ir.Value) -> ir.Value:
        return editor.node("TopK", [numbers, op("Shape", numbers)], f"{node.name}_order", 2, largest=0).outputs[1]

    matches = op("Equal", picks, editor.constant(np.arange(count, dtype=np.int64)[:, None], "experts"))
    lengths = op("ReduceSum", op("Cast", matches, to=ir.DataType.INT64), integers(1), keepdims=0)
    order = sorting(picks)
    parts = editor.node("Split", [op("Gather", rows, order), lengths], f"{node.name}_tokens", count, axis=0).outputs
    return op("Gather", _products(editor, node, found, list(parts)), op("Reshape", sorting(order), shape, allowzero=1))


def _split(editor: Editor, node: ir.Node, found: StackedProduct, expert: str) -> tuple[ir.Value, str]:
    """Multiply by every expert in turn. Return the result, and the labels of its axes before the last."""
    rows, count = expert + found.rows.replace(expert, ""), math.prod(weight_shape(found.stack)[:-2])
    x = _aligned(editor, node, found.x, found.given, rows + found.summed)
    length = dict(zip(found.given, shape_of(found.x) or (), strict=True)).get(expert, 1)
    if length == 1:
        return _products(editor, node, found, [x] * count), rows
    if length is None:  # it may turn out to be 1
        x = editor.op("Expand", [x, editor.integers(count, *[1] * len(rows))], f"{node.name}_repeated")
    parts = editor.node("Split", [x, editor.integers(*[1] * count)], f"{node.name}_inputs", count, axis=0).outputs
    return _products(editor, node, found, list(parts)), rows


def _batched(editor: Editor, node: ir.Node, found: StackedProduct) -> tuple[ir.Value, str]:
    """Write one MatMul with the whole stack on its right, which is the form in which the stack is a layer's weight."""
    *outer, inner = [label for label in found.rows if label not in found.experts] or [_SPARE]
    rows = "".join(outer) + found.experts + inner
    x = _aligned(editor, node, found.x, found.given, rows + found.summed)
    stack = found.stack
    if found.is_transposed:
        stack = editor.once((stack, "turned"), lambda: editor.constant(_matrices(found), f"{found.stack.name}_turned"))
    return _named_after(node, editor.op("MatMul", [x, stack], f"{node.name}_product")), rows


def _products(editor: Editor, node: ir.Node, found: StackedProduct, parts: list[ir.Value]) -> ir.Value:
    def unstacked() -> list[ir.Value]:
        matrices = _matrices(found)
        each = enumerate(matrices.reshape(-1, *matrices.shape[-2:]))
        return [editor.constant(matrix, f"{found.stack.name}_expert{number}") for number, matrix in each]

    weights = editor.once((found.stack, found.is_transposed), unstacked)
    results = [
        _named_after(node, editor.op("MatMul", operands, f"{node.name}_expert{number}"))
        for number, operands in enumerate(zip(parts, weights, strict=True))
    ]
    return editor.op("Concat", results, f"{node.name}_experts", axis=0)


def _matrices(found: StackedProduct) -> np.ndarray:
    array = constant(found.stack)
    assert array is not None
    return np.matrix_transpose(array) if found.is_transposed else array


def _named_after(node: ir.Node, result: ir.Value) -> ir.Value:
    """Let the patterns that match the old node match the new product too."""
    if product := result.producer():
        record_former_names(product, [node])
    return result


def _aligned(editor: Editor, node: ir.Node, x: ir.Value, labels: str, wanted: str) -> ir.Value:
    """Put the axes in the wanted order, with a length of 1 for those that the tensor lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    if order != sorted(order):
        x = editor.op("Transpose", [x], f"{node.name}_moved", perm=order)
    lacking = [axis for axis, label in enumerate(wanted) if label not in labels]
    return editor.op("Unsqueeze", [x, editor.integers(*lacking)], f"{node.name}_widened") if lacking else x


def _finish(editor: Editor, node: ir.Node, found: StackedProduct, y: ir.Value, rows: str) -> None:
    """Sum over the axes that the result lacks, and put the others in its order."""
    if gone := [axis for axis, label in enumerate(rows) if label not in found.wanted]:
        y = editor.op("ReduceSum", [y, editor.integers(*gone)], f"{node.name}_sum", keepdims=0)
    kept = "".join(label for label in rows + found.column if label in found.wanted)
    editor.replace(node.outputs[0], _aligned(editor, node, y, kept, found.wanted))
