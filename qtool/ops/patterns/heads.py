"""What the last nodes before an output say about its meaning."""

import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, bodies, constant, input_at, name_of, op_of, producer, reachable, scalar
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.recurrent import RECURRENT
from qtool.ops.patterns.attention import computed_from
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of

_MAX_DEPTH = 16
_SELECTING = ("TopK", "NonMaxSuppression")
_NORMALIZING = re.compile("Normalization|ReduceMean|Sqrt")
# These scale, shift or mask what comes before them, and leave its meaning as it is.
_ADJUSTING = ("Cast", "Add", "Sub", "Mul", "Div", "Where")
_PICKING = ("Split", "Gather")  # some of the first input's values
_RESIZING = ("Resize", "Upsample")


class Head(Enum):
    OTHER = auto()
    LAYER = auto()  # a layer with nothing after it, as logits have
    CHANNELS = auto()  # the same for a convolution whose channels are still the second axis
    SOFTMAX = auto()
    SIGMOID = auto()
    NORMALIZATION = auto()
    SELECTION = auto()  # rows that were picked by their scores
    STATE = auto()  # a recurrent layer's last state


_SQUASHING = {"Softmax": Head.SOFTMAX, "LogSoftmax": Head.SOFTMAX, "Sigmoid": Head.SIGMOID}


class Ending(NamedTuple):
    """What the graph shows of one output."""

    head: Head = Head.OTHER
    cutoff: float = 0.0  # the score below which the model itself drops rows
    follows_selection: bool = False  # it is computed from rows that were picked by score, with or without layers
    class_axes: tuple[int, ...] = ()  # along which a Softmax or ArgMax in the graph reads it
    scores_tokens: bool = False
    vocabulary: int = 0  # the rows of the table that the model's token ids look up
    is_tied: bool = False  # its last layer's weights are that table


def endings(graph: ir.Graph, skipped: Collection[str] = ()) -> dict[str, Ending]:
    selecting = (node for node in graph if any(n.op_type in _SELECTING for n in (node, *_inner_nodes(node))))
    selected, table = computed_from(graph, (value for node in selecting for value in node.outputs)), _token_table(graph)

    def ending(output: ir.Value) -> Ending:
        selections = _selections(output)
        limits = (scalar(input_at(node, 4)) for node in selections)
        readers = (node for node in output.consumers() if op_of(node) in ("Softmax", "LogSoftmax", "ArgMax"))
        return Ending(
            Head.SELECTION if selections else _head(output, _MAX_DEPTH),
            max((float(limit) for limit in limits if limit is not None and 0 < limit < 1), default=0.0),
            output in selected,
            tuple(attribute(node, "axis", 0 if node.op_type == "ArgMax" else -1) for node in readers),
            scores_tokens(output),
            0 if table is None else len(table),
            table is not None and _is_tied(_last_weight(output), table),
        )

    return {name_of(value): Ending() if value.name in skipped else ending(value) for value in graph.outputs}


def scores_tokens(output: ir.Value) -> bool:
    """Return whether the last layer has one or two outputs, so that a longer last axis must be the tokens'."""
    return (weight := _last_weight(output)) is not None and min(weight.shape) <= 2


def normalizes_itself(value: ir.Value) -> bool:
    """Return whether the value is next normalized by its own statistics, so that its scale does not matter."""
    readers = [*value.consumers()]
    readers += [later for node in readers if spec_of(node).moves_data for later in node.successors()]
    return any(op_of(node) in ("InstanceNormalization", "GroupNormalization") for node in readers)


def _last_weight(output: ir.Value) -> np.ndarray | None:
    last = next((node for node, _, _ in _defining_nodes(output, _MAX_DEPTH) if op_of(node) not in _SQUASHING), None)
    return _weight(last.inputs[spec.weight]) if last and (spec := spec_of(last)).layer else None


def _weight(value: ir.Value | None) -> np.ndarray | None:
    """Return the constant behind the value, whichever way it is turned."""
    while node := producer(value, "Transpose", "Cast", "Identity"):
        value = node.inputs[0]
    return constant(value)


def _token_table(graph: ir.Graph) -> np.ndarray | None:
    """Return the longest table that an input looks up directly."""

    def unmoved(value: ir.Value) -> list[ir.Value | None]:
        node = value.producer()
        return [node.inputs[0]] if node and (spec_of(node).moves_data or op_of(node) == "Cast") else []

    lookups = (node for node in graph.all_nodes() if op_of(node) == "Gather" and not attribute(node, "axis", 0))
    direct = (node for node in lookups if any(value in graph.inputs for value in reachable([node.inputs[1]], unmoved)))
    tables = (table for node in direct if (table := _weight(node.inputs[0])) is not None and table.ndim == 2)
    return max(tables, key=len, default=None)


def _is_tied(weight: np.ndarray | None, table: np.ndarray) -> bool:
    sides = () if weight is None else (weight, weight.T)
    return any(side.shape == table.shape and np.array_equal(side[-2:], table[-2:]) for side in sides)


def _inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    return (inner for body in bodies(node) for inner in body.all_nodes())


def _head(output: ir.Value, depth: int) -> Head:
    for node, value, rearranged in _defining_nodes(output, depth):
        op, spec = op_of(node), spec_of(node)
        if spec.movement == Movement.JOINS:
            parts = {_head(part, depth // 2) for part in node.inputs if part and part.producer()}
            parts = {Head.LAYER if rearranged and part == Head.CHANNELS else part for part in parts}
            return parts.pop() if len(parts) == 1 else Head.OTHER
        if spec.layer == RECURRENT:
            return Head.STATE if value.index() else Head.OTHER
        if spec.layer:
            return Head.CHANNELS if spec.layer == CONVOLUTION and not rearranged else Head.LAYER
        return _SQUASHING.get(op, Head.NORMALIZATION)
    return Head.OTHER


def _defining_nodes(output: ir.Value, depth: int) -> Iterator[tuple[ir.Node, ir.Value, bool]]:
    """Yield the nodes that give the output its meaning, nearest first, with their value and if axes moved since."""
    level = {output: False}
    for _ in range(depth):
        earlier: dict[ir.Value, bool] = {}
        for value, node in ((value, node) for value in level if (node := value.producer())):
            op, spec = op_of(node), spec_of(node)
            sources: list[ir.Value | None] = []
            joins = spec.movement == Movement.JOINS and _is_float(value)
            if spec.layer or joins or op in _SQUASHING or _NORMALIZING.search(op):
                yield node, value, level[value]
            elif op == "If":
                sources += [body.outputs[value.index() or 0] for body in bodies(node)]
            elif op in _ADJUSTING:
                sources += node.inputs
            elif op in _PICKING or op in _RESIZING or spec.movement != Movement.NONE:
                sources += node.inputs[:1]
            moved = level[value] or (spec.moves_data and op != "Identity")
            earlier |= {source: moved for source in sources if source}
        level = earlier


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _selections(output: ir.Value) -> list[ir.Node]:
    """Return the nodes that pick rows by score after the last layer."""

    def sources(node: ir.Node) -> list[ir.Node | None]:
        inner = (value.producer() for body in bodies(node) for value in body.outputs)
        return [] if spec_of(node).layer else [*node.predecessors(), *inner]

    return [node for node in reachable([output.producer()], sources) if node.op_type in _SELECTING]
