"""Rules for the operators that move, repeat or select values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qtool.ops.patterns.tokens.bounds import exactly
from qtool.ops.patterns.tokens.elementwise import aligned, combined, with_entries
from qtool.ops.patterns.tokens.facts import Facts, Leak, Place, Ramp, Shape, either
from qtool.ops.patterns.tokens.lengths import Length, Lengths, Polynomial, never_negative, product
from qtool.ops.patterns.tokens.step import CannotFollow, Rule, Step

_OPEN_END = 2**31 - 1


def reshaped(facts: Facts, shape: Shape, lengths: Lengths) -> Facts:
    """Return the facts in another shape. A place survives if it lies within one new axis."""
    old = facts.shape or ()

    def to(at: Place) -> Place | None:
        stride, size = at.step * product(old[at.axis + 1 :]), at.size or old[at.axis]
        for axis, length in enumerate(shape):
            step = lengths.quotient(stride, product(shape[axis + 1 :]))
            outer = None if step is None else lengths.quotient(length, step * size)
            if step is not None and outer is not None:
                return Place(axis) if step == outer == 1 else Place(axis, step, lengths.resolve(size))
        return None

    places = {facts.rows, *facts.padded, *facts.skipped, *facts.diagonal, *(at for at, _ in facts.origins)}
    new = {at: to(at) for at in places.union(*(ramp.slopes for ramp in facts.ramps)) if at}
    result = facts.moved(shape, new.get, Leak.POSSIBLE)
    return with_entries(result, facts.entries) if facts.entries is not None and len(shape) <= 1 else result


def _reshape(step: Step) -> Facts:
    old, target = step.shape(), list(step.entries(1) or ())
    if not step.attribute("allowzero", 0):
        target = [old[axis] if size == 0 and axis < len(old) else size for axis, size in enumerate(target)]
    known = [size for size in target if size is not None and size != -1]
    rest = step.lengths.quotient(product(old), product(known)) if len(known) == len(target) - 1 else None
    shape = tuple((rest or step.lengths.unknown()) if size is None or size == -1 else size for size in target)
    before, after = ([size for size in sizes if size != 1] for sizes in (old, shape))
    if len(before) == len(after) and len(known) == len(target):
        # A view of one input in the sizes of another, such as a mask's in those of the tokens.
        differing = [(a, b) for a, b in zip(before, after, strict=True) if a != b]
        if all(a not in after and b not in before and not isinstance(a, int) for a, b in differing):
            for a, b in differing:
                step.lengths.equate(a, b)
    return reshaped(step.operand(), shape, step.lengths)


def _flatten(step: Step) -> Facts:
    shape, axis = step.shape(), step.attribute("axis", 1)
    return reshaped(step.operand(), (product(shape[:axis]), product(shape[axis:])), step.lengths)


def _renumbered(facts: Facts, shape: Sequence[Length], axes: Mapping[int, int]) -> Facts:
    result = facts.on_axes(shape, axes)
    return with_entries(result, facts.entries) if facts.entries is not None and len(shape) <= 1 else result


def _unsqueeze(step: Step) -> Facts:
    old, added = step.shape(), step.numbers(1, "axes") or []
    rank = len(old) + len(added)
    kept = [axis for axis in range(rank) if axis not in added and axis - rank not in added]
    shape = [old[kept.index(axis)] if axis in kept else 1 for axis in range(rank)]
    return _renumbered(step.operand(), shape, dict(enumerate(kept)))


def _squeeze(step: Step) -> Facts:
    old, gone = step.shape(), step.numbers(1, "axes")
    if gone is None:
        if not all(isinstance(size, int) for size in old):
            raise CannotFollow  # the rank depends on the input
        gone = [axis for axis, size in enumerate(old) if size == 1]
    kept = [axis for axis in range(len(old)) if axis not in gone and axis - len(old) not in gone]
    return _renumbered(step.operand(), [old[axis] for axis in kept], {axis: new for new, axis in enumerate(kept)})


def _transpose(step: Step) -> Facts:
    old = step.shape()
    order = step.attribute("perm", range(len(old))[::-1])
    return step.operand().on_axes([old[axis] for axis in order], {axis: new for new, axis in enumerate(order)})


def _expand(step: Step) -> Facts:
    return aligned(step.operand(), step.broadcast(step.shape(), step.sizes(1)))


def _tile(step: Step) -> Facts:
    old, repeats = step.shape(), step.sizes(1)
    shape = [size * times for size, times in zip(old, repeats, strict=True)]
    return step.operand().moved(shape, lambda at: at if repeats[at.axis] == 1 else _part_of(at, old))


def _part_of(at: Place, shape: Shape) -> Place:
    return Place(at.axis, at.step, at.size or shape[at.axis])


def _with_size(shape: Sequence[Length], axis: int, *sizes: Length) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _picking(step: Step, facts: Facts, axis: int, position: Length | None) -> Facts:
    """Note that the first or the last token is read. A row in which that is padding is never skipped."""
    if Place(axis) not in facts.skipped or position not in (0, -1):
        return facts
    step.notes.picked.add(0 if position == 0 else -1)
    return facts.read_at_real(Place(axis))


def _cut_short(facts: Facts, axis: int) -> Facts:
    """A part of a row may hold no real token."""
    return replace(facts, real=None) if any(at.axis == axis for at in facts.padded) else facts


def _slice(step: Step) -> Facts:
    facts, shape = step.operand(), step.shape()
    starts, ends = step.entries(1, "starts") or (), step.entries(2, "ends") or ()
    axes, strides = step.numbers(3, "axes") or range(len(starts)), step.numbers(4) or [1] * len(starts)
    for axis, start, end, stride in zip((axis % len(shape) for axis in axes), starts, ends, strides, strict=True):
        size = shape[axis]
        to_end = end == size or (isinstance(end, int) and end >= _OPEN_END)
        if stride == 1 and to_end and start is not None and (start == 0 or start + size == 0):
            continue
        entries, length = None, _slice_length(step, size, start, end, stride)
        if facts.entries is not None and isinstance(start, int) and isinstance(end, int):
            entries = facts.entries[start:end:stride]
        shape = _with_size(shape, axis, length)
        if length == 1 and stride == 1:
            facts = _picking(step, facts, axis, start).without([axis], shape)
        elif start == 0 and stride == 1 and (end is None or never_negative(end)):
            facts = facts.moved(shape, lambda at: at)  # the first positions keep their numbers
            facts = facts if isinstance(end, Polynomial) else _cut_short(facts, axis)
        else:
            facts = facts.without([axis], shape)
        facts = facts if entries is None else with_entries(facts, entries)
    return facts


def _slice_length(step: Step, size: Length, start: Length | None, end: Length | None, stride: int) -> Length:
    if isinstance(start, int) and isinstance(end, int):
        if isinstance(size, int):
            return len(range(size)[start:end:stride])
        if stride == 1 and ((start, end) == (0, 1) or (start == -1 and end >= _OPEN_END)):
            return 1
        step.notes.cuts.append(step.lengths.unknown())
        return step.notes.cuts[-1]
    return step.lengths.unknown()


def _split(step: Step) -> list[Facts]:
    facts, shape, axis, count = step.operand(), step.shape(), step.axis(), len(step.node.outputs)
    sizes = step.entries(1, "split") or [step.lengths.quotient(shape[axis], count)] * count
    if count == 1:
        return [facts]
    return [facts.without([axis], _with_size(shape, axis, size or step.lengths.unknown())) for size in sizes]


def _concat(step: Step) -> Facts:
    parts, axis = step.operands(), step.axis()
    shapes = [step.shape(index) for index in range(len(parts))]
    if len(parts) == 1:
        return parts[0]
    others = step.broadcast(*(_with_size(shape, axis, 1) for shape in shapes))
    shape = _with_size(others, axis, sum(shape[axis] for shape in shapes))
    moved = [part.without([axis], shape) for part in parts]
    origins = {(Place(axis), replace(origin, appended=True)) for origin in parts[-1].origins_at(Place(axis))}
    result = replace(either(moved, shape), origins=frozenset(origins.union(*(part.origins for part in moved))))
    if len(shape) == 1 and any(part.entries for part in parts):
        return with_entries(result, [entry for index in range(len(parts)) for entry in step.entries(index) or ()])
    if axis == len(shape) - 1 and shape[axis] == len(parts) and all(len(part.ramps) == 1 for part in moved):
        return replace(result, ramps=tuple(part.ramps[0] for part in moved))
    return step.with_new_axes(result, [axis])


def _pad(step: Step) -> Facts:
    facts, shape, pads = step.operand(), step.shape(), step.entries(1, "pads") or ()
    axes = step.numbers(3) or range(len(shape))
    for axis, before, after in zip((axis % len(shape) for axis in axes), pads, pads[len(axes) :], strict=False):
        if before != 0 or after != 0:
            size = step.lengths.unknown() if before is None or after is None else shape[axis] + before + after
            facts = facts.without([axis], shape := _with_size(shape, axis, size))
            fill = step.given(2) or Facts(bounds=exactly(step.attribute("value", 0)))
            facts = replace(either([facts, Facts(bounds=fill.bounds)], shape), origins=facts.origins)
    return facts


def _places_read(step: Step, ramp: Ramp, axis: int) -> dict[Place, Place]:
    """Return the place in the indices that counts through each place of the data's axis, if they do nothing else."""
    facts = step.operand()
    places = {at for at in (facts.rows, *facts.padded, *facts.skipped) if at and at.axis == axis}
    places |= {at for at, _ in facts.origins if at.axis == axis}
    places |= {at for own in facts.ramps for at in own.slopes if at.axis == axis}
    found = {at: by for at in places for by, slope in ramp.slopes.items() if step.lengths.same(slope, at.step)}
    if ramp.start != 0 or set(found.values()) != set(ramp.slopes):
        return {}
    for at in found.keys() & {facts.rows, *facts.padded}:
        # A mask that is looked up at all rows and tokens of another input has that input's shape.
        if all(map(step.lengths.follows_inputs, sizes := _sizes(step, at, found[at]))):
            step.lengths.equate(*sizes)
    return found


