"""Fidelity in words, for `quantize` and `inspect` alike: the answers first, each figure with its interval."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qtool.analysis.wording import scope_of
from qtool.errors import counted, listed
from qtool.metrics.assessment import NOTHING, Agreement, BatchFidelity, Fidelity, Interval, OutputFidelity, Scores
from qtool.metrics.embedding import Embedding
from qtool.metrics.goals import GoalResult
from qtool.metrics.signal import Signal
from qtool.metrics.yes_no import Sides
from qtool.numerics.fidelity import EXACT_DB


def answers_of(output: Fidelity) -> str:
    """Such as '99.2% of 500 answers unchanged (98.0 to 99.7)'; empty if the output has none."""
    if output.agreement is None:
        return ""
    if output.kind == Embedding.kind:
        ends = output.agreement_interval and (output.agreement_interval[0] / 100, output.agreement_interval[1] / 100)
        return f"cosine {output.agreement / 100:.4f} on {output.answers:,} vectors{between(ends, '.4f')}"
    return _unchanged(Agreement(output.answers, output.agreement, output.agreement_interval), output.answers_are)


def finer_answers(output: Fidelity) -> Iterator[str]:
    """Yield the figures that a background, or a high cosine, would hide."""
    if output.rare:
        yield _unchanged(output.rare, f"rare {output.answers_are}")
    if output.neighbours:
        yield _unchanged(output.neighbours, "nearest neighbours")


def answer_lines(output: OutputFidelity) -> Iterator[str]:
    """Yield the answers by the first reading, and by each other one that people read as it stands."""
    for index, reading in enumerate(output.readings or (output,)):
        aspect = getattr(reading, "aspect", "") if index else ""
        texts = [answers_of(reading), *finer_answers(reading)]
        if index and reading.kind == Embedding.kind:
            texts = texts[1:] if reading is output.readings[1] else []
        elif index and reading.answers_are == Sides.answers_are:
            texts = []  # a precaution, which shows only if it fails
        yield from (text + f", as {aspect}" * bool(aspect) for text in texts if text)


def readings_of(output: OutputFidelity) -> str:
    """Such as 'classes (a guess: it is named as classes), and checked as signal, signs'."""
    first, *others = output.readings
    is_guess = first.source in ("name", "values") and (first.kind != Signal.kind or first.aspect)
    text = first.kind + f" {first.aspect}" * bool(first.aspect)
    text += "" if first.source == "values" and not is_guess else f" ({'a guess: ' * bool(is_guess)}{first.evidence})"
    also = dict.fromkeys(reading.aspect or reading.kind for reading in others)
    return text + f", and checked as {', '.join(also)}" * bool(also)


def left_out_lines(outputs: Sequence[OutputFidelity]) -> Iterator[str]:
    """Yield what no reading compares, with the outputs that it is left out of."""
    for fact in dict.fromkeys(fact for output in outputs for fact in output.left_out):
        yield f"of {listed([output.name for output in outputs if fact in output.left_out], '')}: {fact}"


def batch_lines(dependent: bool, batches: Sequence[BatchFidelity]) -> Iterator[str]:
    if dependent:
        figures = ", ".join(f"{batch.sqnr_db:z.1f} dB {batch.batching}" for batch in batches)
        yield f"a sample's answer depends on the others in its batch{': ' * bool(figures)}{figures}"


def _unchanged(found: Agreement, noun: str) -> str:
    ends = found.interval and (_short_of_all(found.interval[0]), found.interval[1])
    answers = counted(found.answers, noun.removesuffix("s"))
    return f"{_short_of_all(found.percent):.1f}% of {answers} unchanged{between(ends, '.1f')}"


def _short_of_all(percent: float) -> float:
    """Only all is shown as 100.0."""
    return 99.9 if 99.9 < percent < 100 else percent


def divergence_of(output: Fidelity) -> str:
    return "" if output.kl is None else f"{output.kl:.2g} nats{between(output.kl_interval, '.2g')}"


def sqnr_of(output: Fidelity) -> str:
    return "exact" if output.sqnr_db >= EXACT_DB else f"{output.sqnr_db:z.1f} dB{between(output.sqnr_interval, 'z.1f')}"


def accuracy_of(scores: Scores) -> str:
    change = f"{scores.reference:.1f}% -> {scores.model:.1f}% on {counted(scores.count, 'label')}"
    return f"{change}, a drop of {scores.reference - scores.model:z.1f}{between(scores.drop_interval, 'z.1f')}"


def metric_of(scores: Scores) -> str:
    change = f"{scores.reference:.4g} -> {scores.model:.4g} by {scores.name}"
    return f"{change}, a drop of {scores.reference - scores.model:z.2g}{between(scores.drop_interval, 'z.2g')}"


def miss_of(goal: GoalResult) -> str:
    side, scope = "below" if goal.name.startswith("min") else "above", scope_of(replace(goal, among=""))
    figure = f"{goal.value:.1f} dB" if goal.unit == "dB" else f"{goal.value:.4g}{'%' if goal.unit == '%' else ''}"
    subject = f"{goal.output} ({scope})" if scope else goal.output
    return f"{subject} has {'an expected ' * goal.expected}{figure}, {side} {goal.wording}"


def too_little_data(goals: tuple[GoalResult, ...], feeds: int) -> str:
    """Return a sentence on the verdict that would take the most data to settle, or "" if all are settled."""
    if not (goal := max((goal for goal in goals if goal.needed), key=lambda goal: goal.needed or 0, default=None)):
        return ""
    doubt = f"{counted(feeds, 'feed')} cannot show for sure whether {goal.output} keeps {goal.wording}"
    return f"{doubt}; that takes about {goal.needed:,}"


def nothing_judged(outputs: tuple[str, ...]) -> str:
    fact = f"{NOTHING} in the float model on all feeds kept for judging"
    return (
        f"output {listed(outputs)} {fact}, so nothing shows that it is kept; give data on which it has something to say"
    )


def between(ends: Interval, form: str) -> str:
    return "" if ends is None else f" ({ends[0]:{form}} to {ends[1]:{form}})"
