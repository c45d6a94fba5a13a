"""A layer is a node with constant weights. Its kind knows how those are laid out and what they multiply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from qtool.graph.query import attribute, input_at, is_constant, name_of, shape_of
from qtool.numerics.layouts import Layout
from qtool.ops.sizes import Sizes
from qtool.ops.spec import OpSpec

TABLE = "table"
BIAS = 2  # the position of a bias among a node's inputs
# Below this, the scales and the nodes that apply them take about as much room as 8 bits save.
_MIN_STORED_WEIGHTS, _MIN_STORED_DEPTH = 1024, 7


@dataclass(frozen=True)
class Weight:
    position: int
    name: str
    layout: Layout


@dataclass(frozen=True)
class Layer:
    """A node with constant weights.

    `input` is empty if no range applies to it. With a bias on an Add after the node, `output` is that Add's.
    """

    kind: str
    weights: tuple[Weight, ...]
    output: str
    input: str = ""
    channel_axis: int = 0
    bias: tuple[str, int] | None = None  # node and position
    takes_bias: bool = False  # whether the node has a place for a bias that it lacks
    trained: bool = False  # whether training put its weights on 8-bit codes
    input_limit: float = math.inf  # what a Clip before it lets through at most
    tied: bool = False  # whether another kind of layer reads its weight too, as a table does a head's
    stays_plain: bool = False  # whether the target's runtime needs its weights as they are
    router: str = ""  # for an expert, the node that deals the rows out. It may get few or none, so it has no `input`

    @property
    def size(self) -> int:
        return sum(weight.layout.channels * weight.layout.depth for weight in self.weights)

    @property
    def worth_storing(self) -> bool:
        if self.stays_plain:
            return False
        layouts = (weight.layout for weight in self.weights)
        return all(w.channels * w.depth >= _MIN_STORED_WEIGHTS and w.depth >= _MIN_STORED_DEPTH for w in layouts)

    @property
    def holds_table(self) -> bool:
        """Return whether rows of its weight are looked up, by itself or by the table that it is tied to."""
        return self.kind == TABLE or self.tied

    def has_whole_blocks(self, block: int) -> bool:
        return not any(weight.layout.depth % block for weight in self.weights)


class LayerKind:
    """A kind of layer. Its subclasses are in `layers/`, and the rule table names them in `layout`."""

    name: ClassVar[str]
    operators: ClassVar[Mapping[str, OpSpec]] = {}
    needs_weights: ClassVar[bool] = True  # otherwise its operator is an ordinary one when it has none

    def layout(self, node: ir.Node, shape: tuple[int, ...]) -> Layout | None:
        """Return how a weight of this shape is read as rows, or None if this kind has no such weight."""
        return None

    def describe(self, node: ir.Node, spec: OpSpec, layer: Layer) -> Layer | None:
        """Return the layer with its input and its bias, or None if the int8 kernel cannot run the node."""
        return layer

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        return 0.0

    def input_vectors(
        self, node: ir.Node, layer: Layer, array: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample up to `count` of the vectors that the weight's rows are multiplied with."""
        return channel_vectors(array, layer.channel_axis, count, rng)


def with_input(node: ir.Node, layer: Layer, channel_axis: int) -> Layer | None:
    x = input_at(node, 0)
    return None if x is None or is_constant(x) else replace(layer, input=name_of(x), channel_axis=channel_axis)


def with_bias_input(node: ir.Node, layer: Layer) -> Layer | None:
    """Return the layer with the bias that its node takes, or None unless that is a constant with one entry a row."""
    if (given := input_at(node, BIAS)) is None:
        return replace(layer, takes_bias=True)
    plain = is_constant(given) and shape_of(given) == (layer.weights[0].layout.channels,)
    return replace(layer, bias=(name_of(node), BIAS)) if plain and attribute(node, "beta", 1) == 1 else None


def channel_vectors(array: np.ndarray, axis: int, count: int, rng: np.random.Generator) -> np.ndarray:
    last = np.moveaxis(array[None] if array.ndim == 1 else array, axis, -1)
    total = math.prod(last.shape[:-1])
    return last[np.unravel_index(rng.choice(total, min(count, total), replace=False), last.shape[:-1])]
