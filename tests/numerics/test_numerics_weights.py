"""Weights as rows, their scales and rounding, and the moments that GPTQ rounding uses."""

import numpy as np
import pytest

from qtool.numerics.moments import MAX_BLOCK, Moments, patches
from qtool.numerics.weights import bias_codes, round_gptq, round_nearest, row_scales, saturating_pairs, scales_for_bias


@pytest.fixture(params=range(6))
def rng(request):
    return np.random.default_rng(request.param)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def uneven_rows(rng):
    return normal(rng, 12, rng.integers(20, 80)) * 10 ** (2 * normal(rng, 12, 1))


def moments_of(vectors, parts=1):
    moments = Moments(vectors.shape[1])
    for part in np.array_split(vectors, parts):
        moments.add(part)
    return moments


def test_nearest_rounding_uses_each_rows_whole_range_and_errs_by_half_a_step(rng):
    rows = uneven_rows(rng)
    scales = row_scales(rows, paired=False)
    codes = round_nearest(rows, scales)
    assert (np.abs(codes).max(axis=1) == 127).all()
    assert np.abs(codes - rows / scales[:, None]).max() <= 0.5001


def test_a_row_of_zeros_gets_a_usable_scale():
    for rows in (np.zeros((2, 4), np.float32), np.array([[0, 0], [1, 2]], np.float32)):
        assert (row_scales(rows, paired=True) > 1e-3).all()


def test_only_neighbours_that_add_up_to_over_128_saturate():
    assert saturating_pairs(np.array([[64, 64, 65, 64, -127, -2, 127, -127, 127]], np.int8)) == 2


def test_paired_scales_leave_no_pair_that_saturates(rng):
    rows = uneven_rows(rng)
    assert saturating_pairs(round_nearest(rows, row_scales(rows, paired=False))) > 0
    assert saturating_pairs(round_nearest(rows, row_scales(rows, paired=True))) == 0


@pytest.mark.parametrize("paired", [False, True])
def test_gptq_rounding_loses_less_on_new_correlated_inputs(rng, paired):
    rows = normal(rng, 12, rng.integers(40, 80))
    mixing = normal(rng, 8, rows.shape[1])
    seen, new = (normal(rng, 400, 8) @ mixing + 0.1 * normal(rng, 400, rows.shape[1]) for _ in range(2))
    scales = row_scales(rows, paired=paired)
    codes = round_gptq(rows, scales, moments_of(seen).blocks(None, centred=False), paired=paired)
    errors = [np.square(new @ (c * scales[:, None] - rows).T).sum() for c in (codes, round_nearest(rows, scales))]
    assert errors[0] < 0.6 * errors[1] and codes.min() >= -127
    assert not paired or saturating_pairs(codes) == 0


@pytest.mark.parametrize("power", [0, 1])
def test_gptq_rounding_is_nearest_for_silent_or_independent_inputs(rng, power):
    rows = uneven_rows(rng)
    scales, moments = row_scales(rows, paired=True), [power * np.eye(rows.shape[1])]
    assert np.array_equal(round_gptq(rows, scales, moments, paired=True), round_nearest(rows, scales))


def test_a_bias_fits_its_accumulator_at_the_scales_made_for_it(rng):
    bias, input_scale = normal(rng, 9) * 1e6, 10 ** rng.uniform(-8, 0)
    scales = scales_for_bias(bias, input_scale).astype(np.float64) * input_scale
    np.testing.assert_allclose(bias_codes(bias, scales) * scales, bias, rtol=1e-6)
    assert bias_codes(np.array([1e30, -1e30]), np.ones(2)).tolist() == [2**31 - 1, 1 - 2**31]


def test_moments_do_not_depend_on_how_the_vectors_arrive(rng):
    vectors, gains = normal(rng, 600, 10) + 2, np.exp(normal(rng, 10))
    moments, scaled = moments_of(vectors, parts=rng.integers(1, 40)), vectors * gains
    np.testing.assert_allclose(moments.blocks(gains, centred=False)[0], scaled.T @ scaled / 600, rtol=1e-4)
    np.testing.assert_allclose(moments.blocks(None, centred=True)[0], np.cov(vectors.T), atol=0.06)


def test_a_wide_layers_moments_are_blocks_that_split_no_pair():
    depth = 2 * MAX_BLOCK + 5
    sizes = [len(block) for block in moments_of(np.ones((1, depth), np.float32)).blocks(None, centred=False)]
    assert sum(sizes) == depth and max(sizes) <= MAX_BLOCK and all(size % 2 == 0 for size in sizes[:-1])


@pytest.mark.parametrize("dilation", [1, 2])
def test_patches_times_rows_are_the_convolution(rng, dilation):
    x, weight = normal(rng, 1, 3, 9), normal(rng, 1, 3, 3)
    dilated = np.zeros((3, 2 * dilation + 1), np.float32)
    dilated[:, ::dilation] = weight[0]
    wanted = sum(np.correlate(channel, taps, "same") for channel, taps in zip(x[0], dilated, strict=True))
    got = patches(x, (3,), (dilation,), 99, rng) @ weight[0].T.ravel()
    np.testing.assert_allclose(np.sort(got), np.sort(wanted), atol=1e-5)
