"""One step of an LSTM that is spelled out in small operators."""

import onnx_ir as ir

from qtool.graph.query import is_constant, op_of, producer, reachable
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
    """Return the gates, their products, and the sums and splits between the two."""

    def multiplies(node: ir.Node) -> bool:
        return spec_of(node).layer in (PRODUCT, CONVOLUTION)

    def sources(node: ir.Node) -> list[ir.Node]:
        inputs = () if multiplies(node) else node.inputs[: 2 if op_of(node) == "Add" else 1]
        made = (source for value in inputs if value and (source := value.producer()))
        return [n for n in made if multiplies(n) or spec_of(n).moves_data or op_of(n) in _GATE_PLUMBING]

    return reachable(gates, sources, depth=8)
