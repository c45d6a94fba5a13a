"""How much of each output's noise comes from which group of layers.

A few layers make most of it. So runs of groups are probed together, with all else in float, and only the noisy runs are
split. A probe's noise is taken as it is and not as a share, since shares mean nothing where noise saturates.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from qtool.passes.exactness import before_roundings
from qtool.search.evaluator import RecipeEvaluator
from qtool.search.groups import RUNG_NOISE, LayerGroup
from qtool.search.loop import History, Move, Proposer, Trial
from qtool.search.objective import Figures, beats
from qtool.search.recipes import Recipe, Setting

_PARTS = 4  # of a run that is split

Noise = Callable[[Setting], np.ndarray]  # for each output


class NoiseMap(Proposer[Recipe]):
    """The estimates that proposers share. As a proposer, it probes and offers no move."""

    activity = "finding the noisy layers"

    def __init__(self, evaluator: RecipeEvaluator) -> None:
        self.evaluator = evaluator
        self._groups: list[LayerGroup] | None = None
        self._noise: dict[Setting, np.ndarray] = {}
        self._runs: list[list[Setting]] = []  # settings whose noise is a guess, or known only as a sum
        self._level = 1.0  # the noise beside which a run's matters
        self._before_roundings = before_roundings(evaluator.recipes.candidates.model)

    def groups(self, history: History[Recipe]) -> list[LayerGroup]:
        """Return all groups that round anything. At first, they share the best trial's noise by a guess."""
        if self._groups is None:
            if self.evaluator.renew_units(history.best.candidate):
                history.reconsider(self.evaluator)
            best, recipes = history.best, self.evaluator.recipes
            self._groups, self._level = recipes.groups(best.candidate.methods), min(best.figures.noise, 1.0)
            nodes, runs = recipes.plan(best.candidate).nodes, defaultdict(list)
            for group in self._groups:
                # A group whose weights are only stored in 8 bits is a rung above one that computes in them.
                weight = 1.0 if any(nodes[name].format.own_kernel for name in group.nodes) else RUNG_NOISE
                weight = 1 / RUNG_NOISE if group.narrow_weights else weight
                runs[weight, self.is_brittle(group)].append(Setting(group))
            whole = sum(weight * len(run) for (weight, _), run in runs.items())
            noise = self.evaluator.evaluate(best.candidate).noise
            for (weight, _), run in runs.items():
                self._share(noise * weight * len(run) / whole, run)
            self._runs = list(runs.values())
        return self._groups

    def probe(self, history: History[Recipe]) -> bool:
        """Split the most urgent of the runs whose noise matters, and probe its parts."""
        for trial in self._trials(history):
            self.add_run(self._sources(history, trial.candidate))
        fitted = self.fitted(history)
        noise = [float(np.max(sum(map(fitted, run)))) for run in self._runs]
        if not (worthwhile := [index for index, amount in enumerate(noise) if self.matters(amount)]):
            return False
        run = self._runs.pop(max(worthwhile, key=lambda index: self._urgency(self._runs[index], noise[index])))
        for part in _parts(run):
            self.measure(history, part)
            self._runs += [part] if len(part) > 1 else []
        return True

    def add_run(self, settings: Iterable[Setting]) -> None:
        """Let those of the settings whose noise is only a guess be probed, if it matters."""
        known = {setting for run in self._runs for setting in run} | self._noise.keys()
        if guessed := [setting for setting in settings if setting not in known]:
            self._runs.append(guessed)

    def measure(self, history: History[Recipe], settings: Sequence[Setting]) -> None:
        """Probe these settings together, and let them share the noise."""
        recipe = Recipe(history.best.candidate.methods).with_settings(settings)
        noise = self.evaluator.probe(recipe, {name for setting in settings for name in setting.group.nodes})
        self._share(noise, settings)

    def probed_alone(self, setting: Setting) -> float | None:
        """Return the worst output's noise in a probe of this setting alone, or None if there was no such probe."""
        if setting not in self._noise or any(setting in run for run in self._runs):
            return None
        return float(self._noise[setting].max())

    def matters(self, noise: float) -> bool:
        """Return whether the objective would notice if this much noise were gone."""
        level = min(self._level / self._allowed, 1.0)
        return beats(Figures(1, 1, max(level - noise / self._allowed, 0), 0), Figures(1, 1, level, 0))

    @property
    def _allowed(self) -> float:
        return min(self.evaluator.noise_limit, 1.0)

    def fitted(self, history: History[Recipe]) -> Noise:
        """Return the noise of any setting: from the probes, scaled to agree with each trial in turn."""
        fitted: dict[Setting, np.ndarray] = {}

        def noise(setting: Setting) -> np.ndarray:
            return fitted[setting] if setting in fitted else self._probed_or_guessed(setting)

        for trial in self._trials(history):
            sources, measured = self._sources(history, trial.candidate), self.evaluator.evaluate(trial.candidate).noise
            suspects = [source for source in sources if self.is_brittle(source.group)]
            unexplained = np.maximum(measured - 2 * sum(map(noise, sources)), 0)
            fitted |= {source: noise(source) + unexplained / len(suspects) for source in suspects}
            total = sum(map(noise, sources)) + 1e-30 * len(sources)
            fitted |= {source: (noise(source) + 1e-30) / total * measured for source in sources}
        return noise

    def excess_per_noise(self, history: History[Recipe]) -> np.ndarray:
        """Return how far each output was from its goals for its noise, in the latest trial that had any."""
        trials = self._trials(history) or [history.best]
        noise, distance = self.evaluator.evaluate(trials[-1].candidate)
        return distance.excess / np.maximum(noise, 1e-30)

    def move_to(self, history: History[Recipe], recipe: Recipe) -> Move[Recipe]:
        """Return the move to a recipe, with its price and the noise that the map expects."""
        per_noise = self.excess_per_noise(history)
        noise = sum(map(self.fitted(history), self._sources(history, recipe)), np.zeros_like(per_noise))
        return Move(recipe, self.evaluator.recipes.figures(recipe, noise.max(), (noise * per_noise).max()))

    def _share(self, noise: np.ndarray, settings: Sequence[Setting]) -> None:
        masses = _masses(settings)
        self._noise |= {setting: noise * mass / sum(masses) for setting, mass in zip(settings, masses, strict=True)}

    def _urgency(self, run: list[Setting], noise: float) -> tuple[bool, float, float]:
        """Brittle runs come last. Of runs that each miss the goals alone, the dearest to send to float comes first."""
        tops = [setting.group.ladder[-1] for setting in run]
        price = sum(top.time + self.evaluator.recipes.size_weight * top.size for top in tops)
        noise /= self._allowed
        return not (noise > 1 and self.is_brittle(run[0].group)), min(noise, 1.0), price

    def is_brittle(self, group: LayerGroup) -> bool:
        """Noise before a rounding does nothing on one feed and ruins the next, so probes tell little about it."""
        return not self._before_roundings.isdisjoint(group.layers or group.nodes)

    def _probed_or_guessed(self, setting: Setting) -> np.ndarray:
        if setting in self._noise:
            return self._noise[setting]
        lowest = self._noise.get(replace(setting, rung=0), self._noise[Setting(setting.group)])
        return lowest * setting.group.ladder[setting.rung].noise

    def _sources(self, history: History[Recipe], recipe: Recipe) -> list[Setting]:
        return self.evaluator.recipes.noisy_settings(recipe, self.groups(history))

    def _trials(self, history: History[Recipe]) -> list[Trial[Recipe]]:
        """Return the trials that round anything, and have the best one's methods."""
        alike = (trial for trial in history.trials if trial.candidate.methods == history.best.candidate.methods)
        return [trial for trial in alike if self._sources(history, trial.candidate)]


def _masses(settings: Sequence[Setting]) -> list[int]:
    """Below 8 bits, the weights make the noise, each about as much as any other. Otherwise size says little."""
    sizes = [setting.group.narrow_weights for setting in settings]
    return sizes if all(sizes) else [1] * len(settings)


def _parts(run: list[Setting]) -> list[list[Setting]]:
    """Split a run into parts of about equal mass. One that has half a part's mass by itself stands alone."""
    masses = _masses(run)
    each, parts, filled = math.ceil(sum(masses) / _PARTS), list[list[Setting]](), math.inf
    for setting, mass in zip(run, masses, strict=True):
        is_large = mass > 1 and 2 * mass > each
        if filled >= each or is_large:
            parts, filled = [*parts, []], 0
        parts[-1].append(setting)
        filled += each if is_large else mass
    return parts
