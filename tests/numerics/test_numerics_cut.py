"""The minimum cut."""

import itertools

import numpy as np
import pytest

from qtool.numerics.cut import cheapest_side


@pytest.mark.parametrize("seed", range(25))
def test_the_cut_is_the_cheapest_of_all_sets(seed):
    rng = np.random.default_rng(seed)
    extra = dict(enumerate(rng.integers(-50, 50, 8).tolist()))
    across = {(a, b): int(rng.integers(40)) for a, b in itertools.permutations(extra, 2) if rng.random() < 0.25}

    def cost(members):
        return sum(extra[a] for a in members) + sum(
            c for (a, b), c in across.items() if a in members and b not in members
        )

    every_set = (set(members) for size in range(9) for members in itertools.combinations(extra, size))
    assert cost(cheapest_side(extra, across)) == min(map(cost, every_set))


def test_of_equally_cheap_sets_the_smallest_is_taken():
    assert cheapest_side({"gains": -5, "indifferent": 0}, {}) == {"gains"}
    assert cheapest_side({"gains": -5, "costs": 9}, {("gains", "costs"): 5}) == set()


def test_a_costly_member_is_taken_to_save_a_costlier_border():
    assert cheapest_side({"a": -9, "b": 3, "c": -9}, {("a", "b"): 4, ("c", "b"): 4}) == {"a", "b", "c"}
