"""Observing fewer and fewer feeds once the statistics have settled, where each feed is dear and holds many tokens.

It never stops altogether, and goes back to every feed at a surprise, so it notices where sorted data changes kind.
"""

from collections.abc import Mapping

import numpy as np

from qtool.calibration.statistics import TensorStatistics

_LEAST_FEEDS, _LEAST_VECTORS = 12, 1500
_LONGEST_GAP = 19
_SURPRISE = 0.02  # by how much one feed widens the range of a channel, on average


class Settling:
    def __init__(self, tensors: Mapping[str, TensorStatistics]) -> None:
        self._tensors, self._ranges = tensors, np.zeros(0)
        self._gap = self._waited = self._observed = self.skipped = 0

    def skips(self) -> bool:
        """Return whether the next feed need not be observed."""
        self._waited = self._waited + 1 if self._waited < self._gap else 0
        self.skipped += bool(self._waited)
        return bool(self._waited)

    def note_feed(self) -> None:
        """Look at what the feed that was just observed has changed."""
        channels = [found for tensor in self._tensors.values() for found in tensor.channels.values()]
        before, self._observed = self._ranges, self._observed + 1
        self._ranges = now = np.concatenate([np.zeros(0), *(found.high - found.low for found in channels)])
        vectors = np.median([found.count for found in channels] or [0])
        has_enough = self._observed >= _LEAST_FEEDS and vectors >= _LEAST_VECTORS
        if has_enough and len(before) == len(now) and (usable := np.isfinite(now) & (now > 0)).any():
            is_calm = np.mean(1 - before[usable] / now[usable]) < _SURPRISE
            self._gap = min(self._gap + self._gap // 2 + 1, _LONGEST_GAP) if is_calm else 0
        else:
            self._gap = 0
