"""The minimum cut."""

import itertools

import numpy as np
import pytest

from qtool.numerics.cut import cheapest_side


def cost_of(members, extra, across):
    return sum(extra[a] for a in members) + sum(c for (a, b), c in across.items() if a in members and b not in members)


@pytest.mark.parametrize("seed", range(25))
def test_the_cut_is_the_cheapest_of_all_sets(seed):
    rng = np.random.default_rng(seed)
    extra = dict(enumerate(rng.integers(-50, 50, 8).tolist()))
    across = {(a, b): int(rng.integers(40)) for a, b in itertools.permutations(extra, 2) if rng.random() < 0.25}
    every_set = (set(members) for size in range(9) for members in itertools.combinations(extra, size))
    assert cost_of(cheapest_side(extra, across), extra, across) == min(
        cost_of(each, extra, across) for each in every_set
    )


def test_of_equally_cheap_sets_the_smallest_is_taken():
    assert cheapest_side({"gains": -5, "indifferent": 0}, {}) == {"gains"}
    assert cheapest_side({"gains": -5, "costs": 9}, {("gains", "costs"): 5}) == set()


def test_a_costly_member_is_taken_to_save_a_costlier_border():
    assert cheapest_side({"a": -9, "b": 3, "c": -9}, {("a", "b"): 4, ("c", "b"): 4}) == {"a", "b", "c"}


@pytest.mark.parametrize("seed", range(40))
def test_chains_and_knots_alike_give_the_smallest_cheapest_set(seed):
    rng = np.random.default_rng(seed)
    extra = dict(enumerate(rng.integers(-6, 7, 8).tolist()))
    density = (0.15, 0.3, 0.7)[seed % 3]
    across = {(a, b): int(rng.integers(1, 5)) for a, b in itertools.permutations(extra, 2) if rng.random() < density}
    by_size = (set(members) for size in range(9) for members in itertools.combinations(extra, size))
    assert cheapest_side(extra, across) == min(by_size, key=lambda members: cost_of(members, extra, across))
