"""Recognising state, embeddings, plain signals and the parts of those."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from qtool.metrics.embedding import Embedding, Pooled, PooledFrames
from qtool.metrics.padding import is_per_token
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.signal import Columns, Outsized, Part, Signal, State, origins_key
from qtool.numerics.fidelity import outsized
from qtool.ops.patterns.heads import Head

_MIN_EMBEDDING, _MOST_COLUMNS = 32, 64
_STATE_NAME = re.compile(r"state|^(new_|next_)?[hc](n|t|_?out)?$", re.IGNORECASE)
# The tensors of a join, and the columns of one layer, are judged together if they are within these factors.
_LIKE_PARTS, _LIKE_COLUMNS = 4, 30


def as_signal(clues: Clues) -> Reading:
    return Reading(Signal(clues.name, in_unit_range(clues.floats)), Evidence("values", "it holds numbers"))


def as_embedding(clues: Clues) -> Reading | None:
    if not clues.floats or not all(array.ndim for array in clues.floats):
        return None
    metric, first = Embedding(clues.name), clues.floats[0]
    if first.ndim not in (2, 3) or first.shape[-1] < _MIN_EMBEDDING:
        return Reading(metric)
    if clues.head == Head.NORMALIZATION and is_per_token(clues.calls[0].feed, first.shape):
        return Reading(metric, Evidence("values", "a normalization gives a vector for each token"))
    if re.search("embed|hidden_state|pooler|pooled|vector", clues.name, re.IGNORECASE):
        return Reading(metric, Evidence("name", "it is named as an embedding"))
    unit_length = np.allclose(np.linalg.norm(first.astype(np.float32), axis=-1), 1, atol=1e-2)
    if unit_length and not in_unit_range(clues.floats):
        return Reading(metric, Evidence("values", "its vectors have length 1"))
    return Reading(metric)


def pooled(clues: Clues, *, is_stated: bool) -> Iterator[Reading]:
    """Yield the readings of token embeddings as one vector for each sample."""
    if all(array.ndim == 3 for array in clues.floats) and any(array.shape[1] > 1 for array in clues.floats):
        evidence = Evidence("values", "it has a vector for each token")
        positions = clues.calls[0].outputs[clues.name].shape[:2]
        are_given = any(getattr(array, "shape", ())[:2] == positions for array in clues.calls[0].feed.values())
        metric = Pooled if are_given or is_stated else PooledFrames
        yield Reading(metric(clues.name, aspect="mean of the tokens"), evidence)
        yield Reading(metric(clues.name, first=True, aspect="first token"), evidence)


def as_state(clues: Clues) -> Reading:
    metric, state = State(clues.name, in_unit_range(clues.floats)), {*clues.carried, *clues.cache.outputs}
    others = [name for name, ending in clues.endings.items() if name not in state and ending.head != Head.STATE]
    if not others:  # the user must be reading something
        return Reading(metric)
    if clues.name in clues.carried:
        return Reading(metric, Evidence("workload", "a later call reads it"), "all but its effect")
    if clues.name in clues.cache.outputs:
        return Reading(metric, Evidence("name", "it is named as a decoder's cache"))
    fed = {array.shape for call in clues.calls for array in call.feed.values() if array.dtype.kind == "f"}
    if clues.name == others[0] or not clues.floats or any(array.shape not in fed for array in clues.floats):
        return Reading(metric)
    if clues.head == Head.STATE:
        return Reading(metric, Evidence("graph", "it is a recurrent layer's last state, shaped like an input"))
    named = Evidence("name", "it is named as a state, and shaped like an input")
    return Reading(metric, named if _STATE_NAME.search(clues.name) else None)


def parts(clues: Clues, whole: Signal, joined: Sequence[str]) -> Iterator[Reading]:
    """Yield a reading for each part of a signal that the rest could hide. `joined` names the tensors that make it."""
    if not any(isinstance(value, np.ndarray) and value.dtype.kind == "f" for value in clues.values):
        return
    yield Reading(Outsized(clues.name, aspect="largest values"), Evidence("values", "a few values dwarf the others"))
    if joined:
        sources = [call.outputs[origins_key(clues.name)] for call in clues.calls]
        for members in _unlike_groups(clues.values, sources, len(joined), _LIKE_PARTS):
            part = Part(f"{clues.name} ({joined[members[0]]})", whole.bounded, whole=clues.name, members=members)
            yield Reading(part, Evidence("graph", "it is joined from tensors of unlike size"))
        return
    widths = {math.prod(array.shape[1:][-1:]) for array in clues.floats}
    if clues.head == Head.LAYER and len(widths) == 1 and (width := widths.pop()) <= _MOST_COLUMNS:
        columns = [np.broadcast_to(np.arange(width), array.shape) for array in clues.floats if array.ndim > 1]
        for places in _unlike_groups(clues.floats, columns, width, _LIKE_COLUMNS)[1:] if width > 1 else ():
            aspect = f"column {min(places)}" + f" and {len(places) - 1} more" * (len(places) > 1)
            yield Reading(
                Columns(clues.name, places=places, aspect=aspect), Evidence("values", "others are far larger")
            )


def _unlike_groups(
    outputs: Sequence[np.ndarray], sources: Sequence[np.ndarray], count: int, factor: float
) -> list[tuple[int, ...]]:
    """Group the sources of the outputs' entries by magnitude, the largest first. One group is none."""
    power, entries = np.zeros(count), np.zeros(count)
    for output, source in zip(outputs, sources, strict=True):
        ordinary = output if (large := outsized(output)) is None else np.where(large, 0, output)
        power += np.bincount(source.ravel(), np.square(np.nan_to_num(ordinary), dtype=np.float64).ravel(), count)
        entries += np.bincount(source.ravel(), minlength=count)
    groups: list[list[int]] = []
    least = math.inf
    for magnitude, index in sorted(
        ((math.sqrt(power[i] / entries[i]), i) for i in np.flatnonzero(power)), reverse=True
    ):
        if magnitude < least:
            least = magnitude / factor
            groups.append([])
        groups[-1].append(int(index))
    return [tuple(group) for group in groups] if len(groups) > 1 else []
