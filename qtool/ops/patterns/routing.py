"""What decides which of a layer's experts a token goes to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, op_of, operand, producer, reachable
from qtool.ops.layer import Layer
from qtool.ops.layers.experts import MIXTURE, ROUTER, STACK
from qtool.ops.table import spec_of


@dataclass(frozen=True)
class Routing:
    """`picks` turns the content of `tensor` into the numbers of experts, of which there are `count`."""

    tensor: ir.Value
    picks: Callable[[np.ndarray], np.ndarray]
    count: int

    def scorers(self) -> list[ir.Node]:
        """Return the nearest products before the tensor."""

        def sources(node: ir.Node) -> list[ir.Node]:
            return [] if spec_of(node).layer or spec_of(node).reads_shape else list(node.predecessors())

        return [node for node in reachable([self.tensor.producer()], sources) if spec_of(node).layer]


def routing_of(node: ir.Node, layer: Layer) -> Routing | None:
    """Return how the layer's experts are picked, if it has any. Of experts that were unstacked, the first tells."""
    shape = layer.weights[0].layout.shape
    if spec_of(node).layer == MIXTURE:
        return Routing(operand(node, ROUTER), partial(_best, count=attribute(node, "k", 1)), shape[0])
    if layer.kind == STACK and op_of(node) == "Gather":
        return Routing(operand(node, 1), np.asarray, shape[attribute(node, "axis", 0)])
    if layer.router and (split := producer(node.inputs[0], "Split")) and split.outputs[0] is node.inputs[0]:
        return Routing(operand(split, 1), np.flatnonzero, len(split.outputs))
    return None


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[..., :count]
