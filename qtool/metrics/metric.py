"""What a metric is: one way to read an output, and to compare two models by it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qtool.errors import InputError
from qtool.feeds import Feed, Outputs

NO_ANSWER = np.iinfo(np.int64).min  # of a row that holds NaN. Models give -1 as a class of their own
_SHOWN_CHANGES, _COMMON_ANSWERS = 4, 8  # for each call


class Call(NamedTuple):
    """One run of a model. `labels` has the class of each of its samples, if the user gave them."""

    feed: Feed
    outputs: Outputs
    labels: np.ndarray | None = None


@dataclass(slots=True)
class Tally:
    """The sums that a comparison gives. Those of several calls add up."""

    signal: float = 0.0
    noise: float = 0.0
    # Smooth, and additive over the layers that cause it: the search steers by `loss / loss_scale`.
    loss: float = 0.0
    loss_scale: float = 0.0
    zeros: bool = False  # the reference has no power, and yet there was something to compare
    answers: float = 0.0
    changed: float = 0.0
    at_risk: float = 0.0  # how many answers this much noise changes on average
    # By the reference's commonest answers: how often it gave each, and how many of those changed.
    given: Counter[Any] = field(default_factory=Counter)
    lost: Counter[Any] = field(default_factory=Counter)
    vectors: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # each sample's, from both models
    positions: float = 0.0
    divergence: float = 0.0  # Kullback-Leibler, in nats
    # By labels or by the user's function: how many were scored, and each model's total.
    scored: float = 0.0
    before: float = 0.0
    after: float = 0.0
    drop_at_risk: float = 0.0
    changes: list[tuple[int, str, str]] = field(default_factory=list)  # a few: the place, the answer, the new one

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))

    def count_answers(self, wanted: np.ndarray, got: np.ndarray, labels: np.ndarray | None) -> Self:
        """Count the answers that changed, and those that the labels call right."""
        counted = wanted != NO_ANSWER
        changed = np.flatnonzero(counted & (wanted != got))
        self.answers, self.changed = int(counted.sum()), len(changed)
        self.given, self.lost = _commonest(wanted[counted]), _commonest(wanted[changed])
        for place in changed[:_SHOWN_CHANGES]:
            answer = "none" if got[place] == NO_ANSWER else str(got[place])
            self.changes.append((int(place), str(wanted[place]), answer))
        if labels is not None:
            self.scored = len(labels)
            self.before, self.after = int((wanted == labels).sum()), int((got == labels).sum())
        return self


def _commonest(answers: np.ndarray) -> Counter[Any]:
    values, counts = np.unique(answers, return_counts=True)
    top = np.argsort(-counts, kind="stable")[:_COMMON_ANSWERS]
    return Counter(dict(zip(values[top].tolist(), counts[top].tolist(), strict=True)))


@dataclass(frozen=True)
class Metric:
    """Measures how far one output, `name`, is from the reference's. Each kind of output has a subclass.

    An output can have several metrics. `aspect` says what one looks at, if that is not all of the output as it stands.
    """

    name: str
    aspect: str = field(default="", kw_only=True)

    kind: ClassVar[str]
    default_goals: ClassVar[Mapping[str, float]] = {}
    # What it calls its answers, if it has any; and which other figures it gives.
    answers_are: ClassVar[str] = ""
    has_sqnr: ClassVar[bool] = True
    has_loss: ClassVar[bool] = True
    has_divergence: ClassVar[bool] = False
    has_neighbours: ClassVar[bool] = False
    has_rare_answers: ClassVar[bool] = False
    takes_labels: ClassVar[bool] = False
    counts_every_number: ClassVar[bool] = False  # as a plain signal does, and to the same floor

    @property
    def key(self) -> tuple[str, str, str]:
        return self.name, self.kind, self.aspect

    @property
    def outputs(self) -> tuple[str, ...]:
        """Return the names of all outputs that this metric judges."""
        return (self.name,)

    def keep(self, wanted: Call) -> Any:
        """Return what `compare` needs of the reference. It is held for many calls, so it should be small."""
        return wanted.outputs[self.name]

    def fitted(self, kept: Sequence[Any]) -> Self:
        """Return the metric with any parameters fitted to what was kept of the reference's calls."""
        return self

    def compare(self, kept: Any, got: Outputs) -> Tally:
        raise NotImplementedError

    def check_labels(self, labels: np.ndarray, answers: int, classes: float) -> None:
        if len(labels) != answers:
            fact = f"output '{self.name}' does not give one class number for each label"
            raise InputError("--labels", fact, "use labels with a classifier only")
        if labels.max(initial=0) >= classes:
            fact = f"has the class {labels.max()}, and output '{self.name}' has only {classes} classes"
            raise InputError("--labels", fact, "give each class as its position in the model's output, from 0")
