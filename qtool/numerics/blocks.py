"""Weights as 4-bit codes from -8 to 7, with a scale for each block of a row."""

import functools

import numpy as np

from qtool.numerics.weights import error_feedback, sweep

BLOCK = 32
LOWEST, HIGHEST = -8, 7
# A block's largest weight becomes one of these, and is clipped beyond -8. Finer steps gain nothing measurable.
_PEAK_CODES = (-7.0, -7.5, -8.0, -8.5, -9.0)
_HALF_EXPONENT = 14
_CHUNK = 1 << 16  # weights at a time, so that the passes over them stay in the cache


def block_scales(rows: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
    """Return the least-squares scales as [row, block]. They may be negative. `importance` weighs the columns."""
    blocks = rows.reshape(len(rows), -1, BLOCK)
    weights = np.ones(blocks.shape[1:], np.float32) if importance is None else importance.reshape(-1, BLOCK)
    step = max(_CHUNK // rows.shape[1], 1)
    scales = np.concatenate([_best_scales(blocks[at : at + step], weights) for at in range(0, len(rows), step)])
    halves, unit = as_halves(scales)
    return halves.astype(np.float32) * unit


def as_halves(scales: np.ndarray) -> tuple[np.ndarray, np.float32]:
    """Return the scales as float16 times a power of two, which keeps them clear of that type's limits. None is 0."""
    unit = np.float32(2.0 ** (np.frexp(np.abs(scales).max())[1] - _HALF_EXPONENT))
    least = np.finfo(np.float16).tiny
    return np.copysign(np.maximum(np.abs(scales) / unit, least), scales).astype(np.float16), unit


def _best_scales(blocks: np.ndarray, importance: np.ndarray) -> np.ndarray:
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    peaks[np.abs(peaks) < 1e-30] = 1e-30
    unit = blocks / peaks
    weighted = unit * importance
    best, most = np.full(blocks.shape[:2], 1 / LOWEST, np.float32), np.zeros(blocks.shape[:2], np.float32)
    for peak_code in _PEAK_CODES:
        codes = np.rint(unit * np.float32(peak_code)).clip(LOWEST, HIGHEST)
        # For given codes, least squares gives the scale, and how much of the block's power that explains.
        product, power = np.einsum("rbk,rbk->rb", weighted, codes), np.einsum("rbk,rbk->rb", codes * importance, codes)
        scale = product / np.maximum(power, 1e-30)
        best, most = np.where(scale * product > most, scale, best), np.maximum(scale * product, most)
    return (best * peaks[..., 0]).astype(np.float32)


def round_blocks(rows: np.ndarray, scales: np.ndarray, moments: list[np.ndarray] | None) -> np.ndarray:
    """Round to 4-bit codes. Given the blocks of the inputs' second moment, use GPTQ, the largest inputs first."""
    if moments is None:
        return np.rint(rows / np.repeat(scales, BLOCK, axis=1)).clip(LOWEST, HIGHEST).astype(np.int8)
    codes, by_block, start = np.empty(rows.shape[::-1], np.int8), np.ascontiguousarray(scales.T), 0

    def round_column(columns: np.ndarray, k: int, wanted: np.ndarray) -> np.ndarray:
        scale = by_block[columns[k] // BLOCK]
        codes[columns[k]] = code = np.minimum(np.maximum(np.rint(wanted / scale), LOWEST), HIGHEST)
        return code * scale

    for moment in moments:
        order = np.argsort(moment.diagonal(), kind="stable")
        feedback, columns = error_feedback(moment[order][:, order]), start + order
        sweep(rows.T[columns], feedback, functools.partial(round_column, columns))
        start += len(moment)
    return np.ascontiguousarray(codes.T)


def restore_blocks(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return (codes.reshape(*scales.shape, BLOCK) * scales[..., None]).reshape(codes.shape)


def pack(codes: np.ndarray) -> np.ndarray:
    """Pack codes as MatMulNBits reads them: [row, block, byte], from 0 to 15, the first of two in the low half."""
    unsigned = (codes - LOWEST).astype(np.uint8)
    return (unsigned[:, 0::2] | unsigned[:, 1::2] << 4).reshape(len(codes), -1, BLOCK // 2)


def unpack(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1).astype(np.int8) + np.int8(LOWEST)
