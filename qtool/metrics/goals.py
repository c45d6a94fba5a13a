"""Goals: a limit on one figure of one output. `quantize` searches until they hold, and `inspect` gates on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qtool.metrics.metric import Metric, Tally
from qtool.metrics.own import OwnMetric
from qtool.metrics.signal import Embedding
from qtool.numerics.estimates import Estimate, positive_ratio, ratio, share, trials_to_show
from qtool.numerics.fidelity import decibels, noise_ratio

Tallies = Sequence[Tally]  # one for each feed
Figure = Callable[[Tallies], Estimate | None]
# Most changed answers were wrong before as well, or become right. At least this share is taken to cost accuracy.
_COSTLY_CHANGES = 0.25
_NONE = 1e-9  # stands for a limit of nothing at all


def sqnr(tallies: Tallies) -> Estimate | None:
    if not any(tally.signal or tally.noise or tally.zeros for tally in tallies):
        return None
    return positive_ratio([t.noise for t in tallies], [t.signal for t in tallies]).mapped(decibels)


def agreement(tallies: Tallies) -> Estimate | None:
    """In percent. The interval is the wider of that between answers and that between feeds."""
    if not (answers := sum(tally.answers for tally in tallies)):
        return None
    changed = [tally.changed for tally in tallies]
    if any(count % 1 for count in changed):  # similarities, not counts
        return _unchanged(positive_ratio(changed, [tally.answers for tally in tallies]))
    found = [share(sum(changed), answers), ratio(changed, [tally.answers for tally in tallies])]
    ends = [end for estimate in found for end in (estimate.low, estimate.high) if end is not None]
    return _unchanged(Estimate(found[0].value, min(ends), max(ends)))


def expected_agreement(tallies: Tallies) -> Estimate | None:
    """From how far the scores moved and how many calls are close, which takes far fewer feeds than a count does."""
    answers = [tally.answers for tally in tallies]
    return _unchanged(positive_ratio([tally.at_risk for tally in tallies], answers)) if any(answers) else None


def _unchanged(changed: Estimate) -> Estimate:
    return changed.mapped(lambda part: 100 * (1 - min(max(part, 0.0), 1.0)))


def divergence(tallies: Tallies) -> Estimate | None:
    positions = [tally.positions for tally in tallies]
    return positive_ratio([tally.divergence for tally in tallies], positions) if any(positions) else None


def metric_drop(tallies: Tallies) -> Estimate | None:
    scored = [tally.scored for tally in tallies]
    return ratio([tally.before - tally.after for tally in tallies], scored) if any(scored) else None


def accuracy_drop(tallies: Tallies) -> Estimate | None:
    """In points. Only a changed answer can cost one, so the uncertainty of their share bounds it from below."""
    if (drop := metric_drop(tallies)) is None:
        return None
    scored = sum(tally.scored for tally in tallies)
    changed = share(min(sum(tally.changed for tally in tallies), scored), scored)
    reach = (changed.high or 0) - changed.value
    return Estimate(drop.value, drop.value - reach, drop.value + reach).mapped(lambda part: 100 * part)


def _expected_accuracy_drop(tallies: Tallies) -> Estimate | None:
    if not any(scored := [tally.scored for tally in tallies]):
        return None
    drops = [tally.drop_at_risk for tally in tallies], [_COSTLY_CHANGES * tally.at_risk for tally in tallies]
    return positive_ratio(max(drops, key=sum), scored).mapped(lambda part: 100 * part)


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

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def is_floor(self) -> bool:
        return self.key.startswith("min")


SQNR = GoalType("min_sqnr", "the floor of {:g} dB", "dB", lambda metric: metric.has_sqnr, sqnr, noise_ratio)
AGREEMENT = GoalType(
    "min_agreement",
    "{:g}% agreement",
    "%",
    lambda metric: bool(metric.answers_are),
    agreement,
    lambda percent: 100 - percent,
    expected_agreement,
)
DIVERGENCE = GoalType("max_kl", "a KL divergence of {:g}", "nats", lambda metric: metric.has_divergence, divergence)
ACCURACY = GoalType(
    "max_accuracy_drop",
    "an accuracy drop of {:g} points",
    "points",
    lambda metric: metric.takes_labels,
    accuracy_drop,
    expect=_expected_accuracy_drop,
)
OWN = GoalType(
    "max_metric_drop",
    "a metric drop of {:g}",
    "",
    lambda metric: isinstance(metric, OwnMetric),
    metric_drop,
    expect=metric_drop,
)
GOAL_TYPES = {known.key: known for known in (SQNR, AGREEMENT, DIVERGENCE, ACCURACY, OWN)}


@dataclass(frozen=True)
class GoalResult:
    """`needed` is how many feeds would settle a verdict that the data leaves in doubt."""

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
        return times**2 if self.type.expect and not isinstance(self.metric, Embedding) else times

    def smooth(self, tallies: Tallies) -> Estimate | None:
        return (self.type.expect or self.type.measure)(tallies)

    def judged(self, tallies: Tallies) -> Estimate | None:
        """None if there was nothing to measure."""
        return self.smooth(tallies) if self.default else self.type.measure(tallies)

    def holds(self, figure: float) -> bool:
        # 1.3 points must hold a drop of 13 in 1,000, however the division rounds.
        return self.excess(figure) <= 1 + 1e-9

    def result(self, figure: Estimate, tallies: Tallies) -> GoalResult:
        value, low, high = figure.value, figure.low, figure.high
        name, needed = self.type.flag[2:], self._feeds_needed(figure, tallies)
        verdict = self.holds(value), self.default, self.is_expected, needed
        return GoalResult(name, self.metric.name, self.limit, self.type.unit, value, low, high, *verdict)

    def _feeds_needed(self, figure: Estimate, tallies: Tallies) -> int | None:
        if figure.low is None or figure.high is None:
            return None if not self.excess(figure.value) else max(8, 2 * len(tallies))
        if self.holds(figure.low) == self.holds(figure.high):
            return None
        # The interval narrows with the root of the data. A figure on the limit could take any amount.
        reach = figure.high - figure.value if figure.value < self.limit else figure.value - figure.low
        needed = len(tallies) * min((reach / max(abs(figure.value - self.limit), _NONE)) ** 2, 100)
        if self.type is AGREEMENT and not self.default and 0 < self.limit < 100:
            per_feed = sum(tally.answers for tally in tallies) / len(tallies)
            needed = max(needed, trials_to_show(1 - self.limit / 100) / per_feed)
        step = 10 ** max(int(math.log10(needed)) - 1, 0)
        return max(math.ceil(needed / step) * step, len(tallies) + 1)
