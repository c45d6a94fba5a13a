"""A 95% interval holds the true figure about 95 times in 100, on repeated draws of feeds from a known population."""

import functools

import numpy as np
import pytest

from qtool.metrics import figures
from qtool.metrics.classes import Classes
from qtool.metrics.goals import AGREEMENT, DIVERGENCE, OWN, SQNR, Goal
from qtool.metrics.metric import Call, Tally
from qtool.metrics.signal import Signal

POPULATION, DRAWS = 4000, 400


def tallies_of(**columns):
    columns = {name: np.broadcast_to(column, POPULATION).astype(float).tolist() for name, column in columns.items()}
    return [Tally(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]


def drops(amounts, before=1.0):
    return tallies_of(scored=1, before=before, after=before - amounts)


def levels(rng):
    """Powers that spread over 40 dB."""
    return 10 ** rng.uniform(-2, 2, POPULATION)


def rounded_classifier(rng):
    """A linear classifier on inputs of unlike loudness, rounded to 8 bits."""
    inputs = rng.standard_normal((POPULATION, 1, 32)) * rng.lognormal(0, 0.3, (POPULATION, 1, 1))
    weights, step, metric = rng.standard_normal((32, 10)), np.abs(inputs).max() / 127, Classes("y")
    pairs = zip(inputs @ weights, np.round(inputs / step) * step @ weights, strict=True)
    return [metric.compare(metric.keep(Call({}, {"y": wanted})), {"y": got}) for wanted, got in pairs]


def labelled(rng, lost, gained):
    before, after, _ = rng.multinomial(8, [lost, gained, 1 - lost - gained], POPULATION).T
    return tallies_of(scored=8, before=before, after=after, changed=before + after)


POPULATIONS = {
    "steady noise": lambda rng: tallies_of(signal=1, noise=rng.gamma(8, 1, POPULATION)),
    "lognormal noise": lambda rng: tallies_of(signal=1, noise=rng.lognormal(0, 1.5, POPULATION)),
    "noise that follows the level": lambda rng: tallies_of(
        signal=(power := levels(rng)), noise=power * rng.gamma(8, 1, POPULATION)
    ),
    "noise at any level": lambda rng: tallies_of(signal=levels(rng), noise=rng.gamma(8, 1, POPULATION)),
    "clipped outliers": lambda rng: tallies_of(
        signal=1, noise=rng.gamma(8, 1, POPULATION) * rng.choice([1, 10], POPULATION, p=[0.9, 0.1])
    ),
    "classifier": rounded_classifier,
    "single answers": lambda rng: tallies_of(answers=1, changed=rng.binomial(1, 0.03, POPULATION)),
    "answers that change together": lambda rng: tallies_of(
        answers=200, changed=rng.binomial(200, rng.beta(1, 49, POPULATION))
    ),
    "similarities": lambda rng: tallies_of(answers=1, changed=rng.lognormal(-7, 1, POPULATION)),
    "rare losses": lambda rng: labelled(rng, 0.02, 0.01),
    "many gains and losses": lambda rng: labelled(rng, 0.2, 0.2),
    "pass or fail": lambda rng: drops(rng.binomial(1, 0.05, POPULATION)),
    "overlap of ten": lambda rng: drops(rng.binomial(10, 0.04, POPULATION) / 10),
    "gains and losses": lambda rng: drops(rng.standard_t(3, POPULATION) + 0.2, before=50),
    "squared error": lambda rng: drops(rng.lognormal(0, 1, POPULATION), before=0),
}


@functools.cache
def population(name):
    return POPULATIONS[name](np.random.default_rng(0))


def estimates_on(figure, name, feeds):
    tallies, draws = population(name), np.random.default_rng(feeds).integers(POPULATION, size=(DRAWS, feeds))
    return [figure([tallies[index] for index in draw]) for draw in draws.tolist()]


def coverage(figure, name, feeds):
    true = figure(population(name)).value
    return 100 * np.mean([found.low <= true <= found.high for found in estimates_on(figure, name, feeds)])


@pytest.mark.parametrize(
    ("figure", "name", "fewest"),
    [
        (figures.sqnr, "steady noise", 4),
        (figures.sqnr, "lognormal noise", 4),
        (figures.sqnr, "noise that follows the level", 16),
        (figures.sqnr, "noise at any level", 12),
        (figures.sqnr, "clipped outliers", 30),
        (figures.sqnr, "classifier", 4),
        (figures.divergence, "classifier", 12),
        (figures.expected_agreement, "classifier", 6),
        (figures.agreement, "single answers", 4),
        (figures.agreement, "answers that change together", 4),
        (figures.agreement, "similarities", 4),
        (figures.accuracy_drop, "rare losses", 4),
        (figures.accuracy_drop, "many gains and losses", 4),
        (figures.metric_drop, "pass or fail", 4),
        (figures.metric_drop, "overlap of ten", 4),
        (figures.metric_drop, "gains and losses", 4),
        (figures.metric_drop, "squared error", 4),
    ],
)
def test_intervals_hold_the_true_figure(figure, name, fewest):
    found = [coverage(figure, name, feeds) for feeds in (fewest, 2 * fewest, 100)]
    # 400 draws measure a coverage to within 2 or 3 points.
    assert min(found) >= 92 and np.mean(found) >= 93.5 and found[-1] < 100


@pytest.mark.parametrize(("feeds", "decibels"), [(6, 5), (25, 2.1), (100, 1)])
def test_steady_noise_has_a_narrow_interval(feeds, decibels):
    assert np.median([found.high - found.low for found in estimates_on(figures.sqnr, "steady noise", feeds)]) < decibels


@pytest.mark.parametrize(
    ("figure", "tally"),
    [
        (figures.sqnr, Tally(signal=100, noise=1)),
        (figures.divergence, Tally(positions=1, divergence=0.01)),
        (figures.agreement, Tally(answers=1)),
        (figures.agreement, Tally(answers=2, changed=5)),  # more edits than letters
        (figures.expected_agreement, Tally(signal=100, noise=1, answers=1)),  # no close call
        (figures.accuracy_drop, Tally(scored=1, before=1, after=1)),
        (figures.accuracy_drop, Tally(scored=1, before=1, changed=1)),
        (figures.metric_drop, Tally(scored=1)),
        (figures.metric_drop, Tally(scored=1, before=1, after=1)),
        (figures.metric_drop, Tally(scored=1, before=1)),
        (figures.metric_drop, Tally(scored=1, before=0.3, after=0.4)),
    ],
)
def test_feeds_that_all_agree_leave_a_doubt_that_shrinks_with_their_number(figure, tally):
    few, many = figure([tally] * 7), figure([tally] * 700)
    assert few.low <= few.value <= few.high and few.high - few.low > 10 * (many.high - many.low) > 1e-6


def test_equal_labels_show_as_many_decibels_as_their_number_can():
    assert figures.sqnr([Tally(signal=1, answers=1)] * 381).low == pytest.approx(20, abs=0.01)


def result_of(kind, limit, tallies):
    goal = Goal(kind, limit, Signal("y"))
    return goal.result(goal.judged(tallies), tallies)


@pytest.mark.parametrize("feeds", [1, 10])
@pytest.mark.parametrize(("kind", "limit"), [(SQNR, 40), (DIVERGENCE, 0.01)])
def test_exact_numbers_have_no_interval_and_need_no_more_feeds(kind, limit, feeds):
    result = result_of(kind, limit, [Tally(signal=3, answers=1, positions=1)] * feeds)
    assert (result.passed, result.low, result.high, result.needed) == (True, None, None, None)


@pytest.mark.parametrize(
    ("kind", "limit", "tallies"),
    [
        (OWN, 0.001, [Tally(scored=1, before=1, after=1)] * 4),
        (OWN, 5, [Tally(scored=1, before=100, after=100)] * 4),
        (OWN, 0.3, [Tally(scored=1, before=1, after=after) for after in (1, 1, 1, 1, 0)]),
        (AGREEMENT, 99, [Tally(answers=2)] * 4),
        (SQNR, 20, [Tally(signal=1, answers=1)] * 4),
        (SQNR, 20, [Tally(signal=1000, noise=noise) for noise in (2, 5, 9, 20)]),
        (SQNR, 21, [Tally(signal=1000, noise=noise) for noise in (2, 5, 9, 20)]),
    ],
)
def test_the_feeds_needed_settle_a_goal_and_far_fewer_do_not(kind, limit, tallies):
    copies = result_of(kind, limit, tallies).needed / len(tallies)
    assert result_of(kind, limit, tallies * int(1.1 * copies + 1)).needed is None
    assert result_of(kind, limit, tallies * int(0.7 * copies)).needed is not None


def test_no_number_of_feeds_shows_that_nothing_ever_fails():
    result = result_of(OWN, 0, [Tally(scored=1, before=1, after=1)] * 50)
    assert result.passed and result.needed == 100_000
