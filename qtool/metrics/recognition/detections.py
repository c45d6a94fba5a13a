"""Recognising the rows of box, score and class that a detector has selected, and what goes with each row."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qtool.metrics.detections import OBJECT_SCORE, Detections, MatchedChoices, MatchedProbability, MatchedSignal
from qtool.metrics.objects import BOX_WIDTH, Layout, SelectedRows, as_table, counts_rows
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.ops.patterns.heads import Head

_MAX_COLUMNS = 160  # a row may go on with key points, or a score for each class
MIN_UPRIGHT_SHARE = 0.99  # clipping to the image can turn a few boxes inside out
BACKGROUND = "the order of the rows, and all but the scores of those that are no object"


def as_selected_rows(clues: Clues) -> Reading | None:
    """Read the output as boxes, together with the other outputs that have a few numbers for each box."""
    if not clues.floats or clues.floats[0].ndim not in (2, 3) or not _may_hold_boxes(clues.floats):
        return None
    lead = clues.floats[0].ndim - 1
    siblings = [name for name, ending in clues.endings.items() if ending.head == Head.SELECTION and name != clues.name]
    ends = {name: np.shape(clues.of(name).values[0])[lead:] for name in siblings if _has_rows(clues, name, lead)}
    own = clues.floats[0].shape[lead:]
    if (*own, BOX_WIDTH) in ends.values() or (own != (BOX_WIDTH,) and (BOX_WIDTH,) in ends.values()):
        return None  # another output has the boxes
    members = (clues.name, *(name for name, end in ends.items() if end in ((), (1,), (BOX_WIDTH,))))
    tables = [as_table(call.outputs, members, lead) for call in clues.calls]
    if len({table.shape[-1] for table in tables}) > 1:
        return None
    if not (found := _find_columns([image for table in tables for image in table], clues.floats[0].shape[-1])):
        return None
    layout = SelectedRows(members, (), lead, *found)

    def is_count(name: str) -> bool:
        calls = zip(clues.of(name).values, tables, strict=True)
        return all(
            np.size(count) == len(table) and counts_rows(count, index, image[:, layout.score])
            for count, table in calls
            for index, image in enumerate(table)
        )

    counts = tuple(name for name in siblings if name not in members and is_count(name))
    metric = scaled_detections(clues, replace(layout, counts=counts))
    selected = Evidence("graph", "its rows are selected by score, and hold boxes")
    return Reading(metric, selected if clues.head == Head.SELECTION else None, BACKGROUND)


def scaled_detections(clues: Clues, layout: Layout, metric: type[Detections] = Detections) -> Detections:
    """Return the metric. If no score makes an object, the best ones do, so that something is compared."""
    images = (image for call in clues.calls for image in layout.objects(call.outputs, 1))
    best = max((float(image.all_scores[0]) for image in images if len(image.all_scores)), default=0.0)
    unit = best / (2 * OBJECT_SCORE) if 0 < best < OBJECT_SCORE else 1.0
    return metric(clues.name, layout, max(ending.cutoff for ending in clues.endings.values()), unit)


def of_matches(clues: Clues, detections: Detections) -> Iterator[Reading]:
    """Yield a reading for all that goes with an object and has no part in matching it, such as its mask."""
    layout, evidence = detections.layout, Evidence("graph", "it has an entry for each object")
    used: dict[str, set[int]] = {}
    if isinstance(layout, SelectedRows):
        start, columns = 0, {*range(layout.box, layout.box + BOX_WIDTH), layout.score, *layout.whole}
        for name in layout.members:
            used[name] = {column - start for column in columns}
            start += as_table(clues.calls[0].outputs, (name,), layout.lead).shape[-1]
        others = (name for name, ending in clues.endings.items() if ending.follows_selection)
        used |= {name: set() for name in others if name not in layout.outputs and _has_rows(clues, name, layout.lead)}
    elif layout.scores == layout.boxes:
        used[layout.scores] = {*range(BOX_WIDTH), *layout.columns}
    for name, taken in used.items():
        arrays = [layout.by_row(value) for value in clues.of(name).values]
        if arrays[0].ndim == 2 and 0 in taken:
            continue
        if arrays[0].dtype.kind != "f":
            whole = [] if taken else [MatchedChoices(name, detections=detections, aspect="of matched objects")]
            yield from (Reading(metric, evidence, BACKGROUND) for metric in whole)
        elif arrays[0].ndim == 2 or (in_unit_range(arrays) and not taken and min(arrays[0].shape[-2:]) > BOX_WIDTH):
            kind = MatchedSignal if arrays[0].ndim < 4 else MatchedProbability
            yield Reading(kind(name, detections=detections, aspect="of matched objects"), evidence, BACKGROUND)
        else:
            for aspect, places in _by_range(arrays, taken).items():
                metric = MatchedSignal(name, detections=detections, places=places, aspect=aspect)
                yield Reading(metric, evidence, BACKGROUND)


def _by_range(arrays: list[np.ndarray], taken: set[int]) -> dict[str, tuple[int, ...] | None]:
    """Return the last axis's free places in two groups, so that coordinates do not hide the scores beside them."""
    if len({array.shape[-1] for array in arrays}) > 1 or arrays[0].shape[-1] > _MAX_COLUMNS:
        return {"of matched objects": None}
    free = [place for place in range(arrays[0].shape[-1]) if place not in taken]
    scores = tuple(place for place in free if in_unit_range([array[..., place] for array in arrays]))
    groups = {
        "of matched objects": tuple(place for place in free if place not in scores),
        "scores of matched objects": scores,
    }
    return {aspect: places for aspect, places in groups.items() if places}


def _has_rows(clues: Clues, name: str, lead: int) -> bool:
    """Return whether the other output has an entry for each row of this one."""
    pairs = zip(clues.of(name).values, clues.values, strict=True)
    return all(
        isinstance(a, np.ndarray) and a.dtype.kind in "biuf" and a.shape[:lead] == b.shape[:lead] for a, b in pairs
    )


def _may_hold_boxes(arrays: list[np.ndarray]) -> bool:
    """Return whether rows are as wide as boxes, and not sorted as a classifier's best few scores are."""
    return BOX_WIDTH <= arrays[0].shape[-1] <= _MAX_COLUMNS and any((np.diff(array) > 0).any() for array in arrays)


def _find_columns(images: list[np.ndarray], width: int) -> tuple[int, int, tuple[int, ...], bool] | None:
    """Return the likeliest box among the first `width` columns, its score, the whole columns, and if it has corners."""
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
            corners = bool(np.mean(ends >= starts) >= MIN_UPRIGHT_SHARE)
            if corners or (ends > 0).all():
                whole = tuple(int(i) for i in np.flatnonzero(~fractional) if i not in range(box, box + BOX_WIDTH))
                rank = fractional[box : box + BOX_WIDTH].sum(), falling[score] + corners / 2, -box
                options[box, score, whole, corners] = rank
    return max(options, key=options.__getitem__, default=None)
