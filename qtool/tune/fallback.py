"""Moving to float the layers that buy the most fidelity for their time."""

from __future__ import annotations

import itertools
import math

from qtool.config.schema import Choices
from qtool.numerics.fidelity import noise_ratio
from qtool.progress import track
from qtool.rules.plan import Form, Step
from qtool.tune.blame import Blame, weigh
from qtool.tune.speed import Speed
from qtool.tune.trials import Trials, Unit

# Past the floor, fidelity is nearly free at this many dB for 1% of the time, up to this share of the time in all.
_FREE_DB_PER_PERCENT, _FREE_TIME = 0.5, 0.03
_NOTICEABLE_DB = 0.3


class Fallback:
    def __init__(self, trials: Trials, speed: Speed, choices: Choices, blame: Blame) -> None:
        self._trials, self._speed, self._choices = trials, speed, choices
        self._blame = {unit: shares for unit, shares in blame.items() if speed.pinned.isdisjoint(unit.layers)}
        self._kept = [shares for unit, shares in blame.items() if unit not in self._blame]
        self._floats: dict[str, str] = {}
        self._weights = sum(map(_size, trials.bench.plan(choices).steps.values())) or 1

    @property
    def choices(self) -> Choices:
        return self._speed.settle(self._choices, self._floats)

    def reach(self, floor: float) -> None:
        """Go on until the floor holds with a margin for other data, or nothing is left to move."""
        for attempt in track(itertools.count(), "reaching the floor"):
            score = self._trials.measure(self.choices)
            excess = {output: ratio / noise_ratio(floor) for output, ratio in score.upper.items()}
            urgency = {output: score.upper[output] for output, times in excess.items() if times > 1}
            if not urgency or not (ranked := self._ranked(urgency)):
                return
            totals = self._totals()
            needed = {output: totals[output] * (1 - 1 / excess[output]) for output in urgency}
            # The estimate can be off, so each attempt takes more than the last at least.
            moved = self._covering([unit for unit, _ in ranked], needed, at_least=int(1.6 ** max(attempt - 1, 0)))
            self._move(moved, urgency, f"kept in float to reach the floor of {floor:g} dB")

    def _covering(self, ranked: list[Unit], needed: dict[str, float], at_least: int) -> list[Unit]:
        """The first units that together make the needed share of noise, less those that the later ones make idle."""
        chosen: list[Unit] = []
        short = dict(needed)
        for unit in ranked:
            if len(chosen) < at_least or max(short.values()) > 0:
                chosen.append(unit)
                short = {output: share - self._blame[unit][output] for output, share in short.items()}
        for unit in chosen[-2::-1]:
            without = {output: share + self._blame[unit][output] for output, share in short.items()}
            if len(chosen) > at_least and max(without.values()) <= 0:
                chosen.remove(unit)
                short = without
        return chosen

    def take_what_is_free(self) -> None:
        before, floats, blame = self._trials.measure(self.choices), dict(self._floats), dict(self._blame)
        time = self._speed.regions.time(self._speed.switches(self._floats))
        left, spent, moved = weigh(self._totals(), before.urgency), 0.0, []
        for unit, lost in self._ranked(before.urgency):
            share = weigh(self._blame[unit], before.urgency)
            gain = -10 * math.log10(max(1 - share / left, 1e-3)) if left > 0 else 0.0
            worthwhile = gain >= max(_NOTICEABLE_DB, _FREE_DB_PER_PERCENT * 100 * lost / time)
            if worthwhile and spent + lost <= _FREE_TIME * time:
                moved.append(unit)
                left, spent = left - share, spent + lost
        if moved:
            self._move(moved, before.urgency, "kept in float, which costs almost no time")
            after = self._trials.measure(self.choices)
            if after.gain_over(before) < _NOTICEABLE_DB or max(after.upper.values()) > max(before.upper.values()):
                self._floats, self._blame = floats, blame

    def _totals(self) -> dict[str, float]:
        remaining = [*self._blame.values(), *self._kept]
        return {output: sum(shares[output] for shares in remaining) for output in self._trials.judge.names}

    def _ranked(self, urgency: dict[str, float]) -> list[tuple[Unit, float]]:
        """The units still in int8 with the time that each would lose, the best buy first."""
        regions, on = self._speed.regions, self._speed.switches(self._floats)
        steps = self._trials.bench.plan(self.choices).steps
        self._blame = {
            u: shares for u, shares in self._blame.items() if any(steps[n].form != Form.FLOAT for n in u.nodes)
        }
        time, lost = regions.time(on), {}
        for unit in self._blame:
            # What is in 8 bits only for its size loses no time; a file that grows by a tenth counts as a tenth slower.
            room = sum(_size(steps[name]) for name in unit.layers if steps[name].form in (Form.TABLE, Form.STORED))
            lost[unit] = max(regions.time_lost(on, unit.nodes), time * (1e-4 + 3 * room / self._weights))
        return sorted(lost.items(), key=lambda item: -(weigh(self._blame[item[0]], urgency) + 1e-6) / item[1])

    def _move(self, units: list[Unit], urgency: dict[str, float], why: str) -> None:
        for unit in units:
            share = weigh(self._blame.pop(unit), urgency)
            reason = f"{why}: in int8 it made about {100 * share:.0f}% of the noise" if share >= 0.01 else why
            self._floats |= {name: reason for name in unit.nodes if name not in self._speed.pinned}


def _size(step: Step) -> int:
    return step.layer.size if step.layer else 0
