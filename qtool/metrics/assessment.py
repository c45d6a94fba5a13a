"""What a comparison over many feeds comes to, as plain data. Field names are JSON keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from qtool.errors import InputError
from qtool.metrics import across_feeds, figures
from qtool.metrics.figures import Tallies
from qtool.metrics.goals import Goal, GoalResult, worst_of
from qtool.metrics.metric import Metric
from qtool.metrics.own import OwnMetric
from qtool.metrics.recognition.clues import Reading
from qtool.metrics.scorecard import Scorecard, Tallied
from qtool.metrics.signal import Outsized
from qtool.numerics.estimates import Estimate
from qtool.numerics.fidelity import EXACT_DB

NOTHING = "is empty, not finite or holds no object"
# How far a verdict can be trusted: its feeds had no part in the ranges or the search; there were too few to keep them
# apart; or a goal failed on them, and the search went on with them.
INDEPENDENT, TOO_FEW_FEEDS, REUSED = "independent", "too-few-feeds", "reused"
Interval = tuple[float, float] | None


@dataclass(frozen=True)
class Agreement:
    """The percent of `answers` that are unchanged."""

    answers: int
    percent: float
    interval: Interval


@dataclass(frozen=True)
class Fidelity:
    """`agreement` is the percent of `answers` that are unchanged; of vectors, their mean cosine similarity.

    `rare` leaves out the background, where one answer dominates. `neighbours` are each vector's nearest ones.
    """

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
    rare: Agreement | None = None
    neighbours: Agreement | None = None


@dataclass(frozen=True, kw_only=True)
class ReadingFidelity(Fidelity):
    """The figures by one reading. `evidence` comes from `source`: "user", "graph", "workload", "name" or "values"."""

    sqnr_db: float | None = None  # type: ignore[assignment]
    aspect: str
    source: str
    evidence: str


@dataclass(frozen=True)
class OutputFidelity(Fidelity):
    """The figures by an output's first reading, with the lowest SQNR of any. `left_out` is what none compares."""

    readings: tuple[ReadingFidelity, ...] = ()
    left_out: tuple[str, ...] = ()

    @property
    def is_carried(self) -> bool:
        """Whether it is state that is judged only by its effect on later calls."""
        return any(reading.source == "workload" for reading in self.readings)


@dataclass(frozen=True)
class Scores:
    """Accuracy in percent, or the mean of the user's metric, for the float model and for the other."""

    name: str
    count: int
    reference: float
    model: float
    drop_interval: Interval


@dataclass(frozen=True)
class BatchFidelity:
    """The figures with the same samples run "alone" or "in batches": the lowest SQNR, and the headline's agreement."""

    batching: str
    sqnr_db: float
    agreement: float | None


@dataclass(frozen=True)
class Assessment:
    outputs: tuple[OutputFidelity, ...] = ()  # the headline first
    accuracy: Scores | None = None
    metric: Scores | None = None
    goals: tuple[GoalResult, ...] = ()
    feeds: int = 0
    unjudged: tuple[str, ...] = ()  # outputs with goals that had nothing to measure
    verdict: str | None = None
    batch_dependent: bool = False  # whether a sample's answer depends on the others in its batch
    batches: tuple[BatchFidelity, ...] = ()

    @property
    def passed(self) -> bool:
        return all(goal.passed for goal in self.goals)


def assess(scorecard: Scorecard, feeds: Sequence[Tallied], others: Sequence[Tallied] = ()) -> Assessment:
    """Goals that are judged by an expected figure also count the `others`, since close calls are rare.

    Raises InputError for a stated goal that had nothing to measure.
    """

    def of(metric: Metric) -> Tallies:
        return [feed[metric.key] for feed in feeds]

    own = next((metric for metric in scorecard.metrics if isinstance(metric, OwnMetric)), None)
    labelled, results = scorecard.labelled, _results(scorecard, feeds, others)
    measured, compared = {result.output for result in results}, {metric.key for metric in scorecard.metrics}
    by_output: dict[str, list[Reading]] = {}
    for reading in (reading for reading in scorecard.readings if reading.metric.key in compared):
        by_output.setdefault(reading.metric.name, []).append(reading)
    return Assessment(
        tuple(_output(scorecard, readings, [of(r.metric) for r in readings]) for readings in by_output.values()),
        _scores(labelled.name, of(labelled), 100, figures.accuracy_drop(of(labelled))) if labelled else None,
        _scores(own.name, of(own), 1, figures.metric_drop(of(own))) if own else None,
        results,
        len(feeds),
        tuple(dict.fromkeys(goal.metric.name for goal in scorecard.goals if goal.metric.name not in measured)),
    )


