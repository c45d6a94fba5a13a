"""A detector's rows of box, score and class, in one output or several. They are matched as a set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import Call, Metric, Tally
from qtool.numerics.boxes import as_corners, best_pairs, overlaps
from qtool.numerics.fidelity import ErrorMeter

# A row is an object from this score on. It is found again by a row of its class that is this close.
OBJECT_SCORE, _SCORE_LEEWAY, _MIN_OVERLAP = 0.3, 0.1, 0.7
BOX_WIDTH = 4


class Columns(NamedTuple):
    box: int  # the first of four
    score: int
    whole: tuple[int, ...]  # those that hold whole numbers, such as the class, and must be equal
    corners: bool  # otherwise a box is a centre and a size


@dataclass(frozen=True)
class Detections(Metric):
    members: tuple[str, ...]  # the outputs that have an entry for each row
    others: tuple[str, ...]  # and those that only count the rows
    lead: int  # the axes that number images and rows
    columns: Columns
    cutoff: float  # of the model's own. A row just above it may vanish though its score hardly moves

    kind = "detections"
    default_goals: ClassVar[Mapping[str, float]] = {"min_agreement": 98.0}
    answers_are = "objects"

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.members, *self.others

    def keep(self, wanted: Call) -> np.ndarray:
        return as_table(wanted.outputs, self.members, self.lead)

    def compare(self, kept: np.ndarray, got: Outputs) -> Tally:
        found = as_table(got, self.members, self.lead)
        if len(found) != len(kept):
            found = np.zeros((len(kept), 0, kept.shape[-1]))
        return sum(
            (self._compare_image(place, *pair) for place, pair in enumerate(zip(kept, found, strict=True))), Tally()
        )

    def _compare_image(self, place: int, wanted: np.ndarray, got: np.ndarray) -> Tally:
        box, score, whole, corners = self.columns
        wanted, got = (side[side[:, score] >= OBJECT_SCORE - _SCORE_LEEWAY] for side in (wanted, got))
        boxes = [as_corners(side[:, box : box + BOX_WIDTH], corners=corners) for side in (wanted, got)]
        # 1 is as far as a row may move and still be the same object.
        moved = np.maximum(
            (1 - overlaps(*boxes)) / (1 - _MIN_OVERLAP), np.abs(wanted[:, None, score] - got[:, score]) / _SCORE_LEEWAY
        )
        moved[(wanted[:, None, list(whole)] != got[:, list(whole)]).any(-1)] = np.inf
        first, second = best_pairs(moved, limit=1)
        least, least_new = (
            max(limit, self.cutoff + _SCORE_LEEWAY) for limit in (OBJECT_SCORE, OBJECT_SCORE + _SCORE_LEEWAY)
        )
        lost = [row for index, row in enumerate(wanted) if row[score] >= least and index not in first]
        new = [row for index, row in enumerate(got) if row[score] >= least_new and index not in second]
        objects = wanted[first, score] >= least
        first, second, changed = first[objects], second[objects], len(lost) + len(new)
        ratio = max(
            ErrorMeter.of(wanted[first, part], got[second, part]).ratio for part in (slice(box, box + BOX_WIDTH), score)
        )
        tally = Tally(len(first) + changed, len(first) * ratio + changed, answers=len(first) + changed, changed=changed)
        tally.loss, tally.loss_scale = float(np.square(moved[first, second]).sum()) + changed, tally.answers
        tally.at_risk = float(np.power(moved[first, second], 4).sum()) + changed
        tally.changes = [(place, _in_words(row), "none") for row in lost] + [
            (place, "none", _in_words(row)) for row in new
        ]
        return tally


def as_table(outputs: Outputs, members: tuple[str, ...], lead: int) -> np.ndarray:
    """Return the outputs side by side, as [image, row, column]."""
    parts = [np.asarray(outputs[name], np.float32) for name in members]
    columns = [part.reshape(*part.shape[:lead], np.prod(part.shape[lead:], dtype=int)) for part in parts]
    table = np.concatenate(columns, axis=-1)
    return table if lead == 2 else table[None]


def _in_words(row: np.ndarray) -> str:
    return " ".join(f"{number:.3g}" for number in row[:8])
