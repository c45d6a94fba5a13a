"""Fuses a rotary embedding, `x * cos + rotate_half(x) * sin`, into onnxruntime's RotaryEmbedding.

The kernel wants a table of all positions. It gets the rows that the model computes for this run instead, so any
positions and any scheme of frequencies give what they gave.
"""

from itertools import permutations

import numpy as np
import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import attribute, constant, is_float, op_of, operand, producer
from qtool.graph.sizes import Size, from_inputs, same
from qtool.passes.decoder.heads import as_heads, as_tokens, keeps_cache, reshape, runtime_node
from qtool.passes.pattern import unscaled
from qtool.passes.shapes.symbolic import SymbolicShapes
from qtool.passes.simplify.repeats import merge_repeats
from qtool.passes.simplify.shape_arithmetic import vector_of


def rewrite(editor: Editor) -> None:
    if not keeps_cache(graph := editor.model.graph):
        return
    shapes = SymbolicShapes(graph)
    for total in [node for node in graph.all_nodes() if op_of(node) == "Add" and is_float(node.outputs[0])]:
        if found := _find(total, shapes):
            _fuse(editor.at(total), total, shapes, *found)
    if editor.changed:
        merge_repeats(editor)


def _find(total: ir.Node, shapes: SymbolicShapes) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Return the heads of [batch, head, token, size], and the cosines and sines of [batch or 1, 1, token, size]."""
    for straight, crossed in permutations([node for value in total.inputs if (node := producer(value, "Mul"))], 2):
        for x, cos in permutations(straight.inputs):
            for turned, sin in permutations(crossed.inputs):
                batch, _, tokens, size = shape if len(shape := shapes.shape(x) or ()) == 4 else (0, 0, 0, None)
                if not (x and cos and sin and isinstance(size, int) and _is_rotate_half(turned, x, size, shapes)):
                    continue
                tables = all(_fits(table, batch, tokens, size, shapes) for table in (cos, sin))
                if tables and shapes.shape(cos) == shapes.shape(sin) and from_inputs(batch) and from_inputs(tokens):
                    return x, cos, sin
    return None


def _is_rotate_half(value: ir.Value | None, x: ir.Value, size: int, shapes: SymbolicShapes) -> bool:
    """Return whether the value is the second half of `x`, negated, and then the first."""

    def taken(part: ir.Value | None) -> range | None:
        cut = producer(part, "Slice")
        if cut is None or cut.inputs[0] is not x:
            return None
        bounds = [shapes.content(bound) for bound in cut.inputs[1:]]
        if len(bounds) < 3 or bounds[2] not in ((3,), (-1,)) or bounds[3:] not in ([], [(1,)]):
            return None
        (start,), (end,) = bounds[0] or (None,), bounds[1] or (None,)
        return range(size)[start:end] if isinstance(start, int) and isinstance(end, int) else None

    join = producer(value, "Concat")
    if join is None or len(join.inputs) != 2 or attribute(join, "axis") not in (3, -1) or size % 2:
        return False
    negated = producer(join.inputs[0], "Neg")
    halves = range(size // 2, size), range(size // 2)
    return negated is not None and (taken(negated.inputs[0]), taken(join.inputs[1])) == halves


def _fits(table: ir.Value, batch: Size, tokens: Size, size: int, shapes: SymbolicShapes) -> bool:
    shape = shapes.shape(table) or ()
    if len(shape) != 4 or not (shape[0] == 1 or same(shape[0], batch)) or not all(map(from_inputs, shape)):
        return False
    return shape[1] == 1 and same(shape[2], tokens) and shape[3] == size and _has_equal_halves(table, shapes)


def _has_equal_halves(value: ir.Value, shapes: SymbolicShapes) -> bool:
    """Return whether the last axis holds the same angles twice. The kernel reads only the first half."""
    value = unscaled(value)[0]
    if (array := constant(value)) is not None:
        half = array.shape[-1] // 2 if array.ndim else 0
        return half > 0 and np.array_equal(array[..., :half], array[..., half:])
    node, shape = value.producer(), shapes.shape(value)
    if node is None or not shape or not node.inputs or not (before := shapes.shape(node.inputs[0])):
        return False
    if op_of(node) == "Concat":
        last = attribute(node, "axis") in (-1, len(shape) - 1)
        return last and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    takes_rows = op_of(node) == "Gather" and attribute(node, "axis", 0) % len(before) < len(before) - 1
    keeps_rows = op_of(node) in ("Cos", "Sin", "Cast", "Unsqueeze", "Squeeze", "Reshape", "Expand", "Slice")
    return (takes_rows or keeps_rows) and before[-1] == shape[-1] and _has_equal_halves(operand(node, 0), shapes)


def _fuse(editor: Editor, total: ir.Node, shapes: SymbolicShapes, heads: ir.Value, *tables: ir.Value) -> None:
    batch, count, tokens, size = shapes.shape(heads) or ()
    assert isinstance(size, int)

    op, integers = editor.builder("rotary"), editor.integers
    # The kernel wants a row for each token, even where the batch is empty or one angle serves all tokens.
    spare = vector_of(editor, [0, 0, tokens, 0])

    def rows(table: ir.Value) -> ir.Value:
        half = editor.op("Slice", [table, *map(integers, (0, size // 2, -1))], f"{table.name}_half")
        return editor.op("Pad", [reshape(editor, half, -1, size // 2), spare], f"{table.name}_rows")

    zero, one, two = (editor.constant(np.int64(number), "row") for number in range(3))
    own_batch, own_tokens = (op("Gather", op("Shape", tables[0]), axis) for axis in (zero, two))
    firsts = op("Unsqueeze", op("Mul", op("Range", zero, own_batch, one), own_tokens), integers(1))
    numbers = op("Expand", op("Add", firsts, op("Range", zero, own_tokens, one)), vector_of(editor, [batch, tokens]))
    inputs = [as_tokens(editor, heads, shapes), numbers, *map(rows, tables)]
    turned = runtime_node(editor, "RotaryEmbedding", inputs, f"{total.name}_rotary").outputs[0]
    editor.replace(total.outputs[0], as_heads(editor, turned, count, size))
