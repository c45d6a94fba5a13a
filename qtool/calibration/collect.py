"""Streaming feeds through a model into statistics."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qtool.calibration.reservoir import MAX_FEEDS, MAX_STREAM_FEEDS, Reservoir, content_rank, sample_of
from qtool.calibration.statistics import Calibration, TensorStatistics
from qtool.errors import InputError
from qtool.feeds import Feed, Feeds, Outputs
from qtool.progress import track
from qtool.runtime.session import RuntimeRefusal, Session
from qtool.runtime.trace import Tracer

# The tensors to observe, each with the axes on which layers read its channels.
Wanted = Mapping[str, tuple[int, ...]]
_HELD_OUT_SHARE = 4  # at most one feed in this many


class _Collector:
    def __init__(self, model: ir.Model, wanted: Wanted, threads: int) -> None:
        self._tracer, self._wanted = Tracer(model, wanted, threads), wanted
        self.tensors = {name: TensorStatistics() for name in wanted}

    def run(self, feed: Feed) -> Outputs:
        return self._tracer.run(feed, self._add)

    def _add(self, name: str, array: np.ndarray) -> None:
        self.tensors[name].add(array, self._wanted[name])


def collect(model: ir.Model, wanted: Wanted, feeds: Feeds, blank: Calibration, threads: int) -> Calibration:
    """Fill in a calibration. A recurrent model holds out the end of its stream, any other a sample of its feeds."""
    observer = _Collector(model, wanted, threads)
    held_out, samples = Reservoir(MAX_STREAM_FEEDS if feeds.workload.ordered else MAX_FEEDS), Reservoir()
    count = 0

    def not_held_out() -> Iterator[Feed]:
        nonlocal count
        for count, feed in enumerate(track(feeds, "calibrating", feeds.count), 1):
            yield from held_out.offer(feed, -count if feeds.workload.ordered else content_rank(feed))
        yield from track(held_out.release_above(max(count // _HELD_OUT_SHARE, min(count - 1, 1))), "calibrating")

    carried: Feed = {}
    try:
        for feed, outputs in feeds.workload.calls(observer.run, not_held_out()):
            samples.offer(feed, content_rank(feed))
            carried = {target: outputs[source] for source, target in feeds.workload.state.items()}
        kept = held_out.feeds
        if feeds.workload.ordered and kept:
            kept = (carried | kept[-1], *kept[-2::-1])
        tensors = observer.tensors
        del observer
        # A bad feed among these would otherwise come to light only in the search.
        for _ in feeds.workload.calls(Session(model, threads).run, track(kept, "checking the held-out feeds")):
            pass
    except RuntimeRefusal as error:
        raise _fails_on(feeds.source, error) from error
    return dataclasses.replace(
        blank, feed_count=count, tensors=tensors, held_out=kept, samples=samples.feeds, workload=feeds.workload
    )


def _fails_on(source: object, error: RuntimeRefusal) -> InputError:
    return InputError(source, f"the model fails on one of its feeds ({error})", "check the feeds' shapes and values")


def complete(calibration: Calibration, model: ir.Model, wanted: Wanted, threads: int) -> Calibration:
    """Observe, on the kept feeds, tensors that the calibration lacks: another config or release may want others."""

    def lacks(name: str) -> bool:
        known = calibration.tensors.get(name)
        return known is None or not known.count or not set(wanted[name]) <= set(known.channels)

    if not (missing := {name: axes for name, axes in wanted.items() if lacks(name)}):
        return calibration
    observer = _Collector(model, missing, threads)
    try:
        for _ in calibration.workload.calls(observer.run, (*calibration.samples, *calibration.held_out)):
            pass
    except RuntimeRefusal as error:
        raise _fails_on("the calibration", error) from error
    return dataclasses.replace(calibration, tensors=calibration.tensors | observer.tensors)


def _content_order(part: Calibration) -> tuple[object, ...]:
    sums = [channels.total.tobytes() for found in part.tensors.values() for channels in found.channels.values()]
    return [content_rank(feed) for feed in (*part.samples, *part.held_out)], part.feed_count, sums


def merge(parts: Sequence[Calibration]) -> Calibration:
    """One calibration from several of the same model, whatever their order."""
    if len(parts) == 1:
        return parts[0]
    ordered = sorted(parts, key=_content_order)
    tensors: dict[str, TensorStatistics] = {}
    for part in ordered:
        for name, statistics in part.tensors.items():
            tensors.setdefault(name, TensorStatistics()).merge(statistics)
    held_out: Iterable[Feed] = (feed for part in ordered for feed in part.held_out)
    return dataclasses.replace(
        ordered[0],
        feed_count=sum(part.feed_count for part in parts),
        tensors=tensors,
        held_out=tuple(held_out)[:MAX_STREAM_FEEDS] if ordered[0].workload.ordered else sample_of(held_out),
        samples=sample_of(feed for part in ordered for feed in part.samples),
        skipped_rewrites=tuple(sorted({name for part in parts for name in part.skipped_rewrites})),
    )
