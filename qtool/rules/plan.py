"""The plan: plain data that knows nodes and tensors only by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from qtool.config.schema import Choice
from qtool.decisions import Decision, Decisions
from qtool.numerics.layouts import Layout


class Form(Enum):
    """How a node is written."""

    FLOAT = auto()  # as it is
    STORED = auto()  # as it is, with its weights in 8 bits in the file
    TABLE = auto()  # a look-up in an int8 table
    QDQ = auto()  # between DequantizeLinear and QuantizeLinear, which the runtime fuses with it
    DIRECT = auto()  # on the uint8 codes themselves
    CLAMP = auto()  # a Relu or Clip of codes
    DYNAMIC = auto()  # an integer product whose input's range is found at run time
    LSTM = auto()  # onnxruntime's DynamicQuantizeLSTM
    OPERAND = auto()  # a bias Add or a fill, written by the node that it serves


@dataclass(frozen=True)
class Weight:
    position: int
    name: str
    layout: Layout


@dataclass(frozen=True)
class Layer:
    """A node with weights. A MatMul's bias is on the Add after it, and `output` is then that Add's."""

    weights: tuple[Weight, ...]
    input: str
    channel_axis: int
    output: str
    bias: tuple[str, int] | None = None  # node and position
    takes_bias: bool = False  # whether the node has a place for a bias that it lacks

    @property
    def size(self) -> int:
        return sum(weight.layout.channels * weight.layout.depth for weight in self.weights)


@dataclass(frozen=True)
class Step:
    form: Form
    rule: str
    reason: str
    kernels: tuple[str, ...]
    choice: Choice
    family: str = ""
    layer: Layer | None = None
    reads: tuple[int, ...] = ()  # positions of the activations that it takes in 8 bits
    constants: tuple[int, ...] = ()  # positions of the constants that it takes in 8 bits
    writes: tuple[str, ...] = ()  # outputs that exist only in 8 bits
    joins: bool = False  # whether its constants become part of its output, and so take its grid

    @property
    def int8(self) -> bool:
        return self.form not in (Form.FLOAT, Form.STORED)


@dataclass(frozen=True)
class Observer:
    """One range, which covers these tensors and fills."""

    tensors: tuple[str, ...]
    fills: tuple[float, ...]
    choice: Choice


@dataclass(frozen=True)
class Gain:
    """A tensor is scaled per channel before it is quantized, and the layers that read it undo that in their weights.

    `strength` None means the one with the least error. The scaling is free when `folded_into` names a node.
    """

    strength: float | None
    folded_into: str | None = None
    upstream: tuple[str, ...] = ()  # the tensors between that node and this one, which are scaled too


@dataclass(frozen=True)
class Plan:
    steps: Mapping[str, Step]
    observers: Mapping[str, Observer]  # for every tensor that has a static range
    gains: Mapping[str, Gain]
    unclamped: frozenset[str]  # outputs that only a Relu or Clip reads; they take its range

    def decisions(self, config: str) -> Decisions:
        steps = self.steps.items()
        return Decisions(config, {n: Decision(s.rule, s.reason, s.int8, s.kernels[0], s.family) for n, s in steps})

    def layers(self) -> dict[str, Layer]:
        """The layers whose weights are in 8 bits."""
        return {name: step.layer for name, step in self.steps.items() if step.layer and step.form != Form.FLOAT}

    def wanted(self) -> dict[str, tuple[int, ...]]:
        """The tensors to calibrate, each with the axes on which layers read its channels."""
        axes: dict[str, set[int]] = {name: set() for observer in self.observers.values() for name in observer.tensors}
        for step in self.steps.values():
            if step.layer and step.layer.input:
                axes.setdefault(step.layer.input, set()).add(step.layer.channel_axis)
        return {name: tuple(sorted(found)) for name, found in axes.items()}
