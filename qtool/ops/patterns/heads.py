"""What the last nodes before an output say about its meaning."""

from __future__ import annotations

import re
from enum import Enum, auto

import onnx_ir as ir

from qtool.graph.query import bodies, name_of, op_of
from qtool.ops.layers.recurrent import RECURRENT
from qtool.ops.spec import Movement
from qtool.ops.table import spec_of

_REACH = 16
_SELECTING = ("TopK", "NonMaxSuppression")
_NORMALIZING = re.compile("Normalization|ReduceMean|Sqrt")
# These scale, shift or mask what comes before them, and leave its meaning as it is.
_ADJUSTING = ("Cast", "Add", "Sub", "Mul", "Div", "Where")
_CACHE = re.compile(r"present[._]|past_key_values?[._].*out")


class Head(Enum):
    OTHER = auto()
    LAYER = auto()  # a layer with nothing after it, as logits have
    SOFTMAX = auto()
    SIGMOID = auto()
    NORMALIZATION = auto()
    SELECTION = auto()  # rows that were picked by their scores
    STATE = auto()  # a recurrent layer's last state
    CACHE = auto()  # an attention layer's keys or values


def head_of(output: ir.Value) -> Head:
    if _CACHE.match(name_of(output)):
        return Head.CACHE
    found = _heads(output)
    if _follows_selection(output):
        return Head.SELECTION
    return found[0] if found else Head.OTHER


def _heads(output: ir.Value) -> list[Head]:
    """Of the nodes that are reached through adjustments alone, the nearest first."""
    found, level = [], [output]
    for _ in range(_REACH):
        earlier: list[ir.Value | None] = []
        for value, node in ((value, node) for value in level if (node := value.producer())):
            op, spec = op_of(node), spec_of(node)
            if spec.layer == RECURRENT:
                found.append(Head.STATE if value.index() else Head.OTHER)
            elif spec.layer or _NORMALIZING.search(op):
                found.append(Head.LAYER if spec.layer else Head.NORMALIZATION)
            elif op in ("Softmax", "LogSoftmax", "Sigmoid"):
                found.append(Head.SIGMOID if op == "Sigmoid" else Head.SOFTMAX)
            elif op == "If":
                earlier += [body.outputs[value.index() or 0] for body in bodies(node)]
            elif op in _ADJUSTING or spec.movement != Movement.NONE:
                earlier += node.inputs if op in _ADJUSTING else node.inputs[:1]
        level = list(dict.fromkeys(filter(None, earlier)))
    return found


def _follows_selection(output: ir.Value) -> bool:
    """Whether rows were picked by score after the last layer."""
    pending, seen = [output.producer()], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not spec_of(node).layer:
            if node.op_type in _SELECTING:
                return True
            seen.add(node)
            pending += [*node.predecessors(), *(value.producer() for body in bodies(node) for value in body.outputs)]
    return False
