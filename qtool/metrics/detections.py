"""A detector's rows of box, score and class, in one output or several. They are matched as a set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import Call, Clues, Metric, Tally
from qtool.numerics.boxes import as_corners, best_pairs, overlaps
from qtool.numerics.fidelity import ErrorMeter
from qtool.ops.patterns.heads import Head

# A row is an object from this score on. It is found again by a row of its class that is this close.
_OBJECT, _SCORE_LEEWAY, _MIN_OVERLAP = 0.3, 0.1, 0.7
_BOX, _MAX_COLUMNS = 4, 160  # a row may go on with key points, or a score for each class
_MOSTLY = 0.99  # clipping to the image can turn a few boxes inside out


class _Columns(NamedTuple):
    box: int  # the first of four
    score: int
    whole: tuple[int, ...]  # those that hold whole numbers, such as the class, and must be equal
    corners: bool  # otherwise a box is a centre and a size


@dataclass(frozen=True)
class Detections(Metric):
    members: tuple[str, ...]  # the outputs that have an entry for each row
    others: tuple[str, ...]  # and those that only count the rows
    lead: int  # the axes that number images and rows
    columns: _Columns
    cutoff: float  # of the model's own. A row just above it may vanish though its score hardly moves

    kind = "detections"
    default_goals: ClassVar[Mapping[str, float]] = {"min_agreement": 98.0}
    answers_are = "objects"

    @classmethod
    def read(cls, clues: Clues) -> Self | None:
        """`clues.name` is the output that holds the boxes."""
        if not clues.floats or clues.floats[0].ndim not in (2, 3) or not _may_hold_boxes(clues.floats):
            return None
        lead = clues.floats[0].ndim - 1
        siblings = [name for name, head in clues.heads.items() if head == Head.SELECTION and name != clues.name]

        def is_column(name: str) -> bool:
            pairs = ((np.asarray(call.outputs[name]), call.outputs[clues.name]) for call in clues.calls)
            return all(a.shape[:lead] == b.shape[:lead] and a.dtype.kind in "biuf" for a, b in pairs)

        members = (clues.name, *filter(is_column, siblings))
        if any(np.shape(clues.calls[0].outputs[name])[lead + 1 :] == (_BOX,) for name in members):
            return None  # that one has the boxes, and this one a number for each
        tables = [_table(call.outputs, members, lead) for call in clues.calls]
        if len({table.shape[-1] for table in tables}) > 1:
            return None
        columns = _find_columns([image for table in tables for image in table], clues.floats[0].shape[-1])
        others = tuple(name for name in siblings if name not in members and _is_count(clues.calls[0].outputs[name]))
        return None if columns is None else cls(clues.name, members, others, lead, columns, clues.score_cutoff)

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.members, *self.others

    def keep(self, wanted: Call) -> np.ndarray:
        return _table(wanted.outputs, self.members, self.lead)

    def compare(self, kept: np.ndarray, got: Outputs) -> Tally:
        found = _table(got, self.members, self.lead)
        if len(found) != len(kept):
            found = np.zeros((len(kept), 0, kept.shape[-1]))
        return sum(
            (self._compare_image(place, *pair) for place, pair in enumerate(zip(kept, found, strict=True))), Tally()
        )

    def _compare_image(self, place: int, wanted: np.ndarray, got: np.ndarray) -> Tally:
        box, score, whole, corners = self.columns
        wanted, got = (side[side[:, score] >= _OBJECT - _SCORE_LEEWAY] for side in (wanted, got))
        boxes = [as_corners(side[:, box : box + _BOX], corners=corners) for side in (wanted, got)]
        # 1 is as far as a row may move and still be the same object.
        moved = np.maximum(
            (1 - overlaps(*boxes)) / (1 - _MIN_OVERLAP), np.abs(wanted[:, None, score] - got[:, score]) / _SCORE_LEEWAY
        )
        moved[(wanted[:, None, list(whole)] != got[:, list(whole)]).any(-1)] = np.inf
        first, second = best_pairs(moved, limit=1)
        least, least_new = (max(limit, self.cutoff + _SCORE_LEEWAY) for limit in (_OBJECT, _OBJECT + _SCORE_LEEWAY))
        lost = [row for index, row in enumerate(wanted) if row[score] >= least and index not in first]
        new = [row for index, row in enumerate(got) if row[score] >= least_new and index not in second]
        objects = wanted[first, score] >= least
        first, second, changed = first[objects], second[objects], len(lost) + len(new)
        ratio = max(
            ErrorMeter.of(wanted[first, part], got[second, part]).ratio for part in (slice(box, box + _BOX), score)
        )
        tally = Tally(len(first) + changed, len(first) * ratio + changed, answers=len(first) + changed, changed=changed)
        tally.loss, tally.loss_scale = float(np.square(moved[first, second]).sum()) + changed, tally.answers
        tally.at_risk = float(np.power(moved[first, second], 4).sum()) + changed
        tally.changes = [(place, _in_words(row), "none") for row in lost] + [
            (place, "none", _in_words(row)) for row in new
        ]
        return tally


def _table(outputs: Outputs, members: tuple[str, ...], lead: int) -> np.ndarray:
    """[image, row, column]."""
    parts = [np.asarray(outputs[name], np.float32) for name in members]
    columns = [part.reshape(*part.shape[:lead], np.prod(part.shape[lead:], dtype=int)) for part in parts]
    table = np.concatenate(columns, axis=-1)
    return table if lead == 2 else table[None]


def _may_hold_boxes(arrays: list[np.ndarray]) -> bool:
    """Not if the last axis falls throughout, as the best few scores of a classifier do."""
    return _BOX <= arrays[0].shape[-1] <= _MAX_COLUMNS and any((np.diff(array) > 0).any() for array in arrays)


def _is_count(output: object) -> bool:
    array = np.asarray(output)
    return array.ndim < 3 and array.size == len(np.atleast_1d(array)) and bool(np.all(array == np.floor(array)))


def _find_columns(images: list[np.ndarray], width: int) -> _Columns | None:
    """The likeliest box, among the first `width` columns, and the likeliest score beside it."""
    images = [image[np.isfinite(image).all(-1)] for image in images]
    if not (rows := np.concatenate(images)).size:
        return None
    fractional = (rows != np.floor(rows)).any(0)
    # Selected rows come best first, which tells the score from the sides of a box in a unit square.
    steps = np.concatenate([np.diff(image, axis=0) for image in images])
    falling = (steps <= 0).sum(0) / max(len(steps), 1)
    options = {}
    for score in map(int, np.flatnonzero(fractional & (np.abs(rows).max(0) <= 1))):
        sure = rows[rows[:, score] >= min(_OBJECT, rows[:, score].max())]
        for box in (start for start in range(width - _BOX + 1) if score not in range(start, start + _BOX)):
            starts, ends = sure[:, box : box + 2], sure[:, box + 2 : box + _BOX]
            corners = bool(np.mean(ends >= starts) >= _MOSTLY)
            if corners or (ends > 0).all():
                whole = tuple(int(i) for i in np.flatnonzero(~fractional) if i not in range(box, box + _BOX))
                rank = fractional[box : box + _BOX].sum(), falling[score] + corners / 2, -box
                options[_Columns(box, score, whole, corners)] = rank
    return max(options, key=options.__getitem__, default=None)


def _in_words(row: np.ndarray) -> str:
    return " ".join(f"{number:.3g}" for number in row[:8])
