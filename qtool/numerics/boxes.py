"""Matching two sets of boxes."""

import numpy as np


def as_corners(boxes: np.ndarray, *, corners: bool) -> np.ndarray:
    """Return the boxes as two corners. Unless `corners` is set, they are given as centre and size."""
    return boxes if corners else np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of boxes. Equal boxes have 1, even without an area."""
    a, b = first[:, None], second[None]
    shared = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0).prod(-1)
    union = sum(np.maximum(side[..., 2:] - side[..., :2], 0).prod(-1) for side in (a, b)) - shared
    return np.where((a == b).all(-1), 1.0, shared / np.maximum(union, 1e-30))


def best_pairs(distances: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Match rows with columns greedily, the closest first and up to the limit, and return their indices."""
    rows, columns = np.nonzero(distances <= limit)
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for index in np.argsort(distances[rows, columns], kind="stable"):
        if rows[index] not in pairs and columns[index] not in taken:
            pairs[rows[index]] = columns[index]
            taken.add(columns[index])
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)


def survivors(boxes: np.ndarray, classes: np.ndarray, limit: float) -> np.ndarray:
    """Return which of the boxes, given best first, non-maximum suppression keeps within each class."""
    hides = np.triu((overlaps(boxes, boxes) > limit) & (classes[:, None] == classes), 1)
    kept = np.ones(len(boxes), bool)
    for index in range(len(boxes)):
        if kept[index]:
            kept &= ~hides[index]
    return kept
