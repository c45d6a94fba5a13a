"""Sharing noise among several models, by asking a dear and noisy judge about a few points of their frontiers.

Nothing tells beforehand how a program takes each model's noise. So many guesses at that are weighted by how well they
explain its answers so far, and it is asked about the choice that they expect to gain most. Its loss need not fall
steadily with the noise, and only a choice that it has passed can be the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from qtool.programs.criteria import Shortfall
from qtool.search.objective import Figures

RUNS = 6  # on candidates, at normal effort

_GUESSES, _DRAWN, _PLANNERS = 50_000, 400, 6
# How far, in natural logarithms, the default goals may misjudge the noise of all models, and of one beside the others.
_COMMON_SPREAD, _OWN_SPREAD = 4.0, 2.0
_POWERS = 0.35, 1.2  # the loss grows with such a power of the noise; close calls go with its root
_SCATTER = 0.12  # of the root of the loss, between candidates of equal noise
_MOST_ALIKE = 0.95  # the correlation of two answers; even a slight change in one model can turn a close call
_LOSS_WEIGHT = 0.03  # of two choices that cost about the same, the more faithful wins
_WORTH_A_RUN = 0.005  # of the float models' time
_MOST_CHOICES = 100


class Point(NamedTuple):
    """`candidate` is None if the figures are only an estimate."""

    figures: Figures
    candidate: Any = None


class Frontier(Protocol):
    @property
    def first(self) -> Point:
        """The best candidate by the model's own outputs."""

    @property
    def unit(self) -> float:
        """What a noise of 1 is, in multiples of what the model's default goals allow."""

    def points(self) -> list[Point]: ...

    def reach(self, noise: float) -> None: ...


class Share(NamedTuple):
    """A model's frontier, with its shares of the time and of the bytes of all float models."""

    frontier: Frontier
    time: float
    size: float

    def price(self, point: Point) -> float:
        return self.time * point.figures.time + point.figures.size_weight * self.size * point.figures.size


Allocation = tuple[Point, ...]  # a point for each model


@dataclass(frozen=True)
class Question:
    allocation: Allocation
    passed: bool
    shortfall: Shortfall
    cost: float


def allocate(
    shares: Sequence[Share],
    ask: Callable[[Allocation], tuple[bool, Shortfall]],
    runs: int,
    has_time: Callable[[], bool],
) -> Allocation:
    """Return the cheapest allocation that the judge passed, or else the one that came closest.

    If none has passed after `runs` questions, one more is about the most faithful candidates that there are.
    """
    asked: list[Question] = []
    belief = _Belief([share.frontier.unit for share in shares])

    def put(allocation: Allocation) -> None:
        passed, shortfall = ask(allocation)
        asked.append(
            Question(allocation, passed, shortfall, _price(shares, allocation) + _LOSS_WEIGHT * shortfall.loss)
        )
        belief.learn(_noise(allocation), shortfall)

    put(tuple(share.frontier.first for share in shares))
    while len(asked) < runs and has_time() and (wanted := _most_promising(shares, belief, asked, estimates=True)):
        for share, point in zip(shares, wanted, strict=True):
            if point.candidate is None:
                share.frontier.reach(point.figures.noise)
        if not (allocation := _most_promising(shares, belief, asked, estimates=False)):
            runs -= 1  # the search has corrected its estimates, and that took as long as a run
        else:
            put(allocation)
    if not any(question.passed for question in asked) and has_time():
        for share in shares:
            share.frontier.reach(0.0)
        safest = tuple(_front(share, estimates=False)[-1] for share in shares)
        if not _was_asked(safest, asked):
            put(safest)
    return min(asked, key=lambda q: (not q.passed, q.cost if q.passed else q.shortfall.loss)).allocation


