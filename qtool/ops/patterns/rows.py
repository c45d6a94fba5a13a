"""Which nodes compute each row of their result from the same row of their inputs.

Rows lie along the last axis but one, as a decoder's positions do. Axes are counted from the end, as broadcasting
counts them, so all that needs to be known of a tensor is its rank.
"""

from collections.abc import Mapping

import onnx_ir as ir

from qtool.graph.query import (
    attribute,
    constant,
    input_at,
    op_of,
    operand,
    producer,
    rank_of,
    reachable,
    shape_of,
    sole_reader,
)
from qtool.ops.spec import RUNTIME_DOMAIN

Ranks = Mapping[ir.Value | None, int | None]


def _ops(standard: str, runtime: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(f"{RUNTIME_DOMAIN}.{op}" for op in runtime.split())])


_BROADCASTING = _ops("Add Sub Mul Div Pow Max Min Sum Mean Where PRelu Equal Less Greater And Or")
# These take their rows from the first input. A range that is found at run time then spans fewer rows, and is no wider.
_ON_FIRST = _ops(
    "Identity Cast Neg Abs Not Sqrt Reciprocal Exp Log Erf Tanh Sigmoid Relu LeakyRelu Elu Gelu Softplus HardSigmoid "
    "HardSwish Mish Clip DynamicQuantizeLinear",
    "Gelu FastGelu QuickGelu BiasGelu MatMulNBits",
)
_PRODUCTS = _ops("MatMul MatMulInteger")
_CONVERSIONS = _ops("QuantizeLinear DequantizeLinear")
_KEEPS_RANK = _CONVERSIONS | {"Transpose"}
_SKIP_NORMS = _ops("", "SkipLayerNormalization SkipSimplifiedLayerNormalization")
_REDUCTIONS = _ops("ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2 ReduceSumSquare ReduceLogSumExp")
# Those that work along one axis, with its default.
_ALONG_AXIS = dict.fromkeys(
    _ops("Softmax LogSoftmax LayerNormalization SimplifiedLayerNormalization RMSNormalization LpNormalization"), -1
) | {"Split": 0, "Concat": 0}


def row_inputs(node: ir.Node, ranks: Ranks) -> tuple[int, ...]:
    """Return the positions of the inputs whose rows give the result's, or none if the node may mix rows."""
    op, rank = op_of(node), ranks.get(input_at(node, 0))
    every = tuple(range(len(node.inputs)))
    if op in _BROADCASTING:
        return every
    if op in _ON_FIRST:
        return (0,)
    if op == "Reshape":
        return (0,) if _is_around_rotation(node, ranks) else ()
    if op in _SKIP_NORMS:
        return (0, 1)
    if op in _CONVERSIONS:
        return (0,) if ranks.get(node.inputs[1]) == 0 or shape_of(node.inputs[1]) == (1,) else ()
    if op == "Gemm":
        return (0,) if not attribute(node, "transA", 0) and ranks.get(input_at(node, 2), 0) in (0, 1) else ()
    if op in _PRODUCTS:
        by_matrix = ranks.get(node.inputs[1]) == 2 and (rank or 0) >= 2
        return (0,) if by_matrix and ranks.get(input_at(node, 2), 0) == 0 else ()
    if rank and _axes(node) in ([-1], [rank - 1]):
        if op == "Concat":
            return every
        # A gain or a shift can have rows of its own.
        return (0,) if all(value is None or ranks.get(value) in (0, 1) for value in node.inputs[1:]) else ()
    return ()


def _is_around_rotation(reshape: ir.Node, ranks: Ranks) -> bool:
    """Return whether a Reshape cuts rows into blocks for a product with one matrix, or joins those again."""
    before = producer(reshape.inputs[0], "MatMul")
    opening = (producer(before.inputs[0], "Reshape") if before else None) or reshape
    product = sole_reader(opening.outputs[0])
    closing = sole_reader(product.outputs[0]) if product and op_of(product) == "MatMul" else None
    if not (closing and op_of(closing) == "Reshape" and (rank := ranks.get(opening.inputs[0]))):
        return False
    sizes = [constant(node.inputs[1]) for node in (opening, closing) if not attribute(node, "allowzero", 0)]
    kept = [[size == 0 for size in found] for found in sizes if found is not None]
    return rank > 1 and kept == [[True] * (rank - 1) + [False] * last for last in (2, 1)]


def between_reshapes(closing: ir.Node, ranks: Ranks) -> list[ir.Node]:
    """Return a Reshape to [-1, width] and then the row-wise nodes after it, if only `closing` reads what they give."""

    def sources(node: ir.Node) -> list[ir.Node | None]:
        values = [node.inputs[at] for at in row_inputs(node, ranks)]
        return [value.producer() for value in values if value is not None and ranks.get(value) not in (0, 1)]

    nodes = reachable([operand(closing, 0).producer()], sources)
    starts = [node for node in nodes if not row_inputs(node, ranks)]
    sizes = constant(starts[0].inputs[1]) if len(starts) == 1 and op_of(starts[0]) == "Reshape" else None
    if sizes is None or len(sizes) != 2 or sizes[0] != -1 or sizes[1] <= 0 or starts[0].graph is not closing.graph:
        return []
    results = [value for node in nodes for value in node.outputs if ranks.get(value) not in (0, 1)]
    inside = {*nodes, closing}
    is_closed = all(inside.issuperset(value.consumers()) and not value.is_graph_output() for value in results)
    return list(dict.fromkeys([*starts, *nodes])) if is_closed else []


def infer_ranks(graph: ir.Graph, known: Mapping[str | None, int | None]) -> Ranks:
    """Return the ranks that the graph declares, that `known` gives by name, and that follow through row-wise nodes."""
    ranks: dict[ir.Value | None, int | None] = {}
    for node in graph.all_nodes():
        for value in (value for value in node.inputs if value is not None and value not in ranks):
            ranks[value] = known.get(value.name) if rank_of(value) is None else rank_of(value)
        op = op_of(node)
        sources = [ranks.get(node.inputs[at]) for at in ((0,) if op in _KEEPS_RANK else row_inputs(node, ranks))]
        rank = None if not sources or None in sources else max(source or 0 for source in sources)
        if op == "Reshape" and (sizes := constant(node.inputs[1])) is not None:
            rank = len(sizes)
        for index, value in enumerate(node.outputs):
            own = 0 if index and op == "DynamicQuantizeLinear" else rank
            ranks[value] = known.get(value.name) if own is None else own
    return ranks


def _axes(node: ir.Node) -> list[int] | None:
    """Return the axes that a node works along, if it is of a sort that keeps the others as they are."""
    op = op_of(node)
    if op in _ALONG_AXIS:
        return [attribute(node, "axis", _ALONG_AXIS[op])]
    if op == "Slice" or (op in _REDUCTIONS and attribute(node, "keepdims", 1)):
        given = constant(input_at(node, 3 if op == "Slice" else 1))
        return list(attribute(node, "axes", ())) if given is None else given.ravel().tolist()
    return None