def _sizes(step: Step, at: Place, by: Place) -> tuple[Length, Length]:
    """Return the number of positions at a place of the data, and at one of the indices."""
    return at.size or step.shape()[at.axis], by.size or step.shape(1)[by.axis]


def _reading(step: Step, facts: Facts, read: Mapping[Place, Place]) -> Facts:
    for at, by in read.items():
        if at in facts.padded and not step.lengths.same(*_sizes(step, at, by)):
            facts = _cut_short(facts, at.axis)
    return facts


def _looked_up(step: Step, facts: Facts, indices: Facts, shape: Shape) -> Facts:
    """Add what the indices bring to the values that they select."""
    return combined([facts, indices.computed()], shape, lambda values, _: values)


def _gather(step: Step) -> Facts:
    facts, indices, axis, inner = step.operand(), step.operand(1), step.axis(), step.shape(1)
    shape, chosen = _with_size(step.shape(), axis, *inner), indices.entries or ()
    if facts.entries and chosen and all(isinstance(i, int) and abs(i + 0.5) < len(facts.entries) for i in chosen):
        return with_entries(Facts(shape), [facts.entries[i] for i in step.numbers(1) or ()])
    if len(chosen) == 1:
        facts = _picking(step, facts, axis, chosen[0])
    read = _places_read(step, indices.ramps[0], axis) if len(indices.ramps) == 1 else {}

    def to(at: Place) -> Place | None:
        if at.axis == axis:
            return replace(read[at], axis=read[at].axis + axis) if at in read else None
        return at if at.axis < axis else replace(at, axis=at.axis + len(inner) - 1)

    facts = _reading(step, facts, read).moved(shape, to)
    indices = indices.on_axes(shape, {own: own + axis for own in range(len(inner))})
    return replace(_looked_up(step, facts, indices, shape), ramps=facts.ramps)


