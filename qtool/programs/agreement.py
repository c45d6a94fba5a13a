"""How much of what a program printed has stayed the same, by lines or by words."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from qtool.numerics.estimates import Estimate, clustered_share
from qtool.programs.text import Parsed, are_close, pieces_of, value_of
from qtool.programs.varying import TIME_UNIT, Expected, shared_places, unmatched

_FEW_EDITS = 64  # to expect them makes the alignment of long, like texts quick
_LOOK_ALIKES = 20  # that are tried for a line whose text varies


@dataclass(frozen=True)
class ChangedLine:
    """`number` counts the lines that hold text. A line that is lost or new has None on the other side."""

    number: int
    reference: str | None
    model: str | None


@dataclass(frozen=True)
class Difference:
    """For each line, how many of its lines or words count, and how many of those changed."""

    totals: Sequence[int]
    changed: Sequence[int]
    lines: Sequence[ChangedLine]

    @property
    def agreement(self) -> Estimate:
        """In percent. A line is one draw, since a text changes for good at its first close call."""
        if not any(self.totals):
            return Estimate(100.0)
        return clustered_share(self.changed, self.totals).mapped(lambda share: 100 * (1 - share))


def by_lines(expected: Sequence[Expected], got: Sequence[str], tolerance: float | None) -> Difference:
    """Compare the lines as multisets: those in both, over the larger count."""
    wanted = [line.text for line in expected]
    is_plain = tolerance is None and not any(line.varies for line in expected)
    lost, new = unmatched(wanted, got), unmatched(got, wanted)
    if not is_plain:
        # An exact match can take the only line that would fit another, so matching all anew may do better.
        starts = [(lost, new), *[(range(len(wanted)), range(len(got)))] * (0 < len(lost) < len(wanted))]
        lost, new = min((_left_over(expected, got, a, b, tolerance) for a, b in starts), key=lambda r: len(r[0]))
    # A line in which all varies is left out, and so is one new line for it.
    void = {at for at, line in enumerate(expected) if _is_void(line)}
    spare = sum(at in void for at in lost)
    lost, new = [at for at in lost if at not in void], new[spare:]
    count = len(expected) - len(void) + max(len(new) - len(lost), 0)
    changed = max(len(lost), len(new))
    return Difference([1] * count, [1] * changed + [0] * (count - changed), _paired(wanted, got, lost, new))


def _is_void(line: Expected) -> bool:
    if line.other is not None:
        return not any(piece.isalnum() for stretch in line.steady_stretches() for piece in stretch)
    return bool(line.free) and len(line.free) == len((parsed := Parsed.of(line.text)).numbers) and not any(parsed.frame)


def _left_over(
    expected: Sequence[Expected], got: Sequence[str], lost: Sequence[int], new: Sequence[int], tolerance: float | None
) -> tuple[list[int], list[int]]:
    """Match these lines but for the tolerance and what varies, and return those that stay unmatched on each side."""
    wanted, found = {at: Parsed.of(expected[at].text) for at in lost}, {at: Parsed.of(got[at]) for at in new}
    groups: dict[tuple[Hashable, frozenset[int]], list[int]] = defaultdict(list)
    for at, line in wanted.items():
        groups[line.frame, expected[at].free].append(at)
    by_frame: dict[Hashable, set[int]] = defaultdict(set)
    for at, line in found.items():
        by_frame[line.frame].add(at)
    left, reach = [], 1.001 * (tolerance or 0)
    for (frame, free), places in sorted(groups.items(), key=lambda group: len(group[0][1])):
        counted = [place for place in range(len(wanted[places[0]].numbers)) if place not in free]
        sides = {at: wanted[at] for at in places}, {at: found[at] for at in by_frame[frame]}
        own, offers = _sorted_by_values(sides, counted, reach)
        for cluster, values, at in own:
            near = offers[cluster]
            start = bisect.bisect_left(near, values[0] - reach, key=lambda offer: offer[0][0])
            stop = bisect.bisect_right(near, values[0] + reach, key=lambda offer: offer[0][0])
            fits = (i for i in reversed(range(start, stop)) if wanted[at].fits(found[near[i][1]], tolerance, free))
            if (fitting := next(fits, None)) is None:
                left.append(at)
            else:
                by_frame[frame].remove(near.pop(fitting)[1])
    rest = sorted(at for places in by_frame.values() for at in places)
    return _without_look_alikes(expected, got, sorted(left), rest, tolerance)


def _sorted_by_values(
    sides: Sequence[dict[int, Parsed]], counted: Sequence[int], reach: float
) -> tuple[list[tuple[Hashable, list[float], int]], dict[Hashable, list[tuple[list[float], int]]]]:
    """Return the first side's lines, the highest values first, and the second side's by cluster, the lowest first.

    Lines can only fit within a cluster: at each place, no gap wider than `reach` lies between their numbers.
    """
    values = [{at: [value_of(line.numbers[place]) for place in counted] for at, line in s.items()} for s in sides]
    clusters = []
    for column in zip(*values[0].values(), *values[1].values(), strict=True):
        distinct = sorted({*column})
        gaps = itertools.accumulate((b - a > reach for a, b in itertools.pairwise(distinct)), initial=0)
        clusters.append(dict(zip(distinct, gaps, strict=True)))
    # The place with the most values in a cluster finds the few lines that can fit.
    crowding = [len(cluster) / (1 + max(cluster.values())) for cluster in clusters]
    telling = sorted(range(len(clusters)), key=lambda column: -crowding[column])[:1]

    def entries(side: dict[int, list[float]]) -> list[tuple[Hashable, list[float], int]]:
        return sorted(
            (tuple(map(dict.get, clusters, row)), [*(row[column] for column in telling), *row, 0.0], -at)
            for at, row in side.items()
        )

    offers: dict[Hashable, list[tuple[list[float], int]]] = defaultdict(list)
    for cluster, row, at in entries(values[1]):
        offers[cluster].append((row, -at))
    return [(cluster, row, -at) for cluster, row, at in reversed(entries(values[0]))], offers


def _without_look_alikes(
    expected: Sequence[Expected], got: Sequence[str], lost: list[int], new: list[int], tolerance: float | None
) -> tuple[list[int], list[int]]:
    """Match each line whose text varies with one that differs only there."""
    varying = [at for at in lost if expected[at].other is not None and not _is_void(expected[at])]
    pieces, matched = {at: pieces_of(got[at]) if varying else [] for at in new}, set()
    holders: dict[str, dict[int, None]] = defaultdict(dict)
    for to, own in pieces.items():
        for piece in own:
            holders[piece][to] = None
    for at in varying:
        stretches = expected[at].steady_stretches()
        held = sorted((holders[piece] for stretch in stretches for piece in stretch if holders[piece]), key=len)
        tried = itertools.chain([at] * (at in pieces), *(itertools.islice(some, _LOOK_ALIKES) for some in held[:2]))
        if (twin := next((to for to in tried if _holds(pieces[to], stretches, tolerance)), None)) is not None:
            matched.add(at)
            for piece in pieces.pop(twin):
                holders[piece].pop(twin, None)
    return [at for at in lost if at not in matched], list(pieces)


def _holds(pieces: Sequence[str], stretches: Sequence[Sequence[str]], tolerance: float | None) -> bool:
    """Return whether the pieces are these stretches, with anything between them."""
    end = 0
    for number, stretch in enumerate(stretches):
        last = len(pieces) - len(stretch)
        starts = range(max(end, last) if number == len(stretches) - 1 else end, (last if number else min(last, 0)) + 1)
        fits = (at for at in starts if all(are_close(own, pieces[at + i], tolerance) for i, own in enumerate(stretch)))
        if (start := next(fits, None)) is None:
            return False
        end = start + len(stretch)
    return True


class _Word(NamedTuple):
    """`free` has the places of its numbers that vary, and is None if all of it does."""

    text: str
    line: int
    free: frozenset[int] | None


def by_words(expected: Sequence[Expected], got: Sequence[str], tolerance: float | None) -> Difference:
    """Count the edits that turn the reference's words into the others, and lay each to a line of the reference."""
    wanted = [word for at, line in enumerate(expected) for word in _words(line, at)]
    found = [_Word(text, at, frozenset()) for at, line in enumerate(got) for text in line.split()]
    texts = [[word.text for word in side] for side in (wanted, found)]
    keys = [texts]
    if tolerance is not None or any(word.free for word in wanted):
        # Closeness is no equivalence, so words are aligned without their numbers, and again with the steady ones that
        # both sides have. The others, such as time stamps, would be edits, and many edits make an alignment slow.
        shared = ({*texts[0]} & {*texts[1]}) - {word.text for word in wanted if word.free}
        bare = {text: "0".join(Parsed.of(text).frame) for text in {*texts[0], *texts[1]}}
        keys = [[[text if text in kept else bare[text] for text in side] for side in texts] for kept in (shared, ())]
    alignments = (_edits(wanted, found, key, tolerance) for key in keys)
    edits = min(alignments, key=len)
    totals, changed = [0] * len(expected), [0] * len(expected)
    for word in wanted:
        totals[word.line] += _counts(word)
    for line, _ in edits:
        changed[line] += 1
    partners = dict(reversed(edits))
    lines = [ChangedLine(at + 1, expected[at].text, None if to is None else got[to]) for at, to in partners.items()]
    return Difference(totals, changed, lines[::-1])


