"""The judge itself: whatever an output holds and is called, damage to one part of it fails the goals and the gates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from detectors import SIDE, dense_rows, queries, scene
from nets import WIDTH, Net, floats
from scoring import Scored

import qtool

MISLEADING = ["y", "logits", "subclass_price", "present_value", "present.0.key", "hidden_state", "probs", "mask", "h"]
ALL = np.s_[...]


class Kind(NamedTuple):
    """`build` returns the outputs, the one to damage first. `read` is what people take from them, if not numbers."""

    name: str
    build: Callable
    part: object = ALL
    read: Callable | None = None
    has_distribution: bool = False


def given(net, draw, name="x"):
    """An input that holds what is drawn."""
    return net.input(draw(np.random.default_rng(0), 0).shape, name, draw=draw)


def layer(net, width, lead=(16,), gain=1.0):
    return net.MatMul(net.input((*lead, WIDTH)), net.matrix(fan_out=width) * floats(gain))


def per_token(net, width, vocabulary=30, gain=1.0):
    ids = net.input((2, 12), "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, vocabulary, (2, 12)))
    return net.MatMul(net.Gather(net.random(vocabulary, WIDTH), ids), net.matrix(fan_out=width) * floats(gain))


def blobs(rng, _):
    """Logits of masks, in which one pixel in 60 is the object."""
    logits = rng.normal(-6, 0.5, (2, 1, 24, 24))
    for image, (top, left) in zip(logits, rng.integers(0, 21, (2, 2)), strict=True):
        image[0, top : top + 3, left : left + 3] += 12
    return logits


def frames(rng, _):
    symbols = np.where(rng.random((2, 30)) < 0.6, 0, rng.integers(1, 12, (2, 30)))
    return 8 * np.eye(12)[symbols] + rng.standard_normal((2, 30, 12))


def tags(net):
    return net.Add(per_token(net, 5, 400), floats([2.5, 0, 0, 0, 0]))


def fractions(net):
    """Values from 0 to 1 that no sigmoid made, joined from a large part and a small one."""
    large, small = (net.Clip(layer_out, 0.0, 1.0) for layer_out in (layer(net, 4), net.MatMul("x", net.matrix())))
    return net.Concat(large, net.Mul(small, 0.01), axis=1)


def spans(net):
    return [net.Squeeze(side, [2]) for side in net.Split(per_token(net, 2, 400, 3), axis=2, num_outputs=2, outputs=2)]


def selected(net, *shape, squash="Identity", offset=0.0):
    """What goes with each of a detector's best rows, then those rows."""
    rows = given(net, lambda rng, _: scene(rng, side=SIDE))
    places = net.Squeeze(net.TopK(net.Gather(rows, np.int64(4), axis=2), [8], outputs=2)[1], [0])
    features = net.Gather(net.input((1, 12, WIDTH), "features"), places, axis=1)
    extra = net.Reshape(net.MatMul(features, net.matrix(fan_out=int(np.prod(shape))) * 4), [1, 8, *shape])
    return net.node(squash, net.Add(extra, offset)), net.Gather(rows, places, axis=1)


def best(y, *_):
    return y.argmax(-1)


def sign(y, *_):
    return y > 0


def half(y, *_):
    return y > 0.5


def sure(y, *_):
    return half(y[:, :4])


