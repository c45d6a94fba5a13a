"""Finding the parts of a program's output that differ between two runs on the float models, and so cannot count.

Leaving out too much would hide real changes, so only what was seen to vary is left out. A time can be the same twice
by chance, so a place that varies in many lines of one form counts as varying in all of them.
"""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Indel

from qtool.programs.text import Parsed, pieces_of, value_of, with_numbers_hidden

_MANY = 0.25  # of the lines of one form
TIME_UNIT = re.compile(r"\b([mµun]?s|m?secs?|(milli)?seconds?|\w+/s(ec)?|fps)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Expected:
    """A line of the reference. `free` has the places of its numbers that vary.

    If more than numbers vary, `other` is the line in the second run, or "" if that had none.
    """

    text: str
    free: frozenset[int] = frozenset()
    other: str | None = None

    @property
    def varies(self) -> bool:
        return bool(self.free) or self.other is not None

    def steady_stretches(self) -> list[list[str]]:
        """Return the pieces before, between and after the parts that vary, in a line whose text does."""
        pieces, stretches = pieces_of(self.text), [list[str]()]
        for block in Indel.opcodes(pieces, pieces_of(self.other or "")):
            if block.tag == "equal":
                stretches[-1] += pieces[block.src_start : block.src_end]
            else:
                stretches.append([])
        return stretches


def marked(line: Expected) -> str:
    """Return the line with a star for each part that varies."""
    if line.other is None:
        return with_numbers_hidden(line.text, line.free)
    words = line.text.split()
    steady = set(shared_places(words, line.other.split()))
    return " ".join(word if at in steady else "*" for at, word in enumerate(words))


def side_by_side(line: Expected, got: str) -> tuple[str, str]:
    """Return both lines with stars for the numbers that vary, as far as they are alike, so that the change shows."""
    frames = zip(Parsed.of(line.text).frame[:-1], Parsed.of(got).frame[:-1], strict=False)
    alike = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], frames))
    places = frozenset(place for place in line.free if place < alike)
    return with_numbers_hidden(line.text, places), with_numbers_hidden(got, places)


def shared_places(first: Sequence[str], second: Sequence[str]) -> list[int]:
    blocks = Indel.opcodes(first, second)
    return [at for block in blocks if block.tag == "equal" for at in range(block.src_start, block.src_end)]


def unmatched(lines: Sequence[str], others: Sequence[str]) -> list[int]:
    """Return the places of the lines that the others lack. Of equal lines, one at the same place is matched first."""
    moved = [at for at, line in enumerate(lines) if at >= len(others) or others[at] != line]
    spare = Counter(other for at, other in enumerate(others) if at >= len(lines) or lines[at] != other)
    left = []
    for at in moved:
        spare[lines[at]] -= 1
        left += [at] * (spare[lines[at]] < 0)
    return left


def expect(first: Sequence[str], second: Sequence[str]) -> list[Expected]:
    """Return the lines of the first run, each with what the second run shows to vary in it."""
    if not (own := unmatched(first, second)):
        return [Expected(line) for line in first]
    new = unmatched(second, first)
    parsed, theirs = ([*map(Parsed.of, lines)] for lines in (first, second))
    twins, lone, spare = _twins(parsed, theirs, {*own}, {*new})
    others = _look_alikes({at: first[at] for at in lone}, [second[at] for at in spare])
    seen = {at: _differing(parsed[at], theirs[twin]) for at, twin in twins.items()}
    forms = [_forms(line) for line in parsed]
    varied = Counter(form for at, places in seen.items() for place in places for form in forms[at][place])
    every = Counter(form for line in forms for number in line for form in number)
    usual = {form for form, count in varied.items() if count >= max(_MANY * every[form], 2)}

    def free(at: int) -> frozenset[int]:
        places = (place for place, number in enumerate(forms[at]) if not usual.isdisjoint(number))
        return frozenset([*seen.get(at, ()), *places])

    return [Expected(line, free(at), others.get(at)) for at, line in enumerate(first)]


def _twins(
    first: Sequence[Parsed], second: Sequence[Parsed], own: set[int], new: set[int]
) -> tuple[dict[int, int], list[int], list[int]]:
    """Pair the lines that differ only in numbers, and return the rest of those that are in one run only.

    A wrong pairing makes answers seem to vary. So of several, that one wins in which the fewest places do.
    """
    groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((first, second)):
        for at, line in enumerate(lines):
            groups[line.frame][side].append(at)

    def cost(pairs: Sequence[tuple[int, int]]) -> tuple[int, int]:
        places = [place for a, b in pairs for place in _differing(first[a], second[b])]
        return len({*places}), len(places)

    twins: dict[int, int] = {}
    for left, right in groups.values():
        rest = [at for at in left if at in own], [at for at in right if at in new]
        if all(rest):
            # Two lines can be equal by chance, as their times are. Without those, the others would be out of step.
            orders = [(left, right), rest] if len(left) == len(right) > len(rest[0]) else [rest]
            orders += [_by_steadiest(first, second, *order) for order in orders if len(left) + len(right) > 2]
            twins |= min(([*zip(*order, strict=False)] for order in orders), key=cost)
    return twins, sorted(own - twins.keys()), sorted(new - {*twins.values()})


def _by_steadiest(
    first: Sequence[Parsed], second: Sequence[Parsed], left: list[int], right: list[int]
) -> tuple[list[int], list[int]]:
    """Sort lines of one frame by their numbers, beginning with the places that hold the same ones in both runs."""

    def change(place: int) -> int:
        own, other = (first[at].numbers[place] for at in left), (second[at].numbers[place] for at in right)
        return (Counter(own) - Counter(other)).total()

    places = sorted(range(len(first[left[0]].numbers)), key=change)

    def ordered(lines: Sequence[Parsed], members: list[int]) -> list[int]:
        return sorted(members, key=lambda at: [value_of(lines[at].numbers[place]) for place in places])

    return ordered(first, left), ordered(second, right)


def _look_alikes(own: Mapping[int, str], theirs: Sequence[str]) -> dict[int, str]:
    """Pair lines that are equal in the pieces that both runs printed somewhere, and the others in their order."""
    shared = {*pieces_of(" ".join(own.values()))} & {*pieces_of(" ".join(theirs))}

    def key(line: str) -> Hashable:
        return tuple(piece for piece in pieces_of(line) if piece in shared)

    offers: dict[Hashable, deque[int]] = defaultdict(deque)
    for to, line in enumerate(theirs):
        offers[key(line)].append(to)
    pairs = {at: alike.popleft() for at, line in own.items() if (alike := offers[key(line)])}
    spare = (theirs[to] for to in sorted(to for alike in offers.values() for to in alike))
    return {at: theirs[pairs[at]] if at in pairs else next(spare, "") for at in own}


def _differing(first: Parsed, second: Parsed) -> list[int]:
    return [at for at, (one, other) in enumerate(zip(first.numbers, second.numbers, strict=True)) if one != other]


def _forms(line: Parsed) -> list[list[Hashable]]:
    """Return what makes each number one of a sort: its place in a frame, before a unit of time, or in a time stamp."""
    frame, start, forms = hash(line.frame), 0, []
    for place, number in enumerate(line.numbers):
        start = hash((start, line.frame[place]))
        own: list[Hashable] = [(frame, place)]
        if unit := TIME_UNIT.match(line.frame[place + 1]):
            own.append((unit[0], place - len(line.numbers)))
        if ":" in number:
            own.append(("stamp", start))
        forms.append(own)
    return forms
