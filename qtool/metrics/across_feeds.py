"""Agreements that only all feeds together can give: on the rare answers, and on embeddings' neighbours."""

from collections import Counter
from dataclasses import replace

import numpy as np

from qtool.metrics import figures
from qtool.metrics.figures import Tallies
from qtool.metrics.metric import Tally
from qtool.numerics.estimates import Estimate
from qtool.numerics.neighbours import compare_neighbours

_BACKGROUND_SHARE = 2 / 3  # an answer that the reference gives this often could win an agreement alone
_OVERWHELMING_SHARE = 0.9
_FEW_ANSWERS = 20
_MOST_VECTORS = 1000  # the work grows with their square


def rare_tallies(tallies: Tallies, least_share: float = _BACKGROUND_SHARE) -> list[Tally]:
    """Return the tallies of the places where either model gives another answer than the background, if there is one.

    Every change is among them, so the agreement is an intersection over union.
    """
    given, answers = sum((tally.given for tally in tallies), Counter()), sum(tally.answers for tally in tallies)
    background, count = (given.most_common(1) or [(None, 0)])[0]
    if not count or count < least_share * answers:
        return []
    if count == answers and sum(tally.changed for tally in tallies) < _FEW_ANSWERS:
        return []  # the reference has no rare answer to lose
    return [
        Tally(
            answers=max(t.answers - t.given[background] + t.lost[background], t.changed),
            changed=t.changed,
            at_risk=t.at_risk,
        )
        for t in tallies
    ]


def very_rare_tallies(tallies: Tallies) -> list[Tally]:
    return rare_tallies(tallies, _OVERWHELMING_SHARE)


def expected_rare_agreement(rare: Tallies) -> Estimate | None:
    """A handful of rare answers count as 20, since a goal cannot ask for a small part of one answer."""
    lacking = max(_FEW_ANSWERS - sum(tally.answers for tally in rare), 0) / max(len(rare), 1)
    return figures.expected_agreement([replace(tally, answers=tally.answers + lacking) for tally in rare])


def neighbour_tallies(tallies: Tallies) -> list[Tally]:
    """Return, for each feed, the tally of its vectors' nearest neighbours among those of all feeds."""
    pairs = [(index, *pair) for index, tally in enumerate(tallies) for pair in tally.vectors]
    if not (pairs := [pair for pair in pairs if pair[1].shape[-1] == pairs[0][1].shape[-1]]):
        return []
    owners = np.concatenate([np.full(len(wanted), index) for index, wanted, _ in pairs])
    wanted, got = (np.concatenate([pair[side] for pair in pairs]) for side in (1, 2))
    unlike = np.sort(list({vector.tobytes(): place for place, vector in enumerate(wanted)}.values())).astype(int)
    places = unlike[:: -(-len(unlike) // _MOST_VECTORS) or 1]
    if not (found := compare_neighbours(wanted[places], got[places])):
        return []
    sums = (np.bincount(owners[places], part) for part in (np.full(len(places), found.nearest), *found[1:]))
    return [
        Tally(answers=count, changed=changed, at_risk=at_risk) for count, changed, at_risk in zip(*sums, strict=True)
    ]
