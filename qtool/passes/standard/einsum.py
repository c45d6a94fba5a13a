"""Rewrites an Einsum with a constant operand as a MatMul, between the Transposes and Reshapes that it needs."""

import math

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant_after,
    constant_at,
    is_constant,
    is_float,
    operand,
    rank_of,
    shape_of,
    weight_shape,
)
from qtool.passes.pattern import at_each

_DIGITS = "0123456789"  # stand for the axes of an ellipsis


@at_each("Einsum")
def rewrite(editor: Editor, node: ir.Node) -> None:
    if len(node.inputs) != 2 or sum(map(is_constant, node.inputs)) != 1:
        return
    side = int(is_constant(node.inputs[1]))
    if not is_float(node.inputs[side]) or not (labels := einsum_labels(node, side)):
        return
    given, weighted, wanted = labels
    sizes = dict(zip(weighted, weight_shape(node.inputs[side]), strict=True))
    summed = [label for label in given if label in weighted]
    rows, columns = ([label for label in wanted if label in own] for own in (given, weighted))
    # With a label on all three, each slice has weights of its own, and no int8 kernel takes scales for those.
    if not summed or sorted(rows + summed) != sorted(given) or sorted(summed + columns) != sorted(weighted):
        return
    rows.sort(key=given.index)
    moves = list(given) != rows + summed or list(wanted) != rows + columns or len(summed) > 1 or len(columns) != 1
    known = dict(zip(given, shape_of(node.inputs[1 - side]) or (), strict=False))
    broadcasts = any(known.get(label) not in (None, sizes[label]) for label in summed)
    if broadcasts or not all(sizes.values()) or (moves and "." in given):
        return
    name, kept = node.name, [0] * len(rows)
    depth, shape = math.prod(sizes[label] for label in summed), [sizes[label] for label in columns]
    x = _ordered(editor, operand(node, 1 - side), given, rows + summed, f"{name}_rows")
    if len(summed) > 1:
        x = editor.op("Reshape", [x, editor.integers(*kept, depth)], f"{name}_flat")
    weight = operand(node, side)
    if list(weighted) != summed + columns or len(summed) != 1 or len(columns) != 1:
        array = constant_at(node, side).transpose([weighted.index(label) for label in summed + columns])
        weight = editor.constant(array.reshape(depth, -1), f"{weight.name}_matrix")
    y = product = editor.op("MatMul", [x, weight], f"{name}_product")
    result = node.outputs[0]
    if len(columns) != 1:
        added = constant_after(result, "Add") if list(wanted) == rows + columns else None
        if added and list(added[1].shape) == shape:  # before the Reshape, it is the layer's own bias
            y = editor.op("Add", [y, editor.constant(added[1].ravel(), f"{name}_bias")], f"{name}_biased")
            result = added[0].outputs[0]
        y = editor.op("Reshape", [y, editor.integers(*kept, *shape)], f"{name}_columns")
    editor.replace(result, _ordered(editor, y, "".join(rows + columns), list(wanted), f"{name}_result"), product)


def einsum_labels(node: ir.Node, side: int) -> tuple[str, str, str] | None:
    """Return the axis labels of the data, the weight and the result. "." is an ellipsis of unknown length."""
    terms, arrow, wanted = attribute(node, "equation", "").replace(" ", "").replace("...", ".").partition("->")
    if len(operands := terms.split(",")) != 2:
        return None
    given, weighted = operands[1 - side], operands[side].replace(".", "")
    if not arrow:
        wanted = "." + "".join(sorted(label for label in terms if label.isalpha() and terms.count(label) == 1))
    rank = rank_of(node.inputs[1 - side])
    axes = "" if "." not in given else "." if rank is None else _DIGITS[: rank - len(given) + 1]
    found = given.replace(".", axes), weighted, wanted.replace(".", axes)
    distinct = all(len(set(labels)) == len(labels) for labels in found)
    fits = len(weighted) == rank_of(node.inputs[side]) and rank in (None, len(found[0]))
    return found if distinct and fits and set(found[2]) <= set(found[0] + weighted) else None


def _ordered(editor: Editor, x: ir.Value, labels: str, order: list[str], name: str) -> ir.Value:
    return x if list(labels) == order else editor.op("Transpose", [x], name, perm=[labels.index(a) for a in order])
