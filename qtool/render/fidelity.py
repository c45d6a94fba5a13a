"""Fidelity in words, for `quantize` and `inspect` alike: the answers first, each figure with its interval."""

from qtool.errors import counted, listed
from qtool.metrics.assessment import NOTHING, Interval, OutputFidelity, Scores
from qtool.metrics.embedding import Embedding
from qtool.metrics.goals import GOAL_TYPES, GoalResult
from qtool.numerics.fidelity import EXACT_DB


def answers_of(output: OutputFidelity) -> str:
    """Such as '99.2% of 500 answers unchanged (98.0 to 99.7)'; empty if the output has none."""
    if output.agreement is None:
        return ""
    if output.kind == Embedding.kind:
        ends = output.agreement_interval and (output.agreement_interval[0] / 100, output.agreement_interval[1] / 100)
        return f"cosine {output.agreement / 100:.4f} on {output.answers:,} vectors{between(ends, '.4f')}"
    ends = output.agreement_interval and (_short_of_all(output.agreement_interval[0]), output.agreement_interval[1])
    noun = counted(output.answers, output.answers_are.removesuffix("s"))
    return f"{_short_of_all(output.agreement):.1f}% of {noun} unchanged{between(ends, '.1f')}"


def _short_of_all(percent: float) -> float:
    """Only all is shown as 100.0."""
    return 99.9 if 99.9 < percent < 100 else percent


def divergence_of(output: OutputFidelity) -> str:
    return "" if output.kl is None else f"{output.kl:.2g} nats{between(output.kl_interval, '.2g')}"


def sqnr_of(output: OutputFidelity) -> str:
    return "exact" if output.sqnr_db >= EXACT_DB else f"{output.sqnr_db:z.1f} dB{between(output.sqnr_interval, 'z.1f')}"


def accuracy_of(scores: Scores) -> str:
    change = f"{scores.reference:.1f}% -> {scores.model:.1f}% on {counted(scores.count, 'label')}"
    return f"{change}, a drop of {scores.reference - scores.model:z.1f}{between(scores.drop_interval, 'z.1f')}"


def metric_of(scores: Scores) -> str:
    change = f"{scores.reference:.4g} -> {scores.model:.4g} by {scores.name}"
    return f"{change}, a drop of {scores.reference - scores.model:z.2g}{between(scores.drop_interval, 'z.2g')}"


def goal_of(goal: GoalResult) -> str:
    return GOAL_TYPES[goal.name.replace("-", "_")].wording.format(goal.limit)


def miss_of(goal: GoalResult) -> str:
    side = "below" if goal.name.startswith("min") else "above"
    figure = f"{goal.value:.1f} dB" if goal.unit == "dB" else f"{goal.value:.4g}{'%' if goal.unit == '%' else ''}"
    return f"{goal.output} has {'an expected ' * goal.expected}{figure}, {side} {goal_of(goal)}"


def too_little_data(goals: tuple[GoalResult, ...], feeds: int) -> str:
    """Return a sentence on the verdict that would take the most data to settle, or "" if all are settled."""
    if not (goal := max((goal for goal in goals if goal.needed), key=lambda goal: goal.needed or 0, default=None)):
        return ""
    doubt = f"{counted(feeds, 'feed')} cannot show for sure whether {goal.output} keeps {goal_of(goal)}"
    return f"{doubt}; that takes about {goal.needed:,}"


def nothing_judged(outputs: tuple[str, ...]) -> str:
    fact = f"{NOTHING} in the float model on all feeds kept for judging"
    return (
        f"output {listed(outputs)} {fact}, so nothing shows that it is kept; give data on which it has something to say"
    )


def between(ends: Interval, form: str) -> str:
    return "" if ends is None else f" ({ends[0]:{form}} to {ends[1]:{form}})"
