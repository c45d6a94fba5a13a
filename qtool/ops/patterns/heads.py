"""What the last nodes before an output say about its meaning."""

import re
from collections.abc import Iterator
from enum import Enum, auto

import onnx_ir as ir

from qtool.graph.query import bodies, constant, input_at, op_of, reachable, scalar
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.layers.recurrent import RECURRENT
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


def head_of(output: ir.Value) -> Head:
    return Head.SELECTION if _selections(output) else _head(output, _MAX_DEPTH)


def score_cutoff(output: ir.Value) -> float:
    """Return the score below which the model itself drops rows, or 0 if it has none."""
    limits = (scalar(input_at(node, 4)) for node in _selections(output))
    return max((float(limit) for limit in limits if limit is not None and 0 < limit < 1), default=0.0)


def scores_tokens(output: ir.Value) -> bool:
    """Return whether the last layer has one or two outputs, so that a longer last axis must be the tokens'."""
    last = next((node for node, _, _ in _defining_nodes(output, _MAX_DEPTH) if op_of(node) not in _SQUASHING), None)
    spec = last and spec_of(last)
    weight = constant(last.inputs[spec.weight]) if last and spec and spec.layer else None
    return weight is not None and min(weight.shape) <= 2


def normalizes_itself(value: ir.Value) -> bool:
    """Return whether the value is next normalized by its own statistics, so that its scale does not matter."""
    readers = [*value.consumers()]
    readers += [later for node in readers if spec_of(node).moves_data for later in node.successors()]
    return any(op_of(node) in ("InstanceNormalization", "GroupNormalization") for node in readers)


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
