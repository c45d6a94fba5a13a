"""Getting a search ready: what things cost, how much it may spend, and which feeds it uses for what."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qtool.calibration.statistics import Calibration
from qtool.config.schema import AUTO, Choice, Choices, Config
from qtool.feeds import Feed
from qtool.ops.sizes import Sizes
from qtool.ops.work import multiply_adds
from qtool.parameters.activations import ActivationData
from qtool.plan.node_info import NodeInfo
from qtool.runtime.session import Session
from qtool.runtime.trace import trace_shapes
from qtool.search.budget import Budget, Deadline
from qtool.search.candidates import Candidates
from qtool.search.evaluator import Evaluator
from qtool.search.methods import plain
from qtool.search.settings import COMPARISON_SHARE, MIN_FEEDS
from qtool.search.speed import SpeedModel
from qtool.search.trials import Trials
from qtool.targets.costs import node_costs
from qtool.targets.target import Target

# The most multiply-adds and feeds to spend on sampling the layers' inputs. They do not depend on the budget, since a
# saved config must round the weights as its search did.
_SAMPLING_WORK, _SAMPLED_FEEDS = 100e9, 32
_USEFUL_FEEDS = 400  # more calibration data than this makes no search better

MakeEvaluator = Callable[[Sequence[Feed], int], Evaluator]


@dataclass(frozen=True)
class SearchSetup:
    """`start` has the user's choices at their plainest, with all in float that is faster so."""

    trials: Trials
    speed: SpeedModel
    start: Choices
    sizes: Sizes
    threads: int
    target: Target


def set_up(
    model: ir.Model,
    info: Mapping[str, NodeInfo],
    requested: Choices,
    config: Config,
    calibration: Calibration,
    make_evaluator: MakeEvaluator,
    deadline: Deadline,
    target: Target,
    *,
    timed: bool,
    threads: int,
) -> SearchSetup:
    workload = calibration.workload
    is_language_model = workload.phase_of(calibration.samples[0]) is not None
    # Any feed may be the one that takes a branch.
    traced = [*calibration.samples, *(() if workload.ordered else calibration.held_out)]
    traced = traced[: _SAMPLED_FEEDS if any(model.graph.subgraphs()) else 1 if is_language_model else MIN_FEEDS]
    sizes = Sizes(trace_shapes(model, traced, threads, workload))
    work = sum(multiply_adds(known.node, sizes) for known in info.values())
    # Rounding a language model's wide layers takes thousands of tokens.
    least = 2 * MIN_FEEDS * (3 if is_language_model else 1)
    samples = calibration.samples[: max(min(int(_SAMPLING_WORK / max(work, 1)), _SAMPLED_FEEDS), least)]
    candidates = Candidates(model, ActivationData(model, info, calibration.tensors, samples, threads))

    start = plain(requested)
    if requested.common.attention == AUTO and config.search_speed and config.search_fidelity:
        start = start.with_common(Choice(attention=True))  # each goes back to float if that is quicker or needed
    speed = SpeedModel(candidates, start, sizes, target, decides=config.search_speed or timed)
    seconds = {name: node_costs(target, known.node, known.layer, sizes)[0] / 1e9 for name, known in info.items()}
    feed_seconds = max(sum(seconds.values()), 1e-9)
    budget = Budget(feed_seconds * min(calibration.feed_count, _USEFUL_FEEDS), config.effort, deadline)
    share = speed.regions.time(speed.switches()) / (speed.regions.float_time or 1) or 1.0

    affordable = int(COMPARISON_SHARE * budget.total / feed_seconds * min(2 / share, 4))
    aside = (
        calibration.judging_feeds
        if config.counts_answers
        else calibration.judging_feeds[: max(affordable, 2 * MIN_FEEDS)]
    )
    # Rare feeds can make most of the noise, so more feeds help even if they had a part in the ranges.
    others = calibration.samples if calibration.held_out and (config.search_fidelity or config.default_goals) else ()
    feeds = [*aside, *others][: None if config.counts_answers else max(len(aside), affordable)]
    evaluator = make_evaluator(feeds, len(aside))
    if timed:
        calls = workload.calls(Session(model, threads).run, feeds[:2])
        speed.time_candidates(start, [feed for feed, _ in calls], threads)
    trials = Trials(candidates, evaluator, budget, sizes, seconds, share, threads)
    return SearchSetup(trials, speed, speed.settle(start, {}), sizes, threads, target)
