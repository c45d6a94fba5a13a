"""Which float values a feed may hold. `record` and `--data` share this rule, so it lives where the hook can load it."""

import re

import numpy as np

_MASK_NAME = re.compile("mask|bias", re.IGNORECASE)
_MASKED = -1e4  # the mildest value with which programs hide a position


def is_valid(array: np.ndarray, name: str) -> np.ndarray:
    """Mark the finite values, and -inf in an additive mask: one that is named so, or only keeps and hides."""
    finite = np.isfinite(array)
    if finite.all() or not (_MASK_NAME.search(name) or _keeps_or_hides(array[finite])):
        return finite
    return finite | (array == -np.inf)


def _keeps_or_hides(values: np.ndarray) -> bool:
    # The sum of two masks of the lowest float is that float where one hides, and -inf where both do.
    kept = values == 0
    return bool(kept.any() and (kept | (values <= _MASKED)).all())