KINDS = {
    "regression": Kind("forecast", lambda net: layer(net, 12), np.s_[:, :4]),
    "prices": Kind("price", lambda net: net.Add(layer(net, 2, (1,), [4e4, 1]), floats([3e5, 4])), np.s_[:, 0]),
    "beside prices": Kind("price", lambda net: net.Add(layer(net, 2, (4,), [4e4, 1]), floats([3e5, 4])), np.s_[:, 1]),
    "small column": Kind("weather", lambda net: layer(net, 3, gain=[100, 100, 1]), np.s_[:, 2]),
    "small fractions": Kind("shares", fractions, np.s_[:, 4:]),
    "picture": Kind("image", lambda net: net.Sigmoid(net.conv(net.input(), fan_out=3)), np.s_[:, 0]),
    "logits": Kind("logits", lambda net: layer(net, 10, gain=3), np.s_[:, :4], best, True),
    "softmax": Kind("probs", lambda net: net.Softmax(layer(net, 10, gain=3)), np.s_[:, :4], best),
    "labels": Kind("label", lambda net: net.ArgMax(layer(net, 10), axis=1), ALL, lambda y, *_: y),
    "multi-label": Kind("logits", lambda net: net.Add(layer(net, 12, gain=2), -3.0), ALL, sign),
    "one logit": Kind("logit", lambda net: net.Squeeze(layer(net, 1, gain=3), [1]), ALL, sign),
    "mask logits": Kind("logits", lambda net: given(net, blobs), ALL, sign),
    "mask": Kind("mask", lambda net: net.Sigmoid(given(net, blobs)), ALL, half),
    "tags": Kind("logits", tags, np.s_[..., 1:], best, True),
    "frames": Kind("logits", lambda net: net.LogSoftmax(given(net, frames)), np.s_[..., 1:5], best),
    "tokens": Kind("logits", lambda net: per_token(net, 2100, 2100, 2), np.s_[..., :700], best, True),
    "span": Kind("start_logits", spans, ALL, best),
    "embedding": Kind("embedding", lambda net: layer(net, 48), np.s_[:, :24]),
    "token embeddings": Kind("last_hidden_state", lambda net: per_token(net, 48), np.s_[:, 0]),
    "selected rows": Kind("rows", lambda net: selected(net, 1)[1], np.s_[..., :2], lambda y, *_: y[:, :4, :2] // 20),
    "masks of objects": Kind("masks", lambda net: selected(net, 1, 6, 6, squash="Sigmoid"), ALL, sure),
    "key points": Kind("keypoints", lambda net: selected(net, 5, 2, offset=300.0)),
    "query scores": Kind("logits", queries, np.s_[..., :-1], best),
    "query boxes": Kind("pred_boxes", lambda net: queries(net)[::-1], np.s_[..., :2]),
    "joined scores": Kind("output0", dense_rows, np.s_[:, 4:], lambda y, *_: half(y[:, 4:])),
    "joined boxes": Kind("output0", dense_rows, np.s_[:, :2]),
}


def swapped(part):
    axis = next((axis for axis, length in enumerate(part.shape) if length > 1), None)
    return part if axis is None else np.roll(part, 1, axis)


DAMAGE = {
    "negated": np.negative,
    "shifted": lambda part: part + (2 * np.sqrt(np.mean(np.square(part))) + 1).astype(part.dtype),
    "scaled": lambda part: part * 3,
    "zeroed": np.zeros_like,
    "rows swapped": swapped,
}


def judged(kind, name, **settings):
    """The model has one more output, so that no goal can apply to the damaged one for want of another."""
    net = Net()
    outputs = kind.build(net)
    first, *others = [outputs] if isinstance(outputs, str) else outputs
    others += [net.Softmax(net.MatMul(net.input((3, WIDTH), "other"), net.matrix()))]
    return Scored(net.model(net.Identity(first, outputs=[name]), *others), net.feeds(8), **settings)


def damaging(kind, damage):
    def alter(first, *others):
        first[kind.part] = damage(first[kind.part])
        return first, *others

    return alter


def lost_answers(found, kind, alter):
    """The share of changed answers, among the places where either model gives one that is not the commonest."""
    outputs = [[call.outputs[name] for name in found.names] for call in found.calls]
    wanted = np.concatenate([kind.read(*each).ravel() for each in outputs])
    got = np.concatenate([kind.read(*alter(*map(np.copy, each))).ravel() for each in outputs])
    values, counts = np.unique(wanted, return_counts=True)
    return np.sum(wanted != got) / np.sum((wanted != values[counts.argmax()]) | (wanted != got))


def is_altered(found, alter):
    first = found.calls[0].outputs[found.names[0]]
    return not np.array_equal(first, alter(first.copy())[0])


@pytest.mark.parametrize("goals", [{}, {"min_sqnr": 25}], ids=["default", "min-sqnr"])
@pytest.mark.parametrize("label", KINDS)
def test_damage_fails_under_any_name(label, goals):
    kind, passed = KINDS[label], []
    for name in dict.fromkeys([kind.name, *MISLEADING]):
        found = judged(kind, name, **goals)
        assert found.assess().passed, name
        alters = {how: damaging(kind, damage) for how, damage in DAMAGE.items()}
        passed += [
            (name, how) for how, alter in alters.items() if is_altered(found, alter) and found.assess(alter).passed
        ]
    assert not passed


@pytest.mark.parametrize("label", [label for label, kind in KINDS.items() if kind.read])
def test_lost_answers_fail_the_gate_on_agreement(label):
    kind = KINDS[label]
    found = judged(kind, kind.name, min_agreement=90, default_goals=False)
    alters = {how: damaging(kind, damage) for how, damage in DAMAGE.items()}
    harmful = {how: alter for how, alter in alters.items() if lost_answers(found, kind, alter) > 0.25}
    assert found.assess().passed and len(harmful) >= 2
    assert not [how for how, alter in harmful.items() if found.assess(alter).passed]


@pytest.mark.parametrize("label", [label for label, kind in KINDS.items() if kind.read])
def test_a_stated_agreement_leaves_no_output_unjudged_under_any_name(label):
    """An output that no guess gives answers keeps its floor. One with a wrong guess must keep it too."""
    kind, passed = KINDS[label], []
    for name in MISLEADING:
        found = judged(kind, name, min_agreement=90)
        alters = {how: damaging(kind, damage) for how, damage in DAMAGE.items()}
        harmful = {how: alter for how, alter in alters.items() if lost_answers(found, kind, alter) > 0.25}
        passed += [(name, how) for how, alter in harmful.items() if found.assess(alter).passed]
    assert not passed


@pytest.mark.parametrize("label", [label for label, kind in KINDS.items() if kind.has_distribution])
@pytest.mark.parametrize("how", DAMAGE)
def test_a_changed_distribution_fails_the_gate_on_divergence(label, how):
    found = judged(KINDS[label], "logits", max_kl=0.02, default_goals=False)
    assert found.assess().passed and not found.assess(damaging(KINDS[label], DAMAGE[how])).passed


@pytest.mark.parametrize("label", KINDS)
def test_faint_noise_passes_under_any_name(label):
    rng = np.random.default_rng(0)

    def noisy(first, *others):
        is_whole = first == np.round(first)
        return np.where(is_whole, first, first * (1 + 2e-4 * rng.standard_normal(first.shape))).astype(
            first.dtype
        ), *others

    kind = KINDS[label]
    assert not [name for name in [kind.name, *MISLEADING] if not judged(kind, name).assess(noisy).passed]


def test_a_gate_with_nothing_to_measure_is_refused():
    net = Net()
    y = layer(net, 1)
    with pytest.raises(qtool.InputError, match="cannot be measured"):
        Scored(net.model(y), net.feeds(4), min_agreement=90)


@pytest.mark.parametrize("damage", [lambda y: y * np.nan, lambda y: y[1:]], ids=["NaN", "a row short"])
@pytest.mark.parametrize("kind", ["classes", "tokens"])
def test_an_unusable_feed_weighs_as_much_as_any_other(kind, damage):
    net, turns = Net(), iter([damage, np.copy, np.copy, np.copy])
    y = layer(net, 1000, gain=3)
    found = Scored(net.model(y), net.feeds(1) * 4, output_kinds={y: kind}, min_sqnr=20)
    (goal,) = found.assess(lambda y: next(turns)(y)).goals
    assert not goal.passed and goal.value == pytest.approx(10 * np.log10(4))
