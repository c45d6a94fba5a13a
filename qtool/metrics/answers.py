"""Counting the answers that changed, and those that labels call right."""

from __future__ import annotations

import numpy as np

from qtool.errors import InputError
from qtool.metrics.metric import Tally

NO_ANSWER = np.iinfo(np.int64).min  # of a row that holds NaN. Models give -1 as a class of their own
_SHOWN_CHANGES = 4  # for each call


def count_answers(tally: Tally, wanted: np.ndarray, got: np.ndarray, labels: np.ndarray | None) -> Tally:
    counted = wanted != NO_ANSWER
    changed = np.flatnonzero(counted & (wanted != got))
    tally.answers, tally.changed = int(counted.sum()), len(changed)
    tally.changes = [(int(place), str(wanted[place]), _in_words(got[place])) for place in changed[:_SHOWN_CHANGES]]
    if labels is not None:
        tally.scored, tally.before, tally.after = len(labels), int((wanted == labels).sum()), int((got == labels).sum())
    return tally


def check_labels(output: str, labels: np.ndarray, answers: int, classes: float) -> None:
    if len(labels) != answers:
        fact = f"output '{output}' does not give one class number for each label"
        raise InputError("--labels", fact, "use labels with a classifier only")
    if labels.max(initial=0) >= classes:
        fact = f"has the class {labels.max()}, and output '{output}' has only {classes} classes"
        raise InputError("--labels", fact, "give each class as its position in the model's output, from 0")


def _in_words(answer: object) -> str:
    return "none" if answer == NO_ANSWER else str(answer)
