"""Moving to float the layers that buy the most fidelity for their time."""

from __future__ import annotations

import itertools
import math

from qtool.config.schema import Choices
from qtool.formats.format import NodePlan
from qtool.numerics.fidelity import decibels, noise_ratio
from qtool.progress import track
from qtool.search.sensitivity import Sensitivity, weigh
from qtool.search.speed import SpeedModel
from qtool.search.trials import LayerGroup, Trials

# Past the floor, fidelity is nearly free at this many dB for 1% of the time, up to this share of the time in all.
_FREE_DB_PER_PERCENT, _FREE_TIME = 0.5, 0.03
# Close to the floor it is worth more.
_MARGIN_DB_PER_PERCENT, _MARGIN_TIME = 0.15, 0.06
_NOTICEABLE_DB = 0.25
_AMPLE, _HALVINGS = 1.25, 3


class Fallback:
    def __init__(self, trials: Trials, speed: SpeedModel, choices: Choices, sensitivity: Sensitivity) -> None:
        self._trials, self._speed, self._choices, self._sensitivity = trials, speed, choices, sensitivity
        self._moved: dict[LayerGroup, str] = {}  # with the reason
        self._spent: dict[str, float] = {}  # time, by reason
        self._limit = math.inf  # the noise at the floor
        self._weights = sum(map(_size, trials.candidates.plan(choices).nodes.values())) or 1

    @property
    def choices(self) -> Choices:
        return self._speed.settle(self._choices, self._floats)

    @property
    def _floats(self) -> dict[str, str]:
        return {name: why for unit, why in self._moved.items() for name in unit.nodes if name not in self._speed.pinned}

    def start_from(self, choices: Choices, sensitivity: Sensitivity) -> None:
        """Go on with other methods and a fresh blame. What has moved stays in float."""
        self._choices, self._sensitivity = choices, sensitivity

    def reach(self, floor: float) -> None:
        """Go on until the floor holds, or nothing is left to move."""
        limit = self._limit = noise_ratio(floor)
        for attempt in track(itertools.count(), "reaching the floor"):
            excess = {output: ratio / limit for output, ratio in self._trials.measure(self.choices).least.items()}
            # The estimate can be off, so each attempt takes more than the last at least.
            if not (moved := self._covering(excess, at_least=int(1.6 ** max(attempt - 1, 0)))):
                break
            self._move(moved, excess, f"kept in float to reach the floor of {floor:g} dB")
        self._give_back(limit)

    def buy_margin(self, floor: float) -> None:
        """Make it likely that the floor holds on other data too, if that is cheap."""
        if (times := max(self._trials.measure(self.choices).upper.values()) / noise_ratio(floor)) > 1:
            why = f"kept in float for a margin above the floor of {floor:g} dB"
            self._buy(_MARGIN_DB_PER_PERCENT, _MARGIN_TIME, why, enough_db=-decibels(times))

    def take_what_is_free(self) -> None:
        self._buy(_FREE_DB_PER_PERCENT, _FREE_TIME, "kept in float, which costs almost no time")

    def _give_back(self, limit: float) -> None:
        """The first units to move may have done more than was thought. Find how few are enough, by halving."""
        if max(self._trials.measure(self.choices).upper.values()) * _AMPLE > limit:
            return
        moved, failing, enough = list(self._moved.items()), 0, len(self._moved)
        for _ in range(_HALVINGS):
            if enough - failing > 1:
                self._moved = dict(moved[: (middle := (failing + enough) // 2)])
                holds = max(self._trials.measure(self.choices).upper.values()) <= limit
                failing, enough = (failing, middle) if holds else (middle, enough)
        self._moved = dict(moved[:enough])

    def _covering(self, excess: dict[str, float], at_least: int) -> list[LayerGroup]:
        """The best buys that together make the excess noise, less those that the later ones make idle."""
        priority = {output: times for output, times in excess.items() if times > 1}
        ranked = [unit for unit, _ in self._ranked(priority)] if priority else []
        totals = self._totals()
        short = {output: totals[output] * (1 - 1 / times) for output, times in priority.items()}
        chosen: list[LayerGroup] = []
        for unit in ranked:
            if len(chosen) < at_least or max(short.values()) > 0:
                chosen.append(unit)
                short = {output: share - self._sensitivity[unit][output] for output, share in short.items()}
        for unit in chosen[-2::-1]:
            without = {output: share + self._sensitivity[unit][output] for output, share in short.items()}
            if len(chosen) > at_least and max(without.values()) <= 0:
                chosen.remove(unit)
                short = without
        return chosen

    def _buy(self, db_per_percent: float, time_share: float, why: str, enough_db: float = math.inf) -> None:
        before, earlier = self._trials.measure(self.choices), dict(self._moved)
        time = self._speed.regions.time(self._speed.switches(self._floats))
        ranked = self._ranked(before.priority)
        left, spent, moved = weigh(self._totals(), before.priority), self._spent.get(why, 0.0), []
        for unit, lost in ranked:
            share = weigh(self._sensitivity[unit], before.priority)
            gain = decibels(max(1 - share / left, 1e-3)) if left > 0 else 0.0
            worthwhile = gain >= max(_NOTICEABLE_DB, db_per_percent * 100 * lost / time)
            if worthwhile and enough_db > 0 and spent + lost <= time_share * time:
                moved.append(unit)
                left, spent, enough_db = left - share, spent + lost, enough_db - gain
        if moved:
            self._move(moved, before.priority, why)
            after = self._trials.measure(self.choices)
            floor_at_risk = max(after.least.values()) > max(*before.least.values(), self._limit)
            if after.gain_over(before) < _NOTICEABLE_DB or floor_at_risk:
                self._moved = earlier
            else:
                self._spent[why] = spent

    def _in_8_bits(self) -> list[LayerGroup]:
        nodes = self._trials.candidates.plan(self.choices).nodes
        left = (unit for unit in self._sensitivity if unit not in self._moved)
        return [unit for unit in left if any(nodes[name].format.rounds for name in unit.nodes)]

    def _totals(self) -> dict[str, float]:
        units = self._in_8_bits()
        return {
            output: sum(self._sensitivity[unit][output] for unit in units) for output in self._trials.evaluator.names
        }

    def _ranked(self, priority: dict[str, float]) -> list[tuple[LayerGroup, float]]:
        """The units that can still move, with the time that each would lose: the best buy first."""
        regions, on = self._speed.regions, self._speed.switches(self._floats)
        nodes = self._trials.candidates.plan(self.choices).nodes
        time, lost = regions.time(on), {}
        for unit in (
            unit for unit in self._in_8_bits() if not self._speed.pinned.intersection(unit.layers or unit.nodes)
        ):
            # What is in 8 bits only for its size loses no time; a tenth of the weights counts as 30% of it.
            room = sum(_size(nodes[name]) for name in unit.layers if nodes[name].saves_only_space)
            lost[unit] = max(regions.time_lost(on, unit.nodes), time * (1e-4 + 3 * room / self._weights))
        return sorted(lost.items(), key=lambda item: -(weigh(self._sensitivity[item[0]], priority) + 1e-6) / item[1])

    def _move(self, units: list[LayerGroup], priority: dict[str, float], why: str) -> None:
        for unit in units:
            share = weigh(self._sensitivity[unit], priority)
            self._moved[unit] = (
                f"{why}: in int8 it made about {100 * share:.0f}% of the noise" if share >= 0.01 else why
            )


def _size(planned: NodePlan) -> int:
    return planned.layer.size if planned.layer else 0
