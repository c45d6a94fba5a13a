"""Recognising classes, next tokens and spans."""

import re

import numpy as np

from qtool.metrics.chosen import ChosenClasses, NamedClasses
from qtool.metrics.classes import Classes, Span, Tokens, as_scores
from qtool.metrics.padding import is_per_token
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.recognition.logits import look_like_logits
from qtool.numerics.fidelity import as_array
from qtool.ops.patterns.heads import Head

_MIN_VOCABULARY = 1000
_CLUE_ROWS = 32  # of each call
_NAMED = re.compile("logit|prob(?!e|lem)|class|label", re.IGNORECASE)
NAMED_OTHERWISE = re.compile("embed|hidden|feat|box|token$", re.IGNORECASE)
_SOFTMAX_IGNORES = "each row's offset, and classes with no chance in either model"


def as_chosen_classes(clues: Clues) -> Reading | None:
    # An empty sequence or an absent output does not show its type.
    typed = [value for value in clues.values if isinstance(value, np.ndarray) or value] or clues.values
    kinds = {as_array(value).dtype.kind for value in typed}
    if kinds <= set("biu"):
        return Reading(ChosenClasses(clues.name), Evidence("values", "it holds integers or booleans"))
    return Reading(NamedClasses(clues.name), Evidence("values", "it holds strings")) if kinds <= set("OUS") else None


def as_classes(clues: Clues) -> Reading | None:
    if (metric := class_scores(clues)) is None:
        return None
    rows = [metric.rows(value)[:_CLUE_ROWS] for value in clues.values if as_scores(value).size]
    rank, named = as_scores(clues.values[0]).ndim, _named(clues)
    left_out = "" if metric.probabilities else _SOFTMAX_IGNORES
    if any(axis % rank == metric.axis % rank for axis in clues.ending.class_axes):
        return Reading(metric, Evidence("graph", "a softmax or argmax reads it"), left_out)
    if clues.head == Head.SOFTMAX and all(_are_chances(part, -1, metric.probabilities) for part in rows):
        return Reading(metric, Evidence("graph", "a softmax makes it"), left_out)
    if metric.probabilities:
        add_up = all(_are_chances(part, -1, True) for part in rows)
        return Reading(metric, (named or Evidence("values", "its rows add up to 1")) if add_up else None)
    if named or clues.head == Head.SOFTMAX:
        evidence = named or Evidence("values", "it is computed from a softmax")
        return Reading(metric, None if is_one_per_sample(clues) else evidence, left_out)
    is_last_layer = (clues.head == Head.LAYER and rank < 4) or (clues.head == Head.CHANNELS and rank < 3)
    same_width = [part for part in rows if part.shape[-1] == rows[0].shape[-1]]
    if is_last_layer and look_like_logits(np.concatenate(same_width)):
        return Reading(metric, Evidence("values", "a last layer gives rows that look like logits"), left_out)
    return Reading(metric, None, left_out)


def as_tokens(clues: Clues) -> Reading | None:
    if (scores := class_scores(clues)) is None:
        return None
    metric = Tokens(clues.name, scores.axis, scores.probabilities)
    shape, feed = as_scores(clues.values[0]).shape, clues.calls[0].feed
    left_out = "" if metric.probabilities else _SOFTMAX_IGNORES
    is_projection = clues.head in (Head.LAYER, Head.SOFTMAX) and not NAMED_OTHERWISE.search(clues.name)
    if len(shape) not in (2, 3) or not (is_projection or _named(clues)):
        return Reading(metric, None, left_out)
    from_ids = len(shape) == 3 and any(is_per_token(feed, (shape[0], *ids.shape[1:])) for ids in feed.values())
    if has_vocabulary(clues) and (clues.ending.is_tied or _named(clues) or clues.cache.outputs):
        return Reading(metric, Evidence("values", "it has a score for each token that the model can read"), left_out)
    if (from_ids and shape[-1] >= _MIN_VOCABULARY) or (len(shape) == 3 and clues.cache.outputs):
        return Reading(metric, Evidence("values", "it is shaped like a language model's scores"), left_out)
    return Reading(metric, None, left_out)


def as_span(clues: Clues) -> Reading | None:
    """Read the output as the starts of a span, if it or the next one has the ends."""
    if not clues.floats or not is_per_token(clues.calls[0].feed, shape := clues.floats[0].shape):
        return None
    if len(shape) == 3 and shape[-1] == 2 and re.search("start.*end|span", clues.name, re.IGNORECASE):
        evidence = Evidence("name", "it is named as the starts and ends of spans")
        return Reading(Span(clues.name, members=(clues.name,), aspect="span"), evidence)
    alike = [name for name in clues.endings if [a.shape for a in clues.of(name).floats[:1]] == [shape]]
    named = [name for word in ("start", "end") for name in alike if word in name.lower()]
    pair = named if len(named) == 2 else [name for name in alike if clues.endings[name].scores_tokens]
    if len(shape) != 2 or len(pair) != 2 or pair[0] != clues.name:
        return None
    evidence = Evidence(
        "name" if pair is named else "values", f"it and '{pair[1]}' score each token as a start and an end"
    )
    return Reading(Span(clues.name, members=tuple(pair), aspect="span"), evidence)


def has_vocabulary(clues: Clues) -> bool:
    """Return whether the last axis is as long as the table that the model's token ids look up."""
    return as_scores(clues.values[0]).shape[-1] == clues.ending.vocabulary


def is_one_per_sample(clues: Clues) -> bool:
    """Return whether the output's only axis is as long as an input's first."""
    calls = ((as_array(call.outputs[clues.name]).shape, call.feed.values()) for call in clues.calls)
    return all(any(array.ndim > 1 and array.shape[:1] == shape for array in feed) for shape, feed in calls)


def class_scores(clues: Clues) -> Classes | None:
    """Return the metric for the output as logits or probabilities, or None if its values can be neither."""
    arrays = [array for array in map(as_scores, clues.values) if array.size]
    if not arrays or any(array.dtype.kind != "f" for array in arrays):
        return None
    axes, bounded = _likely_axes(arrays[0].shape, clues.head), in_unit_range(arrays)
    for axis in axes:
        if arrays[0].shape[axis] > 1 and (bounded or clues.head == Head.SOFTMAX):
            chances = (array[:1] if array.ndim > 2 else array for array in arrays)
            if all(_are_chances(part, axis, bounded) for part in chances):
                return Classes(clues.name, axis, probabilities=bounded)
    if arrays[0].shape[axes[0]] < 2 or (arrays[0].ndim == 1 and bounded):
        return None
    return Classes(clues.name, axes[0], bounded)


def _named(clues: Clues) -> Evidence | None:
    is_named = _NAMED.search(clues.name) and not NAMED_OTHERWISE.search(clues.name)
    return Evidence("name", "it is named as classes") if is_named else None


def _likely_axes(shape: tuple[int, ...], head: Head) -> tuple[int, ...]:
    """Return the axes that may hold the classes, the likelier first. Images hold them as channels."""
    if len(shape) < 3:
        return (-1,)
    channels_last = len(shape) == 3 or shape[1] == shape[2] != shape[3]
    return (-1, 1) if channels_last and head != Head.CHANNELS else (1, -1)


def _are_chances(scores: np.ndarray, axis: int, bounded: bool) -> bool:
    """Return whether the scores, or their exponentials unless they are `bounded`, add up to 1."""
    sums = (scores if bounded else np.exp(np.minimum(scores, 1))).sum(axis, np.float64)
    return bool(np.allclose(sums[np.isfinite(sums)], 1, atol=2e-2))
