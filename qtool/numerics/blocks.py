"""Weights as signed codes of 4 or 8 bits, with a scale for each block of a row."""

import functools

import numpy as np

from qtool.numerics.weights import error_feedback, sweep

BLOCK = 32
# A block's largest weight becomes one of these codes, and is clipped beyond the lowest. More gain nothing measurable.
_PEAK_CODES = {4: (-7.0, -7.5, -8.0, -8.5, -9.0), 8: (-128.0,)}
_LARGEST_STEP = 127  # of a scale


def lowest_code(bits: int) -> int:
    return -(1 << bits - 1)


def block_scales(rows: np.ndarray, importance: np.ndarray | None, bits: int) -> np.ndarray:
    """Return the least-squares scales as [row, block]. They may be negative. `importance` weighs the columns."""
    columns, weights = rows.T, np.ones(rows.shape[1], np.float32) if importance is None else importance
    blocks = (slice(start, start + BLOCK) for start in range(0, len(columns), BLOCK))
    scales = np.stack([_best_scales(np.ascontiguousarray(columns[at]), weights[at], bits) for at in blocks], axis=1)
    return np.multiply(*as_steps(scales))


def as_steps(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scales as int8 times a unit for each row. They are rounded up, so that none clips more or is 0."""
    units = np.abs(scales).max(axis=1, keepdims=True) / np.float32(_LARGEST_STEP)
    steps = np.maximum(np.ceil(np.abs(scales) / units - 1e-3), 1)
    return np.copysign(steps, scales).astype(np.int8), units


def _best_scales(block: np.ndarray, importance: np.ndarray, bits: int) -> np.ndarray:
    """Return the scale for each row of one block, which is given as [column, row]."""
    lowest, high, low = lowest_code(bits), block.max(axis=0), block.min(axis=0)
    peaks = np.where(high >= -low, np.maximum(high, np.float32(1e-30)), np.minimum(low, np.float32(-1e-30)))
    unit = block / peaks
    best, most = np.full_like(peaks, 1 / lowest), np.zeros_like(peaks)
    for peak_code in _PEAK_CODES[bits]:
        codes = np.rint(unit * np.float32(peak_code)).clip(lowest, -lowest - 1)
        # For given codes, least squares gives the scale, and how much of the block's power that explains.
        product, power = importance @ (unit * codes), importance @ np.square(codes, out=codes)
        scale = product / np.maximum(power, 1e-30)
        best, most = np.where(scale * product > most, scale, best), np.maximum(scale * product, most)
    return (best * peaks).astype(np.float32)


def round_blocks(rows: np.ndarray, scales: np.ndarray, moments: list[np.ndarray] | None, bits: int) -> np.ndarray:
    """Round to codes. Given the blocks of the inputs' second moment, use GPTQ, the largest inputs first."""
    lowest, highest = lowest_code(bits), -lowest_code(bits) - 1
    if moments is None:
        return np.rint(rows / np.repeat(scales, BLOCK, axis=1)).clip(lowest, highest).astype(np.int8)
    codes, by_block, start = np.empty(rows.shape[::-1], np.int8), np.ascontiguousarray(scales.T), 0

    def round_column(columns: np.ndarray, k: int, wanted: np.ndarray) -> np.ndarray:
        scale = by_block[columns[k] // BLOCK]
        codes[columns[k]] = code = np.minimum(np.maximum(np.rint(wanted / scale), lowest), highest)
        return code * scale

    for moment in moments:
        order = np.argsort(moment.diagonal(), kind="stable")
        feedback, columns = error_feedback(moment[order][:, order]), start + order
        sweep(rows.T[columns], feedback, functools.partial(round_column, columns))
        start += len(moment)
    return codes.T


def restore_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (codes.reshape(*scales.shape, BLOCK) * scales[..., None]).reshape(codes.shape)


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack codes as MatMulNBits reads them: [row, block, byte], counted from 0, the first of two in the low half."""
    unsigned = (codes - np.int8(lowest_code(bits))).view(np.uint8)
    packed = unsigned if bits == 8 else unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return np.ascontiguousarray(packed).reshape(len(codes), -1, BLOCK * bits // 8)


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    unsigned = packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=-1)
    return unsigned.reshape(len(packed), -1).view(np.int8) + np.int8(lowest_code(bits))
