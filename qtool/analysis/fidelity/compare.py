"""Runs a model beside its float reference, to measure fidelity, accuracy and speed."""

import itertools
import logging
from collections.abc import Mapping
from dataclasses import astuple

import onnx_ir as ir

from qtool.analysis.execution.inspected import InspectedModel, attributed_to, normalize, running_on
from qtool.analysis.execution.runs import OptimizedNode
from qtool.analysis.execution.speed import kernel_times, measure_speed, profile
from qtool.analysis.fidelity.comparison import Accuracy, Comparison
from qtool.analysis.fidelity.layers import compare_layers
from qtool.analysis.fidelity.outputs import Criteria, compare_outputs
from qtool.errors import InputError, listed
from qtool.feeds import Feed, Feeds
from qtool.graph.load import ModelFile
from qtool.graph.query import input_specs, output_names, top_graphs
from qtool.runtime.session import RuntimeRefusal, Session

logger = logging.getLogger(__name__)

_TIMED_FEEDS = 2
_TIMING_SECONDS = 6.0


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
    threads = inspected.threads
    _open(reference, threads)  # and let go, so that the float weights are never in two sessions at once
    for graph in top_graphs(reference.model):
        graph.sort()
    found, outputs, changes, advice = compare_outputs(inspected, reference, feeds, criteria)

    logger.info("Timing both models")
    with running_on(reference.path, feeds):
        latency, rates, timed = measure_speed(
            _open(reference, threads), inspected.session, calls, feeds.workload, _TIMING_SECONDS, min_speedup
        )
        before = profile(reference.path, timed, threads, latency.reference_ms.median)
        after = profile(inspected.runnable, timed, threads, latency.model_ms.median)

    logger.info("Comparing layers")
    normalize(reference.model)
    try:
        layers = compare_layers(inspected, reference.model, feeds, rescaled)
    except RuntimeRefusal as refusal:
        logger.warning("the layers could not be compared: %s", refusal)
        layers = (), ()
    comparison = Comparison(
        str(reference.path),
        reference.size,
        found.feeds,
        outputs,
        Accuracy(*astuple(found.accuracy)) if found.accuracy else None,
        latency.speedup.median,
        latency,
        kernel_times(before, after),
        *layers,
        metric=found.metric,
        goals=found.goals,
        changes=changes,
        rates=rates,
        batch_dependent=found.batch_dependent,
        batches=found.batches,
        advice=advice,
    )
    node_ms = {name: ms for (_, name), (_, ms) in after.items()}
    return comparison, {each: node_ms.get(each.node.name, 0.0) for each in inspected.execution.nodes}


def _open(reference: ModelFile, threads: int) -> Session:
    with attributed_to(reference.path, "load it", "give --reference the float model that was quantized"):
        return Session(reference.path, threads)
