"""A detector's objects, which are matched as a set, and the masks and key points that go with them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.chosen import ChosenClasses
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.objects import Layout, Objects
from qtool.metrics.signal import Signal
from qtool.metrics.yes_no import Probability
from qtool.numerics.boxes import best_pairs, overlaps
from qtool.numerics.fidelity import ErrorMeter

# A row is an object from this score on. It is found again by a row of its class that overlaps it this much.
# A row that is new counts from a margin above that score.
OBJECT_SCORE, _SCORE_MARGIN, _MIN_OVERLAP = 0.3, 0.1, 0.7
_FARTHEST = 3  # times as far as an object may move, beyond which a row is another one


class Matches(NamedTuple):
    """Places among one image's `Objects`. `moved` is 1 for a pair that is only just the same object."""

    wanted: np.ndarray
    got: np.ndarray
    moved: np.ndarray
    lost: np.ndarray
    new: np.ndarray


@dataclass(frozen=True)
class Detections(Metric):
    layout: Layout
    cutoff: float = 0.0  # of the model's own. A row just above it may vanish though its score hardly moves
    unit: float = 1.0  # of the scores, for a model whose best ones are far below 1

    kind = "detections"
    default_goals: ClassVar[Mapping[str, float]] = {"min_agreement": 98.0}
    answers_are = "objects"
    leeway: ClassVar[float] = 0.1  # by which the score of an object may move

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.layout.outputs

    @property
    def least_score(self) -> float:
        return max(OBJECT_SCORE * self.unit, self.cutoff + _SCORE_MARGIN * self.unit)

    def keep(self, wanted: Call) -> list[Objects]:
        return self.layout.objects(wanted.outputs, (OBJECT_SCORE - self.leeway) * self.unit)

    def compare(self, kept: list[Objects], got: Outputs) -> Tally:
        return sum((self._tally(place, *pair) for place, pair in enumerate(self.paired(kept, got))), Tally())

    def paired(self, kept: list[Objects], got: Outputs) -> Iterator[tuple[Objects, Objects]]:
        """Yield both models' objects in each image."""
        images = self.keep(Call({}, got))
        if len(images) != len(kept):
            images = [Objects(*(part[:0] for part in image)) for image in kept]
        return zip(kept, images, strict=True)

    def match(self, wanted: Objects, got: Objects, limit: float = 1) -> Matches:
        apart = (1 - overlaps(wanted.boxes, got.boxes)) / (1 - _MIN_OVERLAP)
        moved = np.maximum(apart, np.abs(wanted.scores[:, None] - got.scores) / (self.leeway * self.unit))
        moved[(wanted.classes[:, None] != got.classes).any(-1)] = np.inf
        first, second = best_pairs(moved, limit)
        is_object = wanted.shown & (wanted.scores >= self.least_score)
        is_new = got.shown & (got.scores >= max(self.least_score, (OBJECT_SCORE + _SCORE_MARGIN) * self.unit))
        lost, new = np.setdiff1d(np.flatnonzero(is_object), first), np.setdiff1d(np.flatnonzero(is_new), second)
        first, second = first[is_object[first]], second[is_object[first]]
        return Matches(first, second, moved[first, second], lost, new)

    def _tally(self, place: int, wanted: Objects, got: Objects) -> Tally:
        first, second, moved, lost, new = self.match(wanted, got)
        changed, common = len(lost) + len(new), min(len(wanted.all_scores), len(got.all_scores))
        ratio = max(
            ErrorMeter.of(wanted.boxes[first], got.boxes[second]).ratio,
            ErrorMeter.of(wanted.scores[first], got.scores[second]).ratio,
            ErrorMeter.of(wanted.all_scores[:common], got.all_scores[:common]).ratio,
        )
        tally = Tally(len(first) + changed, len(first) * ratio + changed, answers=len(first) + changed, changed=changed)
        tally.loss, tally.loss_scale = float(np.square(moved).sum()) + changed, tally.answers
        # The count is a step at 1. A smooth step that is as much above it as below has about the same mean.
        loose = self.match(wanted, got, _FARTHEST)
        steps = np.power(loose.moved, 6)
        tally.at_risk = float(np.sum(steps / (1 + steps))) + len(loose.lost) + len(new)
        tally.changes = [(place, _in_words(wanted, index), "none") for index in lost]
        tally.changes += [(place, "none", _in_words(got, index)) for index in new]
        return tally


@dataclass(frozen=True)
class CandidateDetections(Detections):
    """The objects of a head that has selected none. Most of them are doubtful, and their scores move furthest.

    With this leeway, the count is close to what a program sees at any fixed threshold.
    """

    default_goals: ClassVar[Mapping[str, float]] = {"min_agreement": 85.0}
    leeway = 0.15


@dataclass(frozen=True)
class GuessedDetections(CandidateDetections):
    has_sqnr = False  # the plain numbers are compared too, and give it


@dataclass(frozen=True, kw_only=True)
class _OfMatches(Metric):
    """Applies the metric that follows it among the bases to the rows of the objects that both models found."""

    detections: Detections
    places: tuple[int, ...] | None = None  # along the last axis, if not all

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.name, *self.detections.outputs

    def keep(self, wanted: Call) -> Any:
        images, values = self.detections.keep(wanted), self.detections.layout.by_row(wanted.outputs[self.name])
        return images, [rows[image.rows] for rows, image in zip(values, images, strict=True)]

    def fitted(self, kept: Sequence[Any]) -> Self:
        return self

    def compare(self, kept: Any, got: Outputs) -> Tally:
        total, values = Tally(), self.detections.layout.by_row(got[self.name])
        for index, (objects, found) in enumerate(self.detections.paired(kept[0], got)):
            matches = self.detections.match(objects, found)
            if len(rows := found.rows[matches.got]):
                wanted = kept[1][index][matches.wanted]
                other = values[index][rows] if index < len(values) and rows.max() < values.shape[1] else wanted[:0]
                total += self._compare_rows(
                    *(side if self.places is None else side[..., self.places] for side in (wanted, other))
                )
        return total

    def _compare_rows(self, wanted: np.ndarray, got: np.ndarray) -> Tally:
        return super().compare(super().keep(Call({}, {self.name: wanted})), {self.name: got})


@dataclass(frozen=True, kw_only=True)
class MatchedSignal(_OfMatches, Signal):
    """Key points count from their object's centre: the size of the image must not hide their errors."""

    def _compare_rows(self, wanted: np.ndarray, got: np.ndarray) -> Tally:
        is_points = wanted.ndim == 3 and wanted.shape[1] > 2 == wanted.shape[2] and got.shape == wanted.shape
        centres = wanted.mean(1, keepdims=True) if is_points else 0
        return super()._compare_rows(wanted - centres, got - centres)


@dataclass(frozen=True, kw_only=True)
class MatchedProbability(_OfMatches, Probability):
    takes_labels = False


@dataclass(frozen=True, kw_only=True)
class MatchedChoices(_OfMatches, ChosenClasses):
    takes_labels = False


def _in_words(objects: Objects, index: int) -> str:
    numbers = *objects.boxes[index], objects.scores[index], *objects.classes[index][:3]
    return " ".join(f"{number:.3g}" for number in numbers)
