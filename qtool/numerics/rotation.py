"""Hadamard rotations in blocks. They spread an outlier over its block, and a product's weights undo them exactly."""

import functools

import numpy as np

_BLOCKS = (64, 32, 16)  # a rotation takes that many multiply-adds for each value


def block_for(depth: int, largest: int = _BLOCKS[0]) -> int:
    """Return the size of the blocks in which so many channels can be rotated, or 0."""
    return next((block for block in _BLOCKS if block <= largest and depth % block == 0), 0)


@functools.cache
def rotation(block: int) -> np.ndarray:
    """Return an orthogonal matrix with entries of one size. Its rows' signs vary, or it would pile up a common mean."""
    places = np.arange(block)
    signs = np.random.default_rng(0).choice([-1, 1], (block, 1))
    return (signs * (-1.0) ** np.bitwise_count(places[:, None] & places) / np.sqrt(block)).astype(np.float32)


def rotated(rows: np.ndarray, block: int) -> np.ndarray:
    """Rotate along the last axis. A block of 0 leaves the rows as they are."""
    return (rows.reshape(-1, block) @ rotation(block)).reshape(rows.shape) if block else rows


def rotate_in_place(rows: np.ndarray, block: int) -> np.ndarray:
    """As `rotated`, for a large matrix. It keeps its order in memory, since a transposed copy is slow to make."""
    for start in range(0, rows.shape[1], block) if block else ():
        part = rows[:, start : start + block]
        part[:] = (rotation(block).T @ part.T).T if rows.flags.f_contiguous else part @ rotation(block)
    return rows


def rotated_moment(moment: np.ndarray, block: int) -> np.ndarray:
    return rotated(rotated(moment, block).T, block) if block else moment
