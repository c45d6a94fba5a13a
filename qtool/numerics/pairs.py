"""Weight pairs that cannot saturate.

Without VNNI, x86 kernels multiply two neighbouring uint8 activations by two int8 weights and clamp the sum to
int16. That loses nothing as long as the two weights add up to at most 128 either way.
"""

from __future__ import annotations

import numpy as np

MAX_CODE = 127
MAX_PAIR = 128


def pair_sums(rows: np.ndarray) -> np.ndarray:
    paired = rows.shape[1] // 2 * 2
    return rows[:, 0:paired:2] + rows[:, 1:paired:2]


def saturating_pairs(rows: np.ndarray, peak: int = 255) -> int:
    """Count the pairs of these codes that can overflow with activation codes of up to `peak`."""
    sums, limits = peak * pair_sums(rows.astype(np.int32)), np.iinfo(np.int16)
    return int(np.count_nonzero((sums > limits.max) | (sums < limits.min)))
