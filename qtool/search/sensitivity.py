"""How much of each output's noise comes from which layers.

Noise from separate layers adds up, and a few layers make most of it. So groups of layers are probed together, and
only the noisiest group is halved, for as long as the probes last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from qtool.config.schema import Choices
from qtool.progress import track
from qtool.search.trials import LayerGroup, Trials

# For each unit, its share of the noise in each output.
Sensitivity = dict[LayerGroup, dict[str, float]]
_NEGLIGIBLE = 0.04


def find_sensitivity(
    trials: Trials, choices: Choices, units: Sequence[LayerGroup], priority: Mapping[str, float], probes: int
) -> Sensitivity:
    """`urgency` weighs the outputs against each other."""
    size = math.ceil(len(units) / max(probes // 4, 2))
    waiting = [tuple(units[start : start + size]) for start in range(0, len(units), size)]
    noise: dict[tuple[LayerGroup, ...], Mapping[str, float]] = {}

    def shares() -> dict[tuple[LayerGroup, ...], dict[str, float]]:
        totals = {output: sum(found[output] for found in noise.values()) for output in priority}
        return {
            group: {o: found[o] / totals[o] if totals[o] else 0.0 for o in priority} for group, found in noise.items()
        }

    for spent in track(range(probes + 2), "finding the noisy layers", probes + 2):
        if not waiting:
            weights = {group: weigh(share, priority) for group, share in shares().items() if len(group) > 1}
            if spent >= probes or not weights or weights[worst := max(weights, key=weights.__getitem__)] < _NEGLIGIBLE:
                break
            del noise[worst]
            waiting = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
        group = waiting.pop(0)
        noise[group] = trials.probe(choices, {name for unit in group for name in unit.nodes}).steady
    return {unit: {o: s / len(group) for o, s in share.items()} for group, share in shares().items() for unit in group}


def weigh(shares: Mapping[str, float], priority: Mapping[str, float]) -> float:
    total = sum(priority.values())
    return sum(shares[output] * weight for output, weight in priority.items()) / total if total else 0.0
