"""4-bit weights in blocks."""

import numpy as np
import pytest

from qtool.numerics.blocks import BLOCK, block_scales, pack, restore_blocks, round_blocks, unpack


def weights(seed):
    return np.random.default_rng(seed).standard_t(5, (48, 4 * BLOCK)).astype(np.float32)


def error(rows, scales, moments=None):
    return rows - restore_blocks(round_blocks(rows, scales, moments), scales)


@pytest.mark.parametrize("seed", range(4))
def test_searched_scales_beat_those_from_each_blocks_peak(seed):
    rows = weights(seed)
    plain = np.abs(rows).reshape(len(rows), -1, BLOCK).max(-1) / 7
    assert np.square(error(rows, block_scales(rows, None))).sum() < 0.8 * np.square(error(rows, plain)).sum()


@pytest.mark.parametrize("seed", range(4))
def test_gptq_lowers_the_error_on_correlated_inputs(seed):
    rng, rows = np.random.default_rng(seed), weights(seed)
    inputs = (rng.standard_normal((500, 16)) @ rng.standard_normal((16, rows.shape[1]))).astype(np.float32)
    moments = [half.T @ half / len(half) for half in np.hsplit(inputs, 2)]
    scales = block_scales(rows, None)
    nearest, gptq = (np.square(inputs @ error(rows, scales, given).T).sum() for given in (None, moments))
    assert gptq < nearest / 4


def test_codes_fit_4_bits_and_survive_packing_and_a_block_of_zeros():
    rows = weights(0)
    rows[0, :BLOCK] = 0
    scales = block_scales(rows, None)
    codes = round_blocks(rows, scales, None)
    assert (codes.min(), codes.max()) == (-8, 7) and not codes[0, :BLOCK].any() and np.isfinite(scales).all()
    assert np.array_equal(unpack(pack(codes)), codes)
