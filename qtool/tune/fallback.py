"""Moving to float the layers that buy the most fidelity for their time."""

from __future__ import annotations

import itertools
import math

from qtool.config.schema import Choices
from qtool.numerics.fidelity import decibels, noise_ratio
from qtool.progress import track
from qtool.rules.plan import Form, Step
from qtool.tune.blame import Blame, weigh
from qtool.tune.speed import Speed
from qtool.tune.trials import Trials, Unit

# Past the floor, fidelity is nearly free at this many dB for 1% of the time, up to this share of the time in all.
_FREE_DB_PER_PERCENT, _FREE_TIME = 0.5, 0.03
# Close to the floor it is worth more.
_MARGIN_DB_PER_PERCENT, _MARGIN_TIME = 0.15, 0.06
_NOTICEABLE_DB = 0.25
_AMPLE, _HALVINGS = 1.25, 3


class Fallback:
    def __init__(self, trials: Trials, speed: Speed, choices: Choices, blame: Blame) -> None:
        self._trials, self._speed, self._choices, self._blame = trials, speed, choices, blame
        self._moved: dict[Unit, str] = {}  # with the reason
        self._spent: dict[str, float] = {}  # time, by reason
        self._limit = math.inf  # the noise at the floor
        self._weights = sum(map(_size, trials.bench.plan(choices).steps.values())) or 1

    @property
    def choices(self) -> Choices:
        return self._speed.settle(self._choices, self._floats)

    @property
    def _floats(self) -> dict[str, str]:
        return {name: why for unit, why in self._moved.items() for name in unit.nodes if name not in self._speed.pinned}

    def start_from(self, choices: Choices, blame: Blame) -> None:
        """Go on with other methods and a fresh blame. What has moved stays in float."""
        self._choices, self._blame = choices, blame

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

    def _covering(self, excess: dict[str, float], at_least: int) -> list[Unit]:
        """The best buys that together make the excess noise, less those that the later ones make idle."""
        urgency = {output: times for output, times in excess.items() if times > 1}
        ranked = [unit for unit, _ in self._ranked(urgency)] if urgency else []
        totals = self._totals()
        short = {output: totals[output] * (1 - 1 / times) for output, times in urgency.items()}
        chosen: list[Unit] = []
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

    def _buy(self, db_per_percent: float, time_share: float, why: str, enough_db: float = math.inf) -> None:
        before, earlier = self._trials.measure(self.choices), dict(self._moved)
        time = self._speed.regions.time(self._speed.switches(self._floats))
        ranked = self._ranked(before.urgency)
        left, spent, moved = weigh(self._totals(), before.urgency), self._spent.get(why, 0.0), []
        for unit, lost in ranked:
            share = weigh(self._blame[unit], before.urgency)
            gain = decibels(max(1 - share / left, 1e-3)) if left > 0 else 0.0
            worthwhile = gain >= max(_NOTICEABLE_DB, db_per_percent * 100 * lost / time)
            if worthwhile and enough_db > 0 and spent + lost <= time_share * time:
                moved.append(unit)
                left, spent, enough_db = left - share, spent + lost, enough_db - gain
        if moved:
            self._move(moved, before.urgency, why)
            after = self._trials.measure(self.choices)
            floor_at_risk = max(after.least.values()) > max(*before.least.values(), self._limit)
            if after.gain_over(before) < _NOTICEABLE_DB or floor_at_risk:
                self._moved = earlier
            else:
                self._spent[why] = spent

    def _in_8_bits(self) -> list[Unit]:
        steps = self._trials.bench.plan(self.choices).steps
        left = (unit for unit in self._blame if unit not in self._moved)
        return [unit for unit in left if any(steps[name].form != Form.FLOAT for name in unit.nodes)]

    def _totals(self) -> dict[str, float]:
        units = self._in_8_bits()
        return {output: sum(self._blame[unit][output] for unit in units) for output in self._trials.judge.names}

    def _ranked(self, urgency: dict[str, float]) -> list[tuple[Unit, float]]:
        """The units that can still move, with the time that each would lose: the best buy first."""
        regions, on = self._speed.regions, self._speed.switches(self._floats)
        steps = self._trials.bench.plan(self.choices).steps
        time, lost = regions.time(on), {}
        for unit in (
            unit for unit in self._in_8_bits() if not self._speed.pinned.intersection(unit.layers or unit.nodes)
        ):
            # What is in 8 bits only for its size loses no time; a file that grows by a tenth counts as a tenth slower.
            room = sum(_size(steps[name]) for name in unit.layers if steps[name].form in (Form.TABLE, Form.STORED))
            lost[unit] = max(regions.time_lost(on, unit.nodes), time * (1e-4 + 3 * room / self._weights))
        return sorted(lost.items(), key=lambda item: -(weigh(self._blame[item[0]], urgency) + 1e-6) / item[1])

    def _move(self, units: list[Unit], urgency: dict[str, float], why: str) -> None:
        for unit in units:
            share = weigh(self._blame[unit], urgency)
            self._moved[unit] = (
                f"{why}: in int8 it made about {100 * share:.0f}% of the noise" if share >= 0.01 else why
            )


def _size(step: Step) -> int:
    return step.layer.size if step.layer else 0
