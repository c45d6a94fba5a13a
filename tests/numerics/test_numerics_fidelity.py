"""Signal and noise of an output."""

import numpy as np
import pytest

from qtool.numerics.fidelity import EXACT_DB, ErrorMeter, decibels, noise_ratio


def sqnr_db(*pairs):
    meter = ErrorMeter()
    for wanted, got in pairs:
        meter.add(wanted, got)
    return meter.sqnr_db


def test_decibels_and_ratios_are_inverse_and_finite():
    assert [decibels(noise_ratio(db)) for db in (-30, 0, 17.5)] == pytest.approx([-30, 0, 17.5])
    assert (decibels(0), decibels(np.inf)) == (EXACT_DB, -EXACT_DB)


@pytest.mark.parametrize("seed", range(6))
def test_sqnr_depends_on_neither_magnitude_nor_batching(seed):
    rng = np.random.default_rng(seed)
    wanted, share = (rng.standard_normal(90) * 10 ** rng.uniform(-25, 25)).astype(np.float32), 10 ** rng.uniform(-3, 0)
    got = wanted * np.float32(1 + share)
    assert sqnr_db((wanted[:7], got[:7]), (wanted[7:], got[7:])) == pytest.approx(-20 * np.log10(share), abs=0.01)


def test_labels_count_by_the_share_that_differs():
    assert sqnr_db((np.arange(100), np.arange(100).clip(1))) == pytest.approx(20)


def test_an_infinity_counts_only_if_one_side_lacks_it():
    masked = np.array([1.0, -np.inf])
    assert sqnr_db((masked, np.array([1.1, -np.inf]))) == pytest.approx(20)
    assert sqnr_db((masked, np.array([1.0, 0.0]))) == sqnr_db((np.ones(2), np.array([1.0, np.nan]))) == 0


def test_what_one_side_lacks_is_all_noise():
    assert sqnr_db((np.ones(10), np.ones(9))) == sqnr_db((np.ones(10), np.ones(11))) == pytest.approx(10)


def test_sequences_and_maps_are_compared_by_their_values():
    assert sqnr_db(([{"b": 0.0, "a": 1.0}], [{"a": 1.0, "b": 0.1}])) == pytest.approx(20)
