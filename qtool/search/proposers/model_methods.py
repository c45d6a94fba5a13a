"""Switching one method on or off for the whole model. A layer's own error can mislead, so only a trial can tell."""

from collections.abc import Iterator
from dataclasses import replace

from qtool.search.loop import History, Move, Proposer
from qtool.search.methods import ALL_ROWS, METHODS
from qtool.search.recipes import Recipe

# What a switch may bring at best: half the noise, and a little time if it drops a method that takes some.
_HOPED_NOISE, _HOPED_TIME = 0.5, 0.98


class ModelMethods(Proposer[Recipe]):
    activity = "choosing methods"

    def propose(self, history: History[Recipe]) -> Iterator[Move[Recipe]]:
        recipe, now = history.best.candidate, history.best.figures
        # The methods that are applied last depend most on the model, and so go first.
        for name in reversed(METHODS):
            # Ranges for all rows cost much time, so only a measured need switches them on.
            if (name != ALL_ROWS or name in recipe.methods) and self._is_due(name, history):
                time = now.time * (_HOPED_TIME if METHODS[name].takes_time and name in recipe.methods else 1)
                hope = replace(now, time=time, noise=now.noise * _HOPED_NOISE)
                yield Move(Recipe(recipe.methods ^ {name}, recipe.settings), hope)

    def _is_due(self, name: str, history: History[Recipe]) -> bool:
        """Return whether to try the switch. Each gets one trial, and some another once the noise has halved."""
        noise_then = [
            min(trial.figures.noise, trial.parent.figures.noise)
            for trial in history.trials
            if trial.parent and name in trial.candidate.methods ^ trial.parent.candidate.methods
        ]
        # The noisiest layers hide both what a method does for the others, and that it takes time for nothing.
        is_on, method = name in history.best.candidate.methods, METHODS[name]
        was_hidden = method.takes_time if is_on else method.usually_helps
        return not noise_then or (was_hidden and history.best.figures.noise < _HOPED_NOISE * min(noise_then))