class _Belief:
    """Weighted guesses at the judge's loss, each as (Σ sensitivity * noise) ** power."""

    def __init__(self, units: Sequence[float]) -> None:
        rng = np.random.default_rng(0)
        spread = rng.normal(0, _COMMON_SPREAD, (_GUESSES, 1)) + rng.normal(0, _OWN_SPREAD, (_GUESSES, len(units)))
        self._sensitivities = np.exp(spread) * units
        self._powers = np.exp(rng.uniform(math.log(_POWERS[0]), math.log(_POWERS[1]), (_GUESSES, 1)))
        self._log_weights, self._drawn = np.zeros(_GUESSES), np.arange(_DRAWN)
        self._seen: list[tuple[np.ndarray, Shortfall]] = []

    def learn(self, noise: Sequence[float], shortfall: Shortfall) -> None:
        mean, spread = self._given_answers(np.array([noise]), np.arange(_GUESSES), shortfall)
        self._seen.append((np.array([noise]), shortfall))
        # Student's t, since one answer may be far off what all the others say.
        misfit = ((math.sqrt(shortfall.loss) - mean) / spread) ** 2
        self._log_weights -= (3 * np.log1p(misfit / 5) + np.log(spread))[:, 0]
        weights = np.cumsum(np.exp(self._log_weights - self._log_weights.max()))
        self._drawn = np.searchsorted(weights, (np.arange(_DRAWN) + 0.5) / _DRAWN * weights[-1])

    def planners(self) -> np.ndarray:
        """Return a few likely sensitivities, of which the first are the typical ones."""
        drawn = self._sensitivities[self._drawn]
        return np.array([np.median(drawn, axis=0), *drawn[: _PLANNERS * (drawn.shape[1] > 1)]])

    def expect(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each row of the models' noise, the chance that it passes, and its loss if it does."""
        scale = min((shortfall for _, shortfall in self._seen), key=lambda shortfall: shortfall.step)
        mean, spread = self._given_answers(noise, self._drawn, scale)
        chance = 0.5 + 0.5 * np.tanh(0.8 * (1 - mean) / spread)  # close to the normal distribution
        return chance.mean(axis=0), np.minimum(mean**2, 1).mean(axis=0)

    def _given_answers(self, noise: np.ndarray, guesses: np.ndarray, scale: Shortfall) -> tuple[np.ndarray, np.ndarray]:
        """Return `_root_loss`, given the most alike answer so far.

        While the model that makes most of the loss keeps its candidate, asking again draws the same luck.
        """
        mean, spread = self._root_loss(noise, guesses, scale)
        sensitivities, alike, luck = self._sensitivities[guesses], np.zeros_like(mean), np.zeros_like(mean)
        weighed = sensitivities @ noise.T
        for then, shortfall in self._seen:
            both = np.sqrt(weighed * (sensitivities @ then.T))
            shared = np.minimum(sensitivities @ (noise * (noise == then)).T / (both + 1e-30), _MOST_ALIKE)
            off = math.sqrt(shortfall.loss) - self._root_loss(then, guesses, scale)[0]
            alike, luck = np.maximum(alike, shared), np.where(shared > alike, off, luck)
        return np.maximum(mean + alike * luck, 0), spread * np.sqrt(1 - alike**2)

    def _root_loss(self, noise: np.ndarray, guesses: np.ndarray, scale: Shortfall) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the spread of the loss's root. That of a count scatters alike, whatever its mean."""
        loss = (self._sensitivities[guesses] @ noise.T) ** self._powers[guesses]
        mean = np.sqrt(loss / (1 + loss / scale.most))
        return mean, np.sqrt(scale.step / 4 + (_SCATTER * mean) ** 2)


def _most_promising(
    shares: Sequence[Share], belief: _Belief, asked: Sequence[Question], *, estimates: bool
) -> Allocation | None:
    fronts = [_front(share, estimates=estimates) for share in shares]
    options = [option for planner in belief.planners() for option in _efficient(shares, fronts, planner)]
    if not (options := [option for option in options if not _was_asked(option, asked)]):
        return None
    safest = (
        _price(shares, tuple(_front(share, estimates=True)[-1] for share in shares)) + _LOSS_WEIGHT + 2 * _WORTH_A_RUN
    )
    to_beat = min((question.cost for question in asked if question.passed), default=safest)
    chance, loss = belief.expect(np.array([_noise(option) for option in options]))
    gains = chance * (to_beat - np.array([_price(shares, option) for option in options]) - _LOSS_WEIGHT * loss)
    return options[int(gains.argmax())] if gains.max() > _WORTH_A_RUN else None


def _front(share: Share, *, estimates: bool) -> list[Point]:
    """Return the points that no other beats in both price and noise, the cheapest first."""
    points = [point for point in share.frontier.points() if estimates or point.candidate is not None]
    return _unbeaten([(share.price(point), point.figures.noise, point) for point in points])


def _efficient(shares: Sequence[Share], fronts: Sequence[list[Point]], sensitivities: np.ndarray) -> list[Allocation]:
    """Return the allocations that give the noise to the models where it saves most, if they take it like this."""
    allocations: list[Allocation] = [()]
    for count, front in enumerate(fronts, 1):
        longer = [(*allocation, point) for allocation in allocations for point in front]
        weighed = [(_price(shares[:count], one), float(sensitivities[:count] @ _noise(one)), one) for one in longer]
        allocations = _unbeaten(weighed)
    return allocations


def _unbeaten(priced: list[tuple[float, float, Any]]) -> list[Any]:
    kept: list[tuple[float, float, Any]] = []
    for entry in sorted(priced, key=lambda entry: entry[:2]):
        if not kept or entry[1] < kept[-1][1]:
            kept.append(entry)
    return [kept[at][2] for at in np.unique(np.linspace(0, len(kept) - 1, _MOST_CHOICES).round().astype(int))]


def _was_asked(allocation: Allocation, asked: Sequence[Question]) -> bool:
    own = [point.candidate for point in allocation]
    return any(own == [point.candidate for point in question.allocation] for question in asked)


def _price(shares: Sequence[Share], allocation: Allocation) -> float:
    return sum(share.price(point) for share, point in zip(shares, allocation, strict=True))


def _noise(allocation: Allocation) -> list[float]:
    return [point.figures.noise for point in allocation]
