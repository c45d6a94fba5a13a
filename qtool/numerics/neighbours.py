"""How many of each vector's nearest neighbours, by cosine, stay so when all the vectors move."""

from typing import NamedTuple

import numpy as np

_NEAREST, _MOST_NEAR = 10, 0.25  # of all the vectors, at most this share are neighbours of one
_FEWEST_VECTORS = 8
_ROUNDING = 1e-6  # similarities this close are a tie


class Neighbours(NamedTuple):
    """Of the `nearest` neighbours of each vector: how many changed, and how many this much noise changes on average."""

    nearest: int
    changed: np.ndarray
    at_risk: np.ndarray


def compare_neighbours(wanted: np.ndarray, got: np.ndarray) -> Neighbours | None:
    """Return None if there are too few vectors to have neighbours. No two of `wanted` may be equal."""
    if len(wanted) < _FEWEST_VECTORS:
        return None
    count = min(_NEAREST, int(_MOST_NEAR * len(wanted)))
    before, after = _similarities(wanted), _similarities(got)
    near = np.argsort(-before, -1)[:, : 2 * count]
    ranked = np.take_along_axis(before, near, -1)
    chosen = np.take_along_axis(before, np.argpartition(-after, count, -1)[:, :count], -1)
    changed = (chosen < ranked[:, count - 1 : count] - _ROUNDING).sum(-1)
    # Noise d moves d / 2 times the density of the similarities across the last neighbour's.
    edge = slice(count - max(count // 2, 2), count + max(count // 2, 2))
    moves = (np.take_along_axis(after, near, -1) - ranked)[:, edge]
    width = moves.shape[1]
    spread = np.abs(moves - moves.mean(-1, keepdims=True)).sum(-1) / np.sqrt(width * (width - 1))
    density = (width - 2) / np.maximum(ranked[:, edge.start] - ranked[:, edge.stop - 1], _ROUNDING)
    crossing = np.maximum(spread - _ROUNDING, 0) * density / 2
    # While few cross, that edge is one neighbour and moves too, which doubles the power of the noise.
    at_risk = np.minimum(crossing * np.sqrt(1 + 1 / (1 + crossing)), count)
    # Those that come from afar are no close calls.
    return Neighbours(count, changed, np.maximum(at_risk, (chosen < ranked[:, -1:] - _ROUNDING).sum(-1)))


def _similarities(vectors: np.ndarray) -> np.ndarray:
    vectors = np.nan_to_num(vectors.astype(np.float64), posinf=0, neginf=0)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    similarities = units @ units.T
    np.fill_diagonal(similarities, -2)
    return similarities
