"""Which tensors share a range, and the two guards on that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from qtool.config.schema import Choice
from qtool.numerics.ranges import MASK_MAGNITUDE
from qtool.plan.types import Observer

# A tensor must keep this many of the 256 codes when it shares a range, and this many when it is joined to others.
MIN_SHARED_CODES, MIN_JOINED_CODES = 48, 16


@dataclass(frozen=True)
class ValueRange:
    """A tensor's extremes, without mask values."""

    low: float
    high: float
    masked: bool = False
    reached: bool = True

    @property
    def width(self) -> float:
        """Return the width of the range once it includes zero."""
        return max(self.high, 0.0) - min(self.low, 0.0)

    def union(self, other: ValueRange) -> ValueRange:
        return ValueRange(min(self.low, other.low), max(self.high, other.high))


_NOTHING = ValueRange(0.0, 0.0)


def codes_left(width: float, within: ValueRange) -> float:
    return 256 * width / within.width if width and within.width else 256


def is_mask(value: float, among: ValueRange) -> bool:
    return not abs(value) < max(MASK_MAGNITUDE, 30 * among.width)


@dataclass(eq=False)
class _Group:
    choice: Choice
    members: list[str]
    covered: list[str] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)
    span: ValueRange = _NOTHING
    narrowest: float = 0.0


class SharedRanges:
    """Groups the tensors that share a static range. Before calibration there are no spans, and any may share."""

    def __init__(self, spans: Mapping[str, ValueRange]) -> None:
        self._spans = spans
        self._saturated: set[str] = set()
        self._of: dict[str, _Group] = {}

    def span(self, tensor: str) -> ValueRange:
        span = self._spans.get(tensor, _NOTHING)
        return ValueRange(span.low, span.high) if tensor in self._saturated else span

    def saturate(self, tensors: Iterable[str]) -> None:
        """Note that the mask values in these tensors are written as the end of the range."""
        self._saturated.update(tensors)

    def observe(self, tensor: str, choice: Choice) -> None:
        """Give a tensor an observer of its own, unless it has one."""
        if tensor not in self._of:
            span = self.span(tensor)
            self._of[tensor] = _Group(choice, [tensor], [tensor], [], span, span.width)

    def follow(self, tensor: str, leader: str) -> None:
        """Let a tensor use another's range without widening it."""
        self._of[tensor] = self._of[leader]
        self._of[leader].members.append(tensor)

    def can_share(self, tensors: Iterable[str], fills: Iterable[float] = ()) -> bool:
        span, widths = _NOTHING, []
        for tensor in tensors:
            group = self._of.get(tensor)
            span = span.union(group.span if group else self.span(tensor))
            widths.append(group.narrowest if group else self.span(tensor).width)
        for fill in fills:
            span = span.union(ValueRange(fill, fill))
        return all(codes_left(width, span) >= MIN_SHARED_CODES for width in widths)

    def share(self, tensors: Iterable[str], choice: Choice, fills: Iterable[float] = ()) -> None:
        first, *others = tensors
        for tensor in (first, *others):
            self.observe(tensor, choice)
        for tensor in others:
            self._merge(self._of[first], self._of[tensor])
        group = self._of[first]
        for fill in fills:
            group.fills.append(fill)
            group.span = group.span.union(ValueRange(fill, fill))

    def include(self, tensor: str, source: str) -> None:
        """Let a tensor share the range of the one that its values come from, however narrow its own would be."""
        self.follow(tensor, source)
        self._of[source].covered.append(tensor)

    def is_alone(self, tensor: str) -> bool:
        group = self._of.get(tensor)
        return group is None or (group.covered == [tensor] and not group.fills)

    def observers(self) -> dict[str, Observer]:
        made = {g: Observer(tuple(g.covered), tuple(g.fills), g.choice) for g in {*self._of.values()}}
        return {tensor: made[group] for tensor, group in self._of.items()}

    def _merge(self, kept: _Group, other: _Group) -> None:
        if kept is other:
            return
        if len(other.members) > len(kept.members):
            kept, other = other, kept
        kept.members += other.members
        kept.covered += other.covered
        kept.fills += other.fills
        kept.span = kept.span.union(other.span)
        kept.narrowest = min(kept.narrowest or other.narrowest, other.narrowest or kept.narrowest)
        self._of.update(dict.fromkeys(other.members, kept))
