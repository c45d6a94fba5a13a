"""Turning a detector's outputs into objects: from rows that it has selected, or from all its candidates."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from qtool.feeds import Outputs
from qtool.numerics.boxes import as_corners, survivors
from qtool.numerics.logits import softmax

BOX_WIDTH = 4
_MOST_CANDIDATES = 500  # of an image, the best first
_DUPLICATE_OVERLAP = 0.5


class Objects(NamedTuple):
    """The rows of one image that reach some score."""

    rows: np.ndarray  # their places in the outputs
    boxes: np.ndarray  # two corners
    scores: np.ndarray
    classes: np.ndarray  # [row, column]; all columns must be equal for two rows to match
    shown: np.ndarray  # false for a duplicate that the user's program would suppress
    all_scores: np.ndarray  # those of every row, the best first


@dataclass(frozen=True)
class SelectedRows:
    """Rows of box, score and class, in one output or several that are read side by side."""

    members: tuple[str, ...]  # the outputs that have an entry for each row
    counts: tuple[str, ...]  # and those that say how many rows are in use
    lead: int  # the axes that number images and rows
    box: int  # the first of four columns
    score: int
    whole: tuple[int, ...]  # the columns that hold whole numbers, such as the class
    corners: bool  # otherwise a box is a centre and a size

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.members, *self.counts

    def by_row(self, output: np.ndarray) -> np.ndarray:
        """Return an output as [image, row, ...]."""
        return output if self.lead == 2 else output[None]

    def objects(self, outputs: Outputs, least: float) -> list[Objects]:
        found = []
        for index, table in enumerate(as_table(outputs, self.members, self.lead)):
            scores = np.nan_to_num(table[:, self.score])
            if not all(counts_rows(outputs[name], index, scores) for name in self.counts):
                scores = np.zeros_like(scores)  # a program that trusts the count would read other rows
            rows = np.flatnonzero(scores >= least)
            boxes = as_corners(table[rows, self.box : self.box + BOX_WIDTH], corners=self.corners)
            classes, shown = table[rows][:, list(self.whole)], np.ones(len(rows), bool)
            found.append(Objects(rows, boxes, scores[rows], classes, shown, -np.sort(-scores)))
        return found


@dataclass(frozen=True)
class Candidates:
    """A box and a score for each class, for every query or anchor: in two outputs, or joined with the box first."""

    scores: str
    boxes: str
    columns: range  # of the scores
    corners: bool
    activation: Literal["", "sigmoid", "softmax"] = ""
    background: int | None = None  # the class that stands for no object
    objectness: bool = False  # the first score multiplies the others
    columns_first: bool = False
    has_duplicates: bool = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.scores, self.boxes]))

    def by_row(self, output: np.ndarray) -> np.ndarray:
        return output.swapaxes(1, 2) if self.columns_first else output

    def objects(self, outputs: Outputs, least: float) -> list[Objects]:
        found = []
        sides = (self.by_row(np.asarray(outputs[name], np.float32)) for name in (self.scores, self.boxes))
        for table, boxes in zip(*sides, strict=False):
            chances = self._chances(table[:, self.columns.start : self.columns.stop])
            best = chances.max(-1, initial=0)
            # A close second is a candidate too, so that two classes which change places are seen as a close call.
            rows, classes = np.nonzero(chances >= least)
            order = np.argsort(-chances[rows, classes], kind="stable")[:_MOST_CANDIDATES]
            rows, classes = rows[order], classes[order]
            corners, scores = as_corners(boxes[rows, :BOX_WIDTH], corners=self.corners), chances[rows, classes]
            shown = scores == best[rows]
            if self.has_duplicates:
                shown[shown] = survivors(corners[shown], classes[shown], _DUPLICATE_OVERLAP)
            found.append(Objects(rows, corners, scores, classes[:, None], shown, -np.sort(-best)[:_MOST_CANDIDATES]))
        return found

    def _chances(self, scores: np.ndarray) -> np.ndarray:
        if self.activation:
            scores = softmax(scores) if self.activation == "softmax" else (1 + np.tanh(scores / 2)) / 2
        chances = np.nan_to_num(scores[:, :1] * scores[:, 1:] if self.objectness else scores)
        if self.background is not None:
            chances[:, self.background] = 0
        return chances


Layout = SelectedRows | Candidates


def as_table(outputs: Outputs, members: tuple[str, ...], lead: int) -> np.ndarray:
    """Return the outputs side by side, as [image, row, column]. Rows that one of them lacks are dropped."""
    parts = [np.asarray(outputs[name], np.float32) for name in members]
    columns = [part.reshape(*part.shape[:lead], np.prod(part.shape[lead:], dtype=int)) for part in parts]
    common = tuple(slice(min(part.shape[axis] for part in parts)) for axis in range(lead))
    table = np.concatenate([part[common] for part in columns], axis=-1)
    return table if lead == 2 else table[None]


def counts_rows(output: np.ndarray, image: int, scores: np.ndarray) -> bool:
    """Return whether the output has, for this image, the number of its rows or of those with a score."""
    counts = np.ravel(output)
    return image < len(counts) and counts[image] in (len(scores), np.count_nonzero(scores > 0))
