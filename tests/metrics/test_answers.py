"""Answers as people read them: the rare ones, spans, neighbours and pooled tokens."""

import numpy as np
import pytest
from detectors import queries
from nets import WIDTH, Net, floats
from scoring import named, scored


def drawn(net, shape, draw):
    return net.Identity(net.input(shape, draw=lambda rng, _: draw(rng)))


def rarely_one(rng):
    return rng.random((1, 1000)) < 0.02


OUTPUTS = {
    "probabilities": lambda net, x: net.Sigmoid(net.Sub(net.Mul(x, 10.0), 5.0)),
    "tags": lambda net, x: net.Softmax(net.Mul(net.Concat(net.Sub(1.0, y := net.Unsqueeze(x, [2])), y, axis=2), 5.0)),
    "labels": lambda net, x: net.Cast(x, to=7),
}


@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize("goals", [{}, {"min_agreement": 95}])
def test_the_background_cannot_win(kind, goals):
    net = Net()
    found = scored(net, OUTPUTS[kind](net, drawn(net, (1, 1000), rarely_one)), **goals)

    def half_lost(y):
        y[:, 600:] = y[0, np.argsort(y[0].reshape(1000, -1)[:, -1])[0]]
        return y

    verdict = found.assess(half_lost)
    output = verdict.outputs[0]
    assert output.agreement > 99 and output.rare.percent == pytest.approx(60, abs=12)
    assert "rare answers" in [goal.among for goal in verdict.goals if not goal.passed]


@pytest.mark.parametrize(
    ("share", "lost", "passes"), [(0.3, 0.08, True), (0.3, 0.15, False), (0.05, 0.02, True), (0.05, 0.08, False)]
)
def test_only_very_rare_answers_are_held_to_the_stated_limit_in_full(share, lost, passes):
    net = Net()
    mask = drawn(net, (1, 1000), lambda rng: rng.random((1, 1000)) < share)
    found = scored(net, OUTPUTS["probabilities"](net, mask), min_agreement=95)

    def partly_lost(y):
        y[:, : round(1000 * lost)] = y.min()
        return y

    verdict = found.assess(partly_lost)
    assert verdict.outputs[0].agreement > 95
    assert all(goal.passed for goal in verdict.goals if goal.name == "min-agreement") == passes


def test_balanced_answers_have_no_background():
    net = Net()
    assert scored(net, net.Sigmoid(net.linear(net.input((50, WIDTH))))).headline().rare is None


def test_the_expected_agreement_on_a_small_mask_is_close_to_the_count():
    net, rng = Net(), np.random.default_rng(1)
    found = scored(
        net, named(net, drawn(net, (1, 1, 100, 100), lambda rng: rng.normal(-7, 3, (1, 1, 100, 100))), "mask")
    )
    verdict = found.assess(lambda y: y + floats(rng.normal(0, 0.1, y.shape)))
    (goal,) = (goal for goal in verdict.goals if goal.among)
    assert 100 - goal.value == pytest.approx(100 - verdict.outputs[0].rare.percent, rel=0.35)


def test_a_good_classifier_does_not_fail_by_its_signs():
    net, rng = Net(), np.random.default_rng(1)
    y = drawn(net, (20, 500), lambda rng: rng.standard_normal((20, 500)) + 9 * np.eye(500)[rng.integers(0, 500, 20)])
    noisy = lambda y: y + floats(rng.normal(0, 0.07, y.shape))  # noqa: E731
    assert scored(net, name := named(net, y, "logits"), min_agreement=99.5).assess(noisy).passed
    assert not scored(net, name, min_agreement=99.5, output_kinds={name: "multi-label"}).assess(noisy).passed


def test_a_span_can_change_though_the_best_start_and_end_stay():
    net = Net()
    ids = net.input((1, 6), "ids", dtype=np.int64, draw=lambda *_: np.arange(6)[None])
    # The best end comes before the best start, so the span is 1 to 2, or else 4 to 5.
    sides = {"start_logits": [0, 4, 0, 0, 5, 0], "end_logits": [0, 0, 5, 0, 0, 3.8]}
    outputs = [named(net, net.Gather(floats(scores), ids), name) for name, scores in sides.items()]
    verdict = scored(net, *outputs, min_agreement=90).assess(lambda start, end: (start, end + floats([0] * 5 + [0.3])))
    assert [goal.reading for goal in verdict.goals if not goal.passed] == ["span"]


@pytest.mark.parametrize("goals", [{}, {"min_agreement": 99}, {"min_neighbours": 90}])
def test_close_embeddings_are_judged_by_their_neighbours(goals):
    net, rng = Net(), np.random.default_rng(1)
    y = named(net, drawn(net, (16, 64), lambda rng: 1 + 0.05 * rng.standard_normal((16, 64))), "embedding")
    found = scored(net, y, **goals)
    verdict = found.assess(lambda y: y + floats(rng.normal(0, 0.02, y.shape)))
    assert verdict.outputs[0].agreement > 99.9 and verdict.outputs[0].neighbours.percent < 80 and not verdict.passed
    assert found.assess(lambda y: y + floats(rng.normal(0, 0.0005, y.shape))).passed


@pytest.mark.parametrize("noise", [0.03, 0.1])
def test_the_expected_neighbours_are_close_to_the_count(noise):
    net, rng = Net(), np.random.default_rng(1)
    found = scored(net, named(net, net.input((50, 64)), "embedding"))
    verdict = found.assess(lambda y: y + floats(rng.normal(0, noise, y.shape)))
    (goal,) = (goal for goal in verdict.goals if goal.among)
    assert 100 - goal.value == pytest.approx(100 - verdict.outputs[0].neighbours.percent, rel=0.25)


def test_an_error_that_all_tokens_share_shows_after_pooling():
    net = Net()
    found = scored(net, named(net, net.input((2, 200, 64)), "last_hidden_state"))
    verdict = found.assess(lambda y: y + 0.03)
    assert (verdict.goals[0].reading, verdict.goals[0].passed) == ("mean of the tokens", False)


@pytest.mark.parametrize(
    ("as_frames", "settings", "passes"),
    [
        (False, {}, False),
        (True, {}, True),
        (True, {"min_neighbours": 90}, False),
        (True, {"output_kinds": {"last_hidden_state": "embedding"}}, False),
    ],
)
def test_pooled_neighbours_are_a_default_goal_for_tokens_and_not_for_frames(as_frames, settings, passes):
    net, rng, shape = Net(), np.random.default_rng(1), (8, 64, 64 + 6 * as_frames)
    x = drawn(net, shape, lambda rng: 1 + 0.05 * rng.standard_normal(shape))
    y = named(net, net.Transpose(x, perm=[0, 2, 1]) if as_frames else x, "last_hidden_state")
    verdict = scored(net, y, **settings).assess(lambda y: y + floats(rng.normal(0, 0.02, y.shape)))
    assert min(one.neighbours.percent for one in verdict.outputs[0].readings if one.neighbours) < 90
    assert verdict.passed == passes


@pytest.mark.parametrize("noise", [0.01, 0.02, 0.03])
def test_the_expected_agreement_of_objects_is_close_to_the_count(noise):
    net, rng = Net(), np.random.default_rng(1)
    verdict = scored(net, *queries(net), count=150).assess(
        lambda y, boxes: (y, boxes + rng.normal(0, noise, boxes.shape))
    )
    assert 100 - verdict.goals[0].value == pytest.approx(100 - verdict.outputs[0].agreement, rel=0.2, abs=1)
