"""One model's frontier of price against noise, searched only as far as an outside judge needs it."""

import onnx_ir as ir

from qtool.config.schema import Config
from qtool.search.allocation import Point
from qtool.search.budget import Budget, Deadline
from qtool.search.loop import MIN_TRIALS, resume, search
from qtool.search.noise import NoiseMap
from qtool.search.proposers import proposers_for
from qtool.search.proposers.bits import Bits
from qtool.search.recipes import Recipe
from qtool.search.run import SearchResult, as_written, judged
from qtool.search.setup import SearchSetup

_NO_NOISE = 1e-9


class ModelFrontier:
    """Without goals of its own, a model's noise counts in multiples of that of its first candidate."""

    def __init__(self, setup: SearchSetup, config: Config, deadline: Deadline) -> None:
        self._deadline = deadline
        self._setup, self._config, evaluator = setup, config, setup.evaluator
        self.unit = 1.0 if evaluator.judge.scorecard.goals else evaluator.count_noise_from(setup.start)
        self._noise = NoiseMap(evaluator)
        self._proposers = proposers_for(config, self._noise, setup.budget) if setup.searches else []
        self._history = search(setup.start, self._proposers, evaluator, setup.budget)
        self.first = Point(self._history.best.figures, self._history.best.candidate)
        evaluator.end_probing()

    def points(self) -> list[Point]:
        """Return the trials that meet the model's own goals, and the estimates for candidates not yet tried."""
        trials = [Point(trial.figures, trial.candidate) for trial in self._history.trials if trial.figures.meets_goals]
        estimates = Bits(self._noise).estimates(self._history) if self._proposers else []
        return [*(trials or [self.first]), *(Point(figures) for figures in estimates if figures.meets_goals)]

    def reach(self, noise: float) -> None:
        """Search for the cheapest candidate with at most this much noise."""
        evaluator, budget = self._setup.evaluator, self._setup.budget
        evaluator.noise_limit = max(noise, _NO_NOISE)
        self._history.reconsider(evaluator)
        allowance = max(budget.seconds, MIN_TRIALS * evaluator.trial_work)
        resume(self._history, self._proposers, evaluator, Budget(evaluator.work + allowance, self._deadline))
        evaluator.noise_limit = float("inf")
        self._history.reconsider(evaluator)
        evaluator.end_probing()

    def build(self, recipe: Recipe) -> ir.Model:
        return as_written(recipe, self._setup, self._config)[0]

    def result(self, recipe: Recipe) -> SearchResult:
        return judged(recipe, self._history, self._setup, self._config)
