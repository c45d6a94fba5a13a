"""Moving layers down their ladder of formats, those first that buy the most fidelity for their time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from qtool.config.schema import Choice, Choices
from qtool.formats.format import NodePlan
from qtool.numerics.fidelity import decibels
from qtool.progress import track
from qtool.search.groups import LayerGroup, noisy_groups
from qtool.search.sensitivity import Sensitivity, share_of, total_of
from qtool.search.settings import FREE_FIDELITY, MARGIN, NOISE_DB, SAFER_FIDELITY, TIME_PER_SIZE
from qtool.search.speed import SpeedModel
from qtool.search.trials import Trials

_NO_TIME = 1e-4  # the share of the time that a move costs at least, so that the noisiest of the free ones go first


class _Move(NamedTuple):
    group: LayerGroup
    rung: Choice | None  # None for float
    why: Choice


class Ladder:
    """`base` has the methods, and may change. The moves are laid over it."""

    def __init__(self, trials: Trials, speed: SpeedModel, base: Choices) -> None:
        self._trials, self._speed, self.base = trials, speed, base
        self.sensitivity: Sensitivity = {}  # of the groups that have not moved since they were probed
        self._moves: list[_Move] = []
        self._time_for_extras = 0.0
        self._settled: tuple[Choices, list[_Move], Choices] | None = None
        layers = (known.layer for known in trials.candidates.info.values())
        self._weights = sum(layer.size for layer in layers if layer) or 1

    @property
    def choices(self) -> Choices:
        if self._settled is None or self._settled[0] is not self.base or self._settled[1] != self._moves:
            moved = ((name, move) for move in self._moves if move.rung for name in move.group.layers)
            base = self.base.with_nodes({name: move.why.over(move.rung or Choice()) for name, move in moved})
            self._settled = self.base, list(self._moves), self._speed.settle(base, self._floats)
        return self._settled[2]

    @property
    def groups(self) -> list[LayerGroup]:
        return noisy_groups(self._trials.candidates.info, self._trials.candidates.plan(self.choices))

    @property
    def _floats(self) -> dict[str, Choice]:
        moved = ((name, move.why) for move in self._moves if not move.rung for name in move.group.nodes)
        return {name: why for name, why in moved if name not in self._speed.pinned}

    def reach_goals(self) -> None:
        """Go on until the goals hold, or no probed group is left to move."""
        trials, start = self._trials, len(self._moves)
        for attempt in track(itertools.count(), "reaching the goals"):
            now = trials.measure(self.choices)
            # The estimate can be off, so each attempt takes more than the last; without budget, many more.
            at_least = int((1.6 if trials.budget.left else 3) ** max(attempt - 1, 0))
            if trials.budget.is_out_of_time and attempt:
                at_least = len(self.sensitivity)
            if not (groups := self._covering(now.least, at_least)):
                break
            goal = trials.evaluator.worst_goal(now)
            self._move(groups, now.least, f"to reach {goal.wording if goal else 'the goals'}")
        self._give_back(start)

    def buy_fidelity(self, *, has_goals: bool) -> None:
        """Take what is nearly free, and a margin for other data if that is cheap."""
        before, earlier = self._trials.measure(self.choices), (list(self._moves), dict(self.sensitivity))
        lacking = -decibels(before.likely_excess) if has_goals else 0.0
        totals, left, spent = self._totals(), 1.0, self._time_for_extras
        bought: dict[str, list[LayerGroup]] = {"for a margin on other data": [], "as that costs almost no time": []}
        for group, cost in self._ranked(before.priority).items():
            if any((layer := self._trials.candidates.info[name].layer) and layer.trained for name in group.layers):
                continue  # training meant it to run in int8, so only a goal can move it
            share = share_of(self.sensitivity[group], totals, before.priority)
            gain = decibels(max(1 - share / left, 1e-3)) if left > 0 else 0.0
            price, most = SAFER_FIDELITY if lacking > 0 else FREE_FIDELITY
            if gain >= max(NOISE_DB, price * 100 * cost) and spent + cost <= most:
                list(bought.values())[lacking <= 0].append(group)
                left, spent, lacking = left - share, spent + cost, lacking - gain
        if not any(bought.values()):
            return
        for why, groups in bought.items():
            self._move(groups, before.priority, why)
        after = self._trials.measure(self.choices)
        if after.gain_over(before) < NOISE_DB or (has_goals and after.excess > max(before.excess, 1)):
            self._moves, self.sensitivity = earlier
        else:
            self._time_for_extras = spent

    def _give_back(self, start: int) -> None:
        """The first moves may have done more than was thought. Find how few are enough, by halving."""
        trials, moves = self._trials, self._moves
        failing, enough = start, len(moves)
        while enough - failing > 1 and trials.budget.left > 2 * trials.measuring_seconds:
            self._moves = moves[:enough]
            if trials.measure(self.choices).likely_excess * MARGIN**2 > 1:
                break
            self._moves = moves[: (middle := (failing + enough) // 2)]
            holds = trials.measure(self.choices).likely_excess <= 1
            failing, enough = (failing, middle) if holds else (middle, enough)
        self._moves = moves[:enough]

    def _covering(self, excess: Mapping[str, float], at_least: int) -> list[LayerGroup]:
        """The best buys that together make the excess noise, less those that the later ones make idle."""
        priority = {output: times for output, times in excess.items() if times > 1}
        ranked, totals = self._ranked(priority) if priority else {}, self._totals()
        short = {output: totals[output] * (1 - 1 / times) for output, times in priority.items() if ranked}
        chosen: list[LayerGroup] = []
        for group in ranked:
            if len(chosen) < at_least or max(short.values()) > 0:
                chosen.append(group)
                short = {output: loss - self.sensitivity[group][output] for output, loss in short.items()}
        for group in chosen[-2::-1]:
            without = {output: loss + self.sensitivity[group][output] for output, loss in short.items()}
            if len(chosen) > at_least and max(without.values()) <= 0:
                chosen.remove(group)
                short = without
        return chosen

    def _still_rounding(self) -> list[LayerGroup]:
        nodes = self._trials.candidates.plan(self.choices).nodes
        return [group for group in self.sensitivity if any(nodes[name].format.rounds for name in group.nodes)]

    def _totals(self) -> dict[str, float]:
        return total_of([self.sensitivity[group] for group in self._still_rounding()])

    def _ranked(self, priority: Mapping[str, float]) -> dict[LayerGroup, float]:
        """The groups that can still move, with the share of the time that each would cost: the best buy first."""
        nodes, totals, costs = self._trials.candidates.plan(self.choices).nodes, self._totals(), {}
        free = [group for group in self._still_rounding() if self._speed.pinned.isdisjoint(group.layers or group.nodes)]
        for group, time in zip(free, self._speed.costs_of((group.nodes for group in free), self._floats), strict=True):
            sizes = {name: layer.size / self._weights for name in group.layers if (layer := nodes[name].layer)}
            room = sum(size for name, size in sizes.items() if nodes[name].saves_only_space)
            # With more bits, a step takes longer by as much as there is more to read.
            costs[group] = (
                sum(sizes.values()) if _next_rung(nodes, group) else max(time, _NO_TIME + TIME_PER_SIZE * room)
            )
        worth = {group: (share_of(self.sensitivity[group], totals, priority) + 1e-6) / costs[group] for group in costs}
        return {group: costs[group] for group in sorted(costs, key=lambda group: -worth[group])}

    def _move(self, groups: list[LayerGroup], priority: Mapping[str, float], purpose: str) -> None:
        costs, totals, moves = self._ranked(priority), self._totals(), []
        for group in groups:
            noise = 100 * share_of(self.sensitivity[group], totals, priority)
            rung = _next_rung(self._trials.candidates.plan(self.choices).nodes, group)
            reason = f"{'given more bits' if rung else 'kept in float'} {purpose}"
            reason += f": it made about {noise:.0f}% of the noise" if noise >= 1 else ""
            cost = 100 * costs.get(group, 0.0)
            moves.append(
                _Move(group, rung, Choice(reason=reason, noise_percent=round(noise, 1), cost_percent=round(cost, 1)))
            )
        self._moves += moves
        self.sensitivity = {group: loss for group, loss in self.sensitivity.items() if group not in groups}


def _next_rung(nodes: Mapping[str, NodePlan], group: LayerGroup) -> Choice | None:
    formats = (nodes[name].weight_format for name in group.layers)
    return next((form.next_rung for form in formats if form and form.next_rung), None)
