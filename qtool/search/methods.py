"""Settling what a config leaves on "auto". A layer's own error can mislead, so the model's outputs decide."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from qtool.config.schema import AUTO, FLOAT, Choice, Choices
from qtool.graph.query import name_of, operand, shape_of
from qtool.ops.table import spec_of
from qtool.plan.types import Plan
from qtool.progress import track
from qtool.search.candidates import Candidates
from qtool.search.sensitivity import Sensitivity, weigh
from qtool.search.trials import LayerGroup, Trials

_PLAIN = Choice(
    method="mse", ranges="static", per_row=False, smoothing=0, equalize=False, rounding="nearest", store=False
)
_SMOOTHED = Choice(smoothing=AUTO)
_PER_ROW = Choice(ranges="dynamic", per_row=True, smoothing=0)
# A range per row costs several passes, so it must leave this little of the noise, and clearly less than smoothing.
_WORTH_ROWS, _BEATS_SMOOTHING = 0.2, 0.6
_WORTH_SMOOTHING = 0.7  # the share of a layer's noise that smoothing may leave
_MUCH_DOUBT_DB = 1
_REPAIRED_UNITS, _WORTH_REPAIR, _CLEAR_GAIN = 3, 0.15, 1.5


def plain(choices: Choices) -> Choices:
    """The choices with every "auto" at its plainest."""

    def settled(choice: Choice) -> Choice:
        stated = choice.stated()
        return dataclasses.replace(choice, **{key: v for key, v in _PLAIN.stated().items() if stated.get(key) == AUTO})

    return Choices(settled(choices.common), {name: settled(choice) for name, choice in choices.nodes.items()})


def _is_better(trials: Trials, changed: Choices, choices: Choices, doubts: float) -> bool:
    """By this many times the doubt. Where few feeds leave much doubt and the answer is close, all feeds decide."""
    before = trials.compare(choices)
    lead = trials.compare(changed).gain_over(before) - doubts * before.doubt
    if before.doubt > _MUCH_DOUBT_DB and abs(lead) < before.doubt:
        before = trials.measure(choices)
        lead = trials.measure(changed).gain_over(before) - doubts * before.doubt
    return lead > 0


class MethodSearch:
    """`wishes` are the user's choices: only what is "auto" there is changed."""

    def __init__(self, candidates: Candidates, requested: Choices) -> None:
        self._candidates, self._requested = candidates, requested
        self._rejected: set[Choice] = set()

    def choose(self, trials: Trials, choices: Choices, *, again: bool = False) -> Choices:
        """Take each step for the whole model, and keep it if the outputs gain."""
        dynamic_is_quicker = self._adds_biases(self._candidates.plan(choices))
        # A step that usually helps and costs no time gets the benefit of the doubt. The others must beat it.
        steps = [
            (Choice(method="cautious"), -1),
            (Choice(equalize=True), -1),
            (Choice(ranges="dynamic"), -1 if dynamic_is_quicker else 1),
            (_SMOOTHED, 1),
            (_PER_ROW, 1),
            (Choice(ranges="static"), 2),
            (Choice(method="minmax"), 1),
            (Choice(rounding="compensated"), -1),
        ]
        if again:
            steps = [
                (step, needed) for step, needed in steps if step in self._rejected and not (step.method or step.ranges)
            ]
        for step, needed in track(steps, "choosing methods", len(steps)):
            by_layer = {_SMOOTHED: self._smoothed, _PER_ROW: self._per_row}.get(step)
            changed = by_layer(choices) if by_layer else self._everywhere(choices, step)
            if self._differs(changed, choices) and _is_better(trials, changed, choices, needed):
                choices = changed
            else:
                self._rejected.add(step)
        return choices

    def repair(self, trials: Trials, choices: Choices, sensitivity: Sensitivity) -> Choices:
        """Try other methods on the few noisiest layers, and update `blame` with what that gains."""
        priority = trials.measure(choices).priority
        for unit in sorted(sensitivity, key=lambda unit: -weigh(sensitivity[unit], priority))[
            : min(_REPAIRED_UNITS, trials.probes // 12)
        ]:
            if weigh(sensitivity[unit], priority) < _WORTH_REPAIR:
                break
            before = trials.probe(choices, unit.nodes)
            options = [option for option in self._alternatives(choices, unit) if self._differs(option, choices)]
            gains = [trials.probe(option, unit.nodes).gain_over(before) for option in options]
            if gains and max(gains) > _CLEAR_GAIN:
                best = options[gains.index(max(gains))]
                if _is_better(trials, best, choices, 0.5):
                    choices = best
                    sensitivity[unit] = {
                        output: share * 10 ** (-max(gains) / 10) for output, share in sensitivity[unit].items()
                    }
        return choices

    def _alternatives(self, choices: Choices, unit: LayerGroup) -> Iterator[Choices]:
        now = choices.of(unit.name)
        options = [
            Choice(ranges="static" if now.ranges == "dynamic" else "dynamic"),
            Choice(method="cautious" if now.method == "minmax" else "minmax"),
            Choice(equalize=not now.equalize),
            Choice(per_row=False) if now.per_row else _PER_ROW,
            dataclasses.replace(_PER_ROW, smoothing=0.5),
            *(Choice(smoothing=strength) for strength in (0, 0.5, 0.8) if strength != now.smoothing),
        ]
        for option in options:
            applies = not option.per_row or all(self._candidates.info[name].rule.float_output for name in unit.layers)
            if applies and all(self._is_free(name, option) for name in unit.layers):
                yield choices.with_nodes(dict.fromkeys(unit.layers, option))

    def _is_free(self, layer: str, choice: Choice) -> bool:
        request = self._requested.of(layer)
        return all(getattr(request, key) in (AUTO, value) for key, value in choice.stated().items())

    def _per_row(self, choices: Choices) -> Choices:
        """For products whose input has a few loud rows, as the tokens that a transformer parks its attention on are."""
        nodes, activations, chosen = self._candidates.plan(choices).nodes, self._candidates.activations, []
        for tensor, readers in activations.readers.items():
            products = [name for name in readers if nodes[name].int8 and self._candidates.info[name].rule.float_output]
            if products and all(self._is_free(name, _PER_ROW) for name in products):
                smoothed = activations.best_smoothing(tensor)[1] if choices.of(products[0]).smoothing else 1.0
                chosen += (
                    products
                    if activations.noise_left_per_row(tensor) < min(_WORTH_ROWS, _BEATS_SMOOTHING * smoothed)
                    else []
                )
        return choices.with_nodes(dict.fromkeys(chosen, _PER_ROW))

    def _everywhere(self, choices: Choices, choice: Choice) -> Choices:
        (key,) = choice.stated()
        if getattr(self._requested.common, key) == AUTO:
            choices = choices.with_common(choice)
        if choice.equalize:  # the weights of a layer that the user left in float stay as they are
            excluded = [
                name for name, own in self._requested.nodes.items() if own.path == FLOAT and own.equalize is None
            ]
            choices = choices.with_nodes(dict.fromkeys(excluded, Choice(equalize=False)))
        return choices.with_nodes(
            {name: choice for name, own in self._requested.nodes.items() if getattr(own, key) == AUTO}
        )

    def _smoothed(self, choices: Choices) -> Choices:
        plan, activations = self._candidates.plan(choices), self._candidates.activations
        changes: dict[str, Choice] = {}
        int8_only = {tensor for planned in plan.nodes.values() for tensor in planned.writes}
        for tensor, readers in activations.readers.items():
            free = [name for name in readers if plan.nodes[name].int8 and self._requested.of(name).smoothing == AUTO]
            # An int8 Add that borrows the layer's codes would have to go to float.
            others = operand(self._candidates.info[readers[0]].node, 0).consumers()
            borrowed = any(plan.nodes[name_of(node)].reads for node in others if node.name not in readers)
            if free and tensor not in int8_only and not borrowed and not choices.of(free[0]).per_row:
                strength, left = activations.best_smoothing(tensor)
                changes |= dict.fromkeys(free if left < _WORTH_SMOOTHING else (), Choice(smoothing=strength))
        return choices.with_nodes(changes)

    def _differs(self, changed: Choices, choices: Choices) -> bool:
        """Whether two sets of choices can give different models."""

        def essence(plan: Plan) -> object:
            nodes = [
                (
                    s.format,
                    s.int8 and s.layer and s.layer.input and s.choice.rounding,
                )
                for s in plan.nodes.values()
            ]
            return nodes, plan.gains, plan.equalized(), [observer.choice.method for observer in plan.observers.values()]

        return essence(self._candidates.plan(changed)) != essence(self._candidates.plan(choices))

    def _adds_biases(self, plan: Plan) -> bool:
        """Whether static products would add their biases in a pass of their own, which dynamic ones never do."""
        static = [self._candidates.info[name] for name, planned in plan.nodes.items() if planned.reads]
        products = [info.node for info in static if info.layer and info.layer.bias and spec_of(info.node).unfused_bias]
        return any(None in (shape_of(node.inputs[0]) or (None,)) for node in products)
