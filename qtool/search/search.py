"""The search: from the user's choices to those that give the fastest model above the fidelity floor."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.calibration.statistics import Calibration
from qtool.config.schema import Choices, Config
from qtool.feeds import Feed
from qtool.numerics.fidelity import EXACT_DB, decibels, noise_ratio
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.parameters.activations import ActivationData
from qtool.passes.after_quantization import polish
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.runtime.session import RuntimeRefusal, Session
from qtool.runtime.trace import trace_shapes
from qtool.search.candidates import Candidates
from qtool.search.evaluator import Evaluation, Evaluator
from qtool.search.fallback import Fallback
from qtool.search.methods import MethodSearch, plain
from qtool.search.sensitivity import find_sensitivity, weigh
from qtool.search.speed import SpeedModel
from qtool.search.storage import store_if_harmless, store_weights
from qtool.search.trials import LayerGroup, Trials, find_units
from qtool.targets.target import reference_target

logger = logging.getLogger(__name__)

_POLISH_DROPPED = "the float rewrites of its convolutions change this model's outputs, so they are left out"
_USUAL_FLOOR = 20.0  # what storage goes by when a config sets none
# Multiply-adds to spend on running the float model for its outputs, and for samples of its layers' inputs.
_JUDGING_WORK, _EXTRA_WORK, _SAMPLING_WORK = 300e9, 150e9, 100e9
_TELLING_VALUES = 2000  # an output with fewer on the feeds kept aside says little about its noise
_TRACED_FEEDS = 4
_NAMED_UNITS = 5
_FLOAT_ROUNDING_DB = 80
_CHANGED_PICTURE_DB, _NEW_PICTURE_DB = 2, 6
_AMPLE_DB = 10  # this far above the floor, a long hunt for noisy layers is not worth the wait


@dataclass(frozen=True)
class SearchResult:
    choices: Choices
    plan: Plan
    model: ir.Model
    sizes: Sizes
    sqnr_db: Mapping[str, float] = field(default_factory=dict)
    judged_on: int = 0
    passed: bool = True
    at_fault: tuple[str, ...] = ()


def without_data(
    model: ir.Model, info: Mapping[str, NodeInfo], requested: Choices, made_up: list[Feed], threads: int
) -> SearchResult:
    candidates, choices = Candidates(model, ActivationData(model, info, {}, (), threads)), plain(requested)
    plan = candidates.plan(choices)
    return SearchResult(
        choices, plan, candidates.build(plan), Sizes(trace_shapes(model, made_up, threads) if made_up else {})
    )


def search(
    model: ir.Model,
    info: Mapping[str, NodeInfo],
    requested: Choices,
    config: Config,
    calibration: Calibration,
    *,
    timed: bool,
    threads: int,
) -> SearchResult:
    # Any feed may be the one that takes a branch.
    traced = [*calibration.samples, *(() if calibration.workload.ordered else calibration.held_out)]
    sizes = Sizes(trace_shapes(model, traced if any(model.graph.subgraphs()) else traced[:_TRACED_FEEDS], threads))
    work = sum(multiply_adds(known.node, sizes) for known in info.values())
    samples = _affordable(calibration.samples, _SAMPLING_WORK, work)
    candidates = Candidates(model, ActivationData(model, info, calibration.tensors, samples, threads))
    aside = _affordable(calibration.judging_feeds, _JUDGING_WORK, work)
    # Rare feeds can make most of the noise, so more feeds help even if they had a part in the ranges.
    others = calibration.samples if calibration.held_out and config.search_fidelity else ()
    few_values = len(aside) * min(map(sizes.elements, model.graph.outputs)) < _TELLING_VALUES
    feeds = [*aside, *others][: max(len(aside), int(_EXTRA_WORK * (3 if few_values else 1) / max(work, 1)))]
    evaluator = Evaluator(model, feeds, len(aside), calibration.workload, threads)

    choices = plain(requested)
    speed = SpeedModel(candidates, choices, sizes, reference_target(), decides=config.search_speed or timed)
    if timed:
        whole = calibration.workload.calls(Session(model, threads).run, evaluator.feeds[:2])
        speed.time_candidates(choices, [feed for feed, _ in whole], threads)
    trials, methods = Trials(candidates, evaluator, speed.regions.float_time), MethodSearch(candidates, requested)
    choices = methods.choose(trials, speed.settle(choices, {}))
    storage_floor = _USUAL_FLOOR if config.min_sqnr is None else config.min_sqnr
    if config.search_fidelity:
        choices = store_if_harmless(trials, choices, requested, storage_floor)
        choices = _gain_fidelity(trials, speed, methods, choices, config.min_sqnr)
    choices = store_weights(trials, choices, requested, storage_floor)

    plan = candidates.plan(choices)
    built, score = _polished(candidates.build(plan), trials.measure(choices), evaluator, config)
    sqnr_db = {output: decibels(ratio) for output, ratio in score.noise.items()}
    passed = config.min_sqnr is None or min(sqnr_db.values(), default=EXACT_DB) >= min(config.min_sqnr, EXACT_DB)
    at_fault = () if passed else _at_fault(trials, choices)
    return SearchResult(choices, plan, built, sizes, sqnr_db, evaluator.aside, passed, at_fault)


def _polished(model: ir.Model, score: Evaluation, evaluator: Evaluator, config: Config) -> tuple[ir.Model, Evaluation]:
    """With the last float rewrites, if they leave the outputs as good as they were."""
    if (polished := polish(model, config.skip)) is None:
        return model, score
    try:
        after = evaluator.score(polished, len(evaluator.feeds))
    except RuntimeRefusal:
        logger.warning(_POLISH_DROPPED)
        return model, score
    rounding = noise_ratio(max(_FLOAT_ROUNDING_DB, config.min_sqnr or 0))
    same = all(after.noise[output] <= max(1.1 * ratio, rounding) for output, ratio in score.noise.items())
    if not same:
        logger.warning(_POLISH_DROPPED)
    return (polished, after) if same else (model, score)


def _affordable(feeds: Sequence[Feed], budget: float, work: float) -> Sequence[Feed]:
    return feeds[: max(int(budget / max(work, 1)), 8)]


def _gain_fidelity(
    trials: Trials, speed: SpeedModel, methods: MethodSearch, choices: Choices, floor: float | None
) -> Choices:
    if not (units := _rounding_units(trials, choices)):
        return choices
    first = trials.measure(choices)
    margin = decibels(max(first.upper.values())) - (_USUAL_FLOOR if floor is None else floor)
    if margin >= _AMPLE_DB and not trials.probes_are_quick:
        return choices
    short = floor is not None and margin < 0
    sensitivity = find_sensitivity(
        trials, choices, units, first.priority, trials.probes if short else trials.probes // 2
    )
    fallback = Fallback(trials, speed, methods.repair(trials, choices, sensitivity), sensitivity)
    if floor is not None:
        fallback.reach(floor)
        fallback.buy_margin(floor)
    fallback.take_what_is_free()
    choices = fallback.choices
    if (gained := trials.measure(choices).gain_over(first)) < _CHANGED_PICTURE_DB:
        return choices

    # The noisiest layers may have hidden what a method does for the others, and which of those are noisy.
    choices = _if_floor_holds(trials, methods.choose(trials, choices, again=True), choices, floor)
    score, units = trials.measure(choices), _rounding_units(trials, choices)
    short = floor is not None and decibels(max(score.upper.values())) < floor
    if not units or not (short or gained >= _NEW_PICTURE_DB):
        return choices
    sensitivity = find_sensitivity(
        trials, choices, units, score.priority, trials.probes if short else trials.probes // 2
    )
    fallback.start_from(
        _if_floor_holds(trials, methods.repair(trials, choices, sensitivity), choices, floor), sensitivity
    )
    if floor is not None:
        fallback.buy_margin(floor)
    fallback.take_what_is_free()
    return fallback.choices


def _if_floor_holds(trials: Trials, changed: Choices, otherwise: Choices, floor: float | None) -> Choices:
    return changed if floor is None or decibels(max(trials.measure(changed).least.values())) >= floor else otherwise


def _rounding_units(trials: Trials, choices: Choices) -> list[LayerGroup]:
    plan = trials.candidates.plan(choices)
    stored = [
        LayerGroup((name,), (name,))
        for name, planned in plan.nodes.items()
        if planned.format.rounds and not planned.int8
    ]
    return find_units(trials.candidates.info, plan) + stored


def _at_fault(trials: Trials, choices: Choices) -> tuple[str, ...]:
    if not (units := _rounding_units(trials, choices)):
        return ()
    priority = trials.measure(choices).priority
    shares = {
        u: weigh(s, priority) for u, s in find_sensitivity(trials, choices, units, priority, trials.probes).items()
    }
    worst = sorted(shares, key=lambda unit: -shares[unit])[:_NAMED_UNITS]
    return tuple(
        name for unit in worst if shares[unit] >= shares[worst[0]] / 10 for name in unit.layers[:3] or unit.nodes
    )
