"""Which feeds steer the search, and which give the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qtool.calibration.statistics import MIN_FEEDS, Calibration
from qtool.feeds import Feed
from qtool.metrics.assessment import INDEPENDENT, REUSED, TOO_FEW_FEEDS


@dataclass(frozen=True)
class FeedRoles:
    """`steering` and `verdict` are positions in `feeds`. `independence` is one of the three kinds of verdict."""

    feeds: Sequence[Feed]
    steering: range
    verdict: range
    independence: str

    @property
    def overlap(self) -> bool:
        return self.verdict.start < self.steering.stop

    def reused(self) -> FeedRoles:
        """Return the roles for a search that goes on after a goal failed on the verdict's feeds."""
        return replace(self, steering=range(len(self.feeds)), independence=REUSED)


def assign_roles(calibration: Calibration, affordable: int, *, searches: bool) -> FeedRoles:
    """`affordable` is how many feeds one trial can pay for."""
    held_out, wanted = calibration.held_out, max(affordable, 2 * MIN_FEEDS)
    if held_out and not searches:
        return FeedRoles(held_out, range(len(held_out)), range(len(held_out)), INDEPENDENT)
    if len(held_out) >= 2 * MIN_FEEDS:
        count = min(len(held_out) // 2, wanted)
        return FeedRoles(held_out, range(count), range(count, len(held_out)), INDEPENDENT)
    # Rare feeds can make most of the noise, so more of them help even if they had a part in the statistics.
    feeds = (*held_out, *calibration.samples)[:wanted]
    return FeedRoles(feeds, range(len(feeds)), range(len(held_out) or len(feeds)), TOO_FEW_FEEDS)
