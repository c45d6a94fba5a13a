"""The kinds of output, and all the readings by which each output is judged.

A guess may add a reading. Only the user's word, or what the graph or the workload shows, replaces the plain comparison
of every number.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from qtool.errors import InputError
from qtool.metrics.chosen import ChosenClasses
from qtool.metrics.classes import Classes, Tokens
from qtool.metrics.ctc import CTC
from qtool.metrics.detections import Detections
from qtool.metrics.embedding import Embedding
from qtool.metrics.metric import Metric
from qtool.metrics.recognition import candidates, classes, ctc, detections, signals, yes_no
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.signal import RawScores, RawTokenScores, Signal, State
from qtool.metrics.yes_no import MultiLabel, Probability
from qtool.ops.patterns.heads import Head

Recognizer = Callable[[Clues], Reading | None]
# An output gets every reading that has evidence. The first is its kind.
RECOGNIZERS: tuple[tuple[type[Metric], Recognizer], ...] = (
    (State, signals.as_state),
    (ChosenClasses, classes.as_chosen_classes),
    (Tokens, classes.as_tokens),
    (CTC, ctc.as_ctc),
    (Classes, classes.as_classes),
    (Probability, yes_no.as_probability),
    (MultiLabel, yes_no.as_multi_label),
    (Embedding, signals.as_embedding),
    (Signal, signals.as_signal),
)
KINDS = tuple(sorted({Detections.kind, *(metric.kind for metric, _ in RECOGNIZERS)}))
_STATED = Evidence("user", "--output-kind says so")
_UNPROVEN = Evidence("values", "nothing proves that only its answers are read")


def recognize(clues: Clues, kinds: Sequence[str] = KINDS) -> Iterator[Reading]:
    """Yield every reading of these kinds that the output's own values allow, the preferred one first."""
    return filter(None, (recognizer(clues) for metric, recognizer in RECOGNIZERS if metric.kind in kinds))


def read_outputs(
    clues: Clues, stated: Mapping[str, str], joins: Mapping[str, Sequence[str]], hinted: Mapping[str, Reading]
) -> list[Reading]:
    """Return the readings of all outputs, the headline first.

    `stated` has the kinds that the user gave, `joins` the tensors that outputs are joined from, and `hinted` readings
    that the user's goals suggest.
    """
    groups, found = _detection_groups(clues, stated), []
    for name in clues.endings:
        own = clues.of(name)
        readings = [reading for reading in groups if reading.metric.name == name]
        group = next((reading for reading in groups if name in reading.metric.outputs), None)
        if group is None:
            readings = [_stated(own, stated[name])] if name in stated else _suggested(own, hinted.get(name))
            span = classes.as_span(own) if stated.get(name, Classes.kind) == Classes.kind else None
            readings += [span] if span else []
        elif not group.is_certain:
            # The objects have a class each, so guesses at classes add nothing but the close calls of the background.
            readings += [reading for reading in _suggested(own, None) if reading.is_certain]
            if not any(reading.metric.counts_every_number for reading in readings):
                readings.append(_plain(own, readings))
        found += _with_parts(own, readings, joins.get(name, ()))
    state = {reading.metric.outputs[0] for reading in found if isinstance(reading.metric, State)}
    return sorted(found, key=lambda reading: reading.metric.outputs[0] in state)


def _suggested(clues: Clues, hint: Reading | None) -> list[Reading]:
    """Return every reading that has evidence, and those that make up for what they may leave out."""
    readings: list[Reading] = [hint] if hint else []
    for reading in recognize(clues):
        if reading.evidence and reading.is_certain and isinstance(reading.metric, State) and reading.left_out:
            return [reading]
        if reading.evidence and type(reading.metric) is not Signal:
            readings.append(reading)
    is_proven = any(reading.is_certain and isinstance(reading.metric, Classes) for reading in readings)
    if any(isinstance(reading.metric, Tokens) for reading in readings) and _is_vocabulary(clues):
        # A token is drawn at random, so which of two close ones is best decides nothing.
        readings = [reading for reading in readings if type(reading.metric) not in (Classes, CTC)]
    if is_proven:
        return readings
    readings = [_with_offset(reading) for reading in readings]
    if not any(isinstance(reading.metric, Probability) for reading in readings):
        are_logits = any(isinstance(reading.metric, Classes) for reading in readings)
        sides = yes_no.sides(clues, are_logits=are_logits)
    else:
        sides = None
    plain = [] if any(reading.metric.counts_every_number for reading in readings) else [_plain(clues, readings)]
    return [*readings, *plain, *([sides] if sides else [])]


