"""4-bit weights in blocks."""

import numpy as np
import pytest

from qtool.numerics.blocks import BLOCK, as_steps, block_scales, pack, restore_blocks, round_blocks, unpack


def weights(seed):
    return np.random.default_rng(seed).standard_t(5, (48, 4 * BLOCK)).astype(np.float32)


def error(rows, scales, moments=None):
    return rows - restore_blocks(round_blocks(rows, scales, moments, 4), scales)


@pytest.mark.parametrize("seed", range(4))
def test_searched_scales_beat_those_from_each_blocks_peak(seed):
    rows = weights(seed)
    plain = np.abs(rows).reshape(len(rows), -1, BLOCK).max(-1) / 7
    assert np.square(error(rows, block_scales(rows, None, 4))).sum() < 0.8 * np.square(error(rows, plain)).sum()


@pytest.mark.parametrize("seed", range(4))
def test_gptq_lowers_the_error_on_correlated_inputs(seed):
    rng, rows = np.random.default_rng(seed), weights(seed)
    inputs = (rng.standard_normal((500, 16)) @ rng.standard_normal((16, rows.shape[1]))).astype(np.float32)
    moments = [half.T @ half / len(half) for half in np.hsplit(inputs, 2)]
    scales = block_scales(rows, None, 4)
    nearest, gptq = (np.square(inputs @ error(rows, scales, given).T).sum() for given in (None, moments))
    assert gptq < nearest / 4


@pytest.mark.parametrize(("bits", "lowest", "highest"), [(4, -8, 7), (8, -128, 127)])
def test_codes_fit_their_bits_and_survive_packing_and_a_block_of_zeros(bits, lowest, highest):
    rows = np.concatenate([weights(seed) for seed in range(40)])
    rows[0, :BLOCK] = rows[1] = 0
    scales = block_scales(rows, None, bits)
    codes = round_blocks(rows, scales, None, bits)
    assert codes.min() == lowest and codes.max() >= highest - 1
    assert not codes[0, :BLOCK].any() and not codes[1].any() and np.isfinite(scales).all()
    assert np.array_equal(unpack(pack(codes, bits), bits), codes)


@pytest.mark.parametrize("size", [1e-12, 1e-3, 1e9])
def test_scales_of_any_size_fit_8_bits_never_shrink_and_then_stay_as_they_are(size):
    scales = (size * np.array([[1, -0.3, 1e-3, 0], [1e-4, 2e-4, -3e-4, 1e-4]])).astype(np.float32)
    steps, units = as_steps(scales)
    restored = steps * units
    assert steps.dtype == np.int8 and restored.all() and (np.abs(restored) >= 0.9999 * np.abs(scales)).all()
    assert (np.abs(restored - scales) <= 1.001 * units).all() and np.array_equal(as_steps(restored)[0], steps)
