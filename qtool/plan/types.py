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
class NodePlan:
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
class Smoothing:
    """A float tensor is scaled per channel before it is quantized, and the layers that read it undo that.

    The scaling is free when `folded_into` names a node that can do it.
    """

    strength: float
    folded_into: str | None = None


@dataclass(frozen=True)
class EqualizationGroup:
    """Tensors that can be scaled alike: in the weights of `makers`, to be undone in those of `readers`."""

    tensors: tuple[str, ...]
    makers: tuple[str, ...]
    readers: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    nodes: Mapping[str, NodePlan]
    observers: Mapping[str, Observer]  # for every tensor that has a static range
    gains: Mapping[str, Smoothing]
    unclamped: frozenset[str]  # outputs that only a Relu or Clip reads; they take its range
    equalizable: tuple[EqualizationGroup, ...]

    def equalized(self) -> list[EqualizationGroup]:
        """The strands that hold a quantized tensor, and whose layers all agree to be rescaled."""
        return [
            group
            for group in self.equalizable
            if all(self.nodes[name].choice.equalize is True for name in (*group.makers, *group.readers))
            and any(tensor in self.observers for tensor in group.tensors)
        ]

    def decisions(self, config: str) -> Decisions:
        nodes = {n: Decision(s.rule, s.reason, s.int8, s.kernels[0], s.family) for n, s in self.nodes.items()}
        rescaled = {tensor: 1 for group in self.equalized() for tensor in group.tensors}
        for layer in self.layers().values():
            if (gain := self.gains.get(layer.input)) and gain.folded_into:
                maker = self.nodes[gain.folded_into].layer
                rescaled |= dict.fromkeys((layer.input, maker.output if maker else layer.input), layer.channel_axis)
        return Decisions(config, nodes, rescaled)

    def layers(self) -> dict[str, Layer]:
        """The layers whose weights are in 8 bits."""
        return {
            name: planned.layer for name, planned in self.nodes.items() if planned.layer and planned.form != Form.FLOAT
        }

    def wanted(self) -> dict[str, tuple[int, ...]]:
        """The tensors to calibrate, each with the axes on which layers read its channels."""
        axes: dict[str, set[int]] = {name: set() for observer in self.observers.values() for name in observer.tensors}
        for planned in self.nodes.values():
            if planned.layer and planned.layer.input:
                axes.setdefault(planned.layer.input, set()).add(planned.layer.channel_axis)
        for tensor in (tensor for group in self.equalizable for tensor in group.tensors if tensor in axes):
            axes[tensor].add(1)
        return {name: tuple(sorted(found)) for name, found in axes.items()}
