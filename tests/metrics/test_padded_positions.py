"""Padded positions are left out where the graph shows a mask, whatever it is called and whichever value marks them."""

import decoders
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from encoders import BOOL, FLOAT, Encoder
from nets import WIDTH, Net, open_session
from scoring import Scored, named
from written import untimed

import qtool
from qtool.metrics.padding import Padding

REAL = [[0, 0, 1, 1, 1], [1, 1, 0, 1, 0]]


def with_mask_named(name, model, feeds):
    for value in model.graph.input:
        value.name = name if value.name == "mask" else value.name
    for node in model.graph.node:
        node.input[:] = [name if given == "mask" else given for given in node.input]
    return model, [{"ids": feed["ids"], name: feed["mask"]} for feed in feeds]


@pytest.mark.parametrize(
    ("name", "masking", "dtype"),
    [("keep", "additive", np.int64), ("mask", "inverted", bool), ("padding_mask", "infinite", bool)],
)
def test_skipped_padding_is_no_error(tmp_path, name, masking, dtype):
    net = Encoder(masking, dtype=dtype)
    model, feeds = with_mask_named(name, net.model(net.hidden(1)), net.feeds(8))
    onnx.save(model, tmp_path / "float.onnx")
    with untimed():
        result = qtool.quantize(
            tmp_path / "float.onnx", tmp_path / "int8.onnx", data=feeds, config="dynamic", skip_padding=True, threads=1
        )
    assert any("NonZero" in node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node)
    assert 25 < result.outputs[0].sqnr_db < 70


@pytest.mark.parametrize("masking", ["additive", "inverted"])
def test_each_real_token_is_an_answer_wherever_the_padding_is(masking):
    net, real = Encoder(masking, dtype=bool), np.array([[0, 0, 1, 1, 1], [0, 1, 1, 0, 1]], bool)
    found = Scored(net.model(named(net, net.linear(net.hidden(1), fan_out=3), "logits")), [net.feed(real)])
    output = found.headline(lambda y: np.where(real[..., None], y, -y))
    assert (output.answers, output.agreement, output.sqnr_db) == (6, 100, 200)


def test_a_span_is_one_answer_among_the_real_tokens():
    net, real = Encoder(), np.arange(6) < [[3], [6]]
    ends = net.Split(net.linear(net.hidden(1), fan_out=2), [1, 1], axis=2, outputs=2)
    outputs = [
        named(net, net.Squeeze(x, [2]), name) for x, name in zip(ends, ("start_logits", "end_logits"), strict=True)
    ]
    verdict = Scored(net.model(*outputs), [net.feed(real)]).assess(lambda *ys: tuple(np.where(real, y, 50) for y in ys))
    assert [(output.answers, output.agreement) for output in verdict.outputs] == [(2, 100)] * 2


@pytest.mark.parametrize("head", ["classify", "mean_pool"])
def test_classes_and_features_are_no_tokens_though_they_are_as_many(head):
    net = Encoder()
    real = np.arange(4 if head == "classify" else WIDTH) < [[2], [3]]
    found = Scored(net.model(named(net, getattr(net, head)(net.hidden(1)), "logits")), [net.feed(real)])
    assert found.headline(lambda y: np.where(real, y, 50)).agreement == 0


def left_out(model, feed, **options):
    """The real positions of each output that has padding, and the evidence."""
    session = open_session(model)

    def run(given):
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, given), strict=True))

    padding = Padding(ir.from_proto(model).graph, run, **options)
    found = padding.real_positions(feed, run(feed))
    assert padding.evidence.keys() == found.keys()
    return {name: real.astype(int).tolist() for name, real in found.items()}, padding.evidence


@pytest.mark.parametrize(
    ("name", "ids", "likely"),
    [("mask", "ids", False), ("attention_mask", "ids", True), ("attention_mask", "decoder_ids", False)],
)
def test_a_name_marks_padding_only_on_the_users_word(name, ids, likely):
    net = Net()
    net.input((1, 4), name, dtype=np.int64)
    net.input((1, 4), ids, dtype=np.int64)
    model = net.model(named(net, net.Softmax(net.linear(net.Gather(net.random(4, WIDTH), ids))), "y"))
    feed = {name: np.array([[1, 1, 0, 0]]), ids: np.array([[0, 1, 2, 3]])}
    assert left_out(model, feed) == ({}, {})
    found, evidence = left_out(model, feed, skip_padding=True)
    assert found == ({"y": [[1, 1, 0, 0]]} if likely else {}) and all("--skip-padding" in e for e in evidence.values())


@pytest.mark.parametrize("shape", [("batch", "token"), (2, 5), (None, None)])
@pytest.mark.parametrize("masking", ["additive", "finite", "guarded", "square", "inverted"])
def test_the_graph_shows_the_mask_and_its_polarity(masking, shape):
    net = Encoder(masking, shape, dtype=bool)
    found, evidence = left_out(net.model(named(net, net.hidden(), "y")), net.feed(REAL))
    assert found == {"y": REAL} and evidence == {"y": "'mask' masks every attention"}


@pytest.mark.parametrize("masking", ["leaky", "none", "scaled", "queries", "first_only"])
def test_an_input_that_does_not_hide_keys_from_every_attention_is_no_mask(masking):
    net, masks = Encoder(masking), iter([Encoder._mask_additive, Encoder._mask_none])
    net._mask_scaled = lambda scores: net.Softmax(net.Mul(scores, net._keys(FLOAT)))
    net._mask_queries = lambda scores: net.Softmax(net.Where(net._keys(BOOL, (1, 3)), scores, -1e9))
    net._mask_first_only = lambda scores: next(masks)(net, scores)
    model, (feed,) = with_mask_named("attention_mask", net.model(net.hidden()), [net.feed(REAL)])
    assert left_out(model, feed) == ({}, {})


