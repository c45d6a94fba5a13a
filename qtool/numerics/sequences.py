"""Reading symbols from frames as CTC does."""

import numpy as np


def collapse(frames: np.ndarray, blank: int) -> np.ndarray:
    return frames[(frames != blank) & (frames != np.concatenate([[blank], frames[:-1]]))]


def flips_matter(frames: np.ndarray, others: np.ndarray, blank: int) -> np.ndarray:
    """Return, as [sequence, frame], whether the text changes if that one frame becomes the other symbol."""
    padded = np.pad(frames, ((0, 0), (1, 1)), constant_values=blank)
    before, after = padded[:, :-2], padded[:, 2:]

    def written(middle: np.ndarray) -> np.ndarray:
        """Return the symbols that the frame and the next one add, in order, with -1 for none."""
        first = np.where((middle != blank) & (middle != before), middle, -1)
        second = np.where((after != blank) & (after != middle), after, -1)
        return np.stack([np.where(first < 0, second, first), np.where(first < 0, -1, second)])

    return (written(frames) != written(others)).any(axis=0)
