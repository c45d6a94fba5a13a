"""Weights as int8 codes with a scale per row, and biases as int32. A row is one output channel."""

from collections.abc import Callable, Iterator

import numpy as np

MAX_CODE = 127
# Without VNNI, x86 kernels multiply two neighbouring uint8 activations by two int8 weights and clamp the sum to
# int16. That loses nothing as long as the two weights add up to at most this either way.
MAX_PAIR = 128
# A bias may take this much of the int32 accumulator; the rest is for the products.
_MAX_BIAS = 2**30
_CHUNK = 1 << 22
_SMALLEST_SCALE = 1e-17  # its product with an activation's scale must still be a normal float32
_FIRST_COLUMNS = 32  # these are tried first, and rule out most wrong scales
_CODE_TOLERANCE = 1e-3  # of a code: far above float32's error, and below 1 / 128


def row_scales(rows: np.ndarray, *, paired: bool, largest: int = MAX_CODE) -> np.ndarray:
    """Return a scale per row. With `paired`, it leaves room for each pair's sum, so that none saturates."""
    peaks = _largest(rows)
    for part in row_chunks(*rows.shape) if paired and rows.shape[1] > 1 else ():
        peaks[part] = np.maximum(peaks[part], _largest(pair_sums(rows[part])))
    scales = peaks / np.float32(largest)
    # A row of zeros is exact on any scale, so it takes an ordinary one.
    return np.where(scales > 0, np.maximum(scales, _SMALLEST_SCALE), scales.max() or 1).astype(np.float32)


def _largest(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows.max(axis=1), -rows.min(axis=1))


def pair_sums(rows: np.ndarray) -> np.ndarray:
    paired = rows.shape[1] // 2 * 2
    return rows[:, 0:paired:2] + rows[:, 1:paired:2]


def saturating_pairs(rows: np.ndarray, peak: int = 255) -> int:
    """Count the pairs of these codes that can overflow with activation codes of up to `peak`."""
    sums, limits = peak * pair_sums(rows.astype(np.int32)), np.iinfo(np.int16)
    return int(np.count_nonzero((sums > limits.max) | (sums < limits.min)))


def common_steps(rows: np.ndarray) -> np.ndarray:
    """Return for each row the largest scale on which its values are exact int8 codes, or 0 if there is none."""
    peaks, steps = _largest(rows), np.zeros(len(rows), np.float32)
    for peak in range(1, MAX_CODE + 2):
        left = np.flatnonzero((steps == 0) & (peaks > peak * _SMALLEST_SCALE))
        for columns in (slice(_FIRST_COLUMNS), slice(None)):
            codes = rows[left, columns] * (peak / peaks[left, None])
            left = left[((np.abs(codes - np.rint(codes)) < _CODE_TOLERANCE) & (codes < MAX_CODE + 0.5)).all(axis=1)]
        steps[left] = peaks[left] / np.float32(peak)
    return steps


def scales_for_bias(bias: np.ndarray, input_scale: float) -> np.ndarray:
    """Return the smallest weight scales at which this bias fits its accumulator."""
    return (np.abs(bias.astype(np.float64)) / (input_scale * _MAX_BIAS)).astype(np.float32)


def row_chunks(count: int, depth: int) -> Iterator[slice]:
    """Yield runs of rows that are small enough to copy, since one table can be a quarter of a model."""
    step = max(_CHUNK // max(depth, 1), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def round_nearest(rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    codes = np.empty_like(rows, np.int8)
    for part in row_chunks(*rows.shape):
        steps = rows[part] / scales[part, None]
        codes[part] = np.rint(steps, out=steps).clip(-MAX_CODE, MAX_CODE, out=steps)
    return codes


def round_gptq(
    rows: np.ndarray, scales: np.ndarray, moments: list[np.ndarray], *, paired: bool, largest: int = MAX_CODE
) -> np.ndarray:
    """Round by GPTQ: column by column, letting the columns still to come make up for the error so far.

    `moments` are the diagonal blocks of the inputs' second moment, each of an even size except perhaps the last.
    """
    codes, start = np.empty_like(rows, np.int8), 0
    for block in moments:
        columns = slice(start, start := start + len(block))
        steps = np.ascontiguousarray((rows[:, columns] / scales[:, None]).T)
        codes[:, columns] = _round_block(steps, error_feedback(block), paired, largest).T
    return codes


def error_feedback(moment: np.ndarray) -> np.ndarray:
    """Return GPTQ's matrix, whose entry [k, j] is how much of column j's error goes to the earlier column k."""
    damped = moment.astype(np.float64)
    diagonal = damped.diagonal()
    # The moments come from a sample. Damping keeps the rounding from fitting its accidents.
    damped[np.diag_indices_from(damped)] = 1.03 * diagonal + 0.02 * np.median(diagonal) + 1e-6 * diagonal.max() + 1e-30
    lower = np.linalg.cholesky(damped)
    return np.ascontiguousarray((lower / lower.diagonal()).T, np.float32)


def _round_block(steps: np.ndarray, feedback: np.ndarray, paired: bool, largest: int) -> np.ndarray:
    codes = np.empty_like(steps)

    def round_column(k: int, wanted: np.ndarray) -> np.ndarray:
        code = np.rint(wanted, out=wanted)
        if paired and k % 2 == 0 and k + 1 < len(steps):
            code = np.minimum(np.maximum(code, -MAX_PAIR - codes[k + 1]), MAX_PAIR - codes[k + 1])
        return np.minimum(np.maximum(code, -largest), largest, out=codes[k])

    sweep(steps, feedback, round_column)
    return codes


def sweep(columns: np.ndarray, feedback: np.ndarray, round_column: Callable[[int, np.ndarray], np.ndarray]) -> None:
    """Call `round_column` on each column, the last first, with the errors of those before it added."""
    errors, size, batch = np.empty_like(columns), len(columns), 32
    for first in range((size - 1) // batch * batch, -1, -batch):
        last = min(first + batch, size)
        wanted = columns[first:last] + feedback[first:last, last:] @ errors[last:]
        for k in range(last - 1, first - 1, -1):
            rounded = round_column(k, wanted[k - first] + feedback[k, k + 1 : last] @ errors[k + 1 : last])
            np.subtract(columns[k], rounded, out=errors[k])


def bias_codes(bias: np.ndarray, scales: np.ndarray) -> np.ndarray:
    limit = np.iinfo(np.int32).max
    return np.rint(bias.astype(np.float64) / scales).clip(-limit, limit).astype(np.int32)
