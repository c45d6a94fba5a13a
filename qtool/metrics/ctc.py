"""Frames of a speech or text recognizer. The user reads what is left once repeats and blanks are dropped."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from rapidfuzz.distance import Levenshtein

from qtool.metrics.classes import Classes, KeptScores
from qtool.metrics.metric import NO_ANSWER, Call, Tally
from qtool.metrics.signal import FLOOR_DB
from qtool.numerics import logits as numerics
from qtool.numerics.sequences import collapse, flips_matter


@dataclass(frozen=True)
class CTC(Classes):
    blank: int = 0
    time_first: bool = False

    kind = "ctc"
    # At least 39 in 40 words of five letters then stay as they are.
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB, "min_agreement": 99.5}
    answers_are = "symbols"
    has_rare_answers = takes_labels = False

    def rows(self, output: Any, real: np.ndarray | None = None) -> np.ndarray:
        return super().rows(output.swapaxes(0, 1) if self.time_first else output)

    def keep(self, wanted: Call) -> KeptScores:
        kept = super().keep(Call({}, {self.name: wanted.outputs[self.name]}))
        logits = self.logits(kept.scores)
        second = kept.sample.classes(numerics.without(logits, logits.argmax(-1)).argmax(-1))
        matter = flips_matter(self._sequences(kept, kept.best), self._sequences(kept, second), self.blank)
        return kept._replace(margins=np.where(matter.ravel(), kept.margins, np.nan))

    def _with_answers(self, tally: Tally, kept: KeptScores, best: np.ndarray) -> Tally:
        sides = (np.where(kept.best == NO_ANSWER, self.blank, side) for side in (kept.best, best))
        pairs = zip(*(self._sequences(kept, side) for side in sides), strict=True)
        for place, (wanted, got) in enumerate([collapse(side, self.blank) for side in pair] for pair in pairs):
            edits = Levenshtein.distance(wanted.tolist(), got.tolist())
            tally.answers += max(len(wanted), edits)
            tally.changed += edits
            if edits:
                tally.changes.append((place, " ".join(map(str, wanted)), " ".join(map(str, got))))
        return tally

    def _sequences(self, kept: KeptScores, frames: np.ndarray) -> np.ndarray:
        count = kept.shape[self.time_first]
        return frames.reshape(count, len(frames) // max(count, 1))
