"""Giving another method to one of the few noisiest groups of layers, so that it need not go to float."""

from collections.abc import Iterator

from qtool.config.schema import Choice
from qtool.numerics.fidelity import noise_ratio
from qtool.search.groups import LayerGroup
from qtool.search.loop import History, Move, Proposer
from qtool.search.methods import ROWS, SMOOTHED_ROWS
from qtool.search.noise import NoiseMap
from qtool.search.recipes import Recipe, Setting

# A group with this share of the noise is worth the probes.
NOISY_GROUP = 0.15
# The best of several probes looks better than it is, so it must gain 1.5 dB.
CLEAR_GAIN = noise_ratio(1.5)


class LayerMethods(Proposer[Recipe]):
    activity = "finding the noisy layers"

    def __init__(self, noise: NoiseMap) -> None:
        self._noise, self._recipes = noise, noise.evaluator.recipes
        self._options: dict[LayerGroup, list[Setting]] = {}

    def probe(self, history: History[Recipe]) -> bool:
        for group in self._noisy_groups(history):
            if group not in self._options:
                self._options[group] = [Setting(group, method) for method in self._other_methods(history, group)]
                for option in self._options[group]:
                    self._noise.measure(history, [option])
                return True
        return self._noise.probe(history)

    def propose(self, history: History[Recipe]) -> Iterator[Move[Recipe]]:
        tried = {setting for trial in history.trials for setting in trial.candidate.settings}
        for group, options in self._options.items():
            plain = Setting(group)
            noise = {setting: self._noise.probed_alone(setting) or 0.0 for setting in (plain, *options)}
            best = min(noise, key=noise.__getitem__)
            if noise[best] < CLEAR_GAIN * noise[plain] and best not in tried:
                yield self._noise.move_to(history, history.best.candidate.with_settings([best]))

    def _noisy_groups(self, history: History[Recipe]) -> list[LayerGroup]:
        """Return the groups that are known to make much of the noise, the noisiest first."""
        groups, fitted = self._noise.groups(history), self._noise.fitted(history)
        noise = {group: float(fitted(Setting(group)).max()) for group in groups}
        least = NOISY_GROUP * sum(noise.values())
        noisy = [group for group in groups if noise[group] >= least and self._noise.matters(noise[group])]
        known = [g for g in noisy if self._noise.probed_alone(Setting(g)) and not self._noise.is_brittle(g)]
        return sorted(known, key=lambda group: -noise[group])

    def _other_methods(self, history: History[Recipe], group: LayerGroup) -> Iterator[Choice]:
        subject, recipe = self._recipes.subject, Recipe(history.best.candidate.methods)
        now = self._recipes.choices(recipe).of(group.nodes[0])
        options = [
            Choice(ranges="static" if now.ranges == "dynamic" else "dynamic"),
            Choice(method="cautious" if now.method == "minmax" else "minmax"),
            Choice(equalize=not now.equalize),
            Choice(per_row=False) if now.per_row else ROWS,
            SMOOTHED_ROWS,
            Choice(rotation=False) if now.rotation else Choice(rotation=True, ranges="dynamic"),
            *(Choice(smoothing=strength) for strength in (0, 0.5, 0.8) if strength != now.smoothing),
        ]
        has_rows = all(subject.candidates.info[name].has_row_ranges for name in group.layers)
        for option in options if group.layers else ():
            if (has_rows or not (option.per_row or option.rotation)) and all(
                subject.allows(name, option) for name in group.layers
            ):
                yield option
