"""Models for WebAssembly and OpenVINO keep to those profiles, and `inspect --target` finds what does not."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from decoders import RUNTIME, Sizes, feed_for, llama
from nets import TOKENS, WIDTH, Net, floats
from written import FULL, quantize_model, quantized, sqnr

import qtool
from qtool.cli.inspect import inspect
from qtool.targets.support import is_missing
from qtool.targets.target import load_target

SIZES = Sizes(vocabulary=1200, head_size=32, hidden=256)
STANDARD = {"", "ai.onnx"}


def decoder_for(target, config):
    model = llama(SIZES)
    texts = [feed_for(model, 16, seed=seed, sizes=SIZES) for seed in range(6)]
    return model, quantize_model(model, texts, texts[:1], config=config, target=target, effort="quick")


def with_lstm():
    net = Net()
    weights = (net.random(1, 4 * 32, width, spread=0.2) for width in (WIDTH, 32))
    return net, net.LSTM(
        net.MatMul(net.input(TOKENS), net.matrix(), name="product"), *weights, hidden_size=32, name="it"
    )


def with_transposed_weights():
    net = Net()
    return net, net.Gemm(net.input((4, 64)), net.random(48, 64), transB=1, name="it")


def with_odd_channels():
    """Neighbours in onnxruntime's order cancel, and so are all near 127. In any other order, some add up."""
    net = Net()
    rows = np.tile([1, -1], (16, 14)) * np.repeat(net.rng.choice([-1, 1], (16, 14)), 2, axis=1)
    x = net.input((1, 3, 12, 12), draw=lambda rng, _: rng.uniform(0.7, 1, (1, 3, 12, 12)))
    return net, net.Conv(x, floats(rows[:, :27].reshape(16, 3, 3, 3).transpose(0, 3, 1, 2)), name="it")


def with_one_position():
    net = Net()
    return net, net.conv(net.GlobalAveragePool(net.input()), "it")


def with_hard_swish():
    net = Net()
    x = net.conv(net.input())
    return net, net.conv(net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0))


def with_rotary():
    net = Net()
    x, table = net.MatMul(net.input((1, 4, WIDTH)), net.matrix()), net.random(8, 4)
    return net, net.RotaryEmbedding(x, np.arange(4)[None], table, table, name="it", **RUNTIME)


def with_missing_operator():
    net = Net()
    return net, net.Inverse(net.conv(net.input()), name="it", **RUNTIME)


def findings(tmp_path, proto, target):
    onnx.save(proto, path := tmp_path / "inspected.onnx")
    found = qtool.inspect(path, target=target, threads=1).findings
    return [finding for finding in found if finding.code.startswith("target-")]


def test_a_decoder_for_wasm_gets_8_bits_in_place_of_4_and_says_so():
    _, out = decoder_for("wasm", 'extends = "int4"\n[search]\nspeed = false\n')
    assert not out.written_ops["MatMulNBits"] and out.summary.int8_percent > 90 and out.summary.passed
    assert any("format 'blocks4'" in note for note in out.summary.notes)
    assert not out.summary.target_is_at_hand and out.summary.estimated_speedup is not None


def test_a_decoder_for_openvino_is_standard_and_gains_from_stored_weights():
    model, out = decoder_for("openvino", "default")
    assert {node.domain for node in out.proto.graph.node} <= STANDARD and not out.written_ops["MatMulInteger"]
    assert out.summary.size < 0.35 * model.ByteSize() and out.summary.passed


def test_stored_weights_win_where_their_kernel_beats_int8(tmp_path):
    net = Net()
    y = net.MatMul(net.input((1, 512)), net.random(512, 1024), name="it")
    prices = (
        'extends = "openvino-slow"\n[kernels.product]\nint8 = { multiply_add = 0.01, weight = 0.09, written = 0 }\n'
    )
    (quick := tmp_path / "quick.toml").write_text(prices)
    (slow := tmp_path / "slow.toml").write_text(prices + "stored = { weight = 0.16 }\n")
    stored, int8 = (quantized(net, y, config="default", target=target) for target in (quick, slow))
    assert stored.float("it") and stored.initializers(np.int8) and stored.summary.estimated_speedup > 1.5
    assert int8.int8("it")


def test_openvino_takes_int8_for_a_large_product_only_on_a_cpu_where_it_is_quick():
    net = Net()
    y = net.MatMul(net.input((256, 512)), net.random(512, 512), name="it")
    quick, slow = (quantized(net, y, config="default", target=name) for name in ("openvino", "openvino-slow"))
    assert quick.int8("it") and slow.float("it")


def test_openvino_gets_static_ranges_and_an_lstm_with_plain_weights():
    out = quantized(*with_lstm(), config=FULL + '[layers]\nranges = "dynamic"\nstore = true\n', target="openvino")
    assert all(value.const_value is not None for value in out.nodes["it"].inputs[1:3]) and out.float("it")
    assert out.int8("product") and not out.written_ops["DynamicQuantizeLinear"]
    assert "plain constants" in out.decisions["it"].reason


@pytest.mark.parametrize("build", [with_odd_channels, with_one_position])
def test_convolutions_that_openvino_would_spoil_or_slow_stay_float(build):
    assert quantized(*build()).int8("it") and quantized(*build(), target="openvino").float("it")


def test_wasm_gets_the_same_product_without_a_transpose():
    plain, turned = quantized(*with_transposed_weights()), quantized(*with_transposed_weights(), target="wasm")
    assert turned.kernel("it") == "QGemm" and "transB" not in turned.nodes["it"].attributes
    np.testing.assert_array_equal(*(next(iter(out.got.values())) for out in (plain, turned)))


