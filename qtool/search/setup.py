"""Getting a search ready: what things cost, how much it may spend, and which feeds it uses for what."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qtool.calibration.statistics import MIN_FEEDS, Calibration
from qtool.config.schema import AUTO, Choice, Choices, Config
from qtool.feeds import Feed
from qtool.formats.blocks import BLOCKS4
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.parameters.activations import ActivationData
from qtool.plan.node_info import NodeInfo
from qtool.runtime.streamed import is_streamed, open_session
from qtool.runtime.trace import trace_calls, weighted
from qtool.search.budget import Budget, Deadline
from qtool.search.candidates import Candidates
from qtool.search.evaluator import RecipeEvaluator
from qtool.search.judge import Judge
from qtool.search.methods import METHODS, ROTATION, Subject, plain
from qtool.search.recipes import Recipe, Recipes
from qtool.search.roles import assign_roles
from qtool.search.speed import Corrections, SpeedModel, adds_bias_apart
from qtool.targets.costs import node_costs
from qtool.targets.target import Target

# The shares of the budget that the feeds of one trial, and of one probe, may take.
TRIAL_SHARE, PROBE_SHARE = 0.05, 0.01
# The most multiply-adds and feeds to spend on sampling the layers' inputs. They do not depend on the budget, since a
# saved config must round the weights as its search did.
_SAMPLING_WORK, _SAMPLED_FEEDS = 100e9, 32
_USEFUL_FEEDS = 400  # more calibration data than this makes no search better


@dataclass(frozen=True)
class SearchSetup:
    """`searches` is false if the config leaves nothing open, so that `start` is the result."""

    start: Recipe
    evaluator: RecipeEvaluator
    budget: Budget
    target: Target
    searches: bool


def set_up(
    model: ir.Model,
    info: Mapping[str, NodeInfo],
    requested: Choices,
    config: Config,
    calibration: Calibration,
    make_judge: Callable[[Sequence[Feed]], Judge],
    deadline: Deadline,
    target: Target,
    corrections: Corrections,
    *,
    timed: bool,
    threads: int,
) -> SearchSetup:
    workload = calibration.workload
    is_language_model = workload.phase_of(calibration.samples[0]) is not None
    # Any feed may be the one that takes a branch.
    traced = [*calibration.samples, *(() if workload.ordered else calibration.held_out)]
    traced = traced[: _SAMPLED_FEEDS if any(model.graph.subgraphs()) else 1 if is_language_model else MIN_FEEDS]
    seen = trace_calls(model, traced, threads, workload)
    sizes = in_use = Sizes(weighted(seen, [1 / len(traced)] * len(seen)))
    if weights := workload.in_use(traced, [call for call, _ in seen]):
        in_use = Sizes(weighted(seen, weights))
    del seen
    work = sum(multiply_adds(known.node, sizes) for known in info.values())
    # Rounding a language model's wide layers takes thousands of tokens. A large one in 8 bits gains too little by them.
    is_narrow = requested.common.format == BLOCKS4.name
    is_worth_more = is_language_model and (is_narrow or not is_streamed(model))
    least = 2 * MIN_FEEDS * (3 if is_worth_more else 1)
    samples = calibration.samples[: max(min(int(_SAMPLING_WORK / max(work, 1)), _SAMPLED_FEEDS), least)]
    candidates = Candidates(model, ActivationData(model, info, calibration.tensors, samples, threads))

    if requested.common.rotation == AUTO and not config.search_fidelity:  # as in the configs that qtool 0.2.0 saved
        requested = requested.with_common(Choice(rotation=False))
    choices = plain(requested)
    searches = config.search_fidelity or choices != requested
    if requested.common.attention == AUTO and config.search_speed and config.search_fidelity:
        choices = choices.with_common(Choice(attention=True))  # each goes back to float if that is quicker or needed
    if is_narrow and config.search_fidelity:  # the search gives them more bits if need be
        tables = (name for name, known in info.items() if known.layer and known.layer.holds_table)
        choices = choices.with_nodes({name: Choice(format=choices.of(name).format) for name in tables})
    speed = SpeedModel(candidates, choices, in_use, target, corrections, decides=config.search_speed or timed)

    seconds = {name: node_costs(target, known.node, known.layer, sizes)[0] / 1e9 for name, known in info.items()}
    float_feed = max(sum(seconds.values()), 1e-9)
    are_texts = all((workload.phase_of(feed) or ("",))[0] == "prompt" for feed in samples)
    # The texts that were sampled have had their runs already. Whoever asks for 4 bits expects a longer search.
    spent = len(samples) if are_texts and not is_narrow else 0
    budget = Budget.of(float_feed * min(calibration.feed_count - spent, _USEFUL_FEEDS), config.effort, deadline)
    # A candidate's price is that of a real use, and the feeds of a trial may gain less from int8 than that.
    trial_feed = float_feed * _int8_share(target, info, sizes) / _int8_share(target, info, in_use)
    int8_feed = trial_feed * speed.time(candidates.plan(choices), ())
    roles = assign_roles(calibration, int(TRIAL_SHARE * budget.seconds / int8_feed), searches=searches)
    judge = make_judge(roles.feeds)
    if timed:
        calls = workload.calls(open_session(model, threads).run, roles.feeds[:2])
        speed.time_candidates(choices, [feed for feed, _ in calls], threads)

    recipes = Recipes(Subject(candidates, requested, sizes), choices, speed, moves_layers=config.search_fidelity)
    methods = {name for name, method in METHODS.items() if method.usually_helps and searches}
    # A range found at run time saves the pass that adds a bias, and at a step of one token it is a range per row.
    nodes = recipes.plan(Recipe(frozenset())).nodes
    if is_language_model or any(adds_bias_apart(info[name], planned) for name, planned in nodes.items()):
        methods.add("dynamic")
    if is_language_model and searches:
        methods.add(ROTATION)
    probed = max(int(PROBE_SHARE * budget.seconds / float_feed), 1)
    evaluator = RecipeEvaluator(recipes, judge, roles, seconds, trial_feed, probed, threads, config.profile.codes)
    return SearchSetup(Recipe(frozenset(methods)), evaluator, budget, target, searches)


def _int8_share(target: Target, info: Mapping[str, NodeInfo], sizes: Sizes) -> float:
    costs = [node_costs(target, known.node, known.layer, sizes) for known in info.values()]
    return max(sum(map(min, costs)), 1e-9) / max(sum(in_float for in_float, _ in costs), 1e-9)
