"""What is known about one tensor, and how that moves with its axes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

import onnx_ir as ir

from qtool.ops.patterns.tokens.bounds import ACTIVATION, Bounds
from qtool.ops.patterns.tokens.lengths import Length

Shape = tuple[Length, ...]


@dataclass(frozen=True)
class Place:
    """Where a position is counted: along a whole axis, or as `index // step % size` on one that merges several."""

    axis: int
    step: Length = 1
    size: Length | None = None


@dataclass(frozen=True)
class Origin:
    """The tensor and axis at which some positions first appeared. `appended` ones now follow others, as in a cache."""

    value: ir.Value
    axis: int
    appended: bool = False


@dataclass(frozen=True)
class Ramp:
    """Integers that are `start` plus a multiple of the position at each of some places, as from a Range."""

    start: Length
    slopes: Mapping[Place, Length] = field(default_factory=dict)


class Leak(IntEnum):
    """Whether an operator lets values from padded positions reach other positions."""

    NONE = 0
    POSSIBLE = 1
    MIXING = 2


@dataclass(frozen=True)
class Facts:
    """What holds for a tensor in every run. A place is "at padding" where the mask marks its position in that row."""

    shape: Shape | None = None
    bounds: Bounds = ACTIVATION
    origins: frozenset[tuple[Place, Origin]] = frozenset()
    # Integers that are computed from shapes.
    entries: tuple[Length | None, ...] | None = None  # of a scalar or a short vector
    ramps: tuple[Ramp, ...] = ()  # one for the whole tensor, or one for each entry of its last axis
    # What the mask has done.
    rows: Place | None = None  # the mask's rows, unless it has just one
    padded: Mapping[Place, Bounds] = field(default_factory=dict)  # the values where that place is at padding
    real: Bounds | None = None  # the values where none of those is, and the positions at `diagonal` are equal
    diagonal: frozenset[Place] = frozenset()
    surplus: int | None = None  # the value is the row's number of real tokens plus this
    from_mask: bool = False  # the mask had a part in it, other than through an attention that it is known to mask
    is_weights: bool = False  # it comes from a softmax
    # What skipping would do.
    skipped: frozenset[Place] = frozenset()  # the values change only where one of these places is at padding
    leak: Leak = Leak.NONE

    def origins_at(self, place: Place | None) -> frozenset[Origin]:
        return frozenset(origin for at, origin in self.origins if at == place)

    def moved(self, shape: Sequence[Length], to: Callable[[Place], Place | None], leak: Leak = Leak.MIXING) -> "Facts":
        """Return the facts of the same values in another shape. `to` gives each place's new one, unless it is lost."""
        rows = self.rows and to(self.rows)
        has_rows = rows is not None or self.rows is None
        padded = {new: bounds for at, bounds in self.padded.items() if has_rows and (new := to(at))}
        skipped = frozenset(new for at in self.skipped if has_rows and (new := to(at)))
        diagonal = frozenset(filter(None, map(to, self.diagonal)))
        keeps_real = len(padded) == len(self.padded) and len(diagonal) == len(self.diagonal)
        ramps = [{to(at): slope for at, slope in ramp.slopes.items()} for ramp in self.ramps]
        keeps_ramps = len(ramps) == 1 and None not in ramps[0]
        return Facts(
            shape=tuple(shape),
            bounds=self.bounds,
            origins=frozenset((new, origin) for at, origin in self.origins if (new := to(at))),
            ramps=(Ramp(self.ramps[0].start, {at: n for at, n in ramps[0].items() if at}),) if keeps_ramps else (),
            rows=rows if padded or skipped or self.surplus is not None else None,
            padded=padded,
            real=self.real if keeps_real else None,
            diagonal=diagonal if keeps_real else frozenset(),
            surplus=self.surplus if has_rows else None,
            is_weights=self.is_weights,
            skipped=skipped,
            leak=max(self.leak, leak if len(skipped) < len(self.skipped) else Leak.NONE),
        )

    def on_axes(self, shape: Sequence[Length], axes: Mapping[int, int]) -> "Facts":
        """Return the facts with each axis at its new number. Those that `axes` lacks are lost."""
        return self.moved(shape, lambda at: Place(axes[at.axis], at.step, at.size) if at.axis in axes else None)

    def without(self, axes: Collection[int], shape: Sequence[Length]) -> "Facts":
        """Return the facts after values have changed places along some axes."""
        return self.moved(shape, lambda at: None if at.axis in axes else at)

    def computed(self) -> "Facts":
        """Return the facts of new values, each of which is computed from the old one in its place."""
        rows = self.rows if self.skipped else None
        return Facts(self.shape, origins=self.origins, rows=rows, skipped=self.skipped, leak=self.leak)

    def mixed(self, axes: Collection[int]) -> "Facts":
        """Return the facts of new values that keep their positions, but are computed from all along some axes."""
        return replace(self.without(axes, self.shape or ()).computed(), origins=self.origins)

    def read_at_real(self, place: Place) -> "Facts":
        """Return the facts for a reader that ignores what is at padding along this place."""
        return replace(self, skipped=self.skipped - {place})


def either(options: Sequence[Facts], shape: Shape | None) -> Facts:
    """Return what holds for a tensor whose values each come from the same position of one of the options."""
    first, rows = options[0], {facts.rows for facts in options} - {None}
    skipped = frozenset[Place]().union(*(facts.skipped for facts in options))
    leak, bounds = max(facts.leak for facts in options), _hull([facts.bounds for facts in options])
    if shape is None or len(rows) > 1:
        return Facts(shape, bounds, leak=max(leak, Leak.POSSIBLE if skipped else Leak.NONE))
    places = {at for facts in options for at in facts.padded}
    alike = all(facts.diagonal == first.diagonal for facts in options)
    return Facts(
        shape=shape,
        bounds=bounds,
        origins=first.origins.intersection(*(facts.origins for facts in options)),
        entries=first.entries if all(facts.entries == first.entries for facts in options) else None,
        rows=rows.pop() if rows else None,
        padded={at: _hull([facts.padded.get(at, facts.bounds) for facts in options]) for at in places},
        real=_hull([facts.real or facts.bounds for facts in options]) if alike else None,
        diagonal=first.diagonal if alike else frozenset(),
        skipped=skipped,
        leak=leak,
    )


def _hull(bounds: Sequence[Bounds]) -> Bounds:
    return bounds[0] if len(bounds) == 1 else bounds[0] | _hull(bounds[1:])
