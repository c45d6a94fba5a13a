"""Streaming feeds through a model into statistics."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qtool.calibration.labels import Provenance, key_of, trace_provenance
from qtool.calibration.reservoir import (
    FOR_COUNTING,
    FOR_STEPS,
    FOR_STREAMS,
    USUAL,
    Capacity,
    Reservoir,
    content_rank,
    sample_of,
)
from qtool.calibration.settling import Settling
from qtool.calibration.statistics import MIN_FEEDS, Calibration, TensorStatistics
from qtool.errors import InputError
from qtool.feeds import Feed, Feeds, Outputs, Workload
from qtool.progress import track
from qtool.runtime.session import RuntimeRefusal
from qtool.runtime.streamed import is_streamed, open_session
from qtool.runtime.trace import Tracer

logger = logging.getLogger(__name__)

# The tensors to observe, each with the axes on which layers read its channels.
Wanted = Mapping[str, tuple[int, ...]]


class _Collector:
    def __init__(self, model: ir.Model, wanted: Wanted, threads: int) -> None:
        self._tracer, self._wanted = Tracer(model, wanted, threads), wanted
        self.tensors = {name: TensorStatistics() for name in wanted}

    def run(self, feed: Feed) -> Outputs:
        return self._tracer.run(feed, self._add)

    def _add(self, name: str, array: np.ndarray) -> None:
        self.tensors[name].add(array, self._wanted[name])


def collect(
    model: ir.Model,
    wanted: Wanted,
    feeds: Feeds,
    blank: Calibration,
    threads: int,
    *,
    counting: bool = False,
    must_stop: Callable[[], bool] = lambda: False,
) -> Calibration:
    """Fill in a calibration. A recurrent model holds out the end of its stream, any other a sample of its feeds.

    With `counting`, it holds out as many as a count of answers needs.
    """
    collector, workload = _Collector(model, wanted, threads), feeds.workload
    held_out, samples = map(Reservoir, capacities := _capacities(workload, counting=counting))
    read: list[tuple[str, int]] = []

    def not_held_out() -> Iterator[Feed]:
        for feed in feeds:
            read.append((key_of(feed, workload), next((len(array) for array in feed.values() if array.ndim), 1)))
            yield from held_out.offer(feed, -len(read) if workload.ordered else content_rank(feed))
            if len(read) >= 2 * MIN_FEEDS and must_stop():
                break
        for index, feed in enumerate(held_out.release_above(_held_out_count(len(read)))):
            if index >= MIN_FEEDS and must_stop():
                break
            yield feed

    def to_observe() -> Iterator[Feed]:
        is_dear = not workload.ordered and (bool(workload.state) or is_streamed(model))
        total = feeds.count and feeds.count - min(_held_out_count(feeds.count), capacities[0].feeds)
        for feed in track(not_held_out(), "calibrating", total):
            if is_dear and settling.skips():
                samples.offer(feed, content_rank(feed))
            else:
                yield feed
                if is_dear:
                    settling.note_feed()

    carried: Feed = {}
    observed, settling = 0, Settling(collector.tensors)
    try:
        for (feed, outputs), *_ in workload.episodes(collector.run, to_observe()):
            samples.offer(feed, content_rank(feed))
            carried, observed = {target: outputs[source] for source, target in workload.state.items()}, observed + 1
    except RuntimeRefusal as error:
        raise fails_on(feeds.source, error) from error
    if settling.skipped:
        logger.info("the statistics settled, so they come from %d of %d feeds", observed, observed + settling.skipped)
    kept = held_out.feeds
    if workload.ordered and kept:
        kept = (carried | kept[-1], *kept[-2::-1])
    return dataclasses.replace(
        blank,
        feed_count=observed + settling.skipped + len(kept),
        tensors=collector.tensors,
        held_out=kept,
        samples=samples.feeds,
        workload=workload,
        provenance=trace_provenance(read, (*kept, *samples.feeds), feeds),
    )


def _held_out_count(feeds: int) -> int:
    """Return a fifth of the feeds for steering and a fifth for the verdict, or a quarter for both if they are few."""
    if feeds // 5 >= MIN_FEEDS:
        return 2 * (feeds // 5)
    return max(feeds // 4, min(feeds - 1, 1))


def _capacities(workload: Workload, *, counting: bool) -> tuple[Capacity, Capacity]:
    """For the feeds that are held out, and for the sample of the others."""
    usual = FOR_STEPS if workload.state and not workload.ordered else USUAL
    each_role = FOR_STREAMS if workload.ordered else usual
    return FOR_COUNTING if counting else each_role._replace(feeds=2 * each_role.feeds), usual


def check_held_out(calibration: Calibration, model: ir.Model, source: str, threads: int) -> None:
    """A bad feed among these would otherwise come to light only in a search."""
    try:
        for _ in calibration.workload.calls(
            open_session(model, threads).run, track(calibration.held_out, "checking the held-out feeds")
        ):
            pass
    except RuntimeRefusal as error:
        raise fails_on(source, error) from error


def fails_on(source: object, error: RuntimeRefusal) -> InputError:
    return InputError(source, f"the model fails on one of its feeds ({error})", "check the feeds' shapes and values")


def complete(calibration: Calibration, model: ir.Model, wanted: Wanted, threads: int) -> Calibration:
    """Observe, on the sampled feeds, tensors that the calibration lacks: another config or release may want others."""

    def lacks(name: str) -> bool:
        known = calibration.tensors.get(name)
        return known is None or not known.count or not set(wanted[name]) <= set(known.channels)

    if not (missing := {name: axes for name, axes in wanted.items() if lacks(name)}):
        return calibration
    observer = _Collector(model, missing, threads)
    try:
        for _ in calibration.workload.calls(observer.run, calibration.samples):
            pass
    except RuntimeRefusal as error:
        raise fails_on("the calibration", error) from error
    return dataclasses.replace(calibration, tensors=calibration.tensors | observer.tensors)


def _content_order(part: Calibration) -> tuple[object, ...]:
    sums = [channels.total.tobytes() for found in part.tensors.values() for channels in found.channels.values()]
    return [content_rank(feed) for feed in (*part.samples, *part.held_out)], part.feed_count, sums


def merge(parts: Sequence[Calibration], *, counting: bool = False) -> Calibration:
    """One calibration from several of the same model, whatever their order."""
    if len(parts) == 1:
        return parts[0]
    ordered = sorted(parts, key=_content_order)
    tensors: dict[str, TensorStatistics] = {}
    for part in ordered:
        for name, statistics in part.tensors.items():
            tensors.setdefault(name, TensorStatistics()).merge(statistics)
    aside, usual = _capacities(ordered[0].workload, counting=counting)
    held_out: Iterable[Feed] = (feed for part in ordered for feed in part.held_out)
    return dataclasses.replace(
        ordered[0],
        feed_count=sum(part.feed_count for part in parts),
        tensors=tensors,
        held_out=tuple(held_out)[: aside.feeds] if ordered[0].workload.ordered else sample_of(held_out, aside),
        samples=sample_of((feed for part in ordered for feed in part.samples), usual),
        provenance=Provenance(labels={key: own for part in ordered for key, own in part.provenance.labels.items()}),
        skipped_rewrites=tuple(sorted({name for part in parts for name in part.skipped_rewrites})),
    )
