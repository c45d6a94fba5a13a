"""Runs a model beside its float reference, to measure fidelity, accuracy and speed."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Mapping

import onnx_ir as ir

from qtool.analysis.execution.inspected import InspectedModel, attributed_to, normalize, running_on
from qtool.analysis.execution.runs import OptimizedNode
from qtool.analysis.execution.speed import kernel_times, measure_latency, profile, token_rates
from qtool.analysis.fidelity.comparison import Comparison, LayerError, Rate
from qtool.analysis.fidelity.layers import compare_layers
from qtool.analysis.fidelity.outputs import Criteria, compare_outputs
from qtool.errors import InputError, listed
from qtool.feeds import Feed, Feeds
from qtool.graph.load import ModelFile
from qtool.graph.query import input_specs, output_names, top_graphs
from qtool.runtime.session import RuntimeRefusal, Session

logger = logging.getLogger(__name__)

_TIMED_FEEDS = 2
_LAYER_FEEDS = 8


def check_interface(model: ir.Model, reference: ModelFile) -> None:
    def inputs(of: ir.Model) -> set[str]:
        return {f"{spec.name} ({spec.dtype})" for spec in input_specs(of)}

    for noun, ours, theirs in (
        ("inputs", inputs(model), inputs(reference.model)),
        ("outputs", set(output_names(model)), set(output_names(reference.model))),
    ):
        if ours != theirs:
            extra, lacking = (listed(sorted(names), "") or "none" for names in (theirs - ours, ours - theirs))
            fact = f"has the {noun} {extra} where the model has {lacking}"
            raise InputError(reference.path, fact, "give --reference the float model that was quantized")


def first_feeds(inspected: InspectedModel, feeds: Feeds) -> list[Feed]:
    """Return a few complete feeds, their state included, that the model is known to run on."""
    with running_on(inspected.path, feeds):
        stream = feeds.workload.calls(inspected.session.run, itertools.islice(feeds, _TIMED_FEEDS))
        found = [feed for feed, _ in stream]
    if not found:
        raise InputError(feeds.source, "holds no feeds", "give data with at least one sample")
    return found


def compare(
    inspected: InspectedModel,
    reference: ModelFile,
    feeds: Feeds,
    calls: list[Feed],
    criteria: Criteria,
    rescaled: Mapping[str, int],
    min_speedup: float | None,
) -> tuple[Comparison, dict[OptimizedNode, float]]:
    """Return the comparison, and the milliseconds that each of the model's optimized nodes takes on `calls`."""
    threads, workload = inspected.threads, feeds.workload
    _open(reference, threads)  # and let go, so that the float weights are never in two sessions at once
    for graph in top_graphs(reference.model):
        graph.sort()
    found = compare_outputs(inspected, reference, feeds, criteria)

    # A language model's speed is that of a step, since a reply takes many.
    steps = [(call, phase[1]) for call in calls if (phase := workload.phase_of(call)) and phase[0] == "step"]
    timed = [call for call, _ in steps[:1]] or calls
    session = _open(reference, threads)
    with running_on(reference.path, feeds):
        logger.info("Timing both models")
        latency = measure_latency(session, inspected.session, timed, threads, min_speedup)
        prompts = [call for call in calls if all(call is not step for step, _ in steps)]
        rates = token_rates(session, inspected.session, prompts, workload)
        del session
        before = profile(reference.path, timed, threads, latency.reference_ms.median)
        after = profile(inspected.runnable, timed, threads, latency.model_ms.median)
    for _, tokens in steps[:1]:
        rates += (Rate("step", *(1000 * tokens / ms.median for ms in (latency.reference_ms, latency.model_ms))),)
    comparison = Comparison(
        str(reference.path),
        reference.size,
        found.assessment.feeds,
        found.outputs,
        found.accuracy,
        latency.speedup.median,
        latency,
        kernel_times(before, after),
        *_compare_layers(inspected, reference.model, feeds, rescaled),
        metric=found.assessment.metric,
        goals=found.assessment.goals,
        changes=found.changes,
        rates=rates,
    )
    return comparison, {each: after.node_ms.get(each.node.name, 0.0) for each in inspected.execution.nodes}


def _open(reference: ModelFile, threads: int) -> Session:
    with attributed_to(reference.path, "load it", "give --reference the float model that was quantized"):
        return Session(reference.path, threads)


def _compare_layers(
    inspected: InspectedModel, reference: ir.Model, feeds: Feeds, rescaled: Mapping[str, int]
) -> tuple[tuple[LayerError, ...], tuple[LayerError, ...]]:
    logger.info("Comparing layers")
    normalize(reference)
    try:
        return compare_layers(
            inspected, reference, lambda: itertools.islice(feeds, _LAYER_FEEDS), feeds.workload, rescaled
        )
    except RuntimeRefusal as refusal:
        logger.warning("the layers could not be compared: %s", refusal)
        return (), ()
