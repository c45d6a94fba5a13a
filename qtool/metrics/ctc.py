"""Frames of a speech or text recognizer. The user reads what is left once repeats and blanks are dropped."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from qtool.metrics.answers import NO_ANSWER
from qtool.metrics.classes import Classes, KeptScores
from qtool.metrics.metric import Call, Clues, Tally
from qtool.metrics.padding import is_per_token
from qtool.metrics.signal import FLOOR_DB
from qtool.numerics import logits as numerics
from qtool.numerics.sequences import collapse, edit_distance, flips_matter
from qtool.ops.patterns.heads import Head

_MIN_BLANK_SHARE, _MIN_CLASSES = 0.25, 8
_MIN_LEAD = 2.0  # nats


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
        if plain is None or not clues.floats or any(array.ndim != 3 for array in clues.floats):
            return None
        time_first = plain.axis == -1 and _is_time_first(clues)
        return replace(plain, guessed=False, blank=int(_wins(clues, plain.axis).argmax()), time_first=time_first)

    def is_evident(self, clues: Clues) -> bool:
        wins = _wins(clues, self.axis)
        if is_per_token(clues.calls[0].feed, clues.floats[0].shape) or len(wins) < _MIN_CLASSES:
            return False
        has_blank = self.blank in (0, len(wins) - 1) and wins[self.blank] >= _MIN_BLANK_SHARE * wins.sum()
        plain = Classes.read(clues)
        holds_classes = plain is not None and plain.is_evident(clues)
        is_last_layer = clues.head in (Head.LAYER, Head.CHANNELS) and not self.probabilities
        return bool(has_blank and np.count_nonzero(wins) > 2) and (
            holds_classes or (is_last_layer and self._is_sure(clues))
        )

    def _is_sure(self, clues: Clues) -> bool:
        """A recognizer is sure of most frames, unlike a measurement that happens to be the largest."""
        frames = np.concatenate([self.rows(array) for array in clues.floats])
        return bool(np.median(numerics.margins(frames, frames.argmax(-1))) > _MIN_LEAD)

    def rows(self, output: Any, real: np.ndarray | None = None) -> np.ndarray:
        return super().rows(output.swapaxes(0, 1) if self.time_first else output)

    def keep(self, wanted: Call) -> KeptScores:
        kept = super().keep(Call({}, {self.name: wanted.outputs[self.name]}))
        logits = self.logits(kept.scores)
        second = kept.sample.classes(numerics.without(logits, logits.argmax(-1)).argmax(-1))
        matter = flips_matter(self._sequences(kept, kept.best), self._sequences(kept, second), self.blank)
        return kept._replace(margins=np.where(matter.ravel(), kept.margins, np.inf))

    def _with_answers(self, tally: Tally, kept: KeptScores, best: np.ndarray) -> Tally:
        sides = (np.where(kept.best == NO_ANSWER, self.blank, side) for side in (kept.best, best))
        pairs = zip(*(self._sequences(kept, side) for side in sides), strict=True)
        for place, (wanted, got) in enumerate([collapse(side, self.blank) for side in pair] for pair in pairs):
            edits = edit_distance(wanted, got)
            tally.answers += max(len(wanted), edits)
            tally.changed += edits
            if edits:
                tally.changes.append((place, " ".join(map(str, wanted)), " ".join(map(str, got))))
        return tally

    def _sequences(self, kept: KeptScores, frames: np.ndarray) -> np.ndarray:
        count = kept.shape[self.time_first]
        return frames.reshape(count, len(frames) // max(count, 1))


def _is_time_first(clues: Clues) -> bool:
    """The batch is the axis that is as long as an input's first. Where the inputs do not tell, it is the shorter."""
    call = next(call for call in clues.calls if call.outputs[clues.name].size)
    lead = call.outputs[clues.name].shape[:2]
    batches = {len(array) for array in call.feed.values() if array.ndim > 1 and array.shape[:2] != lead}
    if (lead[0] in batches) == (lead[1] in batches) or lead[1] == 1:
        return bool(lead[0] > lead[1])
    return lead[1] in batches


def _wins(clues: Clues, axis: int) -> np.ndarray:
    """In how many frames each class is the best."""
    best = np.concatenate([array.argmax(axis).ravel() for array in clues.floats])
    return np.bincount(best, minlength=clues.floats[0].shape[axis])
