"""Models too large to hold. The limits are lowered here, so that small ones take the same path."""

import logging
from collections import namedtuple
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from decoders import Sizes, feed_for, genai, llama, merged
from nets import Net, open_session
from written import FULL, override, quantize_model, quantized, sessions_opened, sqnr

import qtool
from qtool.calibration.settling import Settling
from qtool.calibration.statistics import TensorStatistics
from qtool.graph.load import load_model
from qtool.parameters import solver
from qtool.passes.standard.half_precision import widen_half
from qtool.runtime import streamed

SIZES = Sizes(vocabulary=2500, head_size=32, hidden=256)
ANY_CPU = "[search]\nspeed = false\n"


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(streamed, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setattr(streamed, "PIECE_BYTES", 300_000)


def saved(model, folder):
    onnx.save(model, path := folder / "model.onnx", save_as_external_data=True, location="weights")
    return path


def texts(model, count, first=0, length=24):
    return [feed_for(model, length, seed=first + seed, sizes=SIZES) for seed in range(count)]


@pytest.mark.parametrize("build", [llama, merged, genai])
def test_pieces_give_the_outputs_of_the_whole_and_hold_no_weights(build, tmp_path, small_limits):
    whole, model = open_session(build(SIZES)), load_model(saved(build(SIZES), tmp_path)).model
    session = streamed.open_session(model, 1)
    with sessions_opened() as opened:
        for past in (0, 5, 3):
            feed = feed_for(build(SIZES), 1 if past else 6, past, sizes=SIZES)
            for got, wanted in zip(session.run(feed).values(), whole.run(None, feed), strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert opened.call_count == len(session._opened) and (build is merged or opened.call_count > 3)
    assert sum(tensor.nbytes for _, weights in session._opened for tensor in weights.values()) > 1 << 20


def test_a_sequence_crosses_a_cut_and_inputs_and_constants_can_be_outputs(small_limits):
    net = Net()
    x = net.input((4, 512))
    held, fixed = net.SequenceConstruct(x, net.Relu(x)), net.constant(net.random(3))
    net.MatMul(x, net.random(512, 512), name="unread")
    y = net.MatMul(net.MatMul(x, net.random(512, 512)), net.random(512, 512))
    proto = net.model(net.Add(y, net.SequenceAt(held, np.array(1))))
    proto.graph.output.extend([proto.graph.input[0], onnx.helper.make_tensor_value_info(fixed, 1, [3])])
    (feed,) = net.feeds(1)
    got = streamed.open_session(ir.from_proto(proto), 1).run(feed)
    for mine, wanted in zip(got.values(), open_session(proto).run(None, feed), strict=True):
        np.testing.assert_allclose(mine, wanted, rtol=1e-3, atol=1e-2)


def test_scales_that_are_computed_from_constants_stay_constant_beyond_a_cut(small_limits):
    net = Net()
    y = net.linear(net.linear(net.linear(net.input((4, 512)), "a", 512, 512), "b", 512, 512), "c", 512, 8192)
    out = quantized(net, y, config=FULL + override(name="[ab]", path="float") + override(name="c", format="blocks4"))
    session = streamed.open_session(out.model, 1)
    (got,), (wanted,) = session.run(out.feeds[0]).values(), out.session.run(None, out.feeds[0])
    assert len(session._opened) > 1 and sqnr([wanted], [got]) > 40


@pytest.mark.parametrize("preset", ["default", "int4"])
def test_the_result_is_as_good_and_no_session_holds_the_float_model(preset, tmp_path, monkeypatch, request):
    model, config = llama(SIZES), f'extends = "{preset}"\n' + ANY_CPU
    feeds = texts(model, 12), texts(model, 2, 50)
    usual = quantize_model(model, *feeds, config=config)
    request.getfixturevalue("small_limits")
    held, original = [], streamed.Session.__init__

    def watched(self, model, *rest):
        held.append(streamed.is_streamed(model))
        original(self, model, *rest)

    monkeypatch.setattr(streamed.Session, "__init__", watched)
    monkeypatch.setattr(streamed, "STREAMED_BYTES", 1_400_000)  # more than the table, which is in one piece
    out = quantize_model(saved(model, tmp_path), *feeds, config=config)
    assert held and not any(held)
    assert out.summary.passed and out.summary.outputs[0].kl == pytest.approx(usual.summary.outputs[0].kl, rel=0.3)
    assert [rate.phase for rate in out.summary.rates] == ["prompt", "step"] and out.summary.speedup > 0


def test_weights_in_float16_are_widened_on_disk(tmp_path, small_limits):
    net = Net()
    x = net.input((8, 1024), dtype=np.float16)
    for name in "ab":
        x = net.MatMul(x, (net.random(1024, 1024) / 32).astype(np.float16), name=name)
    path = saved(net.model(x), tmp_path)
    widen_half(model := load_model(path).model, ir.DataType.FLOAT16)
    assert {type(value.const_value) for value in model.graph.initializers.values()} == {ir.ExternalTensor}
    out = quantize_model(path, net.feeds(8), net.feeds(2, seed=1))
    assert out.int8("a", "b") and out.sqnr > 30


def test_threads_round_the_weights_to_the_same_codes():
    net = Net()
    x = net.input((64, 640))
    model = net.model(*(net.linear(x, name, 640, 640) for name in "abc"))
    config = 'extends = "full"\n[layers]\nrounding = "compensated"\n'
    one, three = (quantize_model(model, net.feeds(8), net.feeds(1), config=config, threads=count) for count in (1, 3))
    codes = [np.stack(out.initializers(np.int8, 640 * 640)) for out in (one, three)]
    assert len(codes[0]) == 3 and np.mean(codes[0] == codes[1]) > 0.99


@pytest.mark.parametrize("form", ["per-row", "blocks4", "six-bit"])
def test_codes_that_wait_on_disk_give_the_same_file(form, monkeypatch):
    net = Net()
    model = net.model(net.linear(net.input((8, 1024)), "it", 1024, 640))
    options = {"config": FULL + f'[layers]\nformat = "{form}"\n'}
    held = quantize_model(model, net.feeds(8), net.feeds(1), **options)
    monkeypatch.setattr(solver, "_CACHE_BYTES", 0)
    with mock.patch.object(solver, "kept_on_disk", wraps=solver.kept_on_disk) as kept:
        assert quantize_model(model, net.feeds(8), net.feeds(1), **options).proto == held.proto and kept.called


def observed(caplog):
    (line,) = (record for record in caplog.records if "settled" in record.getMessage())
    return line.args


def test_fewer_texts_are_observed_once_the_statistics_settle_and_all_count(tmp_path, caplog):
    model = llama(SIZES)
    feeds = texts(model, 200, length=100)
    with caplog.at_level(logging.INFO, "qtool"):
        result = qtool.calibrate(saved(model, tmp_path), feeds, tmp_path / "calibration.npz", threads=1)
    seen, given = observed(caplog)
    assert (result.feeds, given) == (200, 200 - result.held_out) and 12 < seen < 40


def test_a_surprise_has_every_feed_observed_again():
    rng, tensor, seen = np.random.default_rng(0), TensorStatistics(), []
    settling = Settling({"x": tensor})
    for index in range(400):
        if not settling.skips():
            tensor.add(rng.standard_normal((200, 16), np.float32) * (1 if index < 200 else 5), (-1,))
            settling.note_feed()
            seen.append(index)
    first = next(index for index in seen if index >= 200)
    assert len(seen) < 60 and first + 1 in seen and tensor.high > 15


@pytest.mark.parametrize(
    ("lacking", "message"), [("memory", r"of memory, and 1\.0 kB is free"), ("disk", r"and 1\.0 kB is free.*free some")]
)
def test_too_little_memory_or_disk_is_refused_before_any_run(lacking, message, tmp_path, small_limits, monkeypatch):
    model = llama(SIZES)
    feeds, path = texts(model, 4), saved(model, tmp_path)
    little = namedtuple("Usage", "available free")
    if lacking == "memory":
        monkeypatch.setattr("psutil.virtual_memory", lambda: little(1000, 0))
        monkeypatch.setattr("psutil.swap_memory", lambda: little(0, 0))
    else:
        monkeypatch.setattr("shutil.disk_usage", lambda _: little(0, 1000))
    with sessions_opened() as opened, pytest.raises(qtool.InputError, match=message):
        qtool.quantize(path, tmp_path / "new" / "int8.onnx", data=feeds, target="avx2")
    assert not opened.called and not (tmp_path / "new").exists()
