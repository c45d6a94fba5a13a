"""Recognising a detector's head that scores every query or anchor, as those of DETR and YOLO do."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qtool.metrics.detections import CandidateDetections, GuessedDetections
from qtool.metrics.objects import BOX_WIDTH, Candidates
from qtool.metrics.recognition.clues import Clues, Evidence, Reading, in_unit_range
from qtool.metrics.recognition.detections import BACKGROUND, MIN_UPRIGHT_SHARE, scaled_detections
from qtool.numerics.logits import softmax
from qtool.ops.patterns.heads import Head

_FEWEST_ROWS = 10
_MOST_QUERIES = 1000  # a head with more rows has anchors, many of which find the same object
_BACKGROUND_SCORE = 0.25  # most rows of a detector score less


def as_candidates(clues: Clues) -> Reading | None:
    """Read the output as scores for each box. The boxes are its first four columns, or else another output."""
    if not clues.floats or any(array.ndim != 3 for array in clues.floats):
        return None
    readings = []
    for layout in (*_beside_boxes(clues), *_joined(clues)):
        images = [image for call in clues.calls for image in layout.objects(call.outputs, 1)]
        rows = sum(len(layout.by_row(array)[0]) for array in clues.floats) / len(clues.floats)
        high = np.mean([np.count_nonzero(image.all_scores > _BACKGROUND_SCORE) for image in images])
        where = "its first four columns" if layout.boxes == clues.name else f"'{layout.boxes}'"
        evidence = Evidence("values", f"{where} may be boxes, and most of their scores are low")
        is_likely = rows >= _FEWEST_ROWS and high < min(rows, _MOST_QUERIES) / 2
        is_stated = any(clues.endings[name].head == Head.SELECTION for name in layout.outputs)
        metric = CandidateDetections if is_stated else GuessedDetections
        readings.append(Reading(scaled_detections(clues, layout, metric), evidence if is_likely else None, BACKGROUND))
    return max(readings, key=lambda reading: reading.evidence is not None, default=None)


def _beside_boxes(clues: Clues) -> Iterator[Candidates]:
    shape = clues.floats[0].shape
    for name in clues.endings:
        boxes = clues.of(name).floats
        fits = name != clues.name and boxes and boxes[0].shape == (*shape[:2], BOX_WIDTH)
        if fits and (corners := _as_corners(boxes)) is not None:
            layout = Candidates(clues.name, name, range(shape[-1]), corners, has_duplicates=shape[1] > _MOST_QUERIES)
            yield _with_activation(layout, np.concatenate([array[0] for array in clues.floats]))


def _with_activation(layout: Candidates, rows: np.ndarray) -> Candidates:
    """A softmax has a class for no object, which wins most rows. Without one, each class has a sigmoid."""
    bounded = in_unit_range([rows])
    wins = np.nanmean(rows if bounded else softmax(rows), 0)
    common = int(wins.argmax())
    if len(wins) > 1 and common in (0, len(wins) - 1) and wins[common] > 0.5 and np.median(rows[:, common]) > 0:
        return replace(layout, activation="" if bounded else "softmax", background=common)
    return replace(layout, activation="" if bounded else "sigmoid")


def _joined(clues: Clues) -> Iterator[Candidates]:
    for columns_first in (False, True) if clues.head != Head.SOFTMAX else ():
        tables = [array.swapaxes(1, 2) if columns_first else array for array in clues.floats]
        rows, width = tables[0].shape[1:]
        if not BOX_WIDTH < width < rows or any(table.shape[2] != width for table in tables):
            continue
        ends = [np.concatenate([end(table, 1) for table in tables]) for end in (np.min, np.max)]
        is_score = [in_unit_range([end[:, column] for end in ends]) for column in range(BOX_WIDTH, width)]
        columns = range(BOX_WIDTH, BOX_WIDTH + [*is_score, False].index(False))
        has_class_numbers = any(
            (rest == np.floor(rest)).all() for rest in tables[0][0].T[BOX_WIDTH + 1 :][:2] if rest.any()
        )
        if (
            columns
            and not has_class_numbers
            and (corners := _as_corners([table[..., :BOX_WIDTH] for table in tables])) is not None
        ):
            # Scores that only say which class it is, if it is an object, are high on background rows too.
            scores = tables[0][0, :, columns.start : columns.stop]
            objectness = len(columns) > 1 and np.median(scores[:, 1:].sum(-1)) > _BACKGROUND_SCORE > np.median(
                scores[:, 0]
            )
            layout = Candidates(clues.name, clues.name, columns, corners, objectness=bool(objectness))
            yield replace(layout, columns_first=columns_first, has_duplicates=True)


def _as_corners(arrays: list[np.ndarray]) -> bool | None:
    """Return whether the boxes are two corners or a centre and a size, or None if they can be neither."""
    boxes = np.concatenate([array.reshape(-1, BOX_WIDTH) for array in arrays])
    if np.mean(boxes[:, 2:] >= boxes[:, :2]) >= MIN_UPRIGHT_SHARE:
        return True
    return False if np.mean(boxes[:, 2:] > 0) >= MIN_UPRIGHT_SHARE else None
