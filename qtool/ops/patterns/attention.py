"""The parts of an attention layer: the inputs that mask it, and its two products of activations."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from qtool.graph.query import is_constant, is_float, op_of, producer, read_by
from qtool.ops.table import spec_of


def in_attention(product: ir.Node) -> bool:
    """Return whether a product of two activations makes or applies the scores of a Softmax."""
    between = ("Add", "Mul", "Div", "Sub", "Where", "Reshape", "Cast", "Transpose", "Flatten", "Tanh", "Max")
    before, after = [product.inputs[0]], list(product.successors())
    for _ in range(8):
        if any(producer(value, "Softmax") for value in before) or any(op_of(node) == "Softmax" for node in after):
            return True
        before = [source for value in before if (node := producer(value, *between)) for source in node.inputs][:16]
        after = [reader for node in after if op_of(node) in between for reader in node.successors()][:16]
    return False


def masks_attention(graph: ir.Graph, value: ir.Value) -> bool:
    """Return whether the value reaches an attention without passing through weights."""
    return any(
        _attends(node) for derived in computed_from(graph, [value], _has_weights) for node in derived.consumers()
    )


def computed_from(
    graph: ir.Graph, sources: Iterable[ir.Value], stops: Callable[[ir.Node], bool] = lambda _: False
) -> dict[ir.Value, None]:
    """Return the sources, and in graph order all that depends on their values and not just on their shapes."""
    found = dict.fromkeys(sources)
    for node in graph:
        if any(value in found for value in read_by(node)) and not spec_of(node).reads_shape and not stops(node):
            found.update(dict.fromkeys(node.outputs))
    return found


def _has_weights(node: ir.Node) -> bool:
    """Return whether the node applies weights. Token ids and features reach an attention only through such nodes."""
    weighted = spec_of(node).layer or op_of(node) == "Gather"
    return bool(weighted) and any(is_constant(value) and is_float(value) for value in node.inputs)


def _attends(node: ir.Node) -> bool:
    return node.op_type == "Softmax" or node.op_type.endswith("Attention")
