"""Recognising state, embeddings and plain signals."""

import re

import numpy as np

from qtool.metrics.padding import is_per_token
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.signal import Embedding, Signal, State
from qtool.ops.patterns.heads import Head

_MIN_EMBEDDING = 32
_STATE_NAME = re.compile(r"state|^(new_|next_)?[hc](n|t|_?out)?$", re.IGNORECASE)


def as_signal(clues: Clues) -> Reading:
    return Reading(Signal(clues.name, in_unit_range(clues.floats)), Evidence("values", "it holds numbers"))


def as_embedding(clues: Clues) -> Reading | None:
    if not clues.floats or not all(array.ndim for array in clues.floats):
        return None
    metric, first = Embedding(clues.name), clues.floats[0]
    if first.ndim not in (2, 3) or first.shape[-1] < _MIN_EMBEDDING:
        return Reading(metric)
    if clues.head == Head.NORMALIZATION and is_per_token(clues.calls[0].feed, first.shape):
        return Reading(metric, Evidence("graph", "a normalization gives a vector for each token"))
    if re.search("embed|hidden_state", clues.name, re.IGNORECASE):
        return Reading(metric, Evidence("name", "it is named as an embedding"))
    unit_length = np.allclose(np.linalg.norm(first.astype(np.float32), axis=-1), 1, atol=1e-2)
    if unit_length and not in_unit_range(clues.floats):
        return Reading(metric, Evidence("values", "its vectors have length 1"))
    return Reading(metric)


def as_state(clues: Clues) -> Reading:
    metric, carried = State(clues.name, in_unit_range(clues.floats)), {*clues.state, *clues.caches}
    others = [name for name, head in clues.heads.items() if name not in carried and head != Head.STATE]
    if not others:  # the user must be reading something
        return Reading(metric)
    if clues.name in clues.state:
        return Reading(metric, Evidence("workload", "a later call reads it"))
    if clues.name in clues.caches:
        return Reading(metric, Evidence("name", "it is named as a decoder's cache"))
    fed = {array.shape for call in clues.calls for array in call.feed.values() if array.dtype.kind == "f"}
    if clues.name == others[0] or not clues.floats or any(array.shape not in fed for array in clues.floats):
        return Reading(metric)
    if clues.head == Head.STATE:
        return Reading(metric, Evidence("graph", "it is a recurrent layer's last state, shaped like an input"))
    named = Evidence("name", "it is named as a state, and shaped like an input")
    return Reading(metric, named if _STATE_NAME.search(clues.name) else None)