def with_batches(given: Assessment, regrouped: Mapping[str, Assessment]) -> Assessment:
    """Return the assessment of the feeds as given, with each goal's worst result by any batching."""
    goals, batches = list(given.goals), []
    for batching, found in regrouped.items():
        read = [output for output in found.outputs if not output.is_carried]
        batches.append(BatchFidelity(batching, min(output.sqnr_db for output in read), read[0].agreement))
        goals += [replace(goal, batching=batching) for goal in found.goals]
    return replace(given, goals=worst_of(goals), batches=tuple(batches))


def _results(scorecard: Scorecard, feeds: Sequence[Tallied], others: Sequence[Tallied]) -> tuple[GoalResult, ...]:
    results: list[GoalResult] = []
    empty: list[Goal] = []
    for goal in scorecard.goals:
        tallies = [feed[goal.metric.key] for feed in (*feeds, *(others if goal.is_expected else ()))]
        if figure := goal.judged(tallies):
            first = next(metric for metric in scorecard.metrics if metric.name == goal.metric.name)
            reading = "" if first.key == goal.metric.key else goal.metric.aspect or goal.metric.kind
            results.append(replace(goal.result(figure, tallies), reading=reading))
        else:
            empty.append(goal)
    for goal in empty:
        if not goal.default and not any(result.name == goal.type.flag[2:] for result in results):
            fact = f"has nothing to measure: on this data, the float model's '{goal.metric.name}' {NOTHING}"
            raise InputError(goal.type.flag, fact, "give data on which the model has something to say")
    return worst_of(results)


def _output(scorecard: Scorecard, readings: Sequence[Reading], tallies: Sequence[Tallies]) -> OutputFidelity:
    found = [
        _reading(reading, own)
        for reading, own in zip(readings, tallies, strict=True)
        if not isinstance(reading.metric, Outsized) or any(tally.signal for tally in own)
    ]
    worst = min(found, key=lambda reading: EXACT_DB if reading.sqnr_db is None else reading.sqnr_db)
    first = {name: getattr(found[0], name) for name in Fidelity.__annotations__}
    first |= {"sqnr_db": EXACT_DB if worst.sqnr_db is None else worst.sqnr_db, "sqnr_interval": worst.sqnr_interval}
    left_out = [f"{r.left_out}, as {r.evidence.fact}" for r in readings if r.evidence and r.is_certain and r.left_out]
    if why := scorecard.padding.get(readings[0].metric.outputs[0]):
        left_out.append(f"padded positions, as {why}")
    return OutputFidelity(
        **first, readings=tuple(found), left_out=tuple(dict.fromkeys(left_out[:1] + left_out[-1:] * bool(why)))
    )


def _reading(reading: Reading, tallies: Tallies) -> ReadingFidelity:
    metric, (source, evidence) = reading.metric, reading.evidence or ("", "")
    sqnr, agreement, divergence = figures.sqnr(tallies), figures.agreement(tallies), figures.divergence(tallies)
    return ReadingFidelity(
        name=metric.name,
        sqnr_db=sqnr.value if sqnr and metric.has_sqnr else None,
        kind=metric.kind,
        sqnr_interval=_interval(sqnr) if metric.has_sqnr else None,
        answers=round(sum(tally.answers for tally in tallies)),
        answers_are=metric.answers_are,
        agreement=agreement.value if agreement else None,
        agreement_interval=_interval(agreement),
        kl=divergence.value if divergence else None,
        kl_interval=_interval(divergence),
        rare=_agreement(across_feeds.rare_tallies(tallies)) if metric.has_rare_answers else None,
        neighbours=_agreement(across_feeds.neighbour_tallies(tallies)),
        aspect=metric.aspect,
        source=source,
        evidence=evidence,
    )


def _agreement(tallies: Tallies) -> Agreement | None:
    found = figures.agreement(tallies)
    return Agreement(round(sum(tally.answers for tally in tallies)), found.value, _interval(found)) if found else None


def _scores(name: str, tallies: Tallies, scale: float, drop: Estimate | None) -> Scores | None:
    if not (count := sum(tally.scored for tally in tallies)):
        return None
    before, after = sum(tally.before for tally in tallies), sum(tally.after for tally in tallies)
    return Scores(name, round(count), scale * before / count, scale * after / count, _interval(drop))


def _interval(estimate: Estimate | None) -> Interval:
    return None if estimate is None or estimate.low is None or estimate.high is None else (estimate.low, estimate.high)
