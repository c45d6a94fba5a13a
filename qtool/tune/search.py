"""The search: from the user's choices to those that give the fastest model above the fidelity floor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.calibration.statistics import Calibration
from qtool.config.schema import Choices, Config
from qtool.feeds import Feed
from qtool.graph.session import RuntimeRefusal, Session, run_stream
from qtool.graph.trace import trace_shapes
from qtool.graph.work import Sizes, multiply_adds
from qtool.numerics.fidelity import EXACT_DB, decibels, noise_ratio
from qtool.polish.pipeline import polish
from qtool.rules.facts import Facts
from qtool.rules.plan import Form, Plan
from qtool.tune.blame import find_blame, weigh
from qtool.tune.evidence import Evidence
from qtool.tune.fallback import Fallback
from qtool.tune.judge import Judge, Score
from qtool.tune.recipes import Recipes, plain
from qtool.tune.speed import Speed
from qtool.tune.storage import store_if_harmless, store_weights
from qtool.tune.trials import Trials, Unit, find_units
from qtool.tune.workbench import Workbench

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
class Outcome:
    choices: Choices
    plan: Plan
    model: ir.Model
    sizes: Sizes
    sqnr_db: Mapping[str, float] = field(default_factory=dict)
    judged_on: int = 0
    passed: bool = True
    at_fault: tuple[str, ...] = ()


def without_data(
    model: ir.Model, facts: Mapping[str, Facts], wishes: Choices, made_up: list[Feed], threads: int
) -> Outcome:
    bench, choices = Workbench(model, Evidence(model, facts, {}, (), threads)), plain(wishes)
    plan = bench.plan(choices)
    return Outcome(choices, plan, bench.build(plan), Sizes(trace_shapes(model, made_up, threads) if made_up else {}))


def search(
    model: ir.Model,
    facts: Mapping[str, Facts],
    wishes: Choices,
    config: Config,
    calibration: Calibration,
    *,
    timed: bool,
    threads: int,
) -> Outcome:
    # Any feed may be the one that takes a branch.
    traced = [*calibration.samples, *(() if calibration.state else calibration.held_out)]
    sizes = Sizes(trace_shapes(model, traced if any(model.graph.subgraphs()) else traced[:_TRACED_FEEDS], threads))
    work = sum(multiply_adds(known.node, sizes) for known in facts.values())
    samples = _affordable(calibration.samples, _SAMPLING_WORK, work)
    bench = Workbench(model, Evidence(model, facts, calibration.tensors, samples, threads))
    aside = _affordable(calibration.judging_feeds, _JUDGING_WORK, work)
    # Rare feeds can make most of the noise, so more feeds help even if they had a part in the ranges.
    others = calibration.samples if calibration.held_out and config.search_fidelity else ()
    few_values = len(aside) * min(map(sizes.elements, model.graph.outputs)) < _TELLING_VALUES
    feeds = [*aside, *others][: max(len(aside), int(_EXTRA_WORK * (3 if few_values else 1) / max(work, 1)))]
    judge = Judge(model, feeds, len(aside), calibration.state, threads)

    choices = plain(wishes)
    speed = Speed(bench, choices, sizes, decides=config.search_speed or timed)
    if timed:
        whole = run_stream(Session(model, threads).run, judge.feeds[:2], calibration.state)
        speed.time_candidates(choices, [feed for feed, _ in whole], threads)
    trials, recipes = Trials(bench, judge, speed.regions.float_time), Recipes(bench, wishes)
    choices = recipes.choose(trials, speed.settle(choices, {}))
    storage_floor = _USUAL_FLOOR if config.min_sqnr is None else config.min_sqnr
    if config.search_fidelity:
        choices = store_if_harmless(trials, choices, wishes, storage_floor)
        choices = _gain_fidelity(trials, speed, recipes, choices, config.min_sqnr)
    choices = store_weights(trials, choices, wishes, storage_floor)

    plan = bench.plan(choices)
    built, score = _polished(bench.build(plan), trials.measure(choices), judge, config)
    sqnr_db = {output: decibels(ratio) for output, ratio in score.noise.items()}
    passed = config.min_sqnr is None or min(sqnr_db.values(), default=EXACT_DB) >= min(config.min_sqnr, EXACT_DB)
    at_fault = () if passed else _at_fault(trials, choices)
    return Outcome(choices, plan, built, sizes, sqnr_db, judge.aside, passed, at_fault)


def _polished(model: ir.Model, score: Score, judge: Judge, config: Config) -> tuple[ir.Model, Score]:
    """With the last float rewrites, if they leave the outputs as good as they were."""
    if (polished := polish(model, config.skip)) is None:
        return model, score
    try:
        after = judge.score(polished, len(judge.feeds))
    except RuntimeRefusal:
        return model, score
    rounding = noise_ratio(max(_FLOAT_ROUNDING_DB, config.min_sqnr or 0))
    same = all(after.noise[output] <= max(1.1 * ratio, rounding) for output, ratio in score.noise.items())
    return (polished, after) if same else (model, score)


def _affordable(feeds: Sequence[Feed], budget: float, work: float) -> Sequence[Feed]:
    return feeds[: max(int(budget / max(work, 1)), 8)]


def _gain_fidelity(trials: Trials, speed: Speed, recipes: Recipes, choices: Choices, floor: float | None) -> Choices:
    if not (units := _rounding_units(trials, choices)):
        return choices
    first = trials.measure(choices)
    margin = decibels(max(first.upper.values())) - (_USUAL_FLOOR if floor is None else floor)
    if margin >= _AMPLE_DB and not trials.probes_are_quick:
        return choices
    short = floor is not None and margin < 0
    blame = find_blame(trials, choices, units, first.urgency, trials.probes if short else trials.probes // 2)
    fallback = Fallback(trials, speed, recipes.repair(trials, choices, blame), blame)
    if floor is not None:
        fallback.reach(floor)
        fallback.buy_margin(floor)
    fallback.take_what_is_free()
    choices = fallback.choices
    if (gained := trials.measure(choices).gain_over(first)) < _CHANGED_PICTURE_DB:
        return choices

    # The noisiest layers may have hidden what a method does for the others, and which of those are noisy.
    choices = _if_floor_holds(trials, recipes.choose(trials, choices, again=True), choices, floor)
    score, units = trials.measure(choices), _rounding_units(trials, choices)
    short = floor is not None and decibels(max(score.upper.values())) < floor
    if not units or not (short or gained >= _NEW_PICTURE_DB):
        return choices
    blame = find_blame(trials, choices, units, score.urgency, trials.probes if short else trials.probes // 2)
    fallback.start_from(_if_floor_holds(trials, recipes.repair(trials, choices, blame), choices, floor), blame)
    if floor is not None:
        fallback.buy_margin(floor)
    fallback.take_what_is_free()
    return fallback.choices


def _if_floor_holds(trials: Trials, changed: Choices, otherwise: Choices, floor: float | None) -> Choices:
    return changed if floor is None or decibels(max(trials.measure(changed).least.values())) >= floor else otherwise


def _rounding_units(trials: Trials, choices: Choices) -> list[Unit]:
    plan = trials.bench.plan(choices)
    stored = [Unit((name,), (name,)) for name, step in plan.steps.items() if step.form == Form.STORED]
    return find_units(trials.bench.facts, plan) + stored


def _at_fault(trials: Trials, choices: Choices) -> tuple[str, ...]:
    if not (units := _rounding_units(trials, choices)):
        return ()
    urgency = trials.measure(choices).urgency
    shares = {u: weigh(s, urgency) for u, s in find_blame(trials, choices, units, urgency, trials.probes).items()}
    worst = sorted(shares, key=lambda unit: -shares[unit])[:_NAMED_UNITS]
    return tuple(
        name for unit in worst if shares[unit] >= shares[worst[0]] / 10 for name in unit.layers[:3] or unit.nodes
    )
