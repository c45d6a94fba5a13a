"""Recognising the frames of a speech or text recognizer."""

import numpy as np

from qtool.metrics.ctc import CTC
from qtool.metrics.padding import is_per_token
from qtool.metrics.recognition.classes import as_classes, class_scores
from qtool.metrics.recognition.clues import Clues, Evidence, Reading
from qtool.numerics.logits import margins
from qtool.ops.patterns.heads import Head

_MIN_BLANK_SHARE, _MIN_CLASSES = 0.25, 8
_MIN_MARGIN = 2.0  # nats
_LEFT_OUT = "the frame at which each symbol comes"


def as_ctc(clues: Clues) -> Reading | None:
    if not clues.floats or any(array.ndim != 3 for array in clues.floats) or not (scores := class_scores(clues)):
        return None
    best = np.concatenate([array.argmax(scores.axis).ravel() for array in clues.floats])
    wins = np.bincount(best, minlength=clues.floats[0].shape[scores.axis])
    blank, time_first = int(wins.argmax()), scores.axis == -1 and _is_time_first(clues)
    metric = CTC(clues.name, scores.axis, scores.probabilities, blank=blank, time_first=time_first)
    if is_per_token(clues.calls[0].feed, clues.floats[0].shape) or len(wins) < _MIN_CLASSES:
        return Reading(metric, None, _LEFT_OUT)
    has_blank = blank in (0, len(wins) - 1) and wins[blank] >= _MIN_BLANK_SHARE * wins.sum()
    if has_blank and np.count_nonzero(wins) > 2 and _holds_classes(clues, metric):
        return Reading(metric, Evidence("values", f"class {blank} wins many frames, as a blank does"), _LEFT_OUT)
    return Reading(metric, None, _LEFT_OUT)


def _holds_classes(clues: Clues, metric: CTC) -> bool:
    if (classes := as_classes(clues)) and classes.evidence:
        return True
    if clues.head not in (Head.LAYER, Head.CHANNELS) or metric.probabilities:
        return False
    # A recognizer is confident of most frames, unlike a measurement that happens to be the largest.
    leads = [margins(frames, frames.argmax(-1)) for frames in map(metric.rows, clues.floats)]
    return bool(np.median(np.concatenate(leads)) > _MIN_MARGIN)


def _is_time_first(clues: Clues) -> bool:
    """Return whether frames come before the batch, the axis as long as an input's first or else the shorter one."""
    call = next(call for call in clues.calls if call.outputs[clues.name].size)
    lead = call.outputs[clues.name].shape[:2]
    batches = {len(array) for array in call.feed.values() if array.ndim > 1 and array.shape[:2] != lead}
    if (lead[0] in batches) == (lead[1] in batches) or lead[1] == 1:
        return bool(lead[0] > lead[1])
    return lead[1] in batches
