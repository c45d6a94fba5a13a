"""The figures that goals limit, each estimated with its interval from the tallies of many feeds."""

from collections.abc import Callable, Sequence

from qtool.metrics.metric import Tally
from qtool.numerics.estimates import Estimate, positive_ratio, ratio, share
from qtool.numerics.fidelity import decibels

Tallies = Sequence[Tally]  # one for each feed
Figure = Callable[[Tallies], Estimate | None]
# Most changed answers were wrong before as well, or become right. At least this share is taken to cost accuracy.
_COSTLY_CHANGES = 0.25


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


def expected_accuracy_drop(tallies: Tallies) -> Estimate | None:
    if not any(scored := [tally.scored for tally in tallies]):
        return None
    drops = [tally.drop_at_risk for tally in tallies], [_COSTLY_CHANGES * tally.at_risk for tally in tallies]
    return positive_ratio(max(drops, key=sum), scored).mapped(lambda part: 100 * part)
