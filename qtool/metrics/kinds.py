"""Telling each output's kind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qtool.errors import InputError, nearest
from qtool.metrics.classes import Classes, Labels, Probability, Tokens
from qtool.metrics.ctc import CTC
from qtool.metrics.detections import Detections
from qtool.metrics.metric import Clues, Metric
from qtool.metrics.signal import Embedding, Signal, State

# An output is of the first kind that is evident.
METRICS: tuple[type[Metric], ...] = (Detections, State, Labels, Tokens, CTC, Classes, Probability, Embedding, Signal)
KINDS = tuple(sorted({metric.kind for metric in METRICS}))


def tell_kinds(clues: Clues, stated: Mapping[str, str]) -> list[Metric]:
    """A metric for each output, or for each group that is read together. `stated` has the kinds that the user gave."""
    for name in stated:
        if name not in clues.heads:
            raise InputError(f"--output-kind {name}", "names no output of the model", nearest(name, clues.heads))
    found = {name: _metric_of(replace(clues, name=name), stated.get(name)) for name in clues.heads}
    metrics: list[Metric] = []
    for metric in sorted(found.values(), key=lambda metric: -len(metric.outputs)):
        taken = any(metric.name in other.outputs for other in metrics)
        if not taken or stated.get(metric.name, Detections.kind) != Detections.kind:
            metrics.append(metric)
    order = list(clues.heads)
    return sorted(metrics, key=lambda metric: (isinstance(metric, State), order.index(metric.name)))


def readings(clues: Clues, *kinds: str) -> Iterator[Metric]:
    """The metrics of these kinds that the output's values allow."""
    return filter(None, (metric.read(clues) for metric in METRICS if metric.kind in kinds))


def _metric_of(clues: Clues, kind: str | None) -> Metric:
    if kind is None:
        return next(metric for metric in readings(clues, *KINDS) if metric.is_evident(clues))
    if metric := next(readings(clues, kind), None):
        return metric
    fits = sorted({metric.kind for metric in readings(clues, *KINDS)})
    fact = f"does not fit the shape or the values of output '{clues.name}'"
    raise InputError(f"--output-kind {clues.name}={kind}", fact, f"it can be read as {', '.join(fits)}")
