"""Recognising classes, next tokens and probabilities."""

import re

import numpy as np

from qtool.metrics.chosen import ChosenClasses, NamedClasses
from qtool.metrics.classes import Classes, Probability, Tokens, as_scores
from qtool.metrics.padding import is_per_token
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.recognition.logits import look_like_logits
from qtool.numerics.fidelity import as_array
from qtool.ops.patterns.heads import Head

_MIN_VOCABULARY = 1000
_CLUE_ROWS = 32  # of each call
_NAMED = re.compile("logit|prob(?!e|lem)|class|label", re.IGNORECASE)
_NAMED_OTHERWISE = re.compile("embed|hidden|feat|box|token$", re.IGNORECASE)


def as_chosen_classes(clues: Clues) -> Reading | None:
    kinds = {as_array(value).dtype.kind for value in clues.values}
    if kinds <= set("biu"):
        return Reading(ChosenClasses(clues.name), Evidence("values", "it holds integers or booleans"))
    return Reading(NamedClasses(clues.name), Evidence("values", "it holds strings")) if kinds <= set("OUS") else None


def as_classes(clues: Clues) -> Reading | None:
    if (metric := class_scores(clues)) is None:
        return None
    rows = [metric.rows(value)[:_CLUE_ROWS] for value in clues.values if as_scores(value).size]
    if metric.probabilities:
        if not all(_sums_to_one(part, -1) for part in rows):
            return Reading(metric)
        return Reading(metric, _declaration(clues) or Evidence("values", "its rows add up to 1"))
    if declared := _declaration(clues):
        return Reading(metric, declared)
    rank = as_scores(clues.values[0]).ndim
    is_last_layer = (clues.head == Head.LAYER and rank < 4) or (clues.head == Head.CHANNELS and rank < 3)
    same_width = [part for part in rows if part.shape[-1] == rows[0].shape[-1]]
    if is_last_layer and look_like_logits(np.concatenate(same_width)):
        return Reading(metric, Evidence("values", "a last layer gives rows that look like logits"))
    return Reading(metric)


def as_tokens(clues: Clues) -> Reading | None:
    if (scores := class_scores(clues)) is None:
        return None
    metric = Tokens(clues.name, scores.axis, scores.probabilities)
    shape, feed = as_scores(clues.values[0]).shape, clues.calls[0].feed
    from_ids = len(shape) == 3 and any(is_per_token(feed, (shape[0], *ids.shape[1:])) for ids in feed.values())
    is_vocabulary = shape[-1] >= _MIN_VOCABULARY or bool(clues.caches)
    is_projection = clues.head == Head.LAYER and not _NAMED_OTHERWISE.search(clues.name)
    if from_ids and is_vocabulary and (is_projection or _declaration(clues)):
        return Reading(metric, Evidence("values", "token ids go in, and it is shaped like scores over a vocabulary"))
    return Reading(metric)


def as_probability(clues: Clues) -> Reading | None:
    if not in_unit_range(clues.floats):
        return None
    metric, first = Probability(clues.name, probabilities=True), clues.floats[0]
    is_picture = first.ndim == 4 and 3 in (first.shape[1], first.shape[-1])
    if clues.head == Head.SIGMOID and not is_picture and not _NAMED_OTHERWISE.search(clues.name):
        return Reading(metric, Evidence("graph", "a sigmoid makes it"))
    if re.search("prob(?!e|lem)", clues.name, re.IGNORECASE):
        return Reading(metric, Evidence("name", "it is named as a probability"))
    return Reading(metric)


def class_scores(clues: Clues) -> Classes | None:
    """Return the metric for the output as logits or probabilities, or None if its values can be neither."""
    arrays = [array for array in map(as_scores, clues.values) if array.size]
    if not arrays or any(array.dtype.kind != "f" for array in arrays):
        return None
    axes, bounded = _likely_axes(arrays[0].shape, clues.head), in_unit_range(arrays)
    for axis in axes:
        if arrays[0].shape[axis] > 1 and (bounded or clues.head == Head.SOFTMAX):
            chances = (array[:1] if array.ndim > 2 else array for array in arrays)
            if all(_sums_to_one(part if bounded else np.exp(np.minimum(part, 1)), axis) for part in chances):
                return Classes(clues.name, axis, probabilities=bounded)
    if arrays[0].shape[axes[0]] < 2 or (arrays[0].ndim == 1 and bounded):
        return None
    return Classes(clues.name, axes[0], bounded, offset_counts=not _declaration(clues))


def _declaration(clues: Clues) -> Evidence | None:
    """Return what in the graph or the output's name says that it holds classes, if anything does."""
    if clues.head == Head.SOFTMAX:
        return Evidence("graph", "a softmax makes it")
    is_named = _NAMED.search(clues.name) and not _NAMED_OTHERWISE.search(clues.name)
    return Evidence("name", "it is named as classes") if is_named else None


def _likely_axes(shape: tuple[int, ...], head: Head) -> tuple[int, ...]:
    """Return the axes that may hold the classes, the likelier first. Images hold them as channels."""
    if len(shape) < 3:
        return (-1,)
    channels_last = len(shape) == 3 or shape[1] == shape[2] != shape[3]
    return (-1, 1) if channels_last and head != Head.CHANNELS else (1, -1)


def _sums_to_one(chances: np.ndarray, axis: int) -> bool:
    sums = chances.sum(axis, np.float64)
    return bool(np.allclose(sums[np.isfinite(sums)], 1, atol=2e-2))
