"""Logits, readings, boxes and intervals, against the plain and slow way to compute each."""

import itertools

import numpy as np
import pytest

from qtool.numerics import boxes, estimates, logits, sequences


def exact_divergence(wanted, got):
    p, q = (side - np.logaddexp.reduce(side, -1, keepdims=True) for side in (wanted.astype(float), got.astype(float)))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def divergence(wanted, got):
    sample = logits.Sample.of(wanted)
    got = got - got.max(-1, keepdims=True)
    rest = None if sample.ids is None else sample.rest(np.exp(got))
    return sample.divergence(sample.take(wanted), sample.take(got), rest)[0].mean()


@pytest.mark.parametrize("noise", [0.02, 0.5])
@pytest.mark.parametrize("spread", [0.5, 3, 8])
@pytest.mark.parametrize(("width", "tolerance"), [(50, 1e-3), (8000, 0.05)])
def test_divergence_is_close_to_the_exact_one(width, tolerance, spread, noise):
    rng = np.random.default_rng(0)
    wanted = spread * rng.standard_normal((48, width), np.float32) - 100
    got = wanted + noise * rng.standard_normal(wanted.shape, np.float32) + 3
    assert divergence(wanted, got) == pytest.approx(exact_divergence(wanted, got), rel=tolerance)


@pytest.mark.parametrize("fill", [-np.inf, -1e9, -1e4])
def test_a_wide_row_may_be_masked_but_for_a_few_classes(fill):
    wanted, got = np.full((2, 1, 3000), fill, np.float32)
    wanted[0, :3], got[0, :3] = (2, 1, 0), (1, 1, 0)
    assert divergence(wanted, got) == pytest.approx(exact_divergence(wanted[:, :3], got[:, :3]), rel=1e-4)
    kept = logits.Sample.of(wanted).take(wanted)
    assert logits.margins(kept, kept.argmax(-1)) == 1


@pytest.mark.parametrize(("lifted", "logit"), [(1, 15), (1, 7.5), (40, 3)])
def test_classes_from_nowhere_are_seen_whether_or_not_they_lead(lifted, logit):
    wanted = np.random.default_rng(0).standard_normal((4, 5000), np.float32)
    wanted[:, :lifted], wanted[:, -1] = -30, 8
    got = np.where(np.arange(5000) < lifted, np.float32(logit), wanted)
    assert divergence(wanted, got) == pytest.approx(exact_divergence(wanted, got), rel=0.03)


def test_sure_answers_do_not_pass_for_close_calls():
    rng = np.random.default_rng(0)
    leads = np.concatenate([rng.uniform(0, 12, 24), rng.normal(12, 2.5, 800)])
    band = logits.close_call_band(leads, np.arange(len(leads)) % 2)
    assert np.count_nonzero(leads < band) / band == pytest.approx(24 / 12, rel=0.5)


def test_a_flip_matters_if_and_only_if_the_reading_changes():
    frames = np.array(list(itertools.product(range(3), repeat=4)))
    for symbol, place in itertools.product(range(3), range(4)):
        flipped = np.where(np.arange(4) == place, symbol, frames)
        readings = ([[s for s, _ in itertools.groupby(row) if s] for row in side] for side in (frames, flipped))
        changed = [a != b for a, b in zip(*readings, strict=True)]
        assert sequences.flips_matter(frames, flipped, 0)[:, place].tolist() == changed


def test_boxes_overlap_by_area_and_pair_off_once():
    first = boxes.as_corners(np.array([[1.0, 1, 2, 2], [5, 5, 0, 0]]), corners=False)
    assert boxes.overlaps(first, np.array([[1.0, 0, 3, 2], [5, 5, 5, 5]])).tolist() == [[1 / 3, 0], [0, 1]]
    rows, columns = boxes.best_pairs(np.array([[0.2, 0.5], [0.1, 2], [3, 3]]), limit=1)
    assert sorted(zip(rows, columns, strict=True)) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("feeds", [2, 4, 30])
@pytest.mark.parametrize("estimate", [estimates.ratio, estimates.positive_ratio])
def test_the_interval_of_a_ratio_covers_the_truth(estimate, feeds):
    rng = np.random.default_rng(0)
    wholes = rng.uniform(1, 2, (500, feeds))
    found = map(estimate, wholes * rng.gamma(8, 0.3 / 8, wholes.shape), wholes)
    assert 0.91 < np.mean([each.low <= 0.3 <= each.high for each in found]) < 0.99


@pytest.mark.parametrize(("rate", "trials"), [(0.02, 50), (0.02, 1000), (0.4, 20)])
def test_the_interval_of_a_share_covers_the_truth(rate, trials):
    found = [estimates.share(count, trials) for count in np.random.default_rng(0).binomial(trials, rate, 1000)]
    assert 0.9 < np.mean([each.low <= rate <= each.high for each in found]) < 0.99


def test_enough_trials_show_a_rate_and_fewer_do_not():
    trials = estimates.trials_to_show(0.01)
    assert estimates.share(0, trials).high <= 0.01 < estimates.share(0, trials - 1).high
