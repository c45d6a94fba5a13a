"""Goals: a limit on one figure of one output. `quantize` searches until they hold, and `inspect` gates on them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from qtool.metrics import across_feeds, figures
from qtool.metrics.embedding import Embedding
from qtool.metrics.figures import Figure, Tallies
from qtool.metrics.metric import Metric
from qtool.metrics.own import OwnMetric
from qtool.numerics.estimates import Estimate, draws_to_settle, trials_to_show
from qtool.numerics.fidelity import EXACT_DB, noise_ratio

_NONE = 1e-9  # stands for a limit of nothing at all


@dataclass(frozen=True)
class GoalType:
    """`shortfall` turns a figure into a loss that is zero for an exact model."""

    key: str  # in a config and in Python
    wording: str
    unit: str
    applies: Callable[[Metric], bool]
    measure: Figure
    shortfall: Callable[[float], float] = lambda figure: max(figure, 0.0)
    expect: Figure | None = None  # a smooth stand-in, for a figure that moves in steps
    among: str = ""  # the answers that it is on, if not all
    select: Callable[[Tallies], Tallies] = lambda tallies: tallies  # gives the tallies of those

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def is_floor(self) -> bool:
        return self.key.startswith("min")


SQNR = GoalType("min_sqnr", "the floor of {:g} dB", "dB", lambda metric: metric.has_sqnr, figures.sqnr, noise_ratio)
AGREEMENT = GoalType(
    "min_agreement",
    "{:g}% agreement",
    "%",
    lambda metric: bool(metric.answers_are),
    figures.agreement,
    lambda percent: 100 - percent,
    figures.expected_agreement,
)
DIVERGENCE = GoalType(
    "max_kl", "a KL divergence of {:g}", "nats", lambda metric: metric.has_divergence, figures.divergence
)
ACCURACY = GoalType(
    "max_accuracy_drop",
    "a {:g}-point accuracy drop",
    "points",
    lambda metric: metric.takes_labels,
    figures.accuracy_drop,
    expect=figures.expected_accuracy_drop,
)
OWN = GoalType(
    "max_metric_drop",
    "a metric drop of {:g}",
    "",
    lambda metric: isinstance(metric, OwnMetric),
    figures.metric_drop,
    expect=figures.metric_drop,
)
NEIGHBOURS = replace(
    AGREEMENT,
    key="min_neighbours",
    wording="{:g}% of the nearest neighbours",
    applies=lambda metric: metric.has_neighbours,
    select=across_feeds.neighbour_tallies,
    among="neighbours",
)
# These come with a goal on the agreement, and go by its name.
NEIGHBOURS_BY_AGREEMENT = replace(NEIGHBOURS, key=AGREEMENT.key)
RARE_AGREEMENT = replace(
    AGREEMENT,
    wording="{:g}% agreement on the rare answers",
    applies=lambda metric: metric.has_rare_answers,
    select=across_feeds.rare_tallies,
    expect=across_feeds.expected_rare_agreement,
    among="rare answers",
)
VERY_RARE_AGREEMENT = replace(RARE_AGREEMENT, select=across_feeds.very_rare_tallies)
GOAL_TYPES = {known.key: known for known in (SQNR, AGREEMENT, NEIGHBOURS, DIVERGENCE, ACCURACY, OWN)}


@dataclass(frozen=True)
class GoalResult:
    """`needed` is how many feeds would settle a verdict whose interval spans the limit."""

    name: str
    output: str
    limit: float
    unit: str
    value: float
    low: float | None
    high: float | None
    passed: bool
    default: bool
    expected: bool  # the value is an estimate from the scores, not a count
    needed: int | None
    wording: str = ""
    among: str = ""  # the "rare answers" or the "neighbours", if it is not on all answers
    reading: str = ""  # which of the output's readings it is on, unless that is the first
    batching: str = ""  # if the figure is that of the samples "alone" or "in batches", and not as the data gave them

    @property
    def margin(self) -> tuple[bool, float]:
        """Return a key that is least for the worst result."""
        return self.passed, self.value - self.limit if self.name.startswith("min") else self.limit - self.value


@dataclass(frozen=True)
class Goal:
    """A kind's default goal is judged by its smooth figure, since ordinary data is too little to count on."""

    type: GoalType
    limit: float
    metric: Metric
    default: bool = False

    @property
    def wording(self) -> str:
        return self.type.wording.format(self.limit)

    @property
    def is_expected(self) -> bool:
        """Close calls are rare, so such a goal is judged on all the feeds at hand, and not only on those kept aside."""
        return self.default and self.type.expect is not None

    def excess(self, figure: float) -> float:
        """How many times the noise power that the goal allows. Changed answers grow with the root of that power."""
        times = self.type.shortfall(figure) / max(self.type.shortfall(self.limit), _NONE * (self.type is not SQNR))
        is_cosine = self.type is AGREEMENT and isinstance(self.metric, Embedding)
        return times**2 if self.type.expect and not is_cosine else times

    def smooth(self, tallies: Tallies) -> Estimate | None:
        return (self.type.expect or self.type.measure)(self.type.select(tallies))

    def judged(self, tallies: Tallies) -> Estimate | None:
        """None if there was nothing to measure."""
        return self._figure(self.type.select(tallies))

    @property
    def _figure(self) -> Figure:
        return (self.default and self.type.expect) or self.type.measure

    def holds(self, figure: float) -> bool:
        # 1.3 points must hold a drop of 13 in 1,000, however the division rounds.
        return self.excess(figure) <= 1 + 1e-9

    def result(self, figure: Estimate, tallies: Tallies) -> GoalResult:
        value, low, high = figure.value, figure.low, figure.high
        name, needed = self.type.flag[2:], self._feeds_needed(figure, self.type.select(tallies))
        verdict = self.holds(value), self.default, self.is_expected, needed, self.wording, self.type.among
        return GoalResult(name, self.metric.name, self.limit, self.type.unit, value, low, high, *verdict)

    def _feeds_needed(self, figure: Estimate, tallies: Tallies) -> int | None:
        if figure.low is None or figure.high is None:
            exact = self.type.shortfall(figure.value) <= noise_ratio(EXACT_DB)
            return None if exact else max(8, 2 * len(tallies))
        if self.holds(figure.low) == self.holds(figure.high):
            return None
        needed = draws_to_settle(self.limit, len(tallies), lambda times: self._figure([*tallies] * times))
        if self.type.unit == AGREEMENT.unit and not self.default and 0 < self.limit < 100:
            per_feed = sum(tally.answers for tally in tallies) / len(tallies)
            needed = max(needed, trials_to_show(1 - self.limit / 100) / per_feed)
        step = 10 ** max(int(math.log10(max(needed, 1))) - 1, 0)
        return max(math.ceil(needed / step) * step, len(tallies) + 1)


def worst_of(results: Iterable[GoalResult]) -> tuple[GoalResult, ...]:
    """Return one result for each limit on each output: the worst by any reading, among any answers and batching."""
    worst: dict[tuple[str, str, float], GoalResult] = {}
    for result in results:
        key = result.output, result.name, result.limit
        worst[key] = min(worst.get(key, result), result, key=lambda found: found.margin)
    return tuple(worst.values())
