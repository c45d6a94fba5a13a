"""Each kind is told from the graph and the values, and an output is a signal where they leave doubt."""

import numpy as np
import pytest
from nets import WIDTH, Net, floats
from onnx import TensorProto
from scoring import named, scored

import qtool


def layer(net, width, lead=(16,)):
    return net.linear(net.input((*lead, WIDTH)), fan_out=width)


def passed_on(net, draw, width, lead=(16,)):
    """A last layer that gives what is drawn."""
    return net.MatMul(net.input((*lead, width), draw=draw), floats(np.eye(width)))


def peaked(rng, _):
    return rng.standard_normal((16, 100)) + 9 * np.eye(100)[rng.integers(0, 100, 16)]


def bumps(rng, _):
    return 9 * np.exp(-np.square(np.arange(200) - rng.integers(20, 180, (16, 1))) / 20)


def first_is(value, width=12):
    return floats([value] + [0] * (width - 1))


def words(net, width, name="y"):
    ids = net.input((2, 5), "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 9, (2, 5)))
    return named(net, net.linear(net.Gather(net.random(9, WIDTH), ids), fan_out=width), name)


def unit(net, x):
    return net.Div(x, net.ReduceL2(x, [-1]))


HEADS = {
    "softmax": ("classes", lambda net: net.Softmax(layer(net, 3))),
    "log softmax": ("classes", lambda net: net.LogSoftmax(layer(net, 3))),
    "half softmax": ("classes", lambda net: net.Cast(net.Softmax(layer(net, 40)), to=TensorProto.FLOAT16)),
    "named logits": ("classes", lambda net: named(net, layer(net, 2), "logits")),
    "one stands out": ("classes", lambda net: passed_on(net, peaked, 100)),
    "argmax": ("classes", lambda net: net.ArgMax(layer(net, 5), axis=1)),
    "segmentation": ("classes", lambda net: net.Softmax(net.conv(net.input()), axis=1)),
    "sigmoid": ("probability", lambda net: net.Sigmoid(layer(net, 1))),
    "several sigmoids": ("probability", lambda net: net.Sigmoid(layer(net, 9))),
    "saturated sigmoid": ("probability", lambda net: net.Sigmoid(net.Mul(layer(net, 200), 12.0))),
    "mask": ("probability", lambda net: net.Sigmoid(net.conv(net.input(), fan_out=1))),
    "vocabulary": ("tokens", lambda net: words(net, 1200)),
    "wide hidden states": ("embedding", lambda net: words(net, 1200, "last_hidden_state")),
    "unit vectors": ("embedding", lambda net: unit(net, layer(net, 48))),
    "class embedding": ("embedding", lambda net: named(net, layer(net, 48), "class_embeds")),
    "regression": ("signal", lambda net: layer(net, 12)),
    "wide regression": ("signal", lambda net: layer(net, 300)),
    "kelvin": ("signal", lambda net: net.Add(layer(net, 12), 290.0)),
    "one large column": ("signal", lambda net: net.Add(layer(net, 40, (1,)), first_is(500, 40))),
    "longitude": ("signal", lambda net: net.Add(layer(net, 12), first_is(-122))),
    "two scales": ("signal", lambda net: net.Add(layer(net, 12), floats([0, 1000] * 6))),
    "spectrum": ("signal", lambda net: passed_on(net, bumps, 200)),
    "picture": ("signal", lambda net: net.Sigmoid(net.conv(net.input(), fan_out=3))),
    "probe": ("signal", lambda net: named(net, layer(net, 6), "probe_temperatures")),
    "best five": ("signal", lambda net: net.TopK(net.Softmax(layer(net, 30)), [5], outputs=2)[0]),
    "joined": ("signal", lambda net: net.Concat(net.Sigmoid(x := layer(net, 4)), net.Abs(net.Tanh(x)), axis=1)),
}


@pytest.mark.parametrize("head", HEADS)
def test_kind(head):
    net, (kind, build) = Net(), HEADS[head]
    assert scored(net, build(net)).kinds == [kind]


@pytest.mark.parametrize(
    ("head", "source"),
    [("softmax", "graph"), ("named logits", "name"), ("one stands out", "values"), ("class embedding", "name")],
)
def test_a_reading_has_its_evidence(head, source):
    net = Net()
    y = HEADS[head][1](net)
    assert scored(net, y).readings[y].evidence.source == source
    assert scored(net, y, output_kinds={y: "classes"}).readings[y].evidence.source == "user"


def test_an_output_has_every_reading_that_it_may_have():
    net = Net()
    x = layer(net, 40)
    guessed, proven = named(net, x, "logits"), named(net, net.Softmax(net.Neg(x)), "probs")
    logits, probs = scored(net, guessed, proven).assess().outputs
    assert [(r.kind, r.aspect) for r in logits.readings] == [("classes", ""), ("signal", ""), ("multi-label", "signs")]
    assert [(r.kind, r.source) for r in probs.readings] == [("classes", "graph")]
    assert not logits.left_out


def test_the_best_classes_and_their_scores_are_no_detections():
    net = Net()
    assert scored(net, *net.TopK(net.Softmax(layer(net, 30)), [5], outputs=2)).kinds == ["signal", "classes"]


@pytest.mark.parametrize("width", [4, 40])
@pytest.mark.parametrize("way", ["Add", "Where"])
@pytest.mark.parametrize("fill", [-np.inf, -3.4e38, -1e9, -1e4, -1000.0, -100.0])
def test_masks_are_no_signal(fill, way, width):
    net, real = Net(), np.arange(width) < 0.75 * width
    x = layer(net, width)
    found = scored(net, net.Add(x, floats(np.where(real, 0, fill))) if way == "Add" else net.Where(real, x, fill))
    noise = net.random(16, width, spread=0.5)
    output = found.headline(lambda y: y + real * noise)
    assert output.kind == "classes" and output.sqnr_db == pytest.approx(6, abs=2) and output.agreement < 90
    assert not found.assess(lambda y: np.where(real, y, 9)).passed  # the mask is lost
    assert found.headline().sqnr_db == 200


@pytest.mark.parametrize("offset", [-1000.0, -100.0, -20.0, 100.0])
def test_an_offset_is_no_signal(offset):
    net = Net()
    x = net.Add(layer(net, 40), offset)
    noise, guessed = net.random(16, 40, spread=0.5), [scored(net, x), scored(net, named(net, x, "logits"))]
    known = [scored(net, x, output_kinds={x: "classes"}), scored(net, x, net.ArgMax(x, axis=1))]
    assert guessed[0].headline(lambda y: y + noise).sqnr_db == pytest.approx(6, abs=1)
    # If these were measurements after all, a shift would be an error.
    assert not any(found.assess(lambda y: y + 1).passed for found in guessed)
    for verdict in (found.assess(lambda y, *label: (y + 1, *label)) for found in known):
        assert verdict.passed and "offset" in verdict.outputs[0].left_out[0]


@pytest.mark.parametrize("layout", ["channels first", "channels last", "log softmax", "frames"])
def test_a_map_has_an_answer_for_each_place(layout):
    net = Net()
    if layout == "frames":
        y = net.Conv(net.input((2, WIDTH, 36)), net.random(5, WIDTH, 1))
    else:
        y = net.conv(net.input(), fan_out=5)
    if layout == "channels last":
        y = net.Transpose(y, perm=[0, 2, 3, 1])
    if layout == "log softmax":
        y = net.LogSoftmax(net.Reshape(y, [2, 5, 36]), axis=1)
    assert scored(net, named(net, y, "logits")).headline().answers == 6 * 2 * 36


@pytest.mark.parametrize("head", ["softmax", "named logits", "vocabulary", "sigmoid", "unit vectors"])
def test_a_model_that_gives_nan_fails(head):
    net = Net()
    found = scored(net, HEADS[head][1](net))
    verdict = found.assess(lambda y: y * np.nan)
    assert found.assess().passed and not verdict.passed and verdict.outputs[0].agreement == 0


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax", "Sigmoid"])
def test_rows_that_are_nan_in_the_float_model_do_not_count(head):
    net = Net()
    output = scored(net, net.Add(net.node(head, layer(net, 4)), first_is(np.nan, 16)[:, None])).headline()
    assert (output.answers, output.agreement) == (6 * 15 * (4 if head == "Sigmoid" else 1), 100)
    assert output.sqnr_db == 200 and output.kl < 1e-6


@pytest.mark.parametrize("kind", ["signal", "classes", "embedding"])
def test_an_output_with_nothing_in_it_is_not_judged(kind):
    net = Net()
    y = net.Mul(layer(net, 4), np.nan)
    verdict = scored(net, y, output_kinds={y: kind}).assess()
    assert (verdict.goals, verdict.unjudged) == ((), (y,))
    with pytest.raises(qtool.InputError, match="nothing to measure"):
        scored(net, y, output_kinds={y: kind}, min_sqnr=20).assess()


def test_some_feeds_may_be_empty():
    net = Net()
    x = net.input(("rows", WIDTH), draw=lambda rng, index: rng.standard_normal((3 * (index > 4), WIDTH)))
    output = scored(net, net.Softmax(net.MatMul(x, net.matrix())), count=8).headline()
    assert (output.kind, output.answers) == ("classes", 9)


def test_integers_can_be_read_as_levels():
    net = Net()
    y = net.Cast(net.Add(net.Mul(layer(net, 9), 10.0), 128.0), to=TensorProto.UINT8)
    assert scored(net, y).headline(lambda y: y - 1).agreement == 0
    assert scored(net, y, output_kinds={y: "signal"}).headline(lambda y: y - 1).sqnr_db == pytest.approx(42, abs=1)


@pytest.mark.parametrize("carried", [False, True])
def test_state_is_never_the_headline_and_has_a_goal_unless_it_is_carried(carried):
    net = Net()
    x, h = net.input((1, 2, WIDTH)), net.input((1, 2, 8), "h")
    steps, last = net.GRU(x, net.random(1, 24, WIDTH), net.random(1, 24, 8), None, None, h, hidden_size=8, outputs=2)
    y = net.Sigmoid(net.linear(steps, fan_in=8, fan_out=1))
    found = scored(net, last, y, state={last: "h"} if carried else {})
    verdict = found.assess(lambda state, y: (-state, y))
    assert found.kinds == ["state", "probability"] and verdict.outputs[0].name == y and verdict.passed == carried


def test_a_stated_kind_must_fit():
    net = Net()
    y = layer(net, 4)
    with pytest.raises(qtool.InputError, match="can be read as classes"):
        scored(net, y, output_kinds={y: "probability"})


def test_stated_goals_replace_the_defaults_of_the_outputs_that_they_apply_to():
    net = Net()
    x = layer(net, 4)
    y = net.Softmax(net.Neg(x))
    goals = scored(net, y, x, min_agreement=90).assess().goals
    assert [(goal.output, goal.name, goal.limit) for goal in goals] == [(y, "min-agreement", 90), (x, "min-sqnr", 20)]


def test_expected_agreement_is_close_to_the_count():
    net, rng = Net(), np.random.default_rng(0)
    found = scored(net, named(net, layer(net, 20, (2000,)), "logits"))
    verdict = found.assess(lambda y: y + floats(rng.normal(0, 0.02, y.shape)))
    (goal,) = (goal for goal in verdict.goals if goal.expected and not goal.reading)
    assert 100 - goal.value == pytest.approx(100 - verdict.outputs[0].agreement, rel=0.25)
