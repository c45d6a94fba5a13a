"""Telling each output's kind."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from qtool.errors import InputError, nearest
from qtool.metrics.chosen import ChosenClasses, NamedClasses
from qtool.metrics.classes import Classes, Probability, Tokens
from qtool.metrics.ctc import CTC
from qtool.metrics.detections import Detections
from qtool.metrics.metric import Clues, Metric
from qtool.metrics.signal import Embedding, Signal, State
from qtool.ops.patterns.heads import Head

# An output that is in no group of detections is of the first kind that is evident.
METRICS: tuple[type[Metric], ...] = (
    State, ChosenClasses, NamedClasses, Tokens, CTC, Classes, Probability, Embedding, Signal, Detections,
)  # fmt: skip
KINDS = tuple(sorted({metric.kind for metric in METRICS}))


def tell_kinds(clues: Clues, stated: Mapping[str, str]) -> list[Metric]:
    """A metric for each output, or for each group that is read together. `stated` has the kinds that the user gave."""
    for name in stated:
        if name not in clues.heads:
            raise InputError(f"--output-kind {name}", "names no output of the model", nearest(name, clues.heads))
    picked = {name: Head.SELECTION for name, kind in stated.items() if kind == Detections.kind}
    clues = replace(clues, heads={**clues.heads, **picked})
    metrics = _groups(clues, stated)
    grouped = {name for metric in metrics for name in metric.outputs}
    metrics += [_metric_of(replace(clues, name=name), stated.get(name)) for name in clues.heads if name not in grouped]
    order = list(clues.heads)
    return sorted(metrics, key=lambda metric: (isinstance(metric, State), order.index(metric.name)))


def readings(clues: Clues, *kinds: str) -> Iterator[Metric]:
    """The metrics of these kinds that the output's values allow."""
    return filter(None, (metric.read(clues) for metric in METRICS if metric.kind in kinds))


def as_stated(metric: Metric) -> Metric:
    """For an output whose kind the user has given or implied."""
    return replace(metric, guessed=False) if isinstance(metric, Classes) else metric


def _groups(clues: Clues, stated: Mapping[str, str]) -> list[Metric]:
    """Detections, each with the outputs that go with its boxes."""
    free = {name: head for name, head in clues.heads.items() if stated.get(name, Detections.kind) == Detections.kind}
    groups: list[Metric] = []
    for name in clues.heads:
        if free.get(name) == Head.SELECTION and (group := Detections.read(replace(clues, name=name, heads=free))):
            groups.append(group)
            free = {other: head for other, head in free.items() if other not in group.outputs}
    return groups


def _metric_of(clues: Clues, kind: str | None) -> Metric:
    if kind is None:
        return next(metric for metric in readings(clues, *KINDS) if metric.is_evident(clues))
    if metric := next(readings(clues, kind), None):
        return as_stated(metric)
    fits = sorted({metric.kind for metric in readings(clues, *KINDS)})
    fact = f"does not fit the shape or the values of output '{clues.name}'"
    raise InputError(f"--output-kind {clues.name}={kind}", fact, f"it can be read as {', '.join(fits)}")
