"""Codes from -31 to 31, four in three bytes."""

import numpy as np

BITS, GROUP = 6, 4
LARGEST, ZERO_POINT = 31, 32  # two codes with their zero point add up to less than what can saturate
PLACES = (1, 4, 16)  # of the fourth code's three pairs of bits


def pack_six(codes: np.ndarray) -> np.ndarray:
    """Return [3, n]. Each row has a quarter of the codes in its low 6 bits, and two bits of the last quarter above."""
    quarters = (codes.reshape(GROUP, -1) + np.int8(ZERO_POINT)).view(np.uint8)
    return quarters[:3] | quarters[3] // np.array(PLACES, np.uint8)[:, None] << BITS
