"""Recognising LSTMs and functional wrappers: by descent from a known class, by local function, and by structure."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from qtool.config.schema import LSTM_FAMILY, WRAPPER_FAMILY
from qtool.graph.modules import classes_of, functions_of
from qtool.graph.query import is_constant, is_float, name_of, op_of, producer

WRAPPED_OPS = frozenset({"Add", "Mul", "Concat", "MatMul"})
_LAYOUT_OPS = frozenset({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
_GATE_PLUMBING = _LAYOUT_OPS | {"Add", "Split", "Slice", "Gather", "SplitToSequence", "SequenceAt"}
_PRODUCTS = ("Gemm", "MatMul", "Conv")
# A strict torch.export records the wrapper's own method in the stack trace.
_WRAPPER_FRAME = re.compile(r'functional_modules\.py", line \d+, in (add|mul|cat|add_relu|matmul)\b')


def lineage(name: str, classes: Mapping[str, str]) -> Iterator[str]:
    """A class and its bases. One that is declared without a module matches in any module."""
    current: str | None = name
    if name not in classes and (bare := name.rpartition(".")[2]) in classes:
        yield name
        current = bare
    while current is not None:
        yield current
        current = classes.get(current)


def find_families(model: ir.Model, classes: Mapping[str, str]) -> dict[str, str]:
    """The family of each node that has one. An LSTM keeps the wrappers inside it."""
    nodes = list(model.graph.all_nodes())
    wrapper_functions = _wrapper_functions(nodes)
    families = {}
    for node in nodes:
        bases = {base for name in classes_of(node) for base in list(lineage(name, classes))[1:]}
        if LSTM_FAMILY in bases or op_of(node) == "LSTM":
            families[name_of(node)] = LSTM_FAMILY
        elif (
            WRAPPER_FAMILY in bases
            or wrapper_functions.intersection(functions_of(node))
            or _WRAPPER_FRAME.search(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        ):
            families[name_of(node)] = WRAPPER_FAMILY
    for node in nodes:
        families.update((name_of(member), LSTM_FAMILY) for member in _lstm_step(node))
    return families


def _wrapper_functions(nodes: list[ir.Node]) -> set[str]:
    """Local functions that do nothing but one of a wrapper's operations. The model as a whole is not one."""
    members = defaultdict(list)
    for node in nodes:
        for function in functions_of(node):
            members[function].append(node)

    def is_wrapper(inside: list[ir.Node]) -> bool:
        work = [node for node in inside if op_of(node) not in _LAYOUT_OPS and is_float(node.outputs[0])]
        ops = {op_of(node) for node in work}
        with_weights = any(is_constant(value) for node in work for value in node.inputs)
        return not with_weights and ops in ({"Add"}, {"Add", "Relu"}, {"Mul"}, {"Concat"})

    return {function for function, inside in members.items() if len(inside) < len(nodes) and is_wrapper(inside)}


def _gated_tanh(value: ir.Value | None) -> tuple[ir.Node, ir.Node, ir.Node] | None:
    """The three nodes of `Sigmoid(a) * Tanh(b)`, with the operands in either order."""
    if product := producer(value, "Mul"):
        for first, second in (product.inputs, product.inputs[::-1]):
            if (gate := producer(first, "Sigmoid")) and (tanh := producer(second, "Tanh")):
                return product, gate, tanh
    return None


def _lstm_step(node: ir.Node) -> list[ir.Node]:
    """The nodes of a step that ends here, in `h = Sigmoid(o) * Tanh(Sigmoid(f) * c + Sigmoid(i) * Tanh(g))`."""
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


def _gate_inputs(gates: list[ir.Node]) -> list[ir.Node]:
    """The gate products, and the sums and splits between them and the gates."""
    found: dict[ir.Node, None] = {}
    pending = [(gate.inputs[0], 0) for gate in gates]
    while pending:
        value, depth = pending.pop()
        node = producer(value, *_GATE_PLUMBING, *_PRODUCTS)
        if node is not None and node not in found and depth < 8:
            found[node] = None
            if op_of(node) not in _PRODUCTS:
                pending += [(source, depth + 1) for source in node.inputs[: 2 if op_of(node) == "Add" else 1]]
    return list(found)
