"""Handing the result of a search to the analysis that checks it."""

from qtool.analysis.verification import Verification, verify_model
from qtool.calibration.statistics import Calibration
from qtool.feeds import Feed
from qtool.graph.query import name_of
from qtool.ops.work import multiply_adds
from qtool.passes.pipeline import FloatModels
from qtool.runtime.session import Session
from qtool.search.run import SearchResult

_TIMED_FEEDS = 2
_HEAVY = 5e9  # multiply-adds, from which one feed takes long enough to time


def verify(prepared: FloatModels, outcome: SearchResult, calibration: Calibration, threads: int) -> Verification:
    promised = [n for n, planned in outcome.plan.nodes.items() if planned.layer and planned.format.own_kernel]
    original = Session(prepared.reference, threads) if calibration.judging_feeds or prepared.feeds else None
    calls = timed_calls(original, calibration, prepared, outcome) if original else []
    decisions, work = outcome.plan.decisions("").nodes, _work(prepared, outcome)
    return verify_model(outcome.model, work, promised, decisions, original, calls, calibration.workload, threads)


def timed_calls(
    original: Session, calibration: Calibration, prepared: FloatModels, outcome: SearchResult
) -> list[Feed]:
    workload, kept = calibration.workload, [*calibration.held_out, *calibration.samples]
    phases = {found[0]: feed for feed in reversed(kept) if (found := workload.phase_of(feed))}
    count = 1 if sum(_work(prepared, outcome).values()) > _HEAVY else _TIMED_FEEDS
    feeds = list(phases.values()) or calibration.judging_feeds[:count] or prepared.feeds
    return [feed for feed, _ in workload.calls(original.run, feeds)]


def _work(prepared: FloatModels, outcome: SearchResult) -> dict[str, float]:
    return {name_of(node): multiply_adds(node, outcome.sizes) for node in prepared.folded.graph.all_nodes()}
