"""The figures that goals limit, each estimated with its interval from the tallies of many feeds."""

from collections.abc import Callable, Sequence

from qtool.metrics.metric import Tally
from qtool.numerics.estimates import Estimate, clustered_share, positive_ratio, ratio, share
from qtool.numerics.fidelity import decibels

Tallies = Sequence[Tally]  # one for each feed
Figure = Callable[[Tallies], Estimate | None]
# Most changed answers were wrong before as well, or become right. At least this share is taken to cost accuracy.
_COSTLY_CHANGES = 0.25
_RISK_TAIL = 1.25  # a close call's risk grows only with the root of the noise, so its tail is lighter


def sqnr(tallies: Tallies) -> Estimate | None:
    """In decibels. Numbers that are exact on every feed have no interval; labels that are all equal do."""
    if not any(tally.signal or tally.noise or tally.zeros for tally in tallies):
        return None
    estimate = clustered_share if _noise_is_counted(tallies) else positive_ratio
    return estimate([t.noise for t in tallies], [t.signal for t in tallies]).mapped(decibels)


def agreement(tallies: Tallies) -> Estimate | None:
    """In percent."""
    if not any(answers := [tally.answers for tally in tallies]):
        return None
    changed = [tally.changed for tally in tallies]
    similarities = any(count % 1 for count in changed)
    return _unchanged((positive_ratio if similarities else clustered_share)(changed, answers))


def expected_agreement(tallies: Tallies) -> Estimate | None:
    """From how far the scores moved and how many calls are close, which takes far fewer feeds than a count does."""
    if (counted := agreement(tallies)) is None:
        return None
    if not any(at_risk := [tally.at_risk for tally in tallies]):
        # Without a close call that moved, only the count says how many there may be.
        exact = not any(tally.noise for tally in tallies) and not _noise_is_counted(tallies)
        return Estimate(100.0) if exact else Estimate(100.0, counted.low, 100.0)
    if all(tally.at_risk == tally.changed for tally in tallies):  # there are no scores to go by
        return counted
    return _unchanged(positive_ratio(at_risk, [tally.answers for tally in tallies], _RISK_TAIL))


def _noise_is_counted(tallies: Tallies) -> bool:
    """Whether the noise is the number of changed answers, as it is for labels."""
    return any(t.answers for t in tallies) and all((t.signal, t.noise) == (t.answers, t.changed) for t in tallies)


def _unchanged(changed: Estimate) -> Estimate:
    return changed.mapped(lambda part: 100 * (1 - min(max(part, 0.0), 1.0)))


def divergence(tallies: Tallies) -> Estimate | None:
    positions = [tally.positions for tally in tallies]
    return positive_ratio([tally.divergence for tally in tallies], positions) if any(positions) else None


def metric_drop(tallies: Tallies) -> Estimate | None:
    """Where all feeds drop alike, nothing shows how far another might, so it is taken to risk a whole score."""
    if not (tallies := [tally for tally in tallies if tally.scored]):
        return None
    drops, scored = [tally.before - tally.after for tally in tallies], [tally.scored for tally in tallies]
    largest_score = max(max(abs(tally.before), abs(tally.after)) / tally.scored for tally in tallies)
    drop = ratio(drops, scored, step=largest_score or 1.0)
    # A score that falls on every feed measures a distance from the float model, and has the tail that noise has.
    return drop.widened(positive_ratio(drops, scored)) if min(drops) > 0 else drop


def accuracy_drop(tallies: Tallies) -> Estimate | None:
    """In points. Only a changed answer can cost one, so the uncertainty of their share bounds it from below."""
    if not (scored := sum(tally.scored for tally in tallies)):
        return None
    drop = ratio([tally.before - tally.after for tally in tallies], [tally.scored for tally in tallies])
    changed = share(min(sum(tally.changed for tally in tallies), scored), scored)
    reach = max((changed.high or 0) - changed.value, share(0, scored).high or 0)
    return drop.widened(Estimate(drop.value, drop.value - reach, drop.value + reach)).mapped(lambda part: 100 * part)


def expected_accuracy_drop(tallies: Tallies) -> Estimate | None:
    if not any(scored := [tally.scored for tally in tallies]):
        return None
    drops = [tally.drop_at_risk for tally in tallies], [_COSTLY_CHANGES * tally.at_risk for tally in tallies]
    return positive_ratio(max(drops, key=sum), scored, _RISK_TAIL).mapped(lambda part: 100 * part)
