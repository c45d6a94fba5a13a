"""Marks the nodes whose last bit matters, because a rounding or a comparison follows.

In float32, ceil(21 / 7) is 3 and ceil(21 * (1 / 7)) is 4. No check on data finds every such value.
"""

from collections.abc import Iterator

import onnx_ir as ir

from qtool.graph.query import bodies, is_constant, name_of, op_of, reachable

_EXACT = "qtool.exact"
_FLOATS = {ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_LAYER_WEIGHTS = 256  # a matrix with fewer may be a transform of coordinates
# Operators whose float results can jump at the least change of an input, and those inputs.
_DISCONTINUOUS = {
    **dict.fromkeys(("Ceil", "Floor", "Round", "Sign", "Mod", "Range", "Hardmax"), slice(None)),
    **dict.fromkeys(("ThresholdedRelu", "Shrink", "Unique", "TopK"), slice(1)),
    **dict.fromkeys(("Resize", "GridSample", "RoiAlign", "MaxRoiPool"), slice(1, None)),
    "OneHot": slice(2),
}
# After a layer, a value is a round number only by way of these: a Clip's bound, say, divided by a constant.
_KEEP_ROUND_NUMBERS = {
    "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Min", "Max", "Clip", "Relu", "Where", "Pad", "Cast", "Identity",
    "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Gather", "Expand", "Tile",
    "ReduceMax", "ReduceMin", "MaxPool", "If", "Loop", "Scan",
}  # fmt: skip
# These jump only at near ties. After a layer, those fall by chance with any kernel, as a Q's rounding does.
_BREAK_TIES = ("ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "MaxPool", "GridSample", "RoiAlign")


def must_be_exact(node: ir.Node) -> bool:
    return bool(node.meta.get(_EXACT))


def mark_exact(model: ir.Model) -> None:
    """Mark the nodes for which `must_be_exact` is to hold. The model's types must be inferred."""
    noisy: set[ir.Value | None] = set()
    _spread_noise(model.graph, noisy)
    owners = {body: node for node in model.graph.all_nodes() for body in bodies(node)}
    pending = [value for node in model.graph.all_nodes() for value in _discontinuous_inputs(node, noisy)]
    seen: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) is None or value in seen or not _may_be_float(value):
            continue
        seen.add(value)
        node = value.producer() or (owners.get(value.graph) if value.graph and value.is_graph_input() else None)
        if node is not None and (value not in noisy or _keeps_round_numbers(node)):
            node.meta[_EXACT] = True
            pending += [*node.inputs, *(output for body in bodies(node) for output in body.outputs)]


def before_roundings(model: ir.Model) -> set[str]:
    """Return the names of the nodes whose floats reach a Ceil, Floor or Round, as a speech model's durations do."""

    def sources(node: ir.Node) -> list[ir.Node | None]:
        return [value.producer() for value in node.inputs if value and _may_be_float(value)]

    roundings = (node for node in model.graph.all_nodes() if op_of(node) in ("Ceil", "Floor", "Round"))
    return set(map(name_of, reachable((source for node in roundings for source in sources(node)), sources)))


def _spread_noise(graph: ir.Graph, noisy: set[ir.Value | None]) -> None:
    """Add to `noisy` the floats that come from a layer, whose last bits depend on the kernel in any case."""
    for node in graph:
        tainted = any(value in noisy or _is_weight(value) for value in node.inputs)
        for body in bodies(node):
            noisy.update(filter(_may_be_float, body.inputs) if noisy.intersection(node.inputs) else ())
            _spread_noise(body, noisy)
        if list(bodies(node)):
            tainted = any(value in noisy for body in bodies(node) for value in body.outputs)
        if tainted and op_of(node) not in ("Ceil", "Floor", "Round", "Sign"):
            noisy.update(filter(_may_be_float, node.outputs))


def _is_weight(value: ir.Value | None) -> bool:
    if value is None or (tensor := value.const_value) is None:
        return False
    return (
        len(tensor.shape) > 1
        and tensor.size >= _LAYER_WEIGHTS
        and tensor.dtype not in (ir.DataType.INT64, ir.DataType.BOOL)
    )


def _discontinuous_inputs(node: ir.Node, noisy: set[ir.Value | None]) -> Iterator[ir.Value | None]:
    op = op_of(node)
    if op in ("Shape", "Size") or list(bodies(node)):
        return
    gives_floats = all(map(_may_be_float, node.outputs))
    breaks_ties = op in _BREAK_TIES or "Quantize" in op
    for value in node.inputs[_DISCONTINUOUS.get(op, slice(0 if gives_floats else None))]:
        if not (breaks_ties and value in noisy):
            yield value


def _keeps_round_numbers(node: ir.Node) -> bool:
    return op_of(node) in _KEEP_ROUND_NUMBERS and (op_of(node) != "Div" or is_constant(node.inputs[1]))


def _may_be_float(value: ir.Value | None) -> bool:
    return value is not None and (value.dtype is None or value.dtype in _FLOATS)
