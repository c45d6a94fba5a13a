"""Histograms, the ranges chosen from them, and the scale and zero point of a range."""

import numpy as np
import pytest

from qtool.config.schema import METHODS
from qtool.numerics.histogram import Histogram
from qtool.numerics.ranges import QuantParams, choose_range, without_masks

seeds = pytest.mark.parametrize("seed", range(8))


def draw(seed, size=4000):
    """Heavy tails, at any magnitude, and with any share of negative values."""
    rng = np.random.default_rng(seed)
    return ((rng.standard_t(3, size) + rng.uniform(-3, 3)) * 10 ** rng.uniform(-6, 1)).astype(np.float32)


def histogram_of(*arrays):
    histogram = Histogram()
    for array in arrays:
        histogram.add(array)
    return histogram


def range_of(values, *method):
    return choose_range(histogram_of(values), float(values.min()), float(values.max()), *method)


def round_trip(values, low, high):
    params = QuantParams.covering(low, high)
    return (params.encode(values).astype(np.float64) - params.zero_point) * params.scale


@seeds
def test_a_histogram_gives_back_every_value_within_half_a_percent(seed):
    values = draw(seed)
    np.testing.assert_allclose(np.repeat(*histogram_of(values).points()), np.sort(values), rtol=0.005)


@seeds
def test_histograms_merge_exactly_in_any_order(seed):
    values = draw(seed, 12000)
    whole, merged = histogram_of(values), histogram_of(values[100:7000], values[7000:])
    merged.merge(histogram_of(values[:100]))
    assert np.array_equal(merged.bins, whole.bins) and np.array_equal(merged.counts, whole.counts)


def test_a_histogram_keeps_zero_exact_and_leaves_out_what_is_not_finite():
    values, counts = histogram_of(np.array([0.0, 0.0, np.inf, -np.inf, np.nan])).points()
    assert (values.tolist(), counts.tolist()) == ([0.0], [2])


def test_the_sample_of_a_large_array_meets_every_channel_alike():
    _, counts = histogram_of(np.tile(np.arange(16, dtype=np.float32), 20000)).points()
    np.testing.assert_allclose(counts, np.full(16, 20000), rtol=0.01)


@seeds
def test_codes_hold_zero_exactly_and_their_range_within_half_a_step(seed):
    values = draw(seed)
    low, high = float(values.min()), float(values.max())
    assert round_trip(0.0, low, high) == 0
    assert np.abs(round_trip(values, low, high) - values).max() <= 0.501 * QuantParams.covering(low, high).scale


def test_values_outside_a_range_saturate():
    params = QuantParams.covering(-1, 3)
    assert params.encode(np.array([-np.inf, -9, np.nan, 9, np.inf])).tolist() == [0, 0, params.zero_point, 255, 255]


def test_codes_do_not_pass_the_bound_of_a_clip():
    assert all(QuantParams.covering(0, bound).lies_within(0, bound) for bound in np.linspace(0.1, 9, 90).tolist())
    assert not QuantParams.covering(0, 6).lies_within(0, 5.9)


def test_a_tensor_of_zeros_gets_a_usable_scale():
    assert QuantParams.covering(0, 0) == QuantParams.covering(-1, 1)


@seeds
@pytest.mark.parametrize("method", METHODS)
def test_a_range_holds_zero_and_the_bulk_and_lies_within_the_extremes(method, seed):
    values = draw(seed)
    low, high = range_of(values, method)
    assert min(values.min(), 0) <= low <= 0 <= high <= max(values.max(), 0)
    assert np.mean((low <= values) & (values <= high)) > 0.9


def test_mse_clips_a_long_tail_to_lose_less_and_cautious_clips_less():
    values = np.random.default_rng(0).laplace(size=120_000).astype(np.float32)
    ranges = {method: range_of(values, method) for method in ("mse", "cautious", "minmax")}
    error = {method: np.square(round_trip(values, *ends) - values).sum() for method, ends in ranges.items()}
    assert error["mse"] < error["cautious"] < error["minmax"]
    assert np.ptp(ranges["mse"]) < np.ptp(ranges["cautious"]) < np.ptp(ranges["minmax"])


@seeds
def test_the_percentile_method_finds_the_percentiles(seed):
    values = np.random.default_rng(seed).standard_normal(4000).astype(np.float32)
    assert range_of(values, "percentile", 95) == pytest.approx(np.percentile(values, [5, 95]), rel=0.02)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min])
def test_a_mask_value_is_not_data(mask):
    assert without_masks(np.array([mask, -2.0, 0.5, 7.0])).tolist() == [False, True, True, True]


def test_many_large_values_are_a_feature_on_another_scale():
    assert without_masks(np.array([0.5, 1.0, *np.linspace(1e5, 2e5, 20)])).all()
