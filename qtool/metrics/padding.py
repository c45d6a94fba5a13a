"""The positions of an output that only pad a batch, which nobody reads."""

from __future__ import annotations

import re

import numpy as np

from qtool.feeds import Feed

# An encoder's mask, given to a decoder, covers another sequence than the output's.
_MASK = re.compile(r"(?!encoder)(.*(attention|attn|input|padding|src)_)?mask", re.IGNORECASE)


def real_positions(feed: Feed, shape: tuple[int, ...]) -> np.ndarray | None:
    """Which of the first two axes' positions hold a token, if a fed mask says that some do not."""
    for name, mask in feed.items():
        if not _MASK.fullmatch(name) or mask.ndim != 2 or len(shape) < 2:
            continue
        if is_per_token(feed, shape):  # a decoder's mask covers its cache too
            mask = mask[:, mask.shape[1] - shape[1] :]
        if mask.shape == shape[:2] and np.isin(mask, (0, 1)).all():
            real = (mask == 0) if "padding" in name.lower() else (mask != 0)  # PyTorch's is true at padding
            return None if real.all() else real
    return None


def is_per_token(feed: Feed, shape: tuple[int, ...]) -> bool:
    """Whether the first two axes are those of fed token ids."""
    return any(array.dtype.kind in "iu" and array.ndim == 2 and array.shape == shape[:2] for array in feed.values())
