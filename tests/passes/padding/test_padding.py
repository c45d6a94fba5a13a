"""Padding is skipped where nobody can tell, or on request, and real positions never change."""

import json

import decoders
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from encoders import Encoder
from nets import WIDTH, open_session
from written import Written, quantize_model, untimed

import qtool
from qtool.cli import main
from qtool.graph.load import load_model
from qtool.graph.save import serialize
from qtool.passes.padding.skip import skip_padding
from qtool.passes.pipeline import prepare
from qtool.runtime.trace import Tracer, trace_shapes

RIGHT, LEFT, HOLES, WHOLE, EMPTY = [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [1, 0, 1, 0, 1], [1] * 5, [0] * 5
MASKS = [
    [RIGHT, LEFT, HOLES, WHOLE],
    [EMPTY, LEFT, EMPTY, RIGHT, EMPTY],
    [[0, 0, 1, 0, 0]],
    [[1]],
    [[0]],
    [[2, 1, 0, 0], [-1, 0, 0, -1], [1, 0, -1, 0], [1, 1, 0, 0]],
    [[1] * 3 + [0] * 37, [1] * 40],
]
HEADS = {
    "first": lambda net, x: net.classify(x),
    "last": lambda net, x: net.classify(x, -1),
    "sliced": lambda net, x: net.Slice(x, [0], [1], [1]),
    "mean": Encoder.mean_pool,
    "max": Encoder.max_pool,
}


def rewritten(tmp_path, model, feed, *, asked=False):
    """The prepared model before and after."""
    onnx.save(model, tmp_path / "model.onnx")
    before = prepare(load_model(tmp_path / "model.onnx"), [feed], threads=1)
    return before.folded, skip_padding(before, [feed], asked=asked, threads=1).folded


def skipping(tmp_path, net, *outputs, asked=False):
    """The original and the rewritten model. The data that the rewrite sees holds no padding."""
    model = net.model(*outputs)
    before, after = rewritten(tmp_path, model, net.feed(np.ones(net.size)), asked=asked)
    assert after is not before
    onnx.checker.check_model(serialize(after), full_check=True)
    return model, after


def runs(net, model, after, masks=MASKS):
    sessions = open_session(model), open_session(serialize(after))
    for mask in masks:
        feed = net.feed(mask)
        yield np.array(mask) != 0, *(session.run(None, feed) for session in sessions)


def tokens_computed(net, model, mask, layer="feed_forward0_up"):
    (node,) = (node for node in model.graph if node.name == layer)
    return np.prod(trace_shapes(model, [net.feed(mask)], 1)[node.inputs[0].name][0][:-1])


def assert_same_outputs(net, model, after, masks=MASKS):
    for _, (wanted,), (got,) in runs(net, model, after, masks):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("masking", ["additive", "finite", "infinite", "guarded", "square", "inverted"])
@pytest.mark.parametrize("head", ["first", "mean"])
def test_no_output_changes_under_any_mask(tmp_path, masking, head):
    net = Encoder(masking, dtype=bool if masking == "inverted" else np.int64)
    model, after = skipping(tmp_path, net, HEADS[head](net, net.hidden()))
    assert_same_outputs(net, model, after)
    assert tokens_computed(net, after, [RIGHT, HOLES, WHOLE]) == 10


@pytest.mark.parametrize(("head", "computed"), [("first", 12), ("sliced", 12), ("last", 12), ("mean", 9), ("max", 9)])
def test_a_row_is_whole_if_it_is_empty_or_the_token_that_is_read_is_padding(tmp_path, head, computed):
    net = Encoder("square")
    model, after = skipping(tmp_path, net, HEADS[head](net, net.hidden(pre_norm=True)))
    assert_same_outputs(net, model, after)
    assert tokens_computed(net, after, [RIGHT, LEFT, EMPTY]) == computed


def test_a_row_with_fractions_in_its_mask_is_whole(tmp_path):
    net, mask = Encoder("finite", dtype=np.float32, opset=18), [[1e-5, 0, 0, 1e-5], [1, 0.5, 0, 0], [1, 0, 0, 0]]
    model, after = skipping(tmp_path, net, net.mean_pool(net.hidden()))
    assert_same_outputs(net, model, after, [mask])
    assert tokens_computed(net, after, mask) == 9


@pytest.mark.parametrize(
    ("shape", "ids_shape", "masks"),
    [
        ((1, 5), None, [[RIGHT], [LEFT], [EMPTY]]),
        ((5, 5), None, MASKS[1:2]),
        (("batch", 5), None, MASKS[:3]),
        ((1, "token"), None, MASKS[2:5]),
        ((None, None), None, MASKS),
        (("batch", "token"), ("rows", "words"), MASKS),
    ],
)
def test_axes_may_be_fixed_or_named_in_any_way(tmp_path, shape, ids_shape, masks):
    net = Encoder(shape=shape, ids_shape=ids_shape)
    assert_same_outputs(net, *skipping(tmp_path, net, net.mean_pool(net.hidden())), masks)


def test_one_row_of_mask_may_serve_the_batch(tmp_path):
    net = Encoder()
    model, after = skipping(tmp_path, net, net.mean_pool(net.hidden()))
    feed = net.feed([HOLES] * 3) | {"mask": np.array([HOLES])}
    wanted, got = (open_session(each).run(None, feed)[0] for each in (model, serialize(after)))
    np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


def test_tokens_may_mix_once_the_padding_is_zeroed(tmp_path):
    net = Encoder()

    def masked_sum(x):
        return net.Add(x, net.Unsqueeze(net.mean_pool(x), [1]))

    assert_same_outputs(net, *skipping(tmp_path, net, net.classify(net.hidden(between=masked_sum))))


@pytest.mark.parametrize("one_product", [False, True])
def test_gathering_the_tokens_takes_the_place_of_attentions_transposes(tmp_path, one_product):
    net = Encoder()
    if one_product:
        net.project = lambda x, name: net.Split(net.linear(x, name, fan_out=3 * WIDTH), axis=-1, outputs=3)
    model, after = skipping(tmp_path, net, net.mean_pool(net.hidden()))
    assert_same_outputs(net, model, after)
    open_session(serialize(after), tmp_path / "optimized.onnx")
    assert "Transpose" not in [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


def test_the_last_block_of_a_classifier_still_runs_on_one_token(tmp_path):
    net = Encoder()
    _, after = skipping(tmp_path, net, net.classify(net.hidden()))
    counts = [tokens_computed(net, after, [RIGHT, HOLES], layer) for layer in ("attention1_k", "feed_forward1_up")]
    assert counts == [5, 2]


@pytest.mark.parametrize("masking", ["additive", "infinite"])
def test_on_request_outputs_over_tokens_are_zero_at_padding(tmp_path, masking):
    net = Encoder(masking)
    hidden = net.hidden()
    scores = net.linear(hidden, fan_out=3)
    per_token = hidden, net.Softmax(scores), net.Gather(scores, np.int64(1), axis=2), net.ArgMax(scores, axis=2)
    model, after = skipping(tmp_path, net, net.classify(hidden), *per_token, asked=True)
    for real, (label, *wanted), (got_label, *got) in runs(net, model, after):
        np.testing.assert_allclose(got_label, label, atol=1e-4)
        for before, now in zip(wanted, got, strict=True):
            assert now.shape == before.shape and not now[~real].any()
            np.testing.assert_allclose(now[real], before[real], atol=1e-4)
    assert serialize(after).graph.output == model.graph.output


def convolved(net, x):
    mixed = net.Conv(net.Transpose(x, perm=[0, 2, 1]), net.random(WIDTH, WIDTH, 3, spread=1e-4), pads=[1, 1])
    return net.Add(x, net.Transpose(mixed, perm=[0, 2, 1]))


def token_by_id(net):
    place = net.Unsqueeze(net.ArgMax("ids", axis=1), [2])
    return net.GatherElements(net.hidden(), net.Tile(place, [1, 1, WIDTH]), axis=1)


def truncated(net):
    hidden = net.hidden()
    return net.Slice(net.linear(net.Slice(hidden, [0], [32], [1])), [0], [1], [1])


@pytest.mark.parametrize(
    ("masking", "build", "reason"),
    [
        ("none", lambda net: net.mean_pool(net.hidden()), "no input of [batch, token] that masks"),
        ("leaky", lambda net: net.classify(net.hidden()), "depends on the padded positions"),
        ("additive", lambda net: net.ReduceMean(net.hidden(), axes=[1]), "depends on the padded positions"),
        ("additive", lambda net: net.classify(net.hidden(), 3), "depends on the padded positions"),
        ("additive", lambda net: net.hidden(between=lambda x: convolved(net, x)), "depends on the padded positions"),
        ("additive", token_by_id, "depends on the padded positions"),
        ("additive", truncated, "cuts long inputs short"),
    ],
)
def test_a_model_that_reads_its_padding_is_left_alone_and_says_why_if_asked(tmp_path, caplog, masking, build, reason):
    net = Encoder(masking)
    model = net.model(build(net))
    for asked in (False, True):
        before, after = rewritten(tmp_path, model, net.feed([WHOLE]), asked=asked)
        assert after is before and (reason in caplog.text) == asked


@pytest.mark.parametrize("build", [decoders.llama, decoders.gpt2, decoders.merged])
def test_a_decoder_with_a_cache_is_left_alone(tmp_path, caplog, build):
    before, after = rewritten(tmp_path, model := build(), decoders.feed_for(model), asked=True)
    assert after is before and "padding cannot be skipped" in caplog.text


def test_a_tensor_that_keeps_its_name_keeps_its_content(tmp_path):
    net = Encoder()
    feed, seen = net.feed([RIGHT, HOLES]), ({}, {})
    head = net.Relu(net.MatMul(net.mean_pool(net.hidden()), net.matrix(), name="head"))
    for model, tensors in zip(rewritten(tmp_path, net.model(head), feed), seen, strict=True):
        Tracer(model, {value.name for node in model.graph for value in node.outputs}, 1).run(feed, tensors.__setitem__)
    shared = seen[0].keys() & seen[1].keys()
    assert "head_out" in shared and "attention0_mix_out" not in shared
    for name in shared:
        np.testing.assert_allclose(seen[1][name], seen[0][name], atol=1e-4, strict=True, err_msg=name)


@pytest.mark.parametrize(("config", "skips"), [("default", 1), ("full", 1), ("dynamic", 1), ("portable", 0)])
def test_a_classifier_skips_its_padding_unasked(config, skips):
    net = Encoder()
    written = quantize_model(net.model(net.classify(net.hidden())), net.feeds(12), net.feeds(4, 1), config=config)
    assert written.running_ops["NonZero"] == skips and written.sqnr > 20 and not written.broken_promises()
    assert config not in ("full", "dynamic") or written.int8("attention0_q", "attention0_out", "feed_forward0_down")


def test_the_flag_is_needed_for_an_output_over_tokens_and_a_saved_config_keeps_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Encoder()
    onnx.save(net.model(net.hidden()), "model.onnx")
    feeds = net.feeds(8)
    np.savez("data.npz", **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})

    def run(verb, output, *flags):
        with untimed():
            result = CliRunner().invoke(main, [verb, "model.onnx", "-o", output, "--threads", "1", "--json", *flags])
        assert result.exit_code == 0 and json.loads(result.stdout), result.output
        return (tmp_path / output).read_bytes()

    def zeroes_padding(model):
        (hidden,) = open_session(onnx.load_from_string(model)).run(None, net.feed([RIGHT]))
        return not hidden[0, 2:].any()

    full = "--config", "full", "--data", "data.npz"
    assert not zeroes_padding(run("quantize", "plain.onnx", *full))
    skipped = run("quantize", "skipped.onnx", *full, "--skip-padding", "--save-config", "saved.toml")
    assert zeroes_padding(skipped)
    assert run("quantize", "again.onnx", "--config", "saved.toml", "--data", "data.npz") == skipped
    run("calibrate", "with.calibration", *full, "--skip-padding")
    assert run("quantize", "later.onnx", "--config", "saved.toml", "--calibration", "with.calibration") == skipped


def test_inspect_compares_the_layers_at_the_real_positions(tmp_path):
    net = Encoder()
    onnx.save(net.model(net.hidden()), source := tmp_path / "model.onnx")
    with untimed():
        qtool.quantize(source, result := tmp_path / "int8.onnx", config="dynamic", skip_padding=True, threads=1)
        layers = qtool.inspect(result, reference=source, data=net.feeds(2), threads=1).comparison.layers
    assert {"attention0_k", "feed_forward1_down"} <= {layer.node for layer in layers}
    assert 25 < min(layer.sqnr_db for layer in layers) < 50


@pytest.mark.parametrize("calibrated_with", [False, True])
def test_a_calibration_serves_with_and_without_the_flag(tmp_path, calibrated_with):
    net = Encoder()
    onnx.save(net.model(net.mean_pool(hidden := net.hidden()), hidden), source := tmp_path / "model.onnx")
    qtool.calibrate(source, net.feeds(12), file := tmp_path / "ranges", skip_padding=calibrated_with, threads=1)
    with untimed():
        options = {"calibration": file, "config": "full", "skip_padding": not calibrated_with, "threads": 1}
        summary = qtool.quantize(source, tmp_path / "int8.onnx", **options)
    written = Written(tmp_path / "int8.onnx", summary, open_session(source), [net.feed([WHOLE] * 4)])
    assert written.running_ops["NonZero"] == (not calibrated_with) and written.sqnr > 25
