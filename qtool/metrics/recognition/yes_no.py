"""Recognising probabilities and multi-label logits."""

import re

import numpy as np

from qtool.metrics.recognition.classes import NAMED_OTHERWISE, class_scores, is_one_per_sample
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.yes_no import SIGNS, MultiLabel, Probability, Sides
from qtool.ops.patterns.heads import Head

_LEEWAY, _LEEWAY_NATS = 0.1, 0.4  # a probability from 0.4 to 0.6 is undecided
_LEEWAY_SPREAD = 0.25  # of the standard deviation, for scores too small to be in nats


def as_probability(clues: Clues) -> Reading | None:
    if not in_unit_range(clues.floats):
        return None
    metric, first = Probability(clues.name), clues.floats[0]
    is_picture = first.ndim == 4 and 3 in (first.shape[1], first.shape[-1])
    if clues.head == Head.SIGMOID and not is_picture and not NAMED_OTHERWISE.search(clues.name):
        return Reading(metric, Evidence("graph", "a sigmoid makes it"))
    if re.search("prob(?!e|lem)|mask", clues.name, re.IGNORECASE) and clues.head != Head.SOFTMAX:
        return Reading(metric, Evidence("name", "it is named as a probability or a mask"))
    return Reading(metric)


def as_multi_label(clues: Clues) -> Reading | None:
    if not clues.floats:
        return None
    metric, signed = MultiLabel(clues.name), not in_unit_range(clues.floats) and not NAMED_OTHERWISE.search(clues.name)
    has_no_classes = class_scores(clues) is None or is_one_per_sample(clues)
    if signed and has_no_classes and re.search("logit|mask", clues.name, re.IGNORECASE):
        return Reading(metric, Evidence("name", "it is named as logits or a mask, and has one for each answer"))
    return Reading(metric)


def sides(clues: Clues, *, are_logits: bool) -> Reading | None:
    """Return the lenient reading as yes and no, for an output that a guess has given another kind."""
    if not clues.floats:
        return None
    if in_unit_range(clues.floats):
        metric = Sides(clues.name, 0.5, _LEEWAY, aspect="sides of 0.5")
        return Reading(metric, Evidence("values", "a sigmoid makes it")) if clues.head == Head.SIGMOID else None
    if not are_logits and not re.search("mask", clues.name, re.IGNORECASE):
        return None
    quartiles = np.nanpercentile(
        np.concatenate([array.ravel()[:100_000] for array in clues.floats]).clip(-1e4, 1e4), [16, 84]
    )
    leeway = float(np.fmin(_LEEWAY_NATS, _LEEWAY_SPREAD * np.diff(quartiles)[0] / 2))
    return Reading(Sides(clues.name, 0, leeway, aspect=SIGNS), Evidence("values", "each score may be a yes or a no"))