def _is_vocabulary(clues: Clues) -> bool:
    return classes.has_vocabulary(clues) or bool(clues.cache.fed_back)


def _with_offset(reading: Reading) -> Reading:
    """Return the reading of logits so that a shift of a whole row counts as an error."""
    metric = reading.metric
    return reading._replace(metric=replace(metric, offset_counts=True)) if isinstance(metric, Classes) else reading


def _plain(clues: Clues, others: Sequence[Reading]) -> Reading:
    """Return the reading of every number."""
    if not others:
        return signals.as_signal(clues)
    is_language_model = clues.ending.is_tied or bool(clues.cache.fed_back)
    if isinstance(others[0].metric, Tokens) and is_language_model and classes.has_vocabulary(clues):
        return Reading(RawTokenScores(clues.name, in_unit_range(clues.floats)), _UNPROVEN)
    kind = Signal if isinstance(others[0].metric, Detections) else RawScores
    return Reading(kind(clues.name, in_unit_range(clues.floats)), _UNPROVEN)


def _with_parts(clues: Clues, readings: list[Reading], joined: Sequence[str]) -> list[Reading]:
    whole = next((r for r in readings if isinstance(r.metric, Signal) and not r.left_out), None)
    if whole is None and any(type(r.metric) is Probability and not r.is_certain for r in readings):
        whole = signals.as_signal(clues)  # a guessed probability stands in for the signal, whose parts still count
    vectors = next((reading for reading in readings if isinstance(reading.metric, Embedding)), None)
    pooled = signals.pooled(clues, is_stated=vectors.is_certain) if vectors else ()
    parts = signals.parts(clues, whole.metric, joined) if whole and isinstance(whole.metric, Signal) else ()
    return [*readings, *pooled, *parts]


def _detection_groups(clues: Clues, stated: Mapping[str, str]) -> list[Reading]:
    """Return the readings of objects, each followed by those of what goes with them."""
    asked = {name for name, kind in stated.items() if kind == Detections.kind}
    free = {
        name: ending._replace(head=Head.SELECTION) if name in asked else ending
        for name, ending in clues.endings.items()
        if name in asked or not (name in stated or name in clues.cache.fed_back)
    }
    groups: list[Reading] = []
    # Rows that the graph selects come first. A stated output is taken for such rows only if it is no head.
    attempts = [(detections.as_selected_rows, [n for n in free if clues.endings[n].head == Head.SELECTION])]
    attempts += [(candidates.as_candidates, list(free)), (detections.as_selected_rows, [n for n in free if n in asked])]
    for recognizer, names in attempts:
        for name in names:
            own = replace(clues, name=name, endings=free)
            if name not in free or not (group := recognizer(own)):
                continue
            if not asked.isdisjoint(group.metric.outputs) and (group.evidence or len(group.metric.outputs) > 1):
                group = group._replace(evidence=_STATED)
            if group.evidence and isinstance(group.metric, Detections):
                groups += [group, *(detections.of_matches(own, group.metric) if group.is_certain else ())]
                taken = {output for reading in groups for output in reading.metric.outputs}
                free = {other: ending for other, ending in free.items() if other not in taken}
    return groups


def _stated(clues: Clues, kind: str) -> Reading:
    if reading := next(recognize(clues, [kind]), None):
        return reading._replace(evidence=_STATED)
    fits = sorted({reading.metric.kind for reading in recognize(clues)})
    fact = f"does not fit the shape or the values of output '{clues.name}'"
    raise InputError(f"--output-kind {clues.name}={kind}", fact, f"it can be read as {', '.join(fits)}")
