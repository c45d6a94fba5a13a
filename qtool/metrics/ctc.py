"""Frames of a speech or text recognizer. The user reads what is left once repeats and blanks are dropped."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from qtool.metrics.classes import Classes, KeptScores
from qtool.metrics.metric import Call, Clues, Tally
from qtool.metrics.padding import is_per_token
from qtool.metrics.signal import FLOOR_DB
from qtool.numerics import logits as numerics
from qtool.numerics.sequences import collapse, edit_distance, flips_matter
from qtool.ops.patterns.heads import Head

_MIN_BLANK_SHARE, _MIN_CLASSES = 0.25, 8


@dataclass(frozen=True)
class CTC(Classes):
    blank: int = 0
    time_first: bool = False

    kind = "ctc"
    # At least 39 in 40 words of five letters then stay as they are.
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB, "min_agreement": 99.5}
    answers_are = "symbols"
    takes_labels = False

    @classmethod
    def read(cls, clues: Clues) -> Self | None:
        plain = super().read(clues)
        if plain is None or not clues.floats or any(array.ndim != 3 for array in clues.floats) or plain.axis != -1:
            return None
        first = clues.floats[0]
        return replace(plain, blank=int(_wins(clues).argmax()), time_first=first.shape[0] > first.shape[1])

    def is_evident(self, clues: Clues) -> bool:
        wins = _wins(clues)
        if is_per_token(clues.calls[0].feed, clues.floats[0].shape) or len(wins) < _MIN_CLASSES:
            return False
        has_blank = self.blank in (0, len(wins) - 1) and wins[self.blank] >= _MIN_BLANK_SHARE * wins.sum()
        return bool(has_blank and np.count_nonzero(wins) > 2) and (
            clues.head == Head.LAYER or super().is_evident(clues)
        )

    def rows(self, output: Any, real: np.ndarray | None = None) -> np.ndarray:
        return super().rows(output.swapaxes(0, 1) if self.time_first else output)

    def keep(self, wanted: Call) -> KeptScores:
        kept = super().keep(wanted._replace(feed={}, labels=None))
        logits = self.logits(kept.scores)
        second = kept.sample.classes(numerics.without(logits, logits.argmax(-1)).argmax(-1))
        matter = flips_matter(self._sequences(kept, kept.best), self._sequences(kept, second), self.blank)
        return kept._replace(margins=np.where(matter.ravel(), kept.margins, np.inf))

    def _with_answers(self, tally: Tally, kept: KeptScores, best: np.ndarray) -> Tally:
        pairs = zip(self._sequences(kept, kept.best), self._sequences(kept, best), strict=True)
        for place, (wanted, got) in enumerate([collapse(side, self.blank) for side in pair] for pair in pairs):
            edits = edit_distance(wanted, got)
            tally.answers += max(len(wanted), edits)
            tally.changed += edits
            if edits:
                tally.changes.append((place, " ".join(map(str, wanted)), " ".join(map(str, got))))
        return tally

    def _sequences(self, kept: KeptScores, frames: np.ndarray) -> np.ndarray:
        return frames.reshape(kept.shape[1::-1] if self.time_first else kept.shape[:2])


def _wins(clues: Clues) -> np.ndarray:
    """In how many frames each class is the best."""
    best = np.concatenate([array.argmax(-1).ravel() for array in clues.floats])
    return np.bincount(best, minlength=clues.floats[0].shape[-1])
