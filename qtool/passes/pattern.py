"""Defines what a rewrite is, and holds the small matchers and edits that rewrites share."""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from qtool.graph.edit import Editor
from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    op_of,
    operand,
    other_operand,
    producer,
    rank_of,
    scalar,
    sole_reader,
)
from qtool.passes.exactness import must_be_exact

OPEN_END = 2**31 - 1  # exporters write a Slice's open end as the largest int32 or int64

# A rewrite makes its changes through the editor, which thereby knows whether there were any.
Edit = Callable[[Editor], None]
NodeEdit = Callable[[Editor, ir.Node], None]


def at_each(*ops: str, exact: bool = False) -> Callable[[NodeEdit], Edit]:
    """Make a rewrite of a function that edits one node of these operators, or leaves it alone.

    Only a rewrite that is `exact`, and so changes no bit, is offered the nodes for which `must_be_exact` holds.
    """

    def sweep(edit: NodeEdit, editor: Editor) -> None:
        for node in list(editor.model.graph.all_nodes()):
            if node.graph is not None and op_of(node) in ops and (exact or not must_be_exact(node)):
                edit(editor.at(node), node)

    return lambda edit: functools.partial(sweep, edit)


def apply(edit: Edit, model: ir.Model) -> bool:
    """Rewrite the model in place, and return whether it changed."""
    edit(editor := Editor(model))
    return editor.changed


def close(number: float | None, wanted: float) -> bool:
    return number is not None and math.isclose(number, wanted, rel_tol=2e-4)


def with_scalar(value: ir.Value | None, op: str) -> tuple[ir.Value, float] | None:
    """Return `x` and `c`, if the value is `x op c` for a scalar `c`. A division by a scalar counts as a Mul."""
    if op == "Mul" and (node := producer(value, "Div")) and (divisor := _scalar_operand(node, 1)):
        return operand(node, 0), 1 / divisor
    if node := producer(value, op):
        for index in (1,) if op == "Pow" else (1, 0):
            if (number := _scalar_operand(node, index)) is not None:
                return operand(node, 1 - index), number
    return None


def _scalar_operand(node: ir.Node, index: int) -> float | None:
    """Return the operand's single number, unless broadcasting it would raise the rank of the other operand."""
    rank, other = rank_of(node.inputs[index]), rank_of(node.inputs[1 - index])
    return None if rank and other is not None and rank > other else scalar(node.inputs[index])


def undo(value: ir.Value | None, op: str, number: float) -> ir.Value | None:
    """Return `x`, if the value is `x op number`."""
    found = with_scalar(value, op)
    return found[0] if found and close(found[1], number) else None


def gated_product(gate: ir.Value, x: ir.Value | None, coefficient: float) -> ir.Value | None:
    """Return the value `coefficient * x * gate`, multiplied in any order. With no `x`, that factor is left out."""
    value, so_far, lacks_x = gate, 1.0, x is not None
    while lacks_x or not close(so_far, coefficient):
        node = sole_reader(value, "Mul", "Div")
        if node is None:
            return None
        other = other_operand(node, value)
        scaled = (x, 1.0) if other is x else with_scalar(other, "Mul")
        if step := with_scalar(node.outputs[0], "Mul"):
            so_far *= step[1]
        elif lacks_x and node.op_type == "Mul" and scaled and scaled[0] is x:
            so_far, lacks_x = so_far * scaled[1], False
        else:
            return None
        value = node.outputs[0]
    return value


def axes_of(node: ir.Node) -> list[int] | None:
    """Return a reduction's axes, whether they are an attribute or an input."""
    given = constant(input_at(node, 1))
    axes = attribute(node, "axes") if given is None else given.ravel().tolist()
    return None if axes is None else list(axes)


def unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    """Return `x` and `c` such that the value is `x * c`, looking through any number of scalar factors."""
    factor = 1.0
    while step := with_scalar(value, "Mul"):
        value, factor = step[0], factor * step[1]
    return value, factor
