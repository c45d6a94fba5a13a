"""Padding is skipped unasked only where the graph proves it harmless, at any length and on any branch."""

import logging
import os

import numpy as np
import onnx
import pytest
from encoders import FLOAT, HEADS, LOWEST, Encoder
from nets import WIDTH, open_session
from written import quantize_model

from qtool.graph.load import load_model
from qtool.graph.save import serialize
from qtool.passes.padding.skip import skip_padding
from qtool.passes.pipeline import prepare

END, RUNTIME = 2**62, {"domain": "com.microsoft"}
FAR = 14  # more than the made-up masks are long
ZERO, ONE = np.int64(0), np.int64(1)


def skipped(tmp_path, net, model, *, asked=False, data=(), given=None):
    """The rewritten model, or None. It sees one short feed without padding."""
    onnx.save(model, tmp_path / "model.onnx")
    feeds = [net.feed(np.ones(net.size)) | (given or {})]
    before = prepare(load_model(tmp_path / "model.onnx"), feeds, threads=1)
    after = skip_padding(before, feeds, asked=asked, threads=1, data=data)
    return None if after is before else serialize(after.folded)


def assert_same_on_long_rows(net, model, after, given=None):
    at = np.arange(40)
    real = np.array([at < 3, at < 20, at > 35, at % 3 == 0, net.rng.random(40) < 0.5, at < 0, at >= 0])
    feed = net.feed(real) | (given or {})
    for wanted, got in zip(*(open_session(each).run(None, feed) for each in (model, after)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3, strict=True)


def by_channels(net, x, function):
    return net.Transpose(function(net.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


def convolved(net, x, width=3, reach=FAR):
    weight, pad = net.random(WIDTH, WIDTH, width, spread=0.2), reach * (width // 2)
    return by_channels(net, x, lambda y: net.Conv(y, weight, dilations=[reach], pads=[pad, pad]))


def length(net, x):
    return net.Gather(net.Shape(x), ONE)


def positions(net, x):
    return net.Range(ZERO, length(net, x), ONE)


def shifted(net, x):
    return net.Slice(net.Pad(x, [0, 0, 0, 0, FAR, 0]), [FAR], [END], [1])


def if_long(net, x, function):
    bodies = {"then_branch": net.body(lambda: (function(x),)), "else_branch": net.body(lambda: (net.Identity(x),))}
    return net.If(net.Greater(length(net, x), np.int64(FAR)), **bodies)


def flat_product(net, x):
    return net.Reshape(net.Gemm(net.Reshape(x, [-1, WIDTH]), net.matrix()), net.Shape(x))


def unmasked_if_long(net, x):
    def attend(y):
        return net.MatMul(net.Softmax(net.MatMul(y, net.Transpose(y, perm=[0, 2, 1]))), y)

    return if_long(net, x, attend)


# Each takes [batch, token, feature], and gives something that can be added to it.
MIXERS = {
    "convolution": convolved,
    "shift": shifted,
    "roll": lambda n, x: n.Concat(n.Slice(x, [FAR], [END], [1]), n.Slice(x, [0], [FAR], [1]), axis=1),
    "reversal": lambda n, x: n.Slice(x, [-1], [-END], [1], [-1]),
    "running sum": lambda n, x: n.CumSum(x, ONE, reverse=1),
    "mean": lambda n, x: n.ReduceMean(x, axes=[1]),
    "maximum": lambda n, x: n.ReduceMax(x, axes=[1]),
    "far tail": lambda n, x: n.ReduceSum(n.Slice(x, [FAR], [END], [1]), [1]),
    "far token": lambda n, x: n.Gather(x, n.Mul(n.Div(positions(n, x), np.int64(FAR)), np.int64(FAR)), axis=1),
    "pooling": lambda n, x: by_channels(n, x, lambda y: n.MaxPool(y, kernel_shape=[3], pads=[1, 1])),
    "instance norm": lambda n, x: by_channels(n, x, lambda y: n.InstanceNormalization(y, *[n.random(WIDTH)] * 2)),
    "softmax": lambda n, x: n.Softmax(x, axis=1),
    "other rows": lambda n, x: n.ReduceMean(x, axes=[0]),
    "scrambled": lambda n, x: n.Reshape(n.Transpose(x, perm=[1, 0, 2]), n.Shape(x)),
    "branch": lambda n, x: if_long(n, x, lambda y: n.CumSum(y, ONE, reverse=1)),
    "attention in a branch": unmasked_if_long,
}
HARMLESS = {
    "narrow convolution": lambda n, x: convolved(n, x, width=1),
    "sum over features": lambda n, x: n.CumSum(x, np.int64(2)),
    "turned features": lambda n, x: n.Concat(n.Slice(x, [3], [END], [2]), n.Slice(x, [0], [3], [2]), axis=2),
    "first token": lambda n, x: n.Slice(x, [0], [1], [1]),
    "masked mean": lambda n, x: n.Unsqueeze(n.mean_pool(x), [1]),
    "branch": lambda n, x: if_long(n, x, n.Tanh),
    "flat product": flat_product,
}


def zeroed(net, x):
    return net.Mul(x, net._real())


def encoder_with(net, function):
    return net.model(net.classify(net.hidden(between=lambda x: net.Add(x, function(net, x)))))


@pytest.mark.parametrize("name", MIXERS)
def test_an_operator_that_mixes_tokens_keeps_the_padding(tmp_path, name):
    net = Encoder()
    assert not skipped(tmp_path, net, encoder_with(net, MIXERS[name]))


@pytest.mark.parametrize("name", ["convolution", "shift", "far tail", "far token", "branch"])
def test_the_flag_does_not_outweigh_mixing_that_the_graph_shows(tmp_path, caplog, name):
    net = Encoder()
    assert not skipped(tmp_path, net, encoder_with(net, MIXERS[name]), asked=True)
    assert "depends on the padded positions" in caplog.text


@pytest.mark.parametrize(
    "function", [*HARMLESS.values(), lambda n, x: convolved(n, zeroed(n, x))], ids=[*HARMLESS, "zeroed first"]
)
def test_an_operator_that_treats_tokens_alone_or_under_the_mask_is_proved(tmp_path, function):
    net = Encoder()
    model = encoder_with(net, function)
    assert_same_on_long_rows(net, model, skipped(tmp_path, net, model))


@pytest.mark.parametrize("seed", range(int(os.environ.get("QTOOL_TEST_SEEDS", "30"))))
def test_whatever_is_skipped_changes_no_output(tmp_path, seed):
    rng = np.random.default_rng(seed)
    net = Encoder(str(rng.choice(["additive", "finite", "square", "guarded"])))
    operators = [*MIXERS.values(), *HARMLESS.values(), *[zeroed] * 8]
    chosen = [operators[index] for index in rng.integers(len(operators), size=3)]

    def between(x):
        y = zeroed(net, x) if rng.random() < 0.6 else x
        for function in chosen[: rng.integers(1, 4)]:
            y = net.Add(y, function(net, y)) if function is not zeroed else zeroed(net, y)
        return net.norm(net.Add(x, y))

    hidden = net.hidden(int(rng.integers(1, 3)), pre_norm=bool(rng.integers(2)), between=between)
    model = net.model([net.classify, net.mean_pool, net.max_pool][rng.integers(3)](hidden))
    assert_same_on_long_rows(net, model, skipped(tmp_path, net, model) or model)


def test_a_label_hides_no_unmasked_mean():
    net = Encoder()
    scores = net.linear(net.ReduceMean(net.hidden(1), axes=[1], keepdims=0), fan_out=2)
    label = net.ArgMax(net.Add(scores, np.float32([50, 0])), axis=1)  # noise at the padding would not turn it
    assert not quantize_model(net.model(label), net.feeds(8), net.feeds(2, 1), config="full").running_ops["NonZero"]


def test_a_branch_that_the_data_does_not_take_counts(tmp_path):
    net = Encoder()
    net.input((), "pooled", dtype=bool)
    x = net.hidden()
    ways = (lambda: (net.ReduceMean(x, axes=[1], keepdims=0),)), (lambda: (net.Gather(x, ZERO, axis=1),))
    model = net.model(net.If("pooled", then_branch=net.body(ways[0]), else_branch=net.body(ways[1])))
    assert not skipped(tmp_path, net, model, given={"pooled": np.array(False)})


def window(net, scores, seen):
    at = positions(net, "mask")
    allowed = net.And(net._keys(9), seen(net.Sub(net.Unsqueeze(at, [1]), at)))
    return net.Softmax(net.Where(allowed, scores, LOWEST))


def looked_up(net, scores):
    """As transformers writes `mask[rows, keys]`."""
    rows = net.Unsqueeze(net.Range(ZERO, net.Gather(net.Shape("ids"), ZERO), ONE), [1, 2, 3])
    index = net.Add(net.Mul(rows, length(net, "mask")), positions(net, "mask"))
    return net.Softmax(net.Where(net.Gather(net.Reshape(net.Cast("mask", to=9), [-1]), index), scores, LOWEST))


def coordinates(net, sizes):
    """The index of every position in a tensor, as GatherND and ScatterND take it."""
    shape, axes = net.Concat(*(net.Unsqueeze(size, [0]) for size in sizes), [1], axis=0), range(len(sizes) + 1)
    ramps = (net.Unsqueeze(net.Range(ZERO, size, ONE), [a for a in axes if a != at]) for at, size in enumerate(sizes))
    return net.Concat(*(net.Expand(ramp, shape) for ramp in ramps), axis=-1)


def gathered(net, scores):
    flags = net.GatherND("mask", coordinates(net, [net.Gather(net.Shape("ids"), axis) for axis in (ZERO, ONE)]))
    return net.Softmax(net.Where(net.Unsqueeze(net.Cast(flags, to=9), [1, 2]), scores, LOWEST))


def assigned(net, scores):
    """As transformers wrote `bias[..., :length] = masked`."""
    sizes = [net.Gather(net.Shape(scores), np.int64(axis)) for axis in range(4)]
    bias = net.ConstantOfShape(net.Shape(scores))
    bias = net.ScatterND(bias, coordinates(net, sizes), net.Where(net._keys(9), bias, LOWEST))
    return net.Softmax(net.Add(scores, bias))


def triangle(net, scores, first_hidden):
    hidden = net.Trilu(net.Expand(LOWEST, net.Shape(scores)), np.int64(first_hidden))
    return net.Softmax(net.Add(scores, net.Where(net._keys(9), hidden, LOWEST)))


def merged_heads(net, scores):
    tokens = net.Unsqueeze(length(net, "mask"), [0])
    bias = net.Expand(net.Where(net._keys(9), 0.0, LOWEST), [1, HEADS, 1, 1])
    flat = [net.Reshape(x, net.Concat([-1], size, tokens, axis=0)) for x, size in ((scores, tokens), (bias, [1]))]
    return net.Reshape(net.Softmax(net.Add(*flat)), net.Shape(scores))


def far_keys_unmasked(net, scores):
    far = net.Greater(positions(net, "mask"), np.int64(FAR))
    return net.Softmax(net.Where(net.Or(net._keys(9), far), scores, LOWEST))


MASKINGS = {
    "causal": (True, lambda n, s: window(n, s, lambda back: n.GreaterOrEqual(back, ZERO))),
    "looked up": (True, looked_up),
    "gathered": (True, gathered),
    "assigned": (True, assigned),
    "triangle": (True, lambda n, s: triangle(n, s, 1)),
    "triangle with its diagonal": (False, lambda n, s: triangle(n, s, 0)),
    "merged heads": (True, merged_heads),
    "sliding": (True, lambda n, s: window(n, s, lambda back: n.LessOrEqual(n.Abs(back), np.int64(2)))),
    "earlier tokens only": (False, lambda n, s: window(n, s, lambda back: n.Greater(back, ZERO))),
    "far keys unmasked": (False, far_keys_unmasked),
    "queries only": (False, lambda n, s: n.Softmax(n.Where(n._keys(9, (1, 3)), s, LOWEST))),
    "scores zeroed": (False, lambda n, s: n.Softmax(n.Mul(s, n._keys(FLOAT)))),
    "weights zeroed": (False, lambda n, s: n.Mul(n.Softmax(s), n._keys(FLOAT))),
}


@pytest.mark.parametrize("name", MASKINGS)
def test_the_mask_must_hide_every_padded_key_and_leave_a_real_one(tmp_path, name):
    is_safe, masking = MASKINGS[name]
    net = Encoder("custom", ids_shape=None if masking is merged_heads else ("rows", "words"))
    net._mask_custom = lambda scores: masking(net, scores)
    after = skipped(tmp_path, net, model := net.model(net.mean_pool(net.hidden())))
    assert bool(after) == is_safe
    assert_same_on_long_rows(net, model, after or model)


@pytest.mark.parametrize("masked", [False, True])
def test_a_fused_attention_is_followed(tmp_path, masked):
    net = Encoder()
    keys = net.Cast("mask", to=6)

    def attention(x, name):
        rest = [None, keys] if masked or name.endswith("0") else []
        return net.MultiHeadAttention(*net.project(x, name), *rest, num_heads=HEADS, **RUNTIME)

    net.attention = attention
    after = skipped(tmp_path, net, model := net.model(net.mean_pool(net.hidden())))
    assert bool(after) == masked
    assert_same_on_long_rows(net, model, after or model)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_loop_is_followed_through_all_its_rounds(tmp_path, mixes):
    net = Encoder()
    x = net.hidden(1)
    # The second value gets the padding only after a round, and mixes it in the next.
    text = f"""body (int64 i, bool on, float[?,?,?] a, float[?,?,?] b) => (bool go, float[?,?,?] c, float[?,?,?] d) {{
        go = Identity(on)  c = Tanh(a)  e = Softmax<axis = {1 if mixes else 2}>(b)  d = Add(e, a) }}"""
    start = net.Gather(net.random(30, WIDTH), "ids")
    _, last = net.Loop(np.int64(3), np.array(True), x, start, body=onnx.parser.parse_graph(text), outputs=2)
    after = skipped(tmp_path, net, model := net.model(net.mean_pool(last)))
    assert bool(after) != mixes
    assert_same_on_long_rows(net, model, after or model)


def test_an_unknown_operator_needs_the_flag_and_the_saving_is_named(tmp_path, caplog):
    net = Encoder()
    model, data = encoder_with(net, lambda n, x: n.Shrink(x)), [net.feed([[1] * 4 + [0] * 4])]
    with caplog.at_level(logging.INFO, "qtool"):
        assert not skipped(tmp_path, net, model, data=[net.feed([[1] * 8])]) and not caplog.text
        assert not skipped(tmp_path, net, model, data=data)
    share = int(caplog.text.partition("--skip-padding would save about ")[2].partition("%")[0])
    assert 35 < share < 50 and "no proof that the Shrink" in caplog.text
    assert_same_on_long_rows(net, model, skipped(tmp_path, net, model, asked=True))
    assert "padding is skipped as you asked" in caplog.text


def test_the_flag_is_suggested_for_an_output_over_tokens_but_not_where_it_would_not_help(caplog):
    for function, helps in ((convolved, False), (lambda _, x: x, True)):
        net = Encoder()
        with caplog.at_level(logging.INFO, "qtool"):
            quantize_model(net.model(function(net, net.hidden(1))), net.feeds(8), net.feeds(2, 1), config="full")
        assert ("--skip-padding would save" in caplog.text) == helps
    assert "would be zero at padded positions" in caplog.text


@pytest.mark.parametrize("config", ["full", "dynamic"])
@pytest.mark.parametrize("head", ["classify", "mean_pool"])
def test_a_written_model_takes_an_empty_batch_and_rows_of_padding(config, head):
    net = Encoder()
    net.open_sizes = HEADS, WIDTH  # with -1 there, the float model takes no empty batch
    model = net.model(getattr(net, head)(net.hidden()))
    written = quantize_model(model, net.feeds(8), net.feeds(2, 1), config=config)
    assert written.running_ops["NonZero"]
    for real in map(np.zeros, [(0, 5), (2, 5), *[(2, 0)] * (head == "mean_pool")]):
        wanted, got = (
            open_session(each).run(None, feed)[0] for feed in [net.feed(real)] for each in (model, written.proto)
        )
        assert got.shape == wanted.shape and np.isfinite(got).all()