def _gather_elements(step: Step) -> Facts:
    shape = step.shape(1)
    return _looked_up(step, step.operand().without([step.axis()], shape), step.operand(1), shape)


def _coordinates(step: Step) -> Sequence[Ramp]:
    """Return the ramp of each coordinate in the indices of a GatherND or ScatterND."""
    ramps = step.operand(1).ramps
    if step.attribute("batch_dims", 0) or step.attribute("reduction", "none") != "none":
        raise CannotFollow
    if len(ramps) != step.shape(1)[-1]:
        raise CannotFollow
    return ramps


def _gather_nd(step: Step) -> Facts:
    ramps, outer = _coordinates(step), step.shape(1)[:-1]
    read = {at: by for axis, ramp in enumerate(ramps) for at, by in _places_read(step, ramp, axis).items()}
    return _reading(step, step.operand(), read).moved(
        (*outer, *step.shape()[len(ramps) :]),
        lambda at: read.get(at) if at.axis < len(ramps) else replace(at, axis=at.axis + len(outer) - len(ramps)),
    )


def _scatter_nd(step: Step) -> Facts:
    """Follow an assignment to a slice from the start of each axis, which is how exporters write `x[..., :n] = y`."""
    shape, written = step.shape(), step.shape(2)
    ramps = enumerate(_coordinates(step))
    if len(shape) != len(written) or any(r != Ramp(0, {} if written[a] == 1 else {Place(a): 1}) for a, r in ramps):
        raise CannotFollow
    if all(map(step.lengths.same, shape, written)):
        return step.operand(2)
    return either([step.operand(), step.operand(2)], shape)


MOVING_RULES: dict[str, Rule] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
}
