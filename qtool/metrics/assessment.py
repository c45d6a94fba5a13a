"""What a comparison over many feeds comes to, as plain data. Field names are JSON keys."""

from collections.abc import Sequence
from dataclasses import dataclass

from qtool.errors import InputError
from qtool.metrics import figures
from qtool.metrics.goals import Goal, GoalResult
from qtool.metrics.metric import Metric, Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.scorecard import Scorecard, Tallied
from qtool.numerics.estimates import Estimate
from qtool.numerics.fidelity import EXACT_DB

NOTHING = "is empty, not finite or holds no object"
# How far a verdict can be trusted: its feeds had no part in the ranges or the search; there were too few to keep them
# apart; or a goal failed on them, and the search went on with them.
INDEPENDENT, TOO_FEW_FEEDS, REUSED = "independent", "too-few-feeds", "reused"
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class OutputFidelity:
    """`agreement` is the percent of `answers` that are unchanged; of vectors, their mean cosine similarity."""

    name: str
    sqnr_db: float
    kind: str = "signal"
    sqnr_interval: Interval = None
    answers: int = 0
    answers_are: str = ""
    agreement: float | None = None
    agreement_interval: Interval = None
    kl: float | None = None
    kl_interval: Interval = None


@dataclass(frozen=True)
class Scores:
    """Accuracy in percent, or the mean of the user's metric, for the float model and for the other."""

    name: str
    count: int
    reference: float
    model: float
    drop_interval: Interval


@dataclass(frozen=True)
class Assessment:
    outputs: tuple[OutputFidelity, ...] = ()  # the headline first
    accuracy: Scores | None = None
    metric: Scores | None = None
    goals: tuple[GoalResult, ...] = ()
    feeds: int = 0
    unjudged: tuple[str, ...] = ()  # outputs with goals that had nothing to measure
    verdict: str | None = None

    @property
    def passed(self) -> bool:
        return all(goal.passed for goal in self.goals)


def assess(scorecard: Scorecard, feeds: Sequence[Tallied], others: Sequence[Tallied] = ()) -> Assessment:
    """Goals that are judged by an expected figure also count the `others`, since close calls are rare.

    Raises InputError for a stated goal that had nothing to measure.
    """

    def of(name: str) -> list[Tally]:
        return [feed[name] for feed in feeds]

    own = next((metric.name for metric in scorecard.metrics if isinstance(metric, OwnMetric)), "")
    labelled, results = scorecard.labelled, _results(scorecard.goals, feeds, others)
    measured = {result.output for result in results}
    return Assessment(
        tuple(_fidelity(metric, of(metric.name)) for metric in scorecard.metrics if metric.has_sqnr),
        _scores(labelled, of(labelled), 100, figures.accuracy_drop(of(labelled))) if labelled else None,
        _scores(own, of(own), 1, figures.metric_drop(of(own))) if own else None,
        results,
        len(feeds),
        tuple(dict.fromkeys(goal.metric.name for goal in scorecard.goals if goal.metric.name not in measured)),
    )


def _results(wanted: Sequence[Goal], feeds: Sequence[Tallied], others: Sequence[Tallied]) -> tuple[GoalResult, ...]:
    results, empty = [], []
    for goal in wanted:
        tallies = [feed[goal.metric.name] for feed in (*feeds, *(others if goal.is_expected else ()))]
        if figure := goal.judged(tallies):
            results.append(goal.result(figure, tallies))
        else:
            empty.append(goal)
    for goal in empty:
        if not goal.default and not any(result.name == goal.type.flag[2:] for result in results):
            fact = f"has nothing to measure: on this data, the float model's '{goal.metric.name}' {NOTHING}"
            raise InputError(goal.type.flag, fact, "give data on which the model has something to say")
    return tuple(results)


def _fidelity(metric: Metric, tallies: Sequence[Tally]) -> OutputFidelity:
    sqnr, agreement, divergence = figures.sqnr(tallies), figures.agreement(tallies), figures.divergence(tallies)
    return OutputFidelity(
        metric.name,
        sqnr.value if sqnr else EXACT_DB,
        metric.kind,
        _interval(sqnr),
        round(sum(tally.answers for tally in tallies)),
        metric.answers_are,
        agreement.value if agreement else None,
        _interval(agreement),
        divergence.value if divergence else None,
        _interval(divergence),
    )


def _scores(name: str, tallies: Sequence[Tally], scale: float, drop: Estimate | None) -> Scores | None:
    if not (count := sum(tally.scored for tally in tallies)):
        return None
    before, after = sum(tally.before for tally in tallies), sum(tally.after for tally in tallies)
    return Scores(name, round(count), scale * before / count, scale * after / count, _interval(drop))


def _interval(estimate: Estimate | None) -> Interval:
    return None if estimate is None or estimate.low is None or estimate.high is None else (estimate.low, estimate.high)
