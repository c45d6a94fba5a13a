"""Outputs from which the user reads a choice: a class, the next token, or a span."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from qtool.feeds import Outputs
from qtool.metrics.metric import NO_ANSWER, Call, Metric, Tally
from qtool.metrics.padding import real_key
from qtool.metrics.signal import LOGITS_FLOOR_DB
from qtool.numerics import logits as numerics
from qtool.numerics.fidelity import ErrorMeter, as_array

_SAFE_MARGIN = 30.0  # the margin of an answer that nothing will change
_LONGEST_SPAN = 30  # tokens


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
    # The floor is for data without close calls, on which agreement says little.
    default_goals: ClassVar[Mapping[str, float]] = {"min_sqnr": LOGITS_FLOOR_DB, "min_agreement": 98.0}
    answers_are = "answers"
    has_divergence = has_rare_answers = takes_labels = True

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
        margins, best = (
            np.concatenate(parts) for parts in zip(*((one.margins, one.best) for one in kept), strict=True)
        )
        return replace(self, band=numerics.close_call_band(margins, best))

    def compare(self, kept: KeptScores, got: Outputs) -> Tally:
        if as_scores(got[self.name]).shape != kept.shape:
            return self._with_answers(self._unusable(kept), kept, np.full(len(kept.best), NO_ANSWER))
        rows = self.rows(got[self.name], kept.real)
        best, scores = rows.argmax(-1), kept.sample.take(rows)
        peaks = np.take_along_axis(rows, best[:, None], -1)[:, 0]
        wanted, found = self.logits(kept.scores), self.logits(scores)
        valid = np.isfinite(wanted.max(-1, initial=-np.inf))
        if not np.isfinite(peaks[valid]).all():
            return self._with_answers(self._unusable(kept), kept, np.where(np.isfinite(peaks), best, NO_ANSWER))
        divergence, unseen = self._divergence(kept.sample, wanted, rows, peaks)
        error, loss = self._error_and_loss(kept.scores, scores, valid)
        tally = Tally(
            error.signal,
            error.noise + error.signal * float(np.square(unseen[valid]).sum()) / max(int(valid.sum()), 1),
            loss.noise,
            loss.signal,
            bool(valid.any()),
            positions=int(valid.sum()),
            divergence=float(divergence[valid].sum()),
        )
        close = np.flatnonzero(kept.margins < self.band)
        moves = numerics.margins(found[close], wanted[close].argmax(-1)) - kept.margins[close]
        risks = np.minimum(np.abs(moves), _SAFE_MARGIN) / (2 * self.band)
        # An answer that was no close call changes only if something is broken, and then it counts in full.
        sure = valid & (kept.margins >= self.band)
        tally.at_risk = max(float(risks.sum()), float(np.count_nonzero(sure & (best != kept.best))))
        tally.drop_at_risk = 0.0 if kept.accuracy_at_risk is None else float(risks @ kept.accuracy_at_risk[close])
        return self._with_answers(tally, kept._replace(best=np.where(valid, kept.best, NO_ANSWER)), best)

    def _error_and_loss(self, wanted: np.ndarray, got: np.ndarray, valid: np.ndarray) -> tuple[ErrorMeter, ErrorMeter]:
        if self.probabilities:
            return ErrorMeter.of(wanted, got), ErrorMeter.of(*(np.sqrt(np.sqrt(np.abs(s))) for s in (wanted, got)))
        error = ErrorMeter.of(*numerics.centred(wanted[valid], got[valid], with_shift=self.offset_counts))
        return error, error

    def _unusable(self, kept: KeptScores) -> Tally:
        """Return the tally of an unusable output: all noise, and the divergence of a guess among a billion classes."""
        rows, valid = len(kept.best), np.isfinite(kept.scores.max(-1, initial=-np.inf))
        power, loss = (meter.signal or 1.0 for meter in self._error_and_loss(kept.scores, kept.scores, valid))
        return Tally(power, power, loss, loss, at_risk=rows, positions=rows, divergence=20.0 * rows)

    def _divergence(
        self, sample: numerics.Sample, wanted: np.ndarray, rows: np.ndarray, peaks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(all="ignore"):
            peaks, rest = peaks[:, None], None
            if sample.ids is not None:
                chances = rows / peaks if self.probabilities else rows - peaks
                rest = sample.rest(chances if self.probabilities else np.exp(chances, out=chances))
            return sample.divergence(wanted, self.logits(sample.take(rows)) - self.logits(peaks), rest)

    def _with_answers(self, tally: Tally, kept: KeptScores, best: np.ndarray) -> Tally:
        return tally.count_answers(kept.best, best, kept.labels)


@dataclass(frozen=True)
class Tokens(Classes):
    """A language model's next token. It is drawn at random, so the whole distribution counts."""

    kind = "tokens"
    default_goals: ClassVar[Mapping[str, float]] = {"max_kl": 0.015}
    answers_are = "tokens"
    has_rare_answers = False

    def compare(self, kept: KeptScores, got: Outputs) -> Tally:
        tally = super().compare(kept, got)
        tally.loss, tally.loss_scale = tally.divergence, tally.positions
        return tally


@dataclass(frozen=True, kw_only=True)
class Span(Classes):
    """The best span of a question-answering head. Its outputs are a start and an end, or one that holds both."""

    members: tuple[str, ...]

    answers_are = "spans"
    has_sqnr = takes_labels = False

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.members

    def keep(self, wanted: Call) -> Any:
        real = wanted.outputs.get(real_key(self.name))
        return real, super().keep(Call({}, self._spans(wanted.outputs, real)))

    def fitted(self, kept: Sequence[Any]) -> Self:
        return super().fitted([scores for _, scores in kept])

    def compare(self, kept: Any, got: Outputs) -> Tally:
        tally = super().compare(kept[1], self._spans(got, kept[0]))
        tally.changes = [(place, _span_in_words(old), _span_in_words(new)) for place, old, new in tally.changes]
        return tally

    def _spans(self, outputs: Outputs, real: np.ndarray | None) -> Outputs:
        sides = (
            [outputs[name] for name in self.members]
            if len(self.members) > 1
            else np.moveaxis(outputs[self.name], -1, 0)
        )
        starts, ends = (np.asarray(side, np.float32) for side in sides)
        if starts.shape != ends.shape or starts.ndim != 2 or (real is not None and real.shape != starts.shape):
            return {self.name: np.zeros((0, 0), np.float32)}
        starts, ends = (side if real is None else np.where(real, side, -np.inf) for side in (starts, ends))
        return {self.name: numerics.span_scores(starts, ends, _LONGEST_SPAN)}


def _span_in_words(answer: str) -> str:
    if not answer.isdigit():
        return answer
    start, length = divmod(int(answer), _LONGEST_SPAN)
    return f"{start} to {start + length}"


def as_scores(output: Any) -> np.ndarray:
    if isinstance(output, list) and output and all(isinstance(item, dict) for item in output):
        output = np.stack([as_array(item) for item in output])  # one map of class scores for each sample
    array = np.atleast_1d(as_array(output))
    while array.ndim > 2 and array.shape[-1] == 1:
        array = array[..., 0]
    return array
