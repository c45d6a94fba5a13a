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
_BOX = 4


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

    kind = "detections"
    default_goals: ClassVar[Mapping[str, float]] = {"min_agreement": 98.0}
    answers_are = "objects"

    @classmethod
    def read(cls, clues: Clues) -> Self | None:
        if not clues.floats or clues.floats[0].ndim not in (2, 3) or clues.floats[0].shape[-1] < _BOX:
            return None
        lead = clues.floats[0].ndim - 1
        siblings = [name for name, head in clues.heads.items() if head == Head.SELECTION and name != clues.name]

        def has_rows(name: str) -> bool:
            return all(np.shape(c.outputs[name])[:lead] == c.outputs[clues.name].shape[:lead] for c in clues.calls)

        members = (clues.name, *filter(has_rows, siblings))
        tables = [_table(call.outputs, members, lead) for call in clues.calls]
        if len({table.shape[-1] for table in tables}) > 1:
            return None
        rows = np.concatenate([table.reshape(-1, table.shape[-1]) for table in tables])
        others = tuple(name for name in siblings if name not in members)
        columns = _find_columns(rows)
        return None if columns is None else cls(clues.name, members, others, lead, columns)

    def is_evident(self, clues: Clues) -> bool:
        return clues.head == Head.SELECTION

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
        moved[(wanted[:, None, whole] != got[:, whole]).any(-1)] = np.inf
        first, second = best_pairs(moved, limit=1)
        lost = [row for index, row in enumerate(wanted) if row[score] >= _OBJECT and index not in first]
        new = [row for index, row in enumerate(got) if row[score] >= _OBJECT + _SCORE_LEEWAY and index not in second]
        objects = wanted[first, score] >= _OBJECT
        first, second, changed = first[objects], second[objects], len(lost) + len(new)
        ratio = max(
            ErrorMeter.of(wanted[first, part], got[second, part]).ratio for part in (slice(box, box + _BOX), score)
        )
        tally = Tally(len(first), len(first) * ratio, answers=len(first) + changed, changed=changed)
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


def _find_columns(rows: np.ndarray) -> _Columns | None:
    """The box is the first four columns in a row that hold fractions, unless the score stands just before them."""
    fractional = [bool(np.any(column != np.floor(column))) for column in rows.T]
    scores = [i for i, column in enumerate(rows.T) if fractional[i] and column.min() >= -1 and column.max() <= 1]
    # Selected rows come best first, which tells the score from the sides of a box in a unit square.
    score = max(
        scores, key=lambda index: np.mean(np.diff(rows[:, index]) <= 0) if len(rows) > 1 else index, default=None
    )
    starts = [i for i in range(len(fractional) - _BOX + 1) if score not in range(i, i + _BOX)]
    box = max(starts, key=lambda start: sum(fractional[start : start + _BOX]), default=None)
    if score is None or box is None:
        return None
    boxes = rows[rows[:, score] >= min(_OBJECT, rows[:, score].max()), box : box + _BOX]
    whole = tuple(i for i in range(len(fractional)) if not fractional[i] and i not in range(box, box + _BOX))
    return _Columns(box, score, whole, bool((boxes[:, 2:] >= boxes[:, :2]).all()))


def _in_words(row: np.ndarray) -> str:
    return " ".join(f"{number:.3g}" for number in row[:8])
