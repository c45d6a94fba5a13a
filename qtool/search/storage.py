"""Storing in 8 bits the weights of layers that stay float, where fidelity allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from qtool.config.schema import AUTO, Choice, Choices
from qtool.passes.exactness import before_roundings
from qtool.plan.node_info import weight_count
from qtool.search.evaluator import Evaluation
from qtool.search.groups import LayerGroup
from qtool.search.sensitivity import find_sensitivity, shares_of, total_of
from qtool.search.settings import AMPLE, MARGIN, ROOMY, STORAGE_NOISE, WORTH_STORING
from qtool.search.trials import Trials


def store_if_harmless(trials: Trials, choices: Choices, requested: Choices) -> Choices:
    """All or none, judged with nothing else rounding.

    Any change deals the int8 layers' noise anew, which can hide a small effect. So this comes before the search
    settles on a deal.
    """
    if not (groups := list(_candidates(trials, choices, requested))):
        return choices
    changed = _stored(choices, requested, groups)
    alone = trials.probe(changed, {name for group in groups for name in group.nodes})
    now = trials.as_probed(choices)
    return changed if all(alone.loss[output] <= STORAGE_NOISE * loss for output, loss in now.loss.items()) else choices


def store_weights(trials: Trials, choices: Choices, requested: Choices) -> Choices:
    """As many bytes as the noise allows."""
    if not (sizes := _candidates(trials, choices, requested)):
        return choices
    before, groups = trials.measure(choices), list(sizes)
    at_stake = sum(sizes.values()) / weight_count(trials.candidates.info)
    if at_stake < WORTH_STORING and not trials.budget.left:
        return choices
    harmless = ROOMY if at_stake > 0.5 else AMPLE

    def excess(count: int) -> dict[str, float]:
        return _excess(trials.measure(_stored(choices, requested, groups[:count])), before, harmless)

    if not (priority := excess(len(groups))):
        return _stored(choices, requested, groups)
    if trials.budget.is_out_of_time:
        return choices
    # Noise before a rounding does nothing on one feed and ruins the next, so no probe can rank those layers.
    brittle = before_roundings(trials.candidates.model)
    if steady := [group for group in groups if brittle.isdisjoint(group.layers)]:
        groups = steady
        if not (priority := excess(len(groups))):
            return _stored(choices, requested, groups)
    probes = trials.probes_within(trials.budget.left / 2)
    sensitivity = find_sensitivity(trials, _stored(choices, requested, groups), groups, priority, probes)
    shares, now = shares_of(sensitivity, priority), trials.as_probed(choices)
    groups.sort(key=lambda group: shares[group] / sizes[group])
    # With all of them stored, the noise is known both as the probes' loss and in multiples of the limit.
    totals, everything = total_of(list(sensitivity.values())), trials.measure(_stored(choices, requested, groups))
    ample = {o: harmless * (loss + totals[o]) / max(everything.upper[o], 1e-30) for o, loss in now.loss.items()}
    room = {output: max(STORAGE_NOISE * loss, ample[output] - loss) for output, loss in now.loss.items()}
    # Start from as many as the probes say fit, and go on by halving.
    fits, fails, guess = 0, len(groups), 0
    for group in groups[:-1]:
        room = {output: spare - sensitivity[group][output] for output, spare in room.items()}
        guess += min(room.values()) >= 0
    guess = max(guess, min(len(groups) - 1, 1))
    while guess > fits:
        fits, fails = (fits, guess) if excess(guess) else (guess, fails)
        if fits and trials.budget.left < trials.measuring_seconds:
            break
        guess = (fits + fails) // 2
    return _stored(choices, requested, groups[:fits])


def _excess(after: Evaluation, before: Evaluation, harmless: float) -> dict[str, float]:
    """For each output that has too much noise, how many times too much."""
    times = {}
    for output, loss in after.loss.items():
        added = min(loss / ((1 + STORAGE_NOISE) * before.loss[output] or 1e-30), after.upper[output] / harmless)
        times[output] = max(added, after.least[output] / max(1 / MARGIN**2, before.least[output]))
    return {output: ratio for output, ratio in times.items() if ratio > 1}


def _stored(choices: Choices, requested: Choices, groups: Iterable[LayerGroup]) -> Choices:
    names = (name for group in groups for name in group.layers)
    rounding = {name: "compensated" if requested.of(name).rounding == AUTO else None for name in names}
    return choices.with_nodes({name: Choice(store=True, rounding=how) for name, how in rounding.items()})


def _candidates(trials: Trials, choices: Choices, requested: Choices) -> dict[LayerGroup, int]:
    """The float layers that the user did not ask for, by weight, each with that weight's size."""
    layers, sizes = defaultdict(list), {}
    for name, planned in trials.candidates.plan(choices).nodes.items():
        request, layer = requested.of(name), planned.layer
        if layer and not planned.format.rounds and layer.worth_storing and request.store == AUTO and not request.path:
            layers[layer.weights[0].name].append(name)
            sizes[layer.weights[0].name] = layer.size
    return {LayerGroup(tuple(names), tuple(names)): sizes[weight] for weight, names in layers.items()}
