"""Sharing noise among models, with made-up frontiers and a made-up program."""

import numpy as np
import pytest

from qtool.programs.criteria import Shortfall
from qtool.search.allocation import RUNS, Point, Share, _Belief, allocate
from qtool.search.objective import Figures

LINES, ALLOWED = 400, 0.05


class Frontier:
    """Each step halves the noise, and takes a twelfth of the way to the float model's time."""

    unit = 1.0

    def __init__(self):
        self.figures = [Figures(0.4 + 0.05 * step, 0.25, 0.5**step * (step < 12), 0) for step in range(13)]
        self.measured, self.first = {0}, Point(self.figures[0], 0)

    def points(self):
        return [Point(figures, step if step in self.measured else None) for step, figures in enumerate(self.figures)]

    def reach(self, noise):
        self.measured.add(next(step for step, figures in enumerate(self.figures) if figures.noise <= noise))


def allocated(time_shares, sensitivities, seed=0, *, fails=lambda steps: False, has_time=lambda: True):
    shares, asked = [Share(Frontier(), share, 1 / len(time_shares)) for share in time_shares], {}

    def ask(allocation):
        steps = tuple(point.candidate for point in allocation)
        chance = ALLOWED * np.sqrt(np.dot(sensitivities, [point.figures.noise for point in allocation]))
        lost = np.random.default_rng([seed, *steps]).binomial(LINES, min(chance, 1)) / LINES
        assert steps not in asked
        asked[steps] = lost <= ALLOWED and not fails(steps)
        return asked[steps], Shortfall(4 if fails(steps) else lost / ALLOWED, 1 / LINES / ALLOWED, 1 / ALLOWED)

    return tuple(point.candidate for point in allocate(shares, ask, RUNS, has_time)), asked


def test_one_run_is_enough_if_the_fastest_passes():
    assert allocated([0.5, 0.5], [0.01, 0.01]) == ((0, 0), {(0, 0): True})


@pytest.mark.parametrize("needed", [2, 5, 8])
@pytest.mark.parametrize("seed", range(3))
def test_a_few_runs_find_the_edge(needed, seed):
    (step,), asked = allocated([1.0], [2.0**needed], seed)
    assert asked[step,] and len(asked) <= RUNS and abs(step - needed) <= 1


@pytest.mark.parametrize("sensitivities", [(60, 0.05), (0.05, 60)])
def test_the_noise_goes_to_the_model_that_the_program_does_not_mind(sensitivities):
    steps = np.array([allocated([0.5, 0.5], sensitivities, seed)[0] for seed in range(5)])
    touchy = int(np.argmax(sensitivities))
    assert steps[:, touchy].mean() >= 5.5 and steps[:, 1 - touchy].mean() <= steps[:, touchy].mean() / 2


def test_the_noise_goes_to_the_model_where_it_saves_most_time():
    (slow, quick), _ = allocated([0.97, 0.03], [4, 4])
    assert slow <= 3 < quick


def test_only_what_passed_is_the_result():
    steps, asked = allocated([1.0], [0.01], fails=lambda steps: steps != (12,))
    assert steps == (12,) and len(asked) <= RUNS + 1


def test_without_time_there_is_one_run():
    steps, asked = allocated([1.0], [100], has_time=lambda: False)
    assert asked == {steps: False}


def test_a_near_miss_is_no_new_draw_if_only_the_harmless_model_changes():
    belief = _Belief([1.0, 1e-6])
    belief.learn([1.0, 1.0], Shortfall(1.4, 0.2, 12.5))
    (same_candidate, another), _ = belief.expect(np.array([[1.0, 0.1], [0.99, 1.0]]))
    assert same_candidate < another / 2
