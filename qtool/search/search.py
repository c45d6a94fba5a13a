"""The search: from the user's choices to those that give the fastest model for which every goal holds."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qtool.config.schema import Choices, Config
from qtool.feeds import Feed
from qtool.metrics.assessment import Assessment
from qtool.ops.sizes import Sizes
from qtool.parameters.activations import ActivationData
from qtool.passes.after_quantization import polish
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.progress import stage
from qtool.runtime.session import RuntimeRefusal, Session
from qtool.runtime.trace import trace_shapes
from qtool.search.candidates import Candidates
from qtool.search.evaluator import Evaluation
from qtool.search.groups import noisy_groups
from qtool.search.ladder import Ladder
from qtool.search.methods import MethodSearch, plain
from qtool.search.sensitivity import find_sensitivity, shares_of
from qtool.search.settings import AMPLE, MARGIN, MIN_FEEDS, MOST_DOUBT, PROBING_SHARE
from qtool.search.setup import SearchSetup
from qtool.search.storage import store_if_harmless, store_weights
from qtool.search.trials import Trials

logger = logging.getLogger(__name__)

_NAMED_GROUPS = 5
_FLOAT_ROUNDING = 1e-8  # a loss this small is that of adding floats in another order


@dataclass(frozen=True)
class SearchResult:
    choices: Choices
    plan: Plan
    model: ir.Model
    sizes: Sizes
    assessment: Assessment = field(default_factory=Assessment)
    at_fault: tuple[str, ...] = ()


def without_data(
    model: ir.Model, info: Mapping[str, NodeInfo], requested: Choices, made_up: list[Feed], threads: int
) -> SearchResult:
    candidates, choices = Candidates(model, ActivationData(model, info, {}, (), threads)), plain(requested)
    plan, sizes = candidates.plan(choices), Sizes(trace_shapes(model, made_up, threads) if made_up else {})
    return SearchResult(choices, plan, candidates.build(plan), sizes)


def search(setup: SearchSetup, requested: Choices, config: Config) -> SearchResult:
    trials, methods = setup.trials, MethodSearch(setup.trials, requested)
    with stage("choosing methods", 0.35):
        choices = methods.choose(setup.start)
    if config.search_fidelity:
        with stage("keeping the answers", 0.35):
            choices = store_if_harmless(trials, choices, requested)
            choices = _gain_fidelity(trials, methods, Ladder(trials, setup.speed, choices))
    with stage("storing float weights in 8 bits", 0.1):
        choices = store_weights(trials, choices, requested)
        measured, evaluator = trials.measure(choices), trials.evaluator
        at_fault = () if evaluator.assess(measured).passed else _at_fault(trials, choices)
        trials.end_probing()
        plan = trials.candidates.plan(choices)
        model, measured = _polished(trials.candidates.build(plan), measured, setup, config)
    return SearchResult(choices, plan, model, setup.sizes, evaluator.assess(measured), at_fault)


def _gain_fidelity(trials: Trials, methods: MethodSearch, ladder: Ladder) -> Choices:
    """In rounds, since the noisiest layers hide what a method does for the others, and which of those are noisy."""
    budget, has_goals = trials.budget, bool(trials.evaluator.scorecard.goals)
    while groups := ladder.groups:
        start, before = ladder.choices, trials.measure(ladder.choices)
        missed = has_goals and before.excess > 1
        spare = min(budget.left - 2 * trials.measuring_seconds, PROBING_SHARE * budget.total)
        probes = trials.probes_within(spare if before.likely_excess > 1 else spare / 2)
        if not missed and (probes < 2 * MIN_FEEDS or (before.likely_excess < AMPLE and probes < len(groups))):
            break
        ladder.sensitivity = find_sensitivity(trials, start, groups, before.priority, max(probes, 2 * MIN_FEEDS))
        methods.repair(ladder)
        if has_goals:
            ladder.reach_goals()
        if not budget.is_out_of_time:
            ladder.buy_fidelity(has_goals=has_goals)
        after = trials.measure(ladder.choices)
        if has_goals and after.excess > 1:
            if ladder.choices == start:
                break
        elif before.likely_excess > MOST_DOUBT * after.likely_excess:
            methods.choose_again(ladder)
        else:
            break
    return ladder.choices


def _polished(model: ir.Model, score: Evaluation, setup: SearchSetup, config: Config) -> tuple[ir.Model, Evaluation]:
    """With the last float rewrites, if they leave the outputs as good as they were."""
    if (polished := polish(model, config.skip, setup.target.channel_block)) is None:
        return model, score
    evaluator = setup.trials.evaluator
    try:
        again = evaluator.tally(Session(polished, setup.threads).run, evaluator.aside)
        after = evaluator.evaluate([*again, *score.feeds[evaluator.aside :]])
    except RuntimeRefusal:
        after = None
    if after is None or any(
        after.loss[name] > max(MARGIN * loss, _FLOAT_ROUNDING) for name, loss in score.loss.items()
    ):
        logger.warning("the last float rewrites change this model's outputs, so they are left out")
        return model, score
    return (polished, after) if evaluator.assess(after).passed or score.excess > 1 else (model, score)


def _at_fault(trials: Trials, choices: Choices) -> tuple[str, ...]:
    if not (groups := noisy_groups(trials.candidates.info, trials.candidates.plan(choices))):
        return ()
    priority, probes = trials.measure(choices).priority, trials.probes_within(PROBING_SHARE * trials.budget.total)
    shares = shares_of(find_sensitivity(trials, choices, groups, priority, probes), priority)
    worst = sorted(shares, key=lambda group: -shares[group])[:_NAMED_GROUPS]
    noisy = (group for group in worst if shares[group] >= shares[worst[0]] / 10)
    return tuple(name for group in noisy for name in group.layers[:3] or group.nodes)
