"""Outputs from which the user reads a choice: classes, next tokens, or yes and no."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import NO_ANSWER, Call, Metric, Tally
from qtool.metrics.padding import real_key
from qtool.metrics.signal import FLOOR_DB
from qtool.numerics import logits as numerics
from qtool.numerics.fidelity import ErrorMeter, as_array

_SAFE_MARGIN = 30.0  # the margin of an answer that nothing will change
# Most of a row's logits belong to classes that nobody reads, and a model can keep its answers at 15 dB. The floor is
# for data without close calls, on which agreement says little.
_LOGITS_FLOOR_DB = 10.0


class KeptScores(NamedTuple):
    shape: tuple[int, ...]
    real: np.ndarray | None
    scores: np.ndarray  # [row, class], or only the classes in `sample.ids`
    sample: numerics.Sample
    best: np.ndarray
    margins: np.ndarray  # of the best class over the next, in nats
    labels: np.ndarray | None
    accuracy_at_risk: np.ndarray | None  # 1 where a change would lose a right answer, -1 where it would gain one


@dataclass(frozen=True)
class Classes(Metric):
    """Logits or probabilities, of which the user reads the largest."""

    axis: int = -1
    probabilities: bool = False
    offset_counts: bool = False  # whether a shift of a whole row is an error, as it would be for measurements
    band: float = 1.0  # the margins within which answers count as close calls

    kind = "classes"
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": _LOGITS_FLOOR_DB, "min_agreement": 98.0}
    answers_are = "answers"
    has_divergence = takes_labels = True

    def rows(self, output: Any, real: np.ndarray | None = None) -> np.ndarray:
        array = as_scores(output)
        if real is not None and array.ndim == 2:  # the classes are the tokens themselves, as in a span's start
            return np.where(real, array, 0 if self.probabilities else -np.inf).astype(np.float32)
        array = np.moveaxis(array, self.axis, -1)
        return (
            (array if real is None else array[real]).reshape(-1, max(array.shape[-1], 1)).astype(np.float32, copy=False)
        )

    def logits(self, scores: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(scores, np.float32(1e-30))) if self.probabilities else scores

    def keep(self, wanted: Call) -> KeptScores:
        shape = as_scores(wanted.outputs[self.name]).shape
        real = wanted.outputs.get(real_key(self.name)) if self.axis == -1 else None
        rows = self.rows(wanted.outputs[self.name], real)
        sample = numerics.Sample.of(self.logits(rows))
        scores = sample.take(rows)
        logits = self.logits(scores)
        top = logits.argmax(-1)
        best, accuracy_at_risk = sample.classes(top), None
        if wanted.labels is not None:
            self.check_labels(wanted.labels, *rows.shape)
            second = sample.classes(numerics.without(logits, top).argmax(-1))
            accuracy_at_risk = (wanted.labels == best).astype(int) - (wanted.labels == second)
        return KeptScores(
            shape, real, scores, sample, best, numerics.margins(logits, top), wanted.labels, accuracy_at_risk
        )

    def fitted(self, kept: Sequence[KeptScores]) -> Self:
        return replace(self, band=numerics.close_call_band(np.concatenate([part.margins for part in kept])))

    def compare(self, kept: KeptScores, got: Outputs) -> Tally:
        count = len(kept.best)
        if as_scores(got[self.name]).shape != kept.shape:
            return self._with_answers(_unusable(count), kept, np.full(count, NO_ANSWER))
        rows = self.rows(got[self.name], kept.real)
        best, scores = rows.argmax(-1), kept.sample.take(rows)
        peaks = np.take_along_axis(rows, best[:, None], -1)[:, 0]
        wanted, found = self.logits(kept.scores), self.logits(scores)
        valid = np.isfinite(wanted.max(-1, initial=-np.inf))
        if not np.isfinite(peaks[valid]).all():
            return self._with_answers(_unusable(count), kept, np.where(np.isfinite(peaks), best, NO_ANSWER))
        divergence = float(kept.sample.divergence(wanted, found, best, self.logits(peaks))[valid].sum())
        if self.probabilities:
            error = ErrorMeter.of(kept.scores, scores)
            loss = ErrorMeter.of(np.sqrt(np.sqrt(np.abs(kept.scores))), np.sqrt(np.sqrt(np.abs(scores))))
        else:
            error = loss = ErrorMeter.of(*numerics.centred(wanted[valid], found[valid], with_shift=self.offset_counts))
        tally = Tally(
            error.signal,
            error.noise,
            loss.noise,
            loss.signal,
            bool(valid.any()),
            positions=int(valid.sum()),
            divergence=divergence,
        )
        close = np.flatnonzero(kept.margins < self.band)
        moves = numerics.margins(found[close], wanted[close].argmax(-1)) - kept.margins[close]
        risks = np.minimum(np.abs(moves), _SAFE_MARGIN) / (2 * self.band)
        tally.at_risk = float(risks.sum())
        tally.drop_at_risk = 0.0 if kept.accuracy_at_risk is None else float(risks @ kept.accuracy_at_risk[close])
        return self._with_answers(tally, kept._replace(best=np.where(valid, kept.best, NO_ANSWER)), best)

    def _with_answers(self, tally: Tally, kept: KeptScores, best: np.ndarray) -> Tally:
        return tally.count_answers(kept.best, best, kept.labels)


@dataclass(frozen=True)
class Tokens(Classes):
    """A language model's next token. It is drawn at random, so the whole distribution counts."""

    kind = "tokens"
    default_goals: ClassVar[Mapping[str, float]] = {"max_kl": 0.015}
    answers_are = "tokens"

    def compare(self, kept: KeptScores, got: Outputs) -> Tally:
        tally = super().compare(kept, got)
        tally.loss, tally.loss_scale = tally.divergence, tally.positions
        return tally


@dataclass(frozen=True)
class Probability(Classes):
    """Each number is the probability of a yes. It is compared as two classes."""

    kind = "probability"
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": FLOOR_DB, "min_agreement": 98.0}

    def rows(self, output: Any, real: np.ndarray | None = None) -> np.ndarray:
        array = as_scores(output).astype(np.float32, copy=False)
        yes = (array if real is None else array[real]).ravel()
        return np.stack([1 - yes, yes], axis=-1)

    def compare(self, kept: KeptScores, got: Outputs) -> Tally:
        tally = super().compare(kept, got)
        if as_scores(got[self.name]).shape == kept.shape:
            error = ErrorMeter.of(kept.scores[:, 1], self.rows(got[self.name], kept.real)[:, 1])
            tally.signal, tally.noise = error.signal, error.noise
        return tally


def _unusable(rows: int) -> Tally:
    """Return the tally of an unusable output: all noise, and the divergence of a guess among a billion classes."""
    return Tally(rows, rows, rows, rows, at_risk=rows, positions=rows, divergence=20.0 * rows)


def as_scores(output: Any) -> np.ndarray:
    if isinstance(output, list) and output and all(isinstance(item, dict) for item in output):
        output = np.stack([as_array(item) for item in output])  # one map of class scores for each sample
    array = np.atleast_1d(as_array(output))
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return array
