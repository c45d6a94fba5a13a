"""Outputs that hold the classes which the model has chosen itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.classes import Classes
from qtool.metrics.metric import Call, Metric, Tally
from qtool.metrics.padding import real_key
from qtool.metrics.signal import FLOOR_DB
from qtool.numerics.fidelity import ErrorMeter, as_array


class _KeptChoices(NamedTuple):
    answers: np.ndarray
    real: np.ndarray | None
    labels: np.ndarray | None


@dataclass(frozen=True)
class ChosenClasses(Metric):
    """Classes given as integers or booleans. An SQNR of 20 dB means that 99% are equal."""

    kind = Classes.kind
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB, "min_agreement": 98.0}
    answers_are = "answers"
    has_rare_answers = takes_labels = counts_every_number = True

    def keep(self, wanted: Call) -> _KeptChoices:
        answers, real = as_array(wanted.outputs[self.name]), wanted.outputs.get(real_key(self.name))
        if wanted.labels is not None:
            self.check_labels(wanted.labels, (answers if real is None else answers[real]).size, math.inf)
        return _KeptChoices(answers, real, wanted.labels)

    def compare(self, kept: _KeptChoices, got: Outputs) -> Tally:
        wanted, found = kept.answers, as_array(got[self.name])
        if not wanted.size:  # an empty sequence has no type of its own
            wanted = wanted.astype(found.dtype)
        if kept.real is not None and found.shape == wanted.shape:
            wanted, found = wanted[kept.real], found[kept.real]
        error = ErrorMeter.of(wanted, found)
        tally = Tally(error.signal, error.noise, error.noise, error.signal)
        if found.shape == wanted.shape:
            tally.count_answers(wanted.ravel(), found.ravel(), kept.labels)
        tally.answers, tally.changed, tally.at_risk = error.signal, error.noise, error.noise
        return tally


@dataclass(frozen=True)
class NamedClasses(ChosenClasses):
    """Classes given as strings. Labels are class numbers, so they apply to the scores beside this output."""

    takes_labels = False
