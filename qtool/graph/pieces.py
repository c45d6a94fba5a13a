"""Cutting a graph into runs of consecutive nodes, each of which is a model of its own."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from qtool.graph.query import is_constant, nodes_under, rank_of, read_by, shape_of


def cut_points(nodes: Sequence[ir.Node], size: Callable[[ir.Value], float]) -> dict[int, float]:
    """Return each position before which the sorted nodes can be cut, with the size of the tensors that cross it."""
    last_read = {value: index for index, node in enumerate(nodes) for value in read_by(node)}
    sizes, barred = [0.0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        # What is computed from constants alone would no longer be a constant beyond a cut.
        fixed = all(map(is_constant, read_by(node)))
        for value in (value for value in node.outputs if value in last_read):
            crosses = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING and not fixed
            for position, sign in ((index + 1, 1), (last_read[value] + 1, -1)):
                sizes[position] += sign * size(value)
                barred[position] += sign * (not crosses)
    totals = zip(itertools.accumulate(sizes), itertools.accumulate(barred), strict=True)
    found = {position: math.ceil(total) for position, (total, bars) in enumerate(totals) if not bars}
    return {position: total for position, total in found.items() if 0 < position < len(nodes) and total > 0}


def piece(model: ir.Model, nodes: Sequence[ir.Node], wanted: Collection[ir.Value]) -> ir.Model:
    """Return a model of these nodes. Its outputs are the `wanted` values, and those that other nodes read."""
    inside = {inner for node in nodes for inner in (node, *nodes_under(node))}
    read = dict.fromkeys(value for node in nodes for value in read_by(node) if value.producer() not in inside)
    made = (value for node in nodes for value in node.outputs)
    outputs = [value for value in made if value in wanted or any(reader not in inside for reader in value.consumers())]
    graph = ir.GraphView(
        [value for value in read if value.is_graph_input() or not is_constant(value)],
        outputs,
        nodes=nodes,
        initializers=[value for value in read if is_constant(value)],
        opset_imports=dict(model.opset_imports),
        name="piece",
    ).clone()
    for value in graph.inputs:  # names of axes would promise that they are equal
        value.shape = None if (shape := shape_of(value)) is None else ir.Shape(shape)
    for value in graph.outputs:  # a rewrite of the piece may need the rank
        value.shape = None if (rank := rank_of(value)) is None else ir.Shape([None] * rank)
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
