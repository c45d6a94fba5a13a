"""The plan: plain data that knows nodes and tensors only by name."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from qtool.config.schema import Choice
from qtool.decisions import Decision, Decisions
from qtool.formats.format import NodePlan
from qtool.numerics.ranges import CodeType
from qtool.ops.layer import Layer


@dataclass(frozen=True)
class Observer:
    """One range, which covers these tensors and fills."""

    tensors: tuple[str, ...]
    fills: tuple[float, ...]
    choice: Choice


@dataclass(frozen=True)
class Smoothing:
    """A float tensor is scaled per channel before it is quantized, and the layers that read it undo that.

    The scaling is free when `folded_into` names a node that can do it. With a `block`, the tensor is then rotated in
    blocks of so many channels.
    """

    strength: float
    folded_into: str | None = None
    block: int = 0


@dataclass(frozen=True)
class EqualizationGroup:
    """Tensors that can be scaled alike: in the weights of `producers`, to be undone in those of `readers`."""

    tensors: tuple[str, ...]
    producers: tuple[str, ...]
    readers: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    nodes: Mapping[str, NodePlan]
    observers: Mapping[str, Observer]  # for every tensor that has a static range
    gains: Mapping[str, Smoothing]
    unclamped: frozenset[str]  # outputs that only a Relu or Clip reads; they take its range
    equalizable: tuple[EqualizationGroup, ...]
    activation_type: CodeType  # of all tensors with a static range

    def equalized(self) -> list[EqualizationGroup]:
        """Return the groups that hold a quantized tensor, and whose layers all agree to be rescaled."""
        return [
            group
            for group in self.equalizable
            if all(self.nodes[name].choice.equalize is True for name in (*group.producers, *group.readers))
            and any(tensor in self.observers for tensor in group.tensors)
        ]

    def key(self) -> Hashable:
        """Return a value that is equal for plans that give the same model."""
        nodes = tuple(
            (name, planned.format, planned.layer and planned.layer.input and planned.choice.rounding)
            for name, planned in self.nodes.items()
            if planned.format.rounds
        )
        ranges = tuple((o.tensors, o.choice.method, o.choice.percentile) for o in self.observers.values())
        return nodes, ranges, tuple(self.gains.items()), tuple(self.equalized()), self.activation_type.__name__

    def decisions(self, config: str) -> Decisions:
        nodes = {
            n: Decision(s.rule, s.reason, s.int8, s.kernels[0], s.family, s.choice.noise_percent, s.choice.cost_percent)
            for n, s in self.nodes.items()
        }
        rescaled = {tensor: 1 for group in self.equalized() for tensor in group.tensors}
        for layer in self.layers().values():
            if (gain := self.gains.get(layer.input)) and gain.folded_into:
                producer = self.nodes[gain.folded_into].layer
                rescaled |= dict.fromkeys(
                    (layer.input, producer.output if producer else layer.input), layer.channel_axis
                )
        return Decisions(config, nodes, rescaled)

    @property
    def shares_ranges(self) -> bool:
        """Whether a range is found at run time over all samples of a batch. Nothing else in a plan mixes them."""
        return any(planned.format.shares_range for planned in self.nodes.values())

    def layers(self) -> dict[str, Layer]:
        """Return the layers whose weights are rounded."""
        return {name: planned.layer for name, planned in self.nodes.items() if planned.layer and planned.format.rounds}

    def wanted(self) -> dict[str, tuple[int, ...]]:
        """Return the tensors to calibrate, each with the axes on which layers read its channels."""
        axes: dict[str, set[int]] = {name: set() for observer in self.observers.values() for name in observer.tensors}
        for planned in self.nodes.values():
            if planned.layer and planned.layer.input:
                axes.setdefault(planned.layer.input, set()).add(planned.layer.channel_axis)
        for tensor in (tensor for group in self.equalizable for tensor in group.tensors if tensor in axes):
            axes[tensor].add(1)
        return {name: tuple(sorted(found)) for name, found in axes.items()}
