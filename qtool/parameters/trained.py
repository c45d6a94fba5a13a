"""The ranges that training chose, and where they can serve for a whole observer."""

from collections.abc import Mapping, Sequence

from qtool.config.schema import SHARE
from qtool.graph.query import name_of
from qtool.numerics.ranges import QuantParams
from qtool.ops.patterns.trained import trained_params
from qtool.ops.table import spec_of
from qtool.plan.node_info import NodeInfo

_OVERSHOOT = 1.2  # a tensor that shares a trained range may reach this far beyond it


class TrainedRanges:
    """The ranges that training chose. `clipped` names the tensors that need none, since one of those clips them."""

    def __init__(self, info: Mapping[str, NodeInfo]) -> None:
        self._params = {known.outputs[0]: p for known in info.values() if (p := trained_params(known.node))}
        self.clipped: set[str] = set()
        clipping: set[str] = set()
        for name, known in reversed(list(info.items())) if self._params else ():
            for value in known.node.outputs:
                readers = [node for node in value.consumers() if not spec_of(node).reads_shape]
                if not value.is_graph_output() and clipping.issuperset(map(name_of, readers)):
                    self.clipped.add(name_of(value))
            passes_on = known.rule.path == SHARE and self.clipped.issuperset(known.outputs)
            if passes_on or trained_params(known.node):
                clipping.add(name)
        self.clipped -= set(self._params)

    def among(self, tensors: Sequence[str]) -> list[QuantParams]:
        return [self._params[tensor] for tensor in tensors if tensor in self._params]


def covering(trained: Sequence[QuantParams], low: float, high: float) -> QuantParams:
    """Return the coarsest of the trained ranges that holds these values, or else a new one."""

    def holds(params: QuantParams) -> bool:
        least, greatest = params.bounds()
        return _OVERSHOOT * least <= low and high <= _OVERSHOOT * greatest

    return max(filter(holds, trained), key=lambda params: params.scale, default=None) or QuantParams.covering(low, high)
