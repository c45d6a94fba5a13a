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

# A row is an object from this score on. It is found again by a row of its class that is this close.
OBJECT_SCORE, _SCORE_LEEWAY, _MIN_OVERLAP = 0.3, 0.1, 0.7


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

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.layout.outputs

    @property
    def least_score(self) -> float:
        return max(OBJECT_SCORE * self.unit, self.cutoff + _SCORE_LEEWAY * self.unit)

    def keep(self, wanted: Call) -> list[Objects]:
        return self.layout.objects(wanted.outputs, (OBJECT_SCORE - _SCORE_LEEWAY) * self.unit)

    def compare(self, kept: list[Objects], got: Outputs) -> Tally:
        return sum((self._tally(place, *image) for place, image in enumerate(self.match(kept, got))), Tally())

    def match(self, kept: list[Objects], got: Outputs) -> Iterator[tuple[Objects, Objects, Matches]]:
        """Yield both models' objects in each image, and which are the same."""
        images, leeway = self.keep(Call({}, got)), _SCORE_LEEWAY * self.unit
        if len(images) != len(kept):
            images = [Objects(*(part[:0] for part in image)) for image in kept]
        for wanted, found in zip(kept, images, strict=True):
            apart = (1 - overlaps(wanted.boxes, found.boxes)) / (1 - _MIN_OVERLAP)
            moved = np.maximum(apart, np.abs(wanted.scores[:, None] - found.scores) / leeway)
            moved[(wanted.classes[:, None] != found.classes).any(-1)] = np.inf
            first, second = best_pairs(moved, limit=1)
            is_object = wanted.shown & (wanted.scores >= self.least_score)
            is_new = found.shown & (found.scores >= max(self.least_score, OBJECT_SCORE * self.unit + leeway))
            lost, new = np.setdiff1d(np.flatnonzero(is_object), first), np.setdiff1d(np.flatnonzero(is_new), second)
            first, second = first[is_object[first]], second[is_object[first]]
            yield wanted, found, Matches(first, second, moved[first, second], lost, new)

    def _tally(self, place: int, wanted: Objects, got: Objects, matches: Matches) -> Tally:
        first, second, moved, lost, new = matches
        changed, common = len(lost) + len(new), min(len(wanted.all_scores), len(got.all_scores))
        ratio = max(
            ErrorMeter.of(wanted.boxes[first], got.boxes[second]).ratio,
            ErrorMeter.of(wanted.scores[first], got.scores[second]).ratio,
            ErrorMeter.of(wanted.all_scores[:common], got.all_scores[:common]).ratio,
        )
        tally = Tally(len(first) + changed, len(first) * ratio + changed, answers=len(first) + changed, changed=changed)
        tally.loss, tally.loss_scale = float(np.square(moved).sum()) + changed, tally.answers
        tally.at_risk = float(np.power(moved, 4).sum()) + changed
        tally.changes = [(place, _in_words(wanted, index), "none") for index in lost]
        tally.changes += [(place, "none", _in_words(got, index)) for index in new]
        return tally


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
        for index, (_, found, matches) in enumerate(self.detections.match(kept[0], got)):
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
