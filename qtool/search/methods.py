"""Settling what a config leaves on "auto". A layer's own error can mislead, so the model's outputs decide."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from qtool.config.schema import AUTO, FLOAT, Choice, Choices
from qtool.formats.dynamic import DYNAMIC, PER_ROW
from qtool.formats.static import STATIC
from qtool.graph.query import name_of, operand, shape_of
from qtool.numerics.fidelity import noise_ratio
from qtool.ops.table import spec_of
from qtool.plan.types import Plan
from qtool.progress import track
from qtool.search.evaluator import Evaluation
from qtool.search.groups import LayerGroup
from qtool.search.ladder import Ladder
from qtool.search.sensitivity import shares_of
from qtool.search.settings import (
    AMPLE,
    CLEAR_GAIN_DB,
    METHODS_SHARE,
    MOST_DOUBT,
    NOISE_DB,
    NOISY_LAYER,
    WORTH_ROWS,
    WORTH_SMOOTHING,
)
from qtool.search.trials import Trials

_PLAIN = Choice(
    method="mse",
    ranges="static",
    per_row=False,
    smoothing=0,
    equalize=False,
    rounding="nearest",
    store=False,
    attention=False,
)
_SMOOTHED = Choice(smoothing=AUTO)
_PER_ROW = Choice(ranges="dynamic", per_row=True, smoothing=0)
_SMOOTHED_PER_ROW = dataclasses.replace(_PER_ROW, smoothing=0.5)


class _Method(NamedTuple):
    """It must win by `lead` times the doubt. One that usually helps and costs no time may lose by that much."""

    choice: Choice
    lead: int
    likely: bool  # whether to take it on trust, if there is no budget to try it
    risk: int  # those that mislead most often are the last to be taken on trust


def plain(choices: Choices) -> Choices:
    """The choices with every "auto" at its plainest."""

    def settled(choice: Choice) -> Choice:
        stated = choice.stated()
        return dataclasses.replace(choice, **{key: v for key, v in _PLAIN.stated().items() if stated.get(key) == AUTO})

    return Choices(settled(choices.common), {name: settled(choice) for name, choice in choices.nodes.items()})


class MethodSearch:
    """`requested` are the user's choices: only what is "auto" there is changed."""

    def __init__(self, trials: Trials, requested: Choices) -> None:
        self._trials, self._candidates, self._requested = trials, trials.candidates, requested
        self._rejected: list[Choice] = []

    def choose(self, choices: Choices) -> Choices:
        """Take each method for the whole model, and keep it if the outputs gain."""
        trials = self._trials
        # At a step of one token, a range found at run time is a range for each row, at no cost.
        dynamic_pays = bool(trials.evaluator.workload.phase_of(trials.evaluator.feeds[0]))
        dynamic_pays |= self._adds_biases(self._candidates.plan(choices))
        methods = [
            _Method(Choice(method="cautious"), -1, likely=True, risk=3),
            _Method(Choice(equalize=True), -1, likely=True, risk=4),
            _Method(Choice(ranges="dynamic"), -1 if dynamic_pays else 1, likely=True, risk=5),
            _Method(_SMOOTHED, 1, likely=True, risk=7),
            _Method(_PER_ROW, 1, likely=True, risk=6),
            _Method(Choice(ranges="static"), 2, likely=False, risk=1),
            _Method(Choice(method="minmax"), 1, likely=False, risk=2),
            _Method(Choice(rounding="compensated"), -1, likely=True, risk=0),
        ]
        # Each trial of a method that does not follow another trial needs the model without it too.
        affordable = int(METHODS_SHARE * trials.budget.total / trials.comparison_seconds) - 2
        tried = sorted(methods, key=lambda method: -method.risk)[: max(affordable, 0)]
        for method in track(methods, "choosing methods", len(methods)):
            if method.choice is _PER_ROW and self._is_good_enough(choices, tried=method in tried):
                continue
            changed = self._with(choices, method.choice)
            if method in tried and not trials.budget.is_out_of_time:
                keep = self._is_better(changed, choices, method.lead)
                self._rejected += [method.choice] * (not keep)
            else:
                keep = method.likely and not trials.budget.is_out_of_time
            choices = changed if keep else choices
        return choices

    def _is_good_enough(self, choices: Choices, *, tried: bool) -> bool:
        """To do without a method that costs time. One that would be taken on trust must be needed more."""
        if self._trials.budget.is_out_of_time or not self._differs(self._per_row(choices), choices):
            return True
        return self._trials.compare(choices).likely_excess < (AMPLE if tried else 1 / MOST_DOUBT)

    def choose_again(self, ladder: Ladder) -> None:
        """Give a second chance to the methods whose gain the noisiest layers may have hidden."""
        trials = self._trials
        for choice in (choice for choice in self._rejected if not (choice.method or choice.ranges)):
            if trials.budget.left > trials.comparison_seconds + 3 * trials.measuring_seconds:
                self._adopt(ladder, self._with(ladder.base, choice), lead=1)
        self._rejected = []

    def repair(self, ladder: Ladder) -> None:
        """Try other methods on the few noisiest layers, before any of them goes to float."""
        trials = self._trials
        now = trials.measure(ladder.choices)
        shares = shares_of(ladder.sensitivity, now.priority) if now.likely_excess > AMPLE else {}
        for group in sorted((group for group in shares if shares[group] >= NOISY_LAYER), key=lambda g: -shares[g]):
            choices = ladder.choices
            options = [
                option
                for option in self._alternatives(choices, group)
                if self._differs(choices.with_nodes(option), choices)
            ]
            if not options or trials.probes_within(trials.budget.left - 4 * trials.measuring_seconds) <= len(options):
                continue
            before = trials.probe(choices, group.nodes)
            gains = [trials.probe(choices.with_nodes(option), group.nodes).gain_over(before) for option in options]
            best = ladder.base.with_nodes(options[gains.index(max(gains))])
            if max(gains) > CLEAR_GAIN_DB and self._adopt(ladder, best, 0.5):
                ladder.sensitivity[group] = {
                    o: loss * noise_ratio(max(gains)) for o, loss in ladder.sensitivity[group].items()
                }

    def _adopt(self, ladder: Ladder, base: Choices, lead: float) -> bool:
        earlier, before, ladder.base = ladder.base, ladder.choices, base
        if not (better := self._is_better(ladder.choices, before, lead)):
            ladder.base = earlier
        return better

    def _is_better(self, changed: Choices, choices: Choices, lead: float) -> bool:
        """Where few feeds leave much doubt and the answer is close, all feeds decide."""
        if not self._differs(changed, choices):
            return False
        trials = self._trials
        before = trials.compare(choices)

        def ahead(after: Evaluation, start: Evaluation) -> float:
            return after.gain_over(start) - lead * min(after.doubt_beside(start), 4 * NOISE_DB)

        def hopeless(part: Evaluation) -> bool:
            start = trials.evaluator.evaluate(before.feeds[: len(part.feeds)])
            return ahead(part, start) < -2 * part.doubt_beside(start)

        after = trials.compare(changed, hopeless)
        if len(after.feeds) < len(before.feeds):
            return False
        close = after.doubt_beside(before) > max(3 * NOISE_DB, abs(ahead(after, before)))
        if close and trials.budget.left > (1 - METHODS_SHARE) * trials.budget.total + 2 * trials.measuring_seconds:
            before, after = trials.measure(choices), trials.measure(changed)
        return ahead(after, before) > 0

    def _differs(self, changed: Choices, choices: Choices) -> bool:
        return self._candidates.plan(changed).key() != self._candidates.plan(choices).key()

    def _with(self, choices: Choices, choice: Choice) -> Choices:
        by_layer = {_SMOOTHED: self._smoothed, _PER_ROW: self._per_row}.get(choice)
        return by_layer(choices) if by_layer else self._everywhere(choices, choice)

    def _alternatives(self, choices: Choices, group: LayerGroup) -> Iterator[dict[str, Choice]]:
        now = choices.of(group.name)
        options = [
            Choice(ranges="static" if now.ranges == "dynamic" else "dynamic"),
            Choice(method="cautious" if now.method == "minmax" else "minmax"),
            Choice(equalize=not now.equalize),
            Choice(per_row=False) if now.per_row else _PER_ROW,
            _SMOOTHED_PER_ROW,
            *(Choice(smoothing=strength) for strength in (0, 0.5, 0.8) if strength != now.smoothing),
        ]
        for option in options:
            applies = not option.per_row or all(PER_ROW in self._candidates.info[name].formats for name in group.layers)
            if applies and all(self._is_free(name, option) for name in group.layers):
                yield dict.fromkeys(group.layers, option)

    def _is_free(self, layer: str, choice: Choice) -> bool:
        request = self._requested.of(layer)
        return all(getattr(request, key) in (AUTO, value) for key, value in choice.stated().items())

    def _per_row(self, choices: Choices) -> Choices:
        """For products whose input has a few loud rows, as the tokens that a transformer parks its attention on are."""
        plan, activations = self._candidates.plan(choices), self._candidates.activations
        changes: dict[str, Choice] = {}
        for tensor, readers in activations.readers.items():
            products = [
                name for name in readers if plan.nodes[name].int8 and PER_ROW in self._candidates.info[name].formats
            ]
            # Those rows set the channels' extremes too, so smoothing goes only half way, and only if it has paid.
            options = [_SMOOTHED_PER_ROW] * bool(plan.gains) + [_PER_ROW]
            choice = next((option for option in options if all(self._is_free(name, option) for name in products)), None)
            if products and choice and plan.nodes[products[0]].format in (STATIC, DYNAMIC):
                strength = plan.gains[tensor].strength if tensor in plan.gains else 0.0
                if activations.noise_left_per_row(tensor, strength, float(choice.smoothing or 0)) < WORTH_ROWS:
                    changes |= dict.fromkeys(products, self._for_one_row(choice, products[0]))
        return choices.with_nodes(changes)

    def _for_one_row(self, choice: Choice, product: str) -> Choice:
        """A product that takes one row at a time, as at a decoder's step, has a range for each without the passes."""
        node, sizes = self._candidates.info[product].node, self._trials.sizes
        row = (sizes.shape(node.inputs[0]) or (1,))[-1]
        one_row = sizes.elements(node.inputs[0]) < 1.5 * row * sizes.runs(node)
        plainer = dataclasses.replace(choice, per_row=False)
        return plainer if one_row and self._is_free(product, plainer) else choice

    def _everywhere(self, choices: Choices, choice: Choice) -> Choices:
        (key,) = choice.stated()
        if getattr(self._requested.common, key) == AUTO:
            choices = choices.with_common(choice)
        # The search leaves alone the weights of a layer that the user left in float.
        if choice.equalize and self._requested.common.equalize == AUTO:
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
                strength, left = activations.best_smoothing(*activations.smoothing(tensor, 0).tensors)
                if (form := plan.nodes[free[0]].weight_format) and form.smoothing is not None:
                    strength, left = form.smoothing, 0.0
                changes |= dict.fromkeys(free if left < WORTH_SMOOTHING else (), Choice(smoothing=strength))
        return choices.with_nodes(changes)

    def _adds_biases(self, plan: Plan) -> bool:
        """Whether static products would add their biases in a pass of their own, which dynamic ones never do."""
        static = [self._candidates.info[name] for name, planned in plan.nodes.items() if planned.reads]
        products = [info.node for info in static if info.layer and info.layer.bias and spec_of(info.node).unfused_bias]
        return any(None in (shape_of(node.inputs[0]) or (None,)) for node in products)
