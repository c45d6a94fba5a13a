"""`--min-speedup` measures until it is sure, and a doubt is no pass. The clock is replaced by known rounds."""

import itertools
from unittest import mock

import numpy as np
import pytest
from inspect_models import mlp_pair, run, write_feeds

from qtool.analysis.execution.speed import median_bounds


@pytest.mark.parametrize(
    ("speedups", "code", "rounds", "words"),
    [
        ([1.5, 1.6, 1.4], 0, 9, "meets 1.2x"),
        ([1.0, 1.1, 0.9], 1, 9, "is below 1.2x"),
        ([0.69, *[1.5] * 8], 0, 18, "meets 1.2x"),
        ([0.69, 1.96, 1.3, 1.0, 1.25, 1.1, 1.4, 1.19, 1.21], 1, 576, "1.21x is not surely above 1.2x"),
    ],
    ids=["fast", "slow", "one-disturbed-round", "doubt"],
)
def test_rounds_are_added_while_there_is_doubt(tmp_path, speedups, code, rounds, words):
    reference, model = mlp_pair(tmp_path)
    clock, taken = itertools.cycle(speedups), []

    def alternate(sessions, feeds, seconds, rounds):
        taken.append(rounds)
        return np.array([[next(clock), 1.0] for _ in range(rounds)])

    data = write_feeds(tmp_path / "feeds", x=(4, 64))
    with mock.patch("qtool.analysis.execution.speed.alternate", alternate):
        result = run(model, "--reference", reference, "--data", data, "--min-speedup", 1.2)
    assert (result.exit_code, sum(taken)) == (code, rounds) and words in result.stdout


@pytest.mark.parametrize("count", [9, 36])
def test_the_bounds_hold_the_median_of_skewed_noise(count):
    draws = np.random.default_rng(0).lognormal(size=(2000, count))
    assert np.mean([low <= 1 <= high for low, high in map(median_bounds, draws)]) > 0.99
    assert median_bounds(draws[0, :8]) is None
