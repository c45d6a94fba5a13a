"""Giving groups of layers more bits or fewer: 4 or 8 bits, float with its weights stored in 8 bits, or all float."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qtool.config.schema import FLOAT, Choice
from qtool.plan.node_info import weight_count
from qtool.search.judge import MARGIN
from qtool.search.knapsack import Knapsack
from qtool.search.loop import History, Move, Proposer
from qtool.search.noise import NoiseMap
from qtool.search.objective import Figures
from qtool.search.recipes import Recipe, Setting

_NEXT_STEPS = 3
_LEAST_CAUTION = 1.03


class Bits(Proposer[Recipe]):
    """Each move sets the rungs of all groups anew, so it also takes back what earlier moves did too much of."""

    activity = "choosing each layer's bits"

    def __init__(self, noise: NoiseMap) -> None:
        self._noise, self._recipes = noise, noise.evaluator.recipes

    def probe(self, history: History[Recipe]) -> bool:
        if not any(len(group.ladder) > 1 for group in self._noise.groups(history)):
            return False
        # A group may climb past a rung only because that rung's noise was guessed too high.
        lowest, knapsack = self._knapsack(history)
        climbs = zip(lowest, knapsack.solve().tolist(), strict=True)
        self._noise.add_run(replace(setting, rung=rung - 1) for setting, rung in climbs if rung > 1)
        return self._noise.probe(history)

    def propose(self, history: History[Recipe]) -> Iterator[Move[Recipe]]:
        if not self._noise.groups(history):
            return
        lowest, knapsack = self._knapsack(history)
        # Prices do not quite add up: a group that goes to float may take its neighbours along, at little cost. So the
        # solution's next steps are offered too, and so is the top of every ladder, in case the estimates are far off.
        solved = knapsack.solve()
        for rungs in (solved, *knapsack.next_steps(solved, _NEXT_STEPS), knapsack.tops):
            settings = self._explained(history, lowest, rungs, knapsack)
            yield self._noise.move_to(history, history.best.candidate.with_settings(settings))

    def estimates(self, history: History[Recipe]) -> list[Figures]:
        """Return the figures that are expected on the way from the lowest rungs to the highest."""
        return self._knapsack(history)[1].path() if self._noise.groups(history) else []

    def _knapsack(self, history: History[Recipe]) -> tuple[list[Setting], Knapsack]:
        """Return each group's setting on its lowest rung, and the problem of choosing the rungs."""
        best, fitted = history.best.candidate, self._noise.fitted(history)
        lowest = [Setting(now.group, now.method) for now in best.settings_of(self._noise.groups(history))]
        per_noise = self._noise.excess_per_noise(history) * self._caution(history)
        misses = (sum(map(fitted, lowest)) * per_noise).max() > 1
        # Training meant some layers to run in int8, so only a goal can move them.
        heights = [1 if self._is_trained(setting) and not misses else len(setting.group.ladder) for setting in lowest]
        noise = [[fitted(replace(low, rung=n)) for n in range(top)] for low, top in zip(lowest, heights, strict=True)]
        prices = [[(rung.time, rung.size) for rung in setting.group.ladder] for setting in lowest]
        start = self._recipes.price(best.with_settings(lowest))
        ladders = enumerate(setting.group.ladder for setting in lowest)
        last_resorts = {(at, n) for at, ladder in ladders for n, rung in enumerate(ladder) if rung.last_resort}
        return lowest, Knapsack(start, prices, noise, per_noise, self._recipes.size_weight, last_resorts)

    def _caution(self, history: History[Recipe]) -> float:
        """Return how much more than the goals to aim for. It grows with each move that fell short, and with how far."""
        trials = history.trials[history.earlier :]
        misses = sum(any(setting.rung for setting in trial.candidate.settings) for trial in trials)
        step = float(np.clip(min(trial.figures.excess for trial in trials or history.trials), _LEAST_CAUTION, MARGIN))
        return 1.0 if history.best.figures.meets_goals else step ** (2 ** min(misses, 10) - 1)

    def _is_trained(self, setting: Setting) -> bool:
        layers = (self._recipes.candidates.info[name].layer for name in setting.group.layers)
        return any(layer and layer.trained for layer in layers)

    def _share_of_weights(self, setting: Setting) -> float:
        info = self._recipes.candidates.info
        return weight_count({name: info[name] for name in setting.group.layers}) / weight_count(info)

    def _explained(
        self, history: History[Recipe], lowest: list[Setting], rungs: np.ndarray, knapsack: Knapsack
    ) -> Iterator[Setting]:
        """Yield the settings on these rungs, each with the reason that reports give for it."""
        goal = self._noise.evaluator.purpose(history.trials[0].candidate)
        shares, needed = knapsack.shares(), knapsack.needed(rungs)
        for index, setting in enumerate(lowest):
            rung, percent = setting.group.ladder[rungs[index]], 100 * float(shares[index])
            why = Choice()
            if rung.choice.path or rung.choice.format:
                purpose = goal if goal and needed[index] else "as that saves enough noise to be worth its time"
                reason = f"{'kept in float' if rung.choice.path == FLOAT else 'given more bits'} {purpose}"
                reason += f": it made about {percent:.0f}% of the noise" if percent >= 1 else ""
                cost = 100 * (rung.time / knapsack.time if rung.choice.path else self._share_of_weights(setting))
                why = Choice(reason=reason, noise_percent=round(percent, 1), cost_percent=round(cost, 1))
            yield replace(setting, rung=int(rungs[index]), why=why)
