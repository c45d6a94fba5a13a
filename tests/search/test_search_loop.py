"""The loop on a made-up problem: no model, and a best choice that is known by trying all."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from qtool.search.budget import Budget, Deadline
from qtool.search.knapsack import Knapsack
from qtool.search.loop import MIN_TRIALS, Move, Proposer, search
from qtool.search.objective import Figures, beats, cost

# For each layer: the time that it adds in float, and the noise that it makes in int8.
LAYERS = {"stem": (0.01, 6.0), "body": (0.30, 0.3), "neck": (0.10, 0.1), "gate": (0.002, 0.4), "head": (0.05, 2.0)}
BEST = frozenset({"stem", "gate", "head"})


def figures_of(floats, layers=LAYERS):
    noise = sum(noise for name, (_, noise) in layers.items() if name not in floats)
    return Figures(0.4 + sum(layers[name][0] for name in sorted(floats)), 0.25, noise, noise)


class MadeUp:
    trial_work = 1.0

    def __init__(self):
        self.work, self.measured = 0.0, []

    def measure(self, floats):
        self.work += 1
        self.measured.append(floats)
        return figures_of(floats)


class OneLayer(Proposer):
    """Moves one layer to float or back, and expects the noise to be `bias` times what it will be."""

    def __init__(self, bias=1.0):
        self.bias = bias

    def propose(self, history):
        for name in LAYERS:
            true = figures_of(floats := history.best.candidate ^ {name})
            yield Move(floats, replace(true, noise=true.noise * self.bias, excess=true.excess * self.bias))


class Curious(Proposer):
    def __init__(self, evaluator):
        self.evaluator, self.probes = evaluator, 0

    def probe(self, history):
        self.evaluator.work += 0.25
        self.probes += 1
        return True


def subsets(names):
    return [frozenset(part) for size in range(len(names) + 1) for part in itertools.combinations(names, size)]


@pytest.mark.parametrize("start", [frozenset(), frozenset(LAYERS)])
@pytest.mark.parametrize("bias", [1.0, 0.1])
def test_the_loop_finds_the_known_best_choice_even_with_wrong_estimates(start, bias):
    assert min(subsets(LAYERS), key=lambda floats: cost(figures_of(floats))) == BEST
    evaluator = MadeUp()
    history = search(start, [OneLayer(bias)], evaluator, Budget(100))
    assert history.best.candidate == BEST
    assert len(set(evaluator.measured)) == len(evaluator.measured) < len(subsets(LAYERS))


def test_the_frontier_has_just_the_trials_that_none_beats_in_both_time_and_noise():
    history = search(frozenset({"neck"}), [OneLayer(0.1)], MadeUp(), Budget(100))
    tried = [trial.figures for trial in history.trials]
    unbeaten = [one for one in tried if not any(o.time < one.time and o.noise <= one.noise for o in tried)]
    assert [trial.figures for trial in history.frontier] == sorted(unbeaten, key=lambda figures: figures.time)
    assert 1 < len(unbeaten) < len(tried)


@pytest.mark.parametrize("seconds", [0, 1, 2, 3])
def test_a_search_that_meets_its_goals_keeps_to_its_budget(seconds):
    evaluator = MadeUp()
    search(frozenset(LAYERS), [OneLayer()], evaluator, Budget(seconds))
    assert evaluator.work == max(seconds, 1)


@pytest.mark.parametrize("budget", [Budget(0), Budget(100, Deadline(1e-9, 0))])
def test_no_budget_ends_the_search_while_a_goal_is_missed(budget):
    assert search(frozenset(), [OneLayer()], MadeUp(), budget).best.figures.meets_goals


def test_endless_probes_leave_work_for_the_moves():
    evaluator = MadeUp()
    curious = Curious(evaluator)
    assert search(frozenset(), [curious, OneLayer()], evaluator, Budget(0)).best.candidate == BEST
    assert curious.probes and evaluator.work <= 1 + MIN_TRIALS


def test_goals_come_first_and_then_time_bytes_and_noise_each_count():
    usual = Figures(time=0.5, size=0.25, noise=0.5, excess=0.5)
    assert beats(Figures(1, 1, 1, 1), Figures(0.01, 0.01, 1.01, 1.01))
    for worse in ({"time": 0.52}, {"size": 0.29}, {"noise": 0.9}):
        assert beats(usual, replace(usual, **worse)) and not beats(replace(usual, **worse), usual)
    assert not beats(replace(usual, noise=0.48), usual)


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_comes_close_to_the_best_of_all_choices(seed):
    rng = np.random.default_rng(seed)
    layers = {name: (rng.uniform(0.001, 0.1), rng.lognormal(-2, 2)) for name in range(9)}
    prices = [[(0, 0), (time, 0)] for time, _ in layers.values()]
    noise = [[np.array([noise]), np.zeros(1)] for _, noise in layers.values()]
    rungs = Knapsack((0.4, 0.25), prices, noise, np.ones(1)).solve()
    misses, found = cost(figures_of(set(np.flatnonzero(rungs)), layers))
    assert not misses and found < min(cost(figures_of(floats, layers)) for floats in subsets(layers))[1] + 0.05


def test_no_group_climbs_past_the_top_of_its_ladder():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        heights, outputs = rng.integers(2, 6, 7), rng.integers(1, 40)
        noise = [[rng.random(outputs) * 0.1**rung for rung in range(height)] for height in heights]
        prices = [[(0.01 * rung, 0.0) for rung in range(height)] for height in heights]
        knapsack = Knapsack((0.3, 0.25), prices, noise, np.full(outputs, 50.0))
        solved = knapsack.solve()
        for rungs in (solved, *knapsack.next_steps(solved, 3)):
            assert (rungs < heights).all(), seed
