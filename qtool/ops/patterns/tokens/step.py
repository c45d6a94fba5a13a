"""What a rule is given, and where it notes its findings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from qtool.graph.query import attribute
from qtool.ops.patterns.tokens.facts import Facts, Origin, Place, Shape
from qtool.ops.patterns.tokens.lengths import Length, Lengths


class CannotFollow(Exception):
    """Raised by a rule that lacks a fact which it needs. The node then counts as an unknown operator."""


@dataclass(frozen=True)
class Reading:
    """An attention or a recurrent layer: the positions that it reads, and whether the mask hides padding from it.

    One that is `by_length` takes only the number of real tokens, and hides all that comes after so many.
    """

    layer: str
    rows: frozenset[Origin]
    tokens: frozenset[Origin]
    is_masked: bool
    by_length: bool = False


@dataclass
class Notes:
    lengths: Lengths = field(default_factory=Lengths)
    readings: dict[ir.Node, Reading] = field(default_factory=dict)
    picked: set[int] = field(default_factory=set)  # the positions that are read whatever the mask says
    cuts: list[Length] = field(default_factory=list)  # the lengths of open axes that are cut at a fixed position


@dataclass
class Step:
    """One node with the facts of its inputs. A rule answers for those inputs that it takes with `operand`."""

    node: ir.Node
    inputs: Sequence[Facts | None]
    notes: Notes
    opset: int
    taken: set[int] = field(default_factory=set)

    @property
    def lengths(self) -> Lengths:
        return self.notes.lengths

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def given(self, index: int) -> Facts | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def operand(self, index: int = 0) -> Facts:
        facts = self.given(index)
        if facts is None or facts.shape is None:
            raise CannotFollow
        self.taken.add(index)
        return facts

    def operands(self) -> list[Facts]:
        return [self.operand(index) for index, facts in enumerate(self.inputs) if facts]

    def shape(self, index: int = 0) -> Shape:
        facts = self.given(index)
        if facts is None or facts.shape is None:
            raise CannotFollow
        return tuple(map(self.lengths.resolve, facts.shape))

    def axis(self, default: int = 0) -> int:
        return self.attribute("axis", default) % max(len(self.shape()), 1)

    def entries(self, index: int, name: str = "") -> Sequence[Length | None] | None:
        """Return the integers in an input, or in the attribute that held them in early opsets. None means absent."""
        if (facts := self.given(index)) is None:
            return self.attribute(name)
        if facts.entries is not None:
            return [None if entry is None else self.lengths.resolve(entry) for entry in facts.entries]
        count = (*self.shape(index), 1)[0]
        if not isinstance(count, int):
            raise CannotFollow
        return [None] * count

    def numbers(self, index: int, name: str = "") -> list[int] | None:
        """Like `entries`, for a rule that needs them fixed."""
        if (entries := self.entries(index, name)) is None:
            return None
        fixed = [entry for entry in entries if isinstance(entry, int)]
        if len(fixed) < len(entries):
            raise CannotFollow
        return fixed

    def sizes(self, index: int) -> Shape:
        """Return the entries of an input that holds a shape."""
        return tuple(self.lengths.unknown() if entry is None else entry for entry in self.entries(index) or ())

    def broadcast(self, *shapes: Shape) -> Shape:
        rank, result = max(map(len, shapes)), []
        for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            first, *others = [size for size in column if self.lengths.resolve(size) != 1] or [1]
            for other in others:
                if other != first:
                    self.lengths.equate(first, other)
            result.append(self.lengths.resolve(first))
        return tuple(result)

    def with_new_axes(self, facts: Facts, axes: Sequence[int]) -> Facts:
        """Return the facts with this node as the origin of the positions along some axes."""
        new = {(Place(axis), Origin(self.node.outputs[0], axis)) for axis in axes}
        return replace(facts, origins=facts.origins | new)


Rule = Callable[[Step], Facts | Sequence[Facts]]
