"""How much of each output's noise comes from which layers.

Noise from separate layers adds up, and a few layers make most of it. So runs of layers are probed together, and
only the noisiest run is halved, for as long as the probes last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from qtool.config.schema import Choices
from qtool.progress import track
from qtool.search.groups import LayerGroup
from qtool.search.trials import Trials

# For each group, the loss that it alone causes in each output.
Sensitivity = dict[LayerGroup, dict[str, float]]
_NEGLIGIBLE = 0.04  # a run with less of the noise is not worth telling apart


def find_sensitivity(
    trials: Trials, choices: Choices, groups: Sequence[LayerGroup], priority: Mapping[str, float], probes: int
) -> Sensitivity:
    """`priority` weighs the outputs against each other."""
    size = math.ceil(len(groups) / max(probes // 3, 2))
    waiting = [tuple(groups[start : start + size]) for start in range(0, len(groups), size)]
    losses: dict[tuple[LayerGroup, ...], Mapping[str, float]] = {}
    for spent in track(range(probes + 2), "finding the noisy layers", probes + 2):
        if not waiting:
            totals = total_of(list(losses.values()))
            shares = {run: share_of(loss, totals, priority) for run, loss in losses.items() if len(run) > 1}
            worst = max(shares, key=shares.__getitem__, default=None)
            if spent >= probes or worst is None or shares[worst] < _NEGLIGIBLE or trials.budget.is_out_of_time:
                break
            del losses[worst]
            waiting = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
        run = waiting.pop(0)
        losses[run] = trials.probe(choices, {name for group in run for name in group.nodes}).loss
    return {group: {o: part / len(run) for o, part in loss.items()} for run, loss in losses.items() for group in run}


def total_of(losses: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {output: sum(loss[output] for loss in losses) for output in (losses[0] if losses else ())}


def share_of(loss: Mapping[str, float], totals: Mapping[str, float], priority: Mapping[str, float]) -> float:
    """One group's share of the noise, over all outputs."""
    whole = sum(priority.values())
    parts = (weight * loss[output] / totals[output] for output, weight in priority.items() if totals[output])
    return sum(parts) / whole if whole else 0.0


def shares_of(sensitivity: Sensitivity, priority: Mapping[str, float]) -> dict[LayerGroup, float]:
    totals = total_of(list(sensitivity.values()))
    return {group: share_of(loss, totals, priority) for group, loss in sensitivity.items()}
