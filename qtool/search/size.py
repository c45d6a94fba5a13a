"""The size of the file that a plan gives, as a share of the float model's."""

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.runtime.memory import weight_bytes

_NODE_BYTES = 200


class SizeModel:
    def __init__(self, model: ir.Model, info: Mapping[str, NodeInfo]) -> None:
        layers = [known.layer for known in info.values() if known.layer]
        self._counts = {weight.name: math.prod(weight.layout.shape) for layer in layers for weight in layer.weights}
        in_float = 4 * sum(self._counts.values())
        self._rest = max(weight_bytes(model) - in_float, 0) + _NODE_BYTES * max(len(info), 1)
        self._whole = self._rest + in_float

    def of(self, plan: Plan) -> float:
        return (self._rest + self._bytes(self._weights(plan, plan.nodes))) / self._whole

    def added(self, plan: Plan, layers: Iterable[str], bits: float) -> float:
        """Return how much the size grows if these layers' weights get that many bits."""
        now = self._weights(plan, layers)
        return (self._bytes({(name, bits) for name, _ in now}) - self._bytes(now)) / self._whole

    def _weights(self, plan: Plan, names: Iterable[str]) -> set[tuple[str, float]]:
        """Return each weight with its bits. Layers that share a weight store it once for each number of bits."""
        nodes = [plan.nodes[name] for name in names]
        return {(weight.name, node.format.bits) for node in nodes if node.layer for weight in node.layer.weights}

    def _bytes(self, weights: set[tuple[str, float]]) -> float:
        return math.fsum(self._counts[name] * bits / 8 for name, bits in weights)
