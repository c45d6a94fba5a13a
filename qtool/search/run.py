"""A whole search on a model: the loop, then the verdict on feeds that the loop has not seen."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Choices, Config
from qtool.feeds import Feed
from qtool.metrics.assessment import Assessment, assess, with_batches
from qtool.metrics.batches import AS_GIVEN, BATCHINGS
from qtool.metrics.scorecard import Tallied
from qtool.ops.sizes import Sizes
from qtool.parameters.activations import ActivationData
from qtool.passes.after_quantization import polish
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.progress import stage
from qtool.runtime.session import RuntimeRefusal
from qtool.runtime.trace import trace_shapes
from qtool.search.candidates import Candidates
from qtool.search.guesses import costly_guess
from qtool.search.judge import MARGIN
from qtool.search.loop import History, search
from qtool.search.methods import plain
from qtool.search.noise import NoiseMap
from qtool.search.objective import Figures
from qtool.search.proposers import proposers_for
from qtool.search.recipes import Recipe
from qtool.search.setup import SearchSetup

logger = logging.getLogger(__name__)

_NAMED_GROUPS = 5
_FLOAT_ROUNDING = 1e-8  # a loss this small is that of adding floats in another order


@dataclass(frozen=True)
class SearchResult:
    """`frontier` has the candidates that no other beat in both time and noise, the fastest first.

    `time` is the estimate on the target, as a share of the float model's. `prices` is `SpeedModel.int8_prices`.
    """

    choices: Choices
    plan: Plan
    model: ir.Model
    sizes: Sizes
    assessment: Assessment = field(default_factory=Assessment)
    at_fault: tuple[str, ...] = ()
    frontier: tuple[Figures, ...] = ()
    costly_guess: str = ""
    time: float | None = None
    prices: Mapping[str, tuple[float, float]] = field(default_factory=dict)


def without_data(
    model: ir.Model, info: Mapping[str, NodeInfo], requested: Choices, made_up: list[Feed], threads: int
) -> SearchResult:
    candidates, choices = Candidates(model, ActivationData(model, info, {}, (), threads)), plain(requested)
    plan, sizes = candidates.plan(choices), Sizes(trace_shapes(model, made_up, threads) if made_up else {})
    return SearchResult(choices, plan, candidates.build(plan), sizes)


def search_model(setup: SearchSetup, config: Config) -> SearchResult:
    evaluator = setup.evaluator

    def searched(start: Recipe) -> tuple[History[Recipe], NoiseMap]:
        noise = NoiseMap(evaluator)
        proposers = proposers_for(config, noise, setup.budget) if setup.searches else []
        return search(start, proposers, evaluator, setup.budget), noise

    def left() -> float:
        """Return the work that is expected still. A search that misses its goals goes on beyond the budget."""
        return max(setup.budget.seconds - evaluator.work, 2 * evaluator.trial_work)

    with stage("trying candidates", 0.7, lambda: evaluator.work / (evaluator.work + left())):
        history, noise = searched(setup.start)
    with stage("judging the result", 0.1):
        result, roles = judged(history.best.candidate, history, setup, config), evaluator.roles
        missed = [goal.batching for goal in result.assessment.goals if not goal.passed]
        batchings = tuple(dict.fromkeys([*evaluator.batchings, *(missed if result.assessment.batches else ())]))
        has_more_to_see = not roles.overlap or batchings != evaluator.batchings
        if missed and setup.searches and history.best.figures.meets_goals and has_more_to_see:
            evaluator.steer_by(roles if roles.overlap else roles.reused(), batchings)
            del result  # it holds a whole model
            history, noise = searched(history.best.candidate)
            result = judged(history.best.candidate, history, setup, config)
        result = replace(result, costly_guess=costly_guess(history, evaluator))
        if result.assessment.passed:
            return result
        return replace(result, at_fault=_at_fault(history.best.candidate, noise, setup))


def judged(recipe: Recipe, history: History[Recipe], setup: SearchSetup, config: Config) -> SearchResult:
    """Build a candidate as it will be written, and run it on the verdict's feeds."""
    evaluator = setup.evaluator
    recipes, judge, roles = evaluator.recipes, evaluator.judge, evaluator.roles
    plan, (model, steered) = recipes.plan(recipe), as_written(recipe, setup, config)
    session = functools.cache(lambda: evaluator.open(model))
    feeds = roles.steering if roles.overlap else roles.verdict

    def assessed(batching: str) -> Assessment:
        is_known = roles.overlap and evaluator.batchings_of(plan) == (batching,)
        tallies = steered if is_known else judge.tally(session().run, feeds, batching)
        inside = dict(zip(feeds, tallies, strict=True))
        return assess(judge.scorecard, [inside.pop(index) for index in roles.verdict], list(inside.values()))

    batchings = [batching for batching in BATCHINGS if plan.shares_ranges and judge.groups(feeds, batching)]
    found = with_batches(assessed(AS_GIVEN), {batching: assessed(batching) for batching in batchings})
    found = replace(found, verdict=roles.independence, batch_dependent=plan.shares_ranges and judge.takes_batches)
    frontier = tuple(trial.figures for trial in history.frontier)
    result = SearchResult(recipes.choices(recipe), plan, model, recipes.subject.sizes, found, frontier=frontier)
    return replace(result, time=recipes.price(recipe)[0], prices=recipes.speed.int8_prices(plan))


def as_written(recipe: Recipe, setup: SearchSetup, config: Config) -> tuple[ir.Model, list[Tallied]]:
    """Build a candidate, with the last float rewrites if they leave the outputs as good. Return the comparison too."""
    evaluator, judge = setup.evaluator, setup.evaluator.judge
    evaluator.end_probing()
    plan = evaluator.recipes.plan(recipe)
    model, before = evaluator.recipes.candidates.build(plan), evaluator.tallies(recipe)
    if (polished := polish(model, config.skip, setup.target.channel_block)) is None:
        return model, before
    try:
        after = evaluator.tally(evaluator.open(polished).run, plan, evaluator.roles.steering)
    except RuntimeRefusal:
        after = None
    if after is None or np.any(judge.loss(after) > np.maximum(MARGIN * judge.loss(before), _FLOAT_ROUNDING)):
        logger.warning("the last float rewrites change this model's outputs, so they are left out")
        return model, before
    met, still_met = (np.all(evaluator.distance(tallies).excess <= 1) for tallies in (before, after))
    return (model, before) if evaluator.roles.overlap and met and not still_met else (polished, after)


def _at_fault(recipe: Recipe, noise: NoiseMap, setup: SearchSetup) -> tuple[str, ...]:
    """Return the layers that make most of the noise of the outputs that miss their goals."""
    history = search(recipe, [noise], setup.evaluator, setup.budget)
    setup.evaluator.end_probing()
    fitted, per_noise = noise.fitted(history), noise.excess_per_noise(history)
    excess = {
        setting.group: (fitted(setting) * per_noise).max() for setting in recipe.settings_of(noise.groups(history))
    }
    worst = sorted(excess, key=lambda group: -excess[group])[:_NAMED_GROUPS]
    noisy = (group for group in worst if excess[group] > excess[worst[0]] / 10)
    return tuple(name for group in noisy for name in group.layers[:3] or group.nodes)
