"""The kinds of output, each with its metric and its recognizer, and the choice among an output's readings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from qtool.errors import InputError, nearest
from qtool.metrics.chosen import ChosenClasses
from qtool.metrics.classes import Classes, Probability, Tokens
from qtool.metrics.ctc import CTC
from qtool.metrics.detections import Detections
from qtool.metrics.metric import Metric
from qtool.metrics.recognition import classes, ctc, detections, signals
from qtool.metrics.recognition.clues import Clues, Evidence, Reading
from qtool.metrics.signal import Embedding, Signal, State
from qtool.ops.patterns.heads import Head

# An output that is in no group of detections is judged by the first reading that has evidence.
METRICS: dict[type[Metric], Callable[[Clues], Reading | None]] = {
    State: signals.as_state,
    ChosenClasses: classes.as_chosen_classes,
    Tokens: classes.as_tokens,
    CTC: ctc.as_ctc,
    Classes: classes.as_classes,
    Probability: classes.as_probability,
    Embedding: signals.as_embedding,
    Signal: signals.as_signal,
    Detections: detections.as_detections,
}
KINDS = tuple(sorted({metric.kind for metric in METRICS}))
_STATED = Evidence("user", "--output-kind says so")


def recognize(clues: Clues, kinds: Sequence[str] = KINDS) -> Iterator[Reading]:
    """Yield every reading of these kinds that the output's values allow, the preferred one first."""
    return filter(None, (recognizer(clues) for metric, recognizer in METRICS.items() if metric.kind in kinds))


def choose_readings(clues: Clues, stated: Mapping[str, str]) -> list[Reading]:
    """Return one reading for each output or group of detections. `stated` has the kinds that the user gave."""
    for name in stated:
        if name not in clues.heads:
            raise InputError(f"--output-kind {name}", "names no output of the model", nearest(name, clues.heads))
    picked = {name: Head.SELECTION for name, kind in stated.items() if kind == Detections.kind}
    clues = replace(clues, heads={**clues.heads, **picked})
    chosen = _detection_groups(clues, stated)
    grouped = {name for reading in chosen for name in reading.metric.outputs}
    chosen += [_choose(replace(clues, name=name), stated.get(name)) for name in clues.heads if name not in grouped]
    order = list(clues.heads)
    return sorted(chosen, key=lambda reading: (isinstance(reading.metric, State), order.index(reading.metric.name)))


def confirmed(reading: Reading, evidence: Evidence) -> Reading:
    """Return the reading on the user's word. The offset of logits then no longer counts."""
    metric = reading.metric
    return Reading(replace(metric, offset_counts=False) if isinstance(metric, Classes) else metric, evidence)


def _detection_groups(clues: Clues, stated: Mapping[str, str]) -> list[Reading]:
    free = {name: head for name, head in clues.heads.items() if stated.get(name, Detections.kind) == Detections.kind}
    groups: list[Reading] = []
    for name in clues.heads:
        if free.get(name) != Head.SELECTION:
            continue
        if group := detections.as_detections(replace(clues, name=name, heads=free)):
            groups.append(confirmed(group, _STATED) if name in stated else group)
            free = {other: head for other, head in free.items() if other not in group.metric.outputs}
    return groups


def _choose(clues: Clues, kind: str | None) -> Reading:
    if kind is None:
        return next(reading for reading in recognize(clues) if reading.evidence)
    if reading := next(recognize(clues, [kind]), None):
        return confirmed(reading, _STATED)
    fits = sorted({reading.metric.kind for reading in recognize(clues)})
    fact = f"does not fit the shape or the values of output '{clues.name}'"
    raise InputError(f"--output-kind {clues.name}={kind}", fact, f"it can be read as {', '.join(fits)}")
