"""One step of an LSTM that is spelled out in small operators."""

from __future__ import annotations

import onnx_ir as ir

from qtool.graph.query import is_constant, op_of, producer
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.product import PRODUCT
from qtool.ops.table import spec_of

_GATE_PLUMBING = {"Add", "Split", "Slice", "Gather", "SplitToSequence", "SequenceAt"}


def lstm_step(node: ir.Node) -> list[ir.Node]:
    """Return the nodes of a step that ends here: `h = Sigmoid(o) * Tanh(Sigmoid(f) * c + Sigmoid(i) * Tanh(g))`."""
    if not node.outputs or not (output := _gated_tanh(node.outputs[0])):
        return []
    cell = output[2].inputs[0]
    total = producer(cell, "Add")
    # A first step has no term for the forgotten state, which is zero.
    for kept, written in (total.inputs, total.inputs[::-1]) if total else [(None, cell)]:
        forget = producer(kept, "Mul")
        forget_gates = [gate for value in (forget.inputs if forget else ()) if (gate := producer(value, "Sigmoid"))]
        if (update := _gated_tanh(written)) and (forget_gates or kept is None or is_constant(kept)):
            found = [*output, *update, *forget_gates, *(part for part in (total, forget) if part)]
            return found + _gate_inputs([output[1], *update[1:], *forget_gates])
    return []


def _gated_tanh(value: ir.Value | None) -> tuple[ir.Node, ir.Node, ir.Node] | None:
    """Return the three nodes of `Sigmoid(a) * Tanh(b)`, with the operands in either order."""
    if product := producer(value, "Mul"):
        for first, second in (product.inputs, product.inputs[::-1]):
            if (gate := producer(first, "Sigmoid")) and (tanh := producer(second, "Tanh")):
                return product, gate, tanh
    return None


def _gate_inputs(gates: list[ir.Node]) -> list[ir.Node]:
    """Return the gate products, and the sums and splits between them and the gates."""
    found: dict[ir.Node, None] = {}
    pending = [(gate.inputs[0], 0) for gate in gates]
    while pending:
        value, depth = pending.pop()
        node = None if value is None else value.producer()
        spec = spec_of(node)
        multiplies = spec.layer in (PRODUCT, CONVOLUTION)
        if (
            node
            and (multiplies or spec.moves_data or op_of(node) in _GATE_PLUMBING)
            and node not in found
            and depth < 8
        ):
            found[node] = None
            if not multiplies:
                pending += [(source, depth + 1) for source in node.inputs[: 2 if op_of(node) == "Add" else 1]]
    return list(found)