def test_the_share_in_int8_does_not_go_by_what_this_onnxruntime_fuses(tmp_path):
    net = Net()
    # Signed activations with two readers leave layers in float on x86.
    x = net.conv(net.input(), "first")
    y = net.Add(net.conv(x, "left"), net.conv(x, "right"))
    (target := tmp_path / "signed.toml").write_text('extends = "openvino"\n[profile]\nsigned_activations = true\n')
    out = quantized(net, y, target=target)
    assert not out.int8("first", "left", "right") and out.summary.int8_percent == 100
    assert not any("this onnxruntime" in note or "slower" in note for note in out.summary.notes)


def test_an_operator_that_the_runtime_lacks_is_warned_of():
    notes = quantized(*with_missing_operator(), target="openvino").summary.notes
    assert any("lacks com.microsoft.Inverse" in note for note in notes)


def test_the_last_glob_decides_whether_an_operator_is_missing():
    profile = load_target("openvino").profile
    asked = "Conv", "Det", "com.microsoft.MatMulNBits", "com.microsoft.QGemm", "com.microsoft.nchwc.Conv"
    assert [is_missing(op, profile) for op in asked] == [False, True, False, True, True]


@pytest.mark.parametrize(
    ("build", "config", "target", "code", "words"),
    [
        (with_lstm, "full", "openvino", "target-format", "plain float constants"),
        (with_lstm, "dynamic", "openvino", "target-format", "'dynamic'"),
        (with_hard_swish, "dynamic", "openvino", "target-format", "hard-swish"),
        (with_one_position, "full", "openvino", "target-format", "one position"),
        (with_odd_channels, "full", "openvino", "target-saturation", "odd number"),
        (with_rotary, "full", "openvino", "target-refuses", "'interleaved'"),
        (with_transposed_weights, "full", "wasm", "target-format", "transB"),
        (with_transposed_weights, FULL + '[layers]\nformat = "blocks4"\n', "wasm", "target-format", "'blocks4'"),
    ],
)
def test_inspect_finds_in_a_model_for_x86_what_one_for_the_target_lacks(tmp_path, build, config, target, code, words):
    def causes(made_for):
        proto = quantized(*build(), config=config, target=made_for).proto
        return [found.cause for found in findings(tmp_path, proto, target) if found.code == code]

    assert any(words in cause for cause in causes("avx2")) and not causes(target)


def test_inspect_goes_by_the_prices_of_a_class_or_a_file(tmp_path):
    net = Net()
    y = net.Conv(net.input((1, 64, 28, 28)), net.random(64, 1, 3, 3), group=64, name="it")
    proto = quantized(net, y).proto
    (own := tmp_path / "own.toml").write_text('extends = "arm64"\n[kernels.depthwise]\nint8 = { multiply_add = 9 }\n')
    assert not findings(tmp_path, proto, "arm64")
    for target, name in (("wasm", "wasm"), (own, "own")):
        (found,) = findings(tmp_path, proto, target)
        assert (found.code, found.nodes) == ("target-slower", ("it",)) and found.title.endswith(name)


def test_the_command_names_what_a_float_model_lacks_and_refuses_an_unknown_target(tmp_path):
    net, y = with_missing_operator()
    onnx.save(net.model(y), path := tmp_path / "float.onnx")
    assert (
        "1 Inverse would not load on openvino"
        in CliRunner().invoke(inspect, [str(path), "--target", "openvino"]).output
    )
    with pytest.raises(qtool.InputError, match="did you mean 'openvino'"):
        qtool.inspect(path, target="openvnio")


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ('plain_weights = ["LTSM"]', "did you mean 'LSTM'"),
        ("stated_attributes = { Sofmax = { axis = 1 } }", "did you mean 'Softmax'"),
        ("stated_attributes = { Softmax = 1 }", "stated_attributes"),
        ('missing_operators = "Det"', "missing_operators"),
    ],
)
def test_bad_keys_of_a_profile_are_refused(profile, words):
    with pytest.raises(qtool.InputError, match=words):
        quantized(*with_lstm(), config=f"[profile]\n{profile}\n")


def test_a_saved_config_repeats_a_model_for_openvino(tmp_path):
    out = quantized(*with_rotary(), target="openvino", save_config=(saved := tmp_path / "saved.toml"))
    assert quantized(*with_rotary(), config=str(saved)).proto.graph == out.proto.graph


def on_openvino(proto, feed):
    openvino = pytest.importorskip("openvino")
    core, options = openvino.Core(), {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(proto.SerializeToString()), "CPU", options)
    return compiled(feed)[proto.graph.output[0].name]


@pytest.mark.parametrize("build", [with_odd_channels, with_lstm, with_hard_swish, with_rotary])
def test_openvino_computes_what_the_search_judged(build):
    pytest.importorskip("openvino")
    net, y = build()
    out, (feed,) = quantized(net, y, target="openvino"), net.feeds(1, seed=5)
    assert sqnr(out.session.run(None, feed)[0], on_openvino(out.proto, feed)) > 35


@pytest.mark.parametrize("config", ["default", "int4"])
def test_a_decoder_takes_a_step_on_openvino(config):
    pytest.importorskip("openvino")
    model, out = decoder_for("openvino", config)
    feed = feed_for(model, 1, 8, sizes=SIZES)
    assert sqnr(out.session.run(None, feed)[0], on_openvino(out.proto, feed)) > 25
