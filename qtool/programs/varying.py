"""Finding the parts of a program's output that differ between two runs on the float models, and so cannot count.

Leaving out too much would hide real changes, so only what was seen to vary is left out. A time can be the same twice
by chance, so a place that varies in many lines of one form counts as varying in all of them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from rapidfuzz.distance import Indel

from qtool.programs.text import Parsed, value_of, with_numbers_hidden

_MANY = 0.25  # of the lines of one form
_TIME_UNIT = re.compile(r"([mµun]?s|m?secs?|(milli)?seconds?|\w+/s(ec)?|fps)\b", re.IGNORECASE)
_PIECE = re.compile(r"\w+|\S")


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

    def steady_pieces(self) -> list[str]:
        """Return the words and signs that both runs printed in a line whose text varies."""
        pieces = pieces_of(self.text)
        return [pieces[at] for at in shared_places(pieces, pieces_of(self.other or ""))]


def marked(line: Expected) -> str:
    """Return the line with a star for each part that varies."""
    if line.other is None:
        return with_numbers_hidden(line.text, line.free)
    words = line.text.split()
    steady = set(shared_places(words, line.other.split()))
    return " ".join(word if at in steady else "*" for at, word in enumerate(words))


def pieces_of(text: str) -> list[str]:
    return _PIECE.findall(text)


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
    parsed = [Parsed.of(line) for line in first]
    theirs = {at: Parsed.of(second[at]) for at in unmatched(second, first)}
    twins = dict(_twins({at: parsed[at] for at in own}, theirs))
    spare = (second[at] for at in sorted(theirs.keys() - twins.values()))
    others = {at: next(spare, "") for at in own if at not in twins}
    seen = {at: _differing(parsed[at], theirs[twin]) for at, twin in twins.items()}
    varied = Counter(form for at, places in seen.items() for place in places for form in _forms(parsed[at], place))
    every = Counter(form for line in parsed for place in range(len(line.numbers)) for form in _forms(line, place))
    usual = {form for form, count in varied.items() if count >= max(_MANY * every[form], 2)}

    def free(at: int) -> frozenset[int]:
        places = range(len(parsed[at].numbers))
        return frozenset([*seen.get(at, ()), *(place for place in places if usual & {*_forms(parsed[at], place)})])

    return [Expected(line, free(at), others.get(at)) for at, line in enumerate(first)]


def _twins(own: dict[int, Parsed], theirs: dict[int, Parsed]) -> Iterator[tuple[int, int]]:
    """Pair the lines that differ only in numbers: in the order of the run, or of the numbers if that fits better."""
    groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((own, theirs)):
        for at, line in lines.items():
            groups[line.frame][side].append(at)

    def by_numbers(places: list[int], lines: dict[int, Parsed]) -> list[int]:
        return sorted(places, key=lambda at: [*map(value_of, lines[at].numbers)])

    for left, right in groups.values():
        orders = (left, right), (by_numbers(left, own), by_numbers(right, theirs))
        pairings = [list(zip(*order, strict=False)) for order in orders]
        yield from min(pairings, key=lambda pairs: sum(len(_differing(own[a], theirs[b])) for a, b in pairs))


def _differing(first: Parsed, second: Parsed) -> list[int]:
    return [at for at, (one, other) in enumerate(zip(first.numbers, second.numbers, strict=True)) if one != other]


def _forms(line: Parsed, place: int) -> Iterator[Hashable]:
    """Yield what makes a number one of a sort: its place in a frame, before a unit of time, or in a time stamp."""
    yield hash(line.frame), place
    if unit := _TIME_UNIT.match(line.frame[place + 1]):
        yield unit[0], place - len(line.numbers)
    if ":" in line.numbers[place]:
        yield "stamp", hash(line.frame[: place + 1])
