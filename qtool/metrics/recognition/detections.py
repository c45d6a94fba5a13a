"""Recognising a detector's boxes, scores and classes, in one output or several."""

import numpy as np

from qtool.metrics.detections import BOX_WIDTH, OBJECT_SCORE, Columns, Detections, as_table
from qtool.metrics.recognition.clues import Clues, Evidence, Reading
from qtool.ops.patterns.heads import Head

_MAX_COLUMNS = 160  # a row may go on with key points, or a score for each class
_MIN_UPRIGHT_SHARE = 0.99  # clipping to the image can turn a few boxes inside out


def as_detections(clues: Clues) -> Reading | None:
    """Read the output as boxes, together with the other outputs that have an entry for each box."""
    if not clues.floats or clues.floats[0].ndim not in (2, 3) or not _may_hold_boxes(clues.floats):
        return None
    lead = clues.floats[0].ndim - 1
    siblings = [name for name, head in clues.heads.items() if head == Head.SELECTION and name != clues.name]

    def is_column(name: str) -> bool:
        pairs = ((np.asarray(call.outputs[name]), call.outputs[clues.name]) for call in clues.calls)
        return all(a.shape[:lead] == b.shape[:lead] and a.dtype.kind in "biuf" for a, b in pairs)

    members = (clues.name, *filter(is_column, siblings))
    if any(np.shape(clues.calls[0].outputs[name])[lead + 1 :] == (BOX_WIDTH,) for name in members):
        return None  # that one has the boxes, and this one a number for each
    tables = [as_table(call.outputs, members, lead) for call in clues.calls]
    if len({table.shape[-1] for table in tables}) > 1:
        return None
    columns = _find_columns([image for table in tables for image in table], clues.floats[0].shape[-1])
    others = tuple(name for name in siblings if name not in members and _is_count(clues.calls[0].outputs[name]))
    if columns is None:
        return None
    metric = Detections(clues.name, members, others, lead, columns, clues.score_cutoff)
    selected = Evidence("graph", "its rows are selected by score, and hold boxes")
    return Reading(metric, selected if clues.head == Head.SELECTION else None)


def _may_hold_boxes(arrays: list[np.ndarray]) -> bool:
    """Return whether rows are as wide as boxes, and not sorted as a classifier's best few scores are."""
    return BOX_WIDTH <= arrays[0].shape[-1] <= _MAX_COLUMNS and any((np.diff(array) > 0).any() for array in arrays)


def _is_count(output: object) -> bool:
    array = np.asarray(output)
    return array.ndim < 3 and array.size == len(np.atleast_1d(array)) and bool(np.all(array == np.floor(array)))


def _find_columns(images: list[np.ndarray], width: int) -> Columns | None:
    """Return the likeliest box among the first `width` columns, with the likeliest score beside it."""
    images = [image[np.isfinite(image).all(-1)] for image in images]
    if not (rows := np.concatenate(images)).size:
        return None
    fractional = (rows != np.floor(rows)).any(0)
    # Selected rows come best first, which tells the score from the sides of a box in a unit square.
    steps = np.concatenate([np.diff(image, axis=0) for image in images])
    falling = (steps <= 0).sum(0) / max(len(steps), 1)
    options = {}
    for score in map(int, np.flatnonzero(fractional & (np.abs(rows).max(0) <= 1))):
        sure = rows[rows[:, score] >= min(OBJECT_SCORE, rows[:, score].max())]
        for box in (start for start in range(width - BOX_WIDTH + 1) if score not in range(start, start + BOX_WIDTH)):
            starts, ends = sure[:, box : box + 2], sure[:, box + 2 : box + BOX_WIDTH]
            corners = bool(np.mean(ends >= starts) >= _MIN_UPRIGHT_SHARE)
            if corners or (ends > 0).all():
                whole = tuple(int(i) for i in np.flatnonzero(~fractional) if i not in range(box, box + BOX_WIDTH))
                rank = fractional[box : box + BOX_WIDTH].sum(), falling[score] + corners / 2, -box
                options[Columns(box, score, whole, corners)] = rank
    return max(options, key=options.__getitem__, default=None)
