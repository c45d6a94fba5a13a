"""Storing in 8 bits the weights of layers that stay float, where fidelity allows."""

from __future__ import annotations

from collections import defaultdict

from qtool.config.schema import AUTO, Choice, Choices
from qtool.numerics.fidelity import noise_ratio
from qtool.search.evaluator import Evaluation
from qtool.search.sensitivity import find_sensitivity, weigh
from qtool.search.trials import LayerGroup, Trials

# A smaller file may add a tenth to the noise, or as much as leaves the outputs this many dB above the floor.
_EXTRA_NOISE, _AMPLE_DB = 1.1, 14
_NEAR_DB = 1  # this close to the floor, it may add none
_ATTEMPTS = 4


def store_if_harmless(trials: Trials, choices: Choices, requested: Choices, floor: float) -> Choices:
    """All or none, judged with nothing else rounding. Any change reshuffles the int8 layers' noise, which can hide
    a small effect, so this comes before the search settles on a draw."""
    if not (units := list(_candidates(trials, choices, requested))):
        return choices
    changed = _stored(choices, requested, units)
    alone, now = trials.probe(changed, {name for unit in units for name in unit.nodes}), trials.compare(choices)
    limits = {
        output: min(noise_ratio(floor + _AMPLE_DB), (_EXTRA_NOISE - 1) * now.steady[output]) for output in now.steady
    }
    return changed if all(alone.steady[output] <= limit for output, limit in limits.items()) else choices


def store_weights(trials: Trials, choices: Choices, requested: Choices, floor: float) -> Choices:
    sizes = _candidates(trials, choices, requested)
    if not sizes:
        return choices
    before = trials.measure(choices)

    def stored(units: list[LayerGroup]) -> Choices:
        return _stored(choices, requested, units)

    def excess(score: Evaluation) -> dict[str, float]:
        """For each output that has too much noise, how many times too much."""
        ample = noise_ratio(floor + _AMPLE_DB)
        times = {
            output: max(
                min(
                    score.steady[output] / (_EXTRA_NOISE * before.steady[output] or 1e-30), score.upper[output] / ample
                ),
                score.least[output] / max(noise_ratio(floor + _NEAR_DB), before.least[output]),
            )
            for output in score.noise
        }
        return {output: ratio for output, ratio in times.items() if ratio > 1}

    units = list(sizes)
    if not (priority := excess(trials.measure(stored(units)))):
        return stored(units)
    sensitivity = find_sensitivity(trials, stored(units), units, priority, trials.probes // 2)
    units.sort(key=lambda unit: weigh(sensitivity[unit], priority) / sizes[unit])
    # The most that can be stored, by halving.
    fits, fails = 0, len(units)
    for _ in range(_ATTEMPTS + 2 * (trials.probes > 32)):
        if fails - fits > 1:
            middle = (fits + fails + 1) // 2
            fits, fails = (fits, middle) if excess(trials.measure(stored(units[:middle]))) else (middle, fails)
    return stored(units[:fits])


def _stored(choices: Choices, requested: Choices, units: list[LayerGroup]) -> Choices:
    changes = {}
    for name in (name for unit in units for name in unit.layers):
        changes[name] = Choice(store=True, rounding="compensated" if requested.of(name).rounding == AUTO else None)
    return choices.with_nodes(changes)


def _candidates(trials: Trials, choices: Choices, requested: Choices) -> dict[LayerGroup, int]:
    """The float layers that the user did not ask for, by weight, each with that weight's size."""
    layers, sizes = defaultdict(list), {}
    for name, planned in trials.candidates.plan(choices).nodes.items():
        request = requested.of(name)
        if (
            planned.layer
            and not planned.format.rounds
            and planned.layer.worth_storing
            and request.store == AUTO
            and not request.path
        ):
            key = planned.layer.weights[0].name
            layers[key].append(name)
            sizes[key] = planned.layer.size
    return {LayerGroup(tuple(names), tuple(names)): sizes[key] for key, names in layers.items()}