def _counts(word: _Word) -> bool:
    """A word such as `7,cat,1.2` holds an answer beside what varies. One such as `(1.2ms)` does not."""
    if not word.free:
        return word.free is not None
    parsed = Parsed.of(word.text)
    return len(word.free) < len(parsed.numbers) or any(map(str.isalpha, TIME_UNIT.sub("", " ".join(parsed.frame))))


def _words(line: Expected, number: int) -> list[_Word]:
    texts, words, first = line.text.split(), [], 0
    steady = range(len(texts)) if line.other is None else set(shared_places(texts, line.other.split()))
    for at, text in enumerate(texts):
        count = len(Parsed.of(text).numbers) if line.free else 0
        free = frozenset(place for place in range(count) if first + place in line.free)
        words.append(_Word(text, number, free if at in steady else None))
        first += count
    return words


def _edits(
    wanted: Sequence[_Word], found: Sequence[_Word], keys: Sequence[Sequence[str]], tolerance: float | None
) -> list[tuple[int, int | None]]:
    """Return the reference's line of each edit that counts, and the line of the other output that stands there."""

    def is_same(word: _Word, other: _Word) -> bool:
        if word.free is None or word.text == other.text:
            return True
        return Parsed.of(word.text).fits(Parsed.of(other.text), tolerance, word.free)

    edits: list[tuple[int, int | None]] = []
    partners: dict[int, int] = {}
    for block in Levenshtein.opcodes(keys[0], keys[1], score_hint=_FEW_EDITS):
        tag, start = block.tag, block.src_start
        own, others = wanted[start : block.src_end], found[block.dest_start : block.dest_end]
        if tag == "insert":
            for other in others:
                # A new word joins the word before it, unless it opens a line.
                joins = start and (start == len(wanted) or partners.get(wanted[start - 1].line) == other.line)
                beside = wanted[start - 1 if joins else start]
                edits += [(beside.line, other.line)] * (beside.free is not None)
        elif tag == "delete":
            edits += [(word.line, None) for word in own if word.free is not None]
        else:
            partners |= {word.line: other.line for word, other in zip(own, others, strict=True)}
            edits += [(a.line, b.line) for a, b in zip(own, others, strict=True) if not is_same(a, b)]
    return [(line, partners.get(line) if other is None else other) for line, other in edits]


def _paired(wanted: Sequence[str], got: Sequence[str], lost: Sequence[int], new: Sequence[int]) -> list[ChangedLine]:
    """Show a lost line beside the new one that stands where it stood."""
    lost_set, new_set, lines = set(lost), set(new), []
    for block in Levenshtein.opcodes(wanted, got, score_hint=_FEW_EDITS):
        own = [at for at in range(block.src_start, block.src_end) if at in lost_set]
        others = [at for at in range(block.dest_start, block.dest_end) if at in new_set]
        for at, to in itertools.zip_longest(own, others):
            number = (to if at is None else at) + 1
            lines.append(ChangedLine(number, None if at is None else wanted[at], None if to is None else got[to]))
    return lines
