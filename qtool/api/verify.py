"""Handing the result of a search to the analysis that checks it."""

import numpy as np

from qtool.analysis.verification import Verification, verify_model
from qtool.calibration.statistics import Calibration
from qtool.config.schema import Profile
from qtool.feeds import Feed
from qtool.graph.query import name_of
from qtool.ops.work import multiply_adds
from qtool.passes.pipeline import FloatModels
from qtool.runtime.streamed import TimedInPieces, is_streamed, open_session
from qtool.runtime.timing import Timed
from qtool.search.run import SearchResult

_TIMED_FEEDS = 2
_HEAVY = 5e9  # multiply-adds, from which one feed takes long enough to time


def verify(
    prepared: FloatModels,
    outcome: SearchResult,
    calibration: Calibration,
    threads: int,
    elsewhere: Profile | None = None,
) -> Verification:
    promised = [n for n, planned in outcome.plan.nodes.items() if planned.layer and planned.format.own_kernel]
    has_feeds = bool(calibration.judging_feeds or prepared.feeds)
    original, calls = timed_original(calibration, prepared, outcome, threads) if has_feeds else (None, [])
    decisions, work = outcome.plan.decisions("").nodes, _work(prepared, outcome)
    workload, signed = calibration.workload, outcome.plan.activation_type is np.int8
    return verify_model(
        outcome.model, work, promised, decisions, original, calls, workload, threads, signed=signed, elsewhere=elsewhere
    )


def timed_original(
    calibration: Calibration, prepared: FloatModels, outcome: SearchResult, threads: int
) -> tuple[Timed, list[Feed]]:
    """Return the user's model to time, and the calls to time it on."""
    workload, kept = calibration.workload, [*calibration.held_out, *calibration.samples]
    phases = {found[0]: feed for feed in reversed(kept) if (found := workload.phase_of(feed))}
    count = 1 if sum(_work(prepared, outcome).values()) > _HEAVY else _TIMED_FEEDS
    feeds = list(phases.values()) or calibration.judging_feeds[:count] or prepared.feeds
    original = open_session(prepared.reference, threads)
    calls = [feed for feed, _ in workload.calls(original.run, feeds)]
    return TimedInPieces(prepared.reference, calls, threads) if is_streamed(prepared.reference) else original, calls


def _work(prepared: FloatModels, outcome: SearchResult) -> dict[str, float]:
    return {name_of(node): multiply_adds(node, outcome.sizes) for node in prepared.folded.graph.all_nodes()}
