"""How far two models agree on what a user reads from the first output.

Each function takes the float output, the int8 output and the feed, and gives one figure per answer, 1 at best.
"""

import itertools
from collections.abc import Callable

import numpy as np

from benchmarks.case import Feed

CTC_BLANK = 0
SPEECH_THRESHOLD = 0.5
TEXT_THRESHOLD = 0.3  # PaddleOCR's own


def same_class(expected: np.ndarray, actual: np.ndarray, feed: Feed) -> np.ndarray:
    return expected.argmax(axis=-1) == actual.argmax(axis=-1)


def same_side(expected: np.ndarray, actual: np.ndarray, feed: Feed) -> np.ndarray:
    return (expected > SPEECH_THRESHOLD) == (actual > SPEECH_THRESHOLD)


def same_text(expected: np.ndarray, actual: np.ndarray, feed: Feed) -> np.ndarray:
    def decode(scores: np.ndarray) -> list[int]:
        return [symbol for symbol, _ in itertools.groupby(scores.argmax(axis=-1).flat) if symbol != CTC_BLANK]

    return np.array(decode(expected) == decode(actual))


def mask_overlap(expected: np.ndarray, actual: np.ndarray, feed: Feed) -> np.ndarray:
    """Intersection over union, since the share of equal pixels would mostly count blank paper."""
    first, second = expected > TEXT_THRESHOLD, actual > TEXT_THRESHOLD
    union = np.count_nonzero(first | second)
    return np.array(np.count_nonzero(first & second) / union if union else 1.0)


def cosine(expected: np.ndarray, actual: np.ndarray, feed: Feed) -> np.ndarray:
    lengths = np.linalg.norm(expected, axis=-1) * np.linalg.norm(actual, axis=-1)
    return np.nan_to_num(np.vecdot(expected, actual) / lengths, nan=0, posinf=0, neginf=0)


def pooled_cosine(expected: np.ndarray, actual: np.ndarray, feed: Feed) -> np.ndarray:
    first, second = (np.einsum("bt,btc->bc", feed["attention_mask"], tokens) for tokens in (expected, actual))
    return cosine(first, second, feed)


TASKS: dict[str, Callable[[np.ndarray, np.ndarray, Feed], np.ndarray]] = {
    "classify": same_class,
    "threshold": same_side,
    "ctc": same_text,
    "mask": mask_overlap,
    "vector": cosine,
    "embed": pooled_cosine,
}
