"""Class labels for the samples of some feeds."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from qtool.errors import InputError
from qtool.feeds import Feeds
from qtool.files import read_text
from qtool.limits import MAX_CONFIG_BYTES


def read_labels(path: str | os.PathLike[str], feeds: Feeds) -> np.ndarray:
    """One int64 label for each sample that the feeds give, in their order."""
    words = read_text(Path(path), MAX_CONFIG_BYTES).split()
    if len(words) != feeds.sample_count or not all(map(str.isdecimal, words)):
        raise InputError(path, f"does not hold {feeds.sample_count} class numbers", "give one a line for each sample")
    return np.array(words, np.int64)[list(feeds.sample_order)]
