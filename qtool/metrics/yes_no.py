"""Outputs in which each number is a yes or a no: probabilities, masks and multi-label logits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.classes import Classes, KeptScores, as_scores
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.signal import FLOOR_DB, real_entries
from qtool.numerics.fidelity import ErrorMeter

SIGNS = "signs"


@dataclass(frozen=True)
class Probability(Classes):
    """Each number is the probability of a yes. It is compared as two classes."""

    probabilities: bool = True

    kind = "probability"
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB, "min_agreement": 98.0}
    counts_every_number = True

    def rows(self, output: Any, real: np.ndarray | None = None) -> np.ndarray:
        array = as_scores(output).astype(np.float32, copy=False)
        yes = (array if real is None else array[real]).ravel()
        return np.stack([1 - yes if self.probabilities else np.zeros_like(yes), yes], axis=-1)

    def compare(self, kept: KeptScores, got: Outputs) -> Tally:
        tally = super().compare(kept, got)
        if as_scores(got[self.name]).shape == kept.shape:
            error = ErrorMeter.of(kept.scores[:, 1], self.rows(got[self.name], kept.real)[:, 1])
            tally.signal, tally.noise = error.signal, error.noise
        return tally


@dataclass(frozen=True)
class MultiLabel(Probability):
    """Each number is the logit of a yes."""

    probabilities: bool = False

    kind = "multi-label"
    counts_every_number = False  # a mask of -1e4 would hide the others


class _KeptSides(NamedTuple):
    shape: tuple[int, ...]
    yes: np.ndarray  # packed bits
    no: np.ndarray


@dataclass(frozen=True)
class Sides(Metric):
    """Which side of a threshold each number is on, for an output that is more likely read in another way.

    It counts the numbers that the reference has more than `leeway` from the threshold. Ordinary noise moves the others
    across it, and would fail every good classifier by a reading that its user does not have.
    """

    threshold: float
    leeway: float

    kind = MultiLabel.kind
    default_goals: ClassVar[Mapping[str, float]] = {"min_agreement": 95.0}
    answers_are = SIGNS
    has_sqnr = has_loss = False
    has_rare_answers = True

    def keep(self, wanted: Call) -> _KeptSides:
        values, real = wanted.outputs[self.name], real_entries(wanted.outputs, self.name)
        sides = values > self.threshold + self.leeway, values < self.threshold - self.leeway
        return _KeptSides(values.shape, *(np.packbits(side if real is None else side & real) for side in sides))

    def compare(self, kept: _KeptSides, got: Outputs) -> Tally:
        given = lost = Counter({1: _count(kept.yes), 0: _count(kept.no)})
        if (found := got[self.name]).shape == kept.shape:
            above = np.packbits(found > self.threshold)
            lost = Counter({1: _count(kept.yes & ~above), 0: _count(kept.no & above)})
        return Tally(answers=given.total(), changed=lost.total(), at_risk=lost.total(), given=given, lost=lost)


def _count(bits: np.ndarray) -> int:
    return int(np.bitwise_count(bits).sum())
