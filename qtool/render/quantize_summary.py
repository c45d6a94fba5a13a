"""What `quantize` prints."""

from collections.abc import Iterator, Sequence

from qtool.analysis.fidelity.comparison import Rate
from qtool.errors import counted
from qtool.metrics.assessment import INDEPENDENT, REUSED, TOO_FEW_FEEDS, Assessment
from qtool.metrics.classes import Tokens
from qtool.metrics.signal import Signal
from qtool.metrics.yes_no import SIGNS
from qtool.render import fidelity

_SHOWN_OUTPUTS = 6
_VERDICTS = {
    INDEPENDENT: "",
    TOO_FEW_FEEDS: "which flatter the result: there are too few to keep any apart from the ranges and the search",
    REUSED: "which flatter the result: a goal failed on them at first, and the search went on with them",
}


def fidelity_lines(found: Assessment) -> Iterator[tuple[str, str]]:
    """Label and text."""
    if not found.outputs:
        yield "SQNR", "not measured: give --data"
        return
    several = len(found.outputs) > 1
    answering = [output for output in found.outputs if output.agreement is not None][:_SHOWN_OUTPUTS]
    for output in answering:
        yield from (("answers", text + f"  {output.name}" * several) for text in fidelity.answer_lines(output))
    if found.accuracy:
        yield "accuracy", fidelity.accuracy_of(found.accuracy)
    if found.metric:
        yield "metric", fidelity.metric_of(found.metric)
    for output in answering:
        if output.kind == Tokens.kind or any(goal.name == "max-kl" for goal in found.goals):
            yield from [("KL", fidelity.divergence_of(output) + f"  {output.name}" * several)] * (output.kl is not None)
    worst_first = sorted(found.outputs, key=lambda output: (output.is_carried, output.sqnr_db))
    for output in worst_first[:_SHOWN_OUTPUTS]:
        figure = "not measured" if output.name in found.unjudged else fidelity.sqnr_of(output)
        yield "SQNR", f"{figure}  {output.name}, read as {fidelity.readings_of(output)}"
    if len(worst_first) > _SHOWN_OUTPUTS:
        yield "SQNR", f"and {counted(len(worst_first) - _SHOWN_OUTPUTS, 'more output')}"
    yield from _closing_lines(found)


def verdict_lines(found: Assessment) -> Iterator[tuple[str, str]]:
    """Yield what a model's goals came to, and what they leave out. Without goals of its own, there is nothing."""
    if found.goals:
        yield from _closing_lines(found)


def _closing_lines(found: Assessment) -> Iterator[tuple[str, str]]:
    yield from (("left out", text) for text in fidelity.left_out_lines(found.outputs))
    for text in fidelity.batch_lines(found.batch_dependent, found.batches):
        yield "batches", f"{text}; --batch-invariant rules that out"
    # A met goal goes unnamed if it is a precaution on signs, or the lower of an output's two floors.
    floors = {goal.output: goal for goal in sorted(found.goals, key=lambda goal: goal.limit) if goal.unit == "dB"}
    minor = [g for g in found.goals if g.default and (g.reading == SIGNS or (g.unit == "dB" and g != floors[g.output]))]
    named = (goal for goal in found.goals if goal not in minor or not goal.passed)
    goals = dict.fromkeys(
        goal.wording + " expected" * goal.expected + " as a signal" * (goal.reading == Signal.kind) for goal in named
    )
    verdict = f"{'meets' if found.passed else 'held to'} {', '.join(goals)}, " if goals else ""
    yield "judged", f"{verdict}on {counted(found.feeds, 'feed')}"
    if found.verdict and (caveat := _VERDICTS[found.verdict]):
        yield "judged", caveat


def rate_lines(rates: Sequence[Rate]) -> Iterator[tuple[str, str]]:
    for rate in rates:
        yield rate.phase, f"{rate.reference:,.0f} -> {rate.model:,.0f} tokens/s ({rate.model / rate.reference:.2f}x)"


def labelled(lines: Sequence[tuple[str, str]]) -> list[str]:
    """A label that repeats is left out."""
    labels = [label for label, _ in lines]
    return [f"  {'' if label in labels[:index] else label:<8}  {text}" for index, (label, text) in enumerate(lines)]
