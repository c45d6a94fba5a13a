"""Following a tensor's channels through the nodes that keep them apart, in both directions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

# The inputs of a node whose channels become those of its output.
Carried = Callable[[ir.Node], Sequence[ir.Value]]


@dataclass
class ChannelGroup:
    """Tensors whose channels correspond. `origins` are those among them that a node makes anew, or the graph takes."""

    values: dict[ir.Value, None] = field(default_factory=dict)
    origins: list[ir.Value] = field(default_factory=list)
    ends: list[tuple[ir.Node, int]] = field(default_factory=list)  # the readers that do not carry them on

    @property
    def leaves_graph(self) -> bool:
        return any(value.is_graph_output() for value in self.values)


def follow_channels(start: ir.Value, carried: Carried) -> ChannelGroup:
    group, pending = ChannelGroup(), [start]
    while pending:
        if (value := pending.pop()) in group.values:
            continue
        group.values[value] = None
        if (source := value.producer()) is not None and (inputs := carried(source)):
            pending += inputs
        else:
            group.origins.append(value)
        for reader, position in value.uses():
            if value in carried(reader):
                pending.append(reader.outputs[0])
            else:
                group.ends.append((reader, position))
    return group
