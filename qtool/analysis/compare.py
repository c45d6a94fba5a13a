"""Running a model beside its float reference: fidelity, accuracy and speed."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qtool.analysis.execution import OptimizedNode
from qtool.analysis.inspected import InspectedModel, blamed_on, normalize
from qtool.analysis.layers import compare_layers
from qtool.analysis.outputs import AccuracyMeter, OutputMeter
from qtool.analysis.report import Accuracy, Comparison, LayerError, OutputError
from qtool.analysis.speed import kernel_times, measure_latency, profile
from qtool.errors import InputError, listed
from qtool.feeds import Feed, Feeds, Outputs
from qtool.graph.load import ModelFile
from qtool.graph.query import input_specs, output_names
from qtool.progress import track
from qtool.runtime.session import RuntimeRefusal, Session

logger = logging.getLogger(__name__)

_TIMED_FEEDS = 2
_LAYER_FEEDS = 8
_CHECK_DATA = "check that the data suits the model"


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
    """A few whole feeds, their state included, that the model is known to run on."""
    with blamed_on(inspected.path, f"run it on {feeds.source}", _CHECK_DATA):
        stream = feeds.workload.calls(inspected.session.run, itertools.islice(feeds, _TIMED_FEEDS))
        found = [feed for feed, _ in stream]
    if not found:
        raise InputError(feeds.source, "holds no feeds", "give data with at least one sample")
    return found


def compare(
    inspected: InspectedModel,
    reference: ModelFile,
    feeds: Feeds,
    timed: list[Feed],
    labels: np.ndarray | None,
    rescaled: Mapping[str, int],
    min_speedup: float | None,
) -> tuple[Comparison, dict[OptimizedNode, float]]:
    """The comparison, and the milliseconds that each of the model's optimized nodes takes."""
    with blamed_on(reference.path, "load it", "give --reference the float model that was quantized"):
        session = Session(reference.path, inspected.threads)
    count, outputs, accuracy = _compare_outputs(inspected, session, reference.path, feeds, labels)
    with blamed_on(reference.path, f"run it on {feeds.source}", _CHECK_DATA):
        logger.info("Timing both models")
        latency = measure_latency(session, inspected.session, timed, inspected.threads, min_speedup)
        del session
        before = profile(reference.path, timed, inspected.threads, latency.reference_ms.median)
        after = profile(inspected.runnable, timed, inspected.threads, latency.model_ms.median)
    comparison = Comparison(
        str(reference.path),
        reference.size,
        count,
        outputs,
        accuracy,
        latency.speedup.median,
        latency,
        kernel_times(before, after),
        *_compare_layers(inspected, reference.model, feeds, rescaled),
    )
    return comparison, {
        kernel_node: after.node_ms.get(kernel_node.node.name, 0.0) for kernel_node in inspected.execution.nodes
    }


def _compare_outputs(
    inspected: InspectedModel, reference: Session, reference_path: Path, feeds: Feeds, labels: np.ndarray | None
) -> tuple[int, tuple[OutputError, ...], Accuracy | None]:
    # State goes last: the first output is taken as the model's answer.
    meters = [
        OutputMeter(name)
        for name in sorted(output_names(inspected.model), key=lambda name: name in feeds.workload.state)
    ]
    scorer = None if labels is None else AccuracyMeter(meters[0].name, labels)
    current: list[Feed] = []

    def stream(session: Session, path: Path) -> Iterator[Outputs]:
        """Each model carries its own state, so that drift is measured; the data is read once for both."""
        with blamed_on(path, f"run it on {feeds.source}", _CHECK_DATA):
            for _, outputs in feeds.workload.calls(session.run, (current[0] for _ in itertools.count())):
                yield outputs

    streams = stream(reference, reference_path), stream(inspected.session, inspected.path)
    count = 0
    for feed in track(feeds, "Comparing outputs", feeds.count):
        current[:], count = [feed], count + 1
        wanted, got = map(next, streams)
        for meter in meters:
            meter.add(wanted[meter.name], got[meter.name])
        if scorer:
            scorer.add(wanted[scorer.output], got[scorer.output])
    return count, tuple(meter.result() for meter in meters), scorer.result() if scorer else None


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
