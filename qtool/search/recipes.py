"""A recipe is the search's candidate: what it has changed in the user's choices, as plain data."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from qtool.config.schema import AUTO, FLOAT, Choice, Choices
from qtool.formats.format import LayerFormat
from qtool.plan.types import Plan
from qtool.search.groups import RUNG_NOISE, LayerGroup, Rung, noisy_groups
from qtool.search.methods import GPTQ, METHODS, Subject
from qtool.search.objective import NARROW_SIZE_WEIGHT, SIZE_WEIGHT, Figures
from qtool.search.size import SizeModel
from qtool.search.speed import SpeedModel

_STORED, _WHOLE = Choice(FLOAT, store=True), Choice(FLOAT, store=False)
# A format that older runtimes refuse is offered only if it adds at most this share of the time that float would.
_WORTH_A_RELEASE = 0.5


@dataclass(frozen=True)
class Setting:
    """How one group is quantized: with which `method` of its own, and on which rung of its ladder."""

    group: LayerGroup
    method: Choice = field(default_factory=Choice)
    rung: int = 0
    why: Choice = field(default_factory=Choice, compare=False)  # the reason and figures that reports show

    @property
    def choice(self) -> Choice:
        return self.why.over(self.group.ladder[self.rung].choice).over(self.method)

    @property
    def is_exact(self) -> bool:
        return self.group.ladder[self.rung].choice.store is False


@dataclass(frozen=True)
class Recipe:
    """The names of the methods for the whole model, and a setting for each group that differs from the rest."""

    methods: frozenset[str]
    settings: frozenset[Setting] = frozenset()

    def settings_of(self, groups: Iterable[LayerGroup]) -> list[Setting]:
        own = {setting.group: setting for setting in self.settings}
        return [own.get(group) or Setting(group) for group in groups]

    def with_settings(self, settings: Iterable[Setting]) -> Recipe:
        by_group = {setting.group: setting for setting in (*self.settings, *settings)}
        return Recipe(self.methods, frozenset(new for group, new in by_group.items() if new != Setting(group)))


class Recipes:
    """Turns recipes into choices, and prices them.

    `start` has the user's choices at their plainest. Unless `moves_layers`, the search may only take back its own
    storing of float layers' weights.
    """

    def __init__(self, subject: Subject, start: Choices, speed: SpeedModel, *, moves_layers: bool) -> None:
        self.subject, self.candidates, self.speed, self._moves_layers = (
            subject,
            subject.candidates,
            speed,
            moves_layers,
        )
        self._size = SizeModel(self.candidates.model, self.candidates.info)
        self._by_methods: dict[tuple[str, ...], Choices] = {(): speed.settle(start, {})}
        self._by_recipe: dict[Hashable, Choices] = {}
        self.price = functools.cache(self._price)
        is_narrow = any(planned.format.bits < 8 for planned in self.candidates.plan(start).nodes.values())
        self.size_weight = NARROW_SIZE_WEIGHT if is_narrow else SIZE_WEIGHT

    def figures(self, recipe: Recipe, noise: float, excess: float) -> Figures:
        return Figures(*self.price(recipe), float(noise), float(excess), self.size_weight)

    def choices(self, recipe: Recipe) -> Choices:
        # Recipes that differ only in their reasons are equal, and their choices are not.
        key = recipe, frozenset((setting.group, setting.why) for setting in recipe.settings)
        if key not in self._by_recipe:
            self._by_recipe[key] = self._choices(recipe)
        return self._by_recipe[key]

    def plan(self, recipe: Recipe) -> Plan:
        return self.candidates.plan(self.choices(recipe))

    def noisy_settings(self, recipe: Recipe, groups: Iterable[LayerGroup]) -> list[Setting]:
        """Return the settings that round anything. A group that follows a moved one to float is on that rung too."""
        choices, found = self.choices(recipe), []
        for setting in recipe.settings_of(groups):
            floats = [index for index, rung in enumerate(setting.group.ladder) if rung.choice.path == FLOAT]
            follows = floats and setting.rung < floats[0] and choices.of(setting.group.nodes[0]).path == FLOAT
            found.append(replace(setting, rung=floats[0]) if follows else setting)
        return [setting for setting in found if not setting.is_exact]

    def groups(self, methods: frozenset[str]) -> list[LayerGroup]:
        """Return all that rounds anything under these methods, each group with its ladder."""
        plan = self.plan(Recipe(methods))
        groups = noisy_groups(self.candidates.info, plan)
        times = self.speed.time_added_by_float(group.nodes for group in groups)
        return [
            replace(group, ladder=(*group.ladder, *self._rungs(group, plan, time)))
            for group, time in zip(groups, times, strict=True)
        ]

    def _rungs(self, group: LayerGroup, plan: Plan, float_time: float) -> Iterable[Rung]:
        planned, requests = [plan.nodes[name] for name in group.nodes], map(self.subject.requested.of, group.layers)
        stores = {request.store for request in requests}
        saved = self.speed.time_saved_by_storing(group.layers)
        if not self.speed.pinned.isdisjoint(group.layers or group.nodes):
            return
        if all(node.choice.path == FLOAT for node in planned):  # it is in float for speed, and keeps that reason
            if self._moves_layers or stores == {AUTO}:
                yield Rung(Choice(store=False), saved, self._size.added(plan, group.layers, 32), 0.0)
            return
        if not self._moves_layers:
            return
        noise = RUNG_NOISE
        for form, left in self._wider_formats(group, plan).items():
            time, size = self.speed.time_added_by(form, group.layers), self._size.added(plan, group.layers, form.bits)
            if not form.needs_release:
                yield Rung(Choice(format=form.name), time, size, left)
                noise = left / 2  # stored weights make the same noise, and the input none
            elif time < _WORTH_A_RELEASE * float_time:
                yield Rung(Choice(format=form.name), time, size, left, last_resort=True)
        storable = any(node.layer and node.layer.worth_storing and node.format.own_kernel for node in planned)
        if storable and stores <= {AUTO, True}:
            yield Rung(_STORED, float_time - saved, self._size.added(plan, group.layers, 8), noise)
        yield Rung(_WHOLE, float_time, self._size.added(plan, group.layers, 32), 0.0)

    def _wider_formats(self, group: LayerGroup, plan: Plan) -> dict[LayerFormat, float]:
        """Return the formats between the group's own and float. A table follows the head that it is tied to."""
        leader = max(group.layers, key=lambda name: plan.nodes[name].format.own_kernel, default=None)
        if leader is None or (first := plan.nodes[leader].weight_format) is None:
            return {}
        suitable = {form.name: form for form in self.candidates.info[leader].formats}
        return {suitable[name]: left for name, left in first.next_rungs.items() if name in suitable}

    def _price(self, recipe: Recipe) -> tuple[float, float]:
        """Return the time on the target and the size, as shares of the float model's."""
        plan, floats = self.plan(recipe), self._floats(recipe)
        time = self.speed.time(plan, floats)
        if floats and not self.speed.decides:  # float must not win by shedding the passes of a method
            time = max(time, self.price(recipe.with_settings(replace(own, rung=0) for own in recipe.settings))[0])
        return time, self._size.of(plan)

    def _choices(self, recipe: Recipe) -> Choices:
        choices = self._with_methods(tuple(name for name in METHODS if name in recipe.methods))
        settings = sorted(recipe.settings, key=lambda setting: setting.group.nodes)
        choices = choices.with_nodes({name: setting.choice for setting in settings for name in setting.group.layers})
        choices = self.speed.settle(choices, self._floats(recipe))
        return self._with_stored_weights(choices)

    def _with_methods(self, names: tuple[str, ...]) -> Choices:
        if names not in self._by_methods:
            self._by_methods[names] = METHODS[names[-1]].apply(self.subject, self._with_methods(names[:-1]))
        return self._by_methods[names]

    def _floats(self, recipe: Recipe) -> dict[str, Choice]:
        """Return the nodes that the recipe sends to float, each with its reason."""
        moved = (setting for setting in recipe.settings if setting.choice.path == FLOAT)
        reasons = {name: setting.why for setting in moved for name in setting.group.nodes}
        return {name: reasons[name] for name in sorted(reasons) if name not in self.speed.pinned}

    def _with_stored_weights(self, choices: Choices) -> Choices:
        """Keep in 8 bits the weights of the float layers, unless the user or the recipe says otherwise."""
        changes = {}
        for name, planned in self.candidates.plan(choices).nodes.items():
            request, own = self.subject.requested.of(name), choices.nodes.get(name, Choice())
            is_free = request.store == AUTO and not request.path and own.store is None
            if is_free and planned.layer and planned.layer.worth_storing and not planned.format.rounds:
                changes[name] = Choice(store=True, rounding=GPTQ if request.rounding == AUTO else None)
        return choices.with_nodes(changes)
