"""SmoothQuant's gains, and the choice of their strength."""

import dataclasses

import numpy as np
import pytest

from qtool.numerics.ranges import QuantParams
from qtool.numerics.smoothing import Channels
from qtool.numerics.weights import round_nearest, row_scales

seeds = pytest.mark.parametrize("seed", range(6))


def layer(seed, outlier, count=512):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 32), np.float32)
    x[:, :2] *= outlier
    return x, rng.standard_normal((24, 32), np.float32)


def channels_of(x, rows):
    """As if every channel's record had come twice, so that new data is not expected to pass it."""
    runner_up = np.abs(x).max(axis=0)
    return Channels(x.min(0), x.max(0), runner_up, x.var(0), len(x), np.abs(rows), np.square(rows).sum(0), 1.0)


def measured_noise(x, rows, gains):
    x, rows = x * gains, rows / gains
    params, scales = QuantParams.covering(float(x.min()), float(x.max())), row_scales(rows, paired=False)
    inputs = (params.encode(x).astype(np.float32) - params.zero_point) * params.scale
    return np.square(inputs @ (round_nearest(rows, scales) * scales[:, None]).T - x @ rows.T).sum(axis=1).mean()


@seeds
def test_no_strength_changes_nothing_and_full_strength_evens_the_channels_out(seed):
    x, rows = layer(seed, 50)
    channels = channels_of(x, rows)
    reach = np.abs(x * channels.gains(1.0)).max(axis=0)
    assert (channels.gains(0.0) == 1).all() and reach.max() == pytest.approx(reach.min(), rel=1e-5)


@seeds
def test_the_expected_noise_is_the_measured_one(seed):
    x, rows = layer(seed, 20)
    assert channels_of(x, rows).noise(0.0) == pytest.approx(measured_noise(x, rows, np.float32(1)), rel=0.25)


@seeds
def test_the_best_strength_tames_outlier_channels(seed):
    x, rows = layer(seed, 50)
    channels = channels_of(x, rows)
    strength, share = channels.best_strength()
    assert share < 1 and measured_noise(x, rows, channels.gains(strength)) < measured_noise(x, rows, np.float32(1)) / 3


def test_records_that_stand_alone_count_against_tight_ranges():
    channels = channels_of(*layer(0, 50))
    assert dataclasses.replace(channels, runner_up=channels.runner_up / 2).noise(1.0) > 2 * channels.noise(1.0)


def test_too_few_values_give_no_ground_for_smoothing():
    assert channels_of(*layer(0, 50, count=20)).best_strength() == (0.0, 1.0)


def test_a_silent_channel_gets_an_ordinary_gain():
    gains = channels_of(*layer(0, 0)).gains(0.5)
    assert gains.min() > 0.5 and gains.max() < 2