def test_an_additive_mask_marks_padding():
    net = Encoder("given", dtype=np.float32)
    net._mask_given = lambda scores: net.Softmax(net.Add(scores, net._keys(FLOAT)))
    feed = net.feed(REAL) | {"mask": np.where(REAL, 0, -np.inf).astype(np.float32)}
    assert left_out(net.model(named(net, net.hidden(), "y")), feed)[0] == {"y": REAL}


def test_an_axis_that_is_merely_as_long_is_not_the_masks():
    net, real = Encoder(shape=(WIDTH, WIDTH)), np.tril(np.ones((WIDTH, WIDTH), int))
    x = net.hidden(1)
    outputs = {
        "tokens": net.Relu(x),
        "features": net.Transpose(x, perm=[0, 2, 1]),
        "swapped": net.Transpose(x, perm=[1, 0, 2]),
        "reversed": net.Slice(x, [-1], [-99], [1], [-1]),
        "forecast": net.Transpose(net.linear(net.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1]),
    }
    model = net.model(*(named(net, value, name) for name, value in outputs.items()))
    assert list(left_out(model, net.feed(real))[0]) == ["tokens"]


def test_the_mask_of_a_cross_attention_is_not_that_of_the_queries():
    net = Encoder()
    memory = net.hidden(1)
    queries = net.input(("batch", "token", WIDTH), "queries")
    scores = net.Unsqueeze(net.MatMul(queries, net.Transpose(memory, perm=[0, 2, 1])), [1])
    answer = net.MatMul(net.Squeeze(net._mask_additive(scores), [1]), memory)
    model = net.model(named(net, answer, "answer"), named(net, net.Relu(memory), "memory"))
    assert left_out(model, net.feed(REAL) | {"queries": net.random(2, 5, WIDTH)})[0] == {"memory": REAL}


def test_attention_inside_branches_counts():
    net = Encoder()
    net.input((), "deep", dtype=bool)
    x = net.Gather(net.random(30, WIDTH), "ids")
    bodies = {f"{way}_branch": net.body(lambda way=way: (net.attention(x, way),)) for way in ("then", "else")}
    model = net.model(named(net, net.If("deep", **bodies), "y"))
    assert left_out(model, net.feed(REAL) | {"deep": np.array(True)})[0] == {"y": REAL}


@pytest.mark.parametrize("build", [decoders.llama, decoders.gpt2])
def test_a_decoders_new_tokens_are_the_last_of_its_mask(build):
    model, mask = build(), np.array([[0, 0, 0, 1, 1], [1, 1, 1, 1, 0]])
    found, _ = left_out(model, decoders.feed_for(model, new=3, past=2, batch=2, attention_mask=mask))
    assert found == {"logits": [[0, 1, 1], [1, 1, 0]]}


def test_a_grouped_attention_hides_only_what_follows_the_real_tokens():
    model, mask = decoders.genai(), np.array([[1, 0, 1, 0, 0]])
    assert left_out(model, decoders.feed_for(model, new=5, attention_mask=mask))[0] == {"logits": [[1, 1, 1, 0, 0]]}


@pytest.mark.parametrize("given", ["flags", "lengths"])
def test_a_fused_attention_shows_its_mask(given):
    net, real = Encoder(), [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]]
    mask = net.Cast("mask" if given == "flags" else net.ReduceSum("mask", [1], keepdims=0), to=6)
    weights = net.matrix(WIDTH, 3 * WIDTH), net.random(3 * WIDTH)
    x = net.Attention(net.Gather(net.random(30, WIDTH), "ids"), *weights, mask, num_heads=2, domain="com.microsoft")
    assert left_out(net.model(named(net, x, "y")), net.feed(real))[0] == {"y": real}


@pytest.mark.parametrize("lengths", ["counted", "given", None])
def test_a_recurrent_layers_lengths_mark_padding(lengths):
    net, real = Encoder(), [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]]
    net.input(("batch",), "given", dtype=np.int32)
    x = net.Transpose(net.Gather(net.random(30, WIDTH), "ids"), perm=[1, 0, 2])
    counts = net.Cast(net.ReduceSum("mask", [1], keepdims=0), to=6) if lengths == "counted" else lengths
    y = net.GRU(x, net.random(1, 12, WIDTH), net.random(1, 12, 4), None, counts, hidden_size=4)
    model = net.model(named(net, net.Transpose(net.Squeeze(y, [1]), perm=[1, 0, 2]), "y"))
    found, evidence = left_out(model, net.feed(real) | {"given": np.int32([2, 4])})
    assert found == ({"y": real} if lengths else {}) and all("recurrent layer" in e for e in evidence.values())


@pytest.mark.parametrize("masked", [False, True])
def test_attention_may_be_written_with_einsum(masked):
    net = Encoder()
    x = net.Gather(net.random(30, WIDTH), "ids")
    scores = net.Einsum(x, x, equation="bqd,bkd->bqk")
    weights = net.Softmax(net.Where(net._keys(BOOL, (1,)), scores, -1e9), axis=2 if masked else 1)
    y = net.Einsum(weights, x, equation="bqk,bkd->bqd")
    assert left_out(net.model(named(net, y, "y")), net.feed(REAL))[0] == ({"y": REAL} if masked else {})
