"""The search loop: proposers offer moves, an evaluator measures them, and the objective keeps the best.

A candidate is any value that can be compared. The loop never looks inside one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from qtool.progress import track
from qtool.search.budget import Budget
from qtool.search.objective import Figures, beats, cost

Candidate = TypeVar("Candidate")
Measured = TypeVar("Measured", contravariant=True)

# A search that starts by missing a goal gets the work of this many trials, however small its budget is.
MIN_TRIALS = 8


@dataclass(frozen=True)
class Move(Generic[Candidate]):
    """A candidate that may be worth a trial, with the figures that its proposer expects."""

    candidate: Candidate
    estimate: Figures


@dataclass(frozen=True)
class Trial(Generic[Candidate]):
    """A measured candidate. `parent` was the best trial when this one was proposed."""

    candidate: Candidate
    figures: Figures
    parent: Trial[Candidate] | None = None


class History(Generic[Candidate]):
    """All trials in the order they were made, and the best of them. The first `earlier` were made for other goals."""

    def __init__(self, first: Trial[Candidate]) -> None:
        self.trials, self.best, self.earlier = [first], first, 0

    def reconsider(self, evaluator: Evaluator[Candidate]) -> None:
        """Take all figures anew, after the goals have changed."""
        self.trials = [replace(trial, figures=evaluator.measure(trial.candidate)) for trial in self.trials]
        self.best, self.earlier = min(self.trials, key=lambda trial: cost(trial.figures)), len(self.trials)

    def add(self, candidate: Candidate, figures: Figures) -> None:
        self.trials.append(Trial(candidate, figures, self.best))
        if beats(figures, self.best.figures):
            self.best = self.trials[-1]

    def has_tried(self, candidate: Candidate) -> bool:
        return any(trial.candidate == candidate for trial in self.trials)

    @property
    def frontier(self) -> list[Trial[Candidate]]:
        """The trials that no other beats in both time and noise, the fastest first."""
        frontier: list[Trial[Candidate]] = []
        for trial in sorted(self.trials, key=lambda trial: (trial.figures.time, trial.figures.noise)):
            if not frontier or trial.figures.noise < frontier[-1].figures.noise:
                frontier.append(trial)
        return frontier


class Proposer(Generic[Candidate]):
    """Offers one sort of move. It knows neither the budget nor whether a move will be kept."""

    activity = "searching"  # for the progress display

    def probe(self, history: History[Candidate]) -> bool:
        """Make one cheap measurement that improves the estimates. Return False if none is worth making."""
        return False

    def propose(self, history: History[Candidate]) -> Iterable[Move[Candidate]]:
        """Return moves from `history.best`."""
        return ()


class Evaluator(Protocol[Measured]):
    @property
    def work(self) -> float:
        """The seconds that all trials and probes have taken so far, by the budget's prices."""

    @property
    def trial_work(self) -> float:
        """The seconds that one more trial takes, at the least."""

    def measure(self, candidate: Measured, /) -> Figures: ...


def search(
    start: Candidate, proposers: Sequence[Proposer[Candidate]], evaluator: Evaluator[Candidate], budget: Budget
) -> History[Candidate]:
    return resume(History(Trial(start, evaluator.measure(start))), proposers, evaluator, budget)


def resume(
    history: History[Candidate],
    proposers: Sequence[Proposer[Candidate]],
    evaluator: Evaluator[Candidate],
    budget: Budget,
) -> History[Candidate]:
    """Let the proposers take turns until none has a promising move that the budget allows.

    Each turn gets an equal part of the work that is left, and spends up to half of it on probes. The last proposer is
    the one that can always reach the goals, so the budget does not stop it while a goal is missed.
    """
    limit = budget.seconds
    if not history.best.figures.meets_goals:
        limit = max(limit, evaluator.work + MIN_TRIALS * evaluator.trial_work)

    def can_try(within: float) -> bool:
        return evaluator.work + evaluator.trial_work <= within and not budget.is_out_of_time

    def turn(proposer: Proposer[Candidate], allowance: float, *, is_last: bool) -> Iterator[None]:
        began, was_late = evaluator.work, False
        while evaluator.work < began + allowance / 2 and can_try(limit) and proposer.probe(history):
            yield
        while can_try(began + allowance) or (is_last and not history.best.figures.meets_goals):
            if not (move := _most_promising(proposer, history, safest=was_late)):
                return
            was_late = budget.is_out_of_time  # past the time limit, only one move may be a gamble
            history.add(move.candidate, evaluator.measure(move.candidate))
            yield

    steps = len(proposers)
    while steps:
        steps = 0
        for index, proposer in enumerate(proposers):
            waiting = len(proposers) - index
            taken = turn(proposer, (limit - evaluator.work) / waiting, is_last=waiting == 1)
            steps += sum(1 for _ in track(taken, proposer.activity))
    return history


def _most_promising(
    proposer: Proposer[Candidate], history: History[Candidate], *, safest: bool
) -> Move[Candidate] | None:
    """Return the untried move that is expected to beat the best trial by most, or the least noisy such move."""
    moves = [move for move in proposer.propose(history) if not history.has_tried(move.candidate)]
    promising = [move for move in moves if beats(move.estimate, history.best.figures)]
    if safest:
        return min(promising, key=lambda move: move.estimate.noise, default=None)
    return min(promising, key=lambda move: cost(move.estimate), default=None)
