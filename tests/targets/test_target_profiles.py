"""A profile says what a runtime takes, and the written model keeps to it."""

import numpy as np
import pytest
from encoders import Encoder
from nets import ROWS, TOKENS, WIDTH, Net, floats
from written import FULL, quantize_model, quantized

import qtool
from qtool.targets.target import load_target


@pytest.fixture
def target(tmp_path):
    def write(profile):
        (path := tmp_path / "own.toml").write_text(f'extends = "vnni-intel"\n[profile]\n{profile}\n')
        return path

    return write


def zero_point_types(written):
    return {node.inputs[2].dtype.numpy().type for node in written.nodes.values() if node.op_type == "QuantizeLinear"}


def test_signed_activations_run_on_int8_kernels_and_give_the_same_values(target):
    net = Net()
    x = net.conv(net.Relu(net.conv(net.input(), "first")), "second")
    y = net.linear(net.Reshape(x, [-1, WIDTH]), "product")
    signed, unsigned = quantized(net, y, target=target("signed_activations = true")), quantized(net, y)
    assert zero_point_types(signed) == {np.int8} and zero_point_types(unsigned) == {np.uint8}
    assert [signed.kernel(name) for name in ("first", "second", "product")] == ["QLinearConv", "QLinearConv", "QGemm"]
    assert signed.params_before("second") == (unsigned.params_before("second")[0], -128)
    np.testing.assert_allclose(signed.got[y], unsigned.got[y], atol=1e-5)


ON_CODES = {
    "Pad": lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]),
    "Clip": lambda net, x: net.Clip(net.Identity(x), -0.5, 1.0),
    "Add": lambda net, x: net.Add(x, net.random(WIDTH, 6, 6)),
    "Where": lambda net, x: net.Where(net.random(6, 6) > 0, x, 0.5),
    "Max": lambda net, x: net.Max(x, net.random(6, 6)),
    "SpaceToDepth": lambda net, x: net.SpaceToDepth(x, blocksize=2),
    "DepthToSpace": lambda net, x: net.DepthToSpace(x, blocksize=2),
}


@pytest.mark.parametrize("op", ON_CODES)
def test_fills_bounds_and_constants_take_the_signed_type(target, op):
    net = Net()
    y = ON_CODES[op](net, net.conv(net.input()))
    signed = quantized(net, y, target=target("signed_activations = true"))
    assert zero_point_types(signed) == {np.int8} and not signed.initializers(np.uint8, least_size=1)
    assert signed.sqnr > quantized(net, y).sqnr - 3


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
def test_full_range_weights_are_twice_as_fine(target, rounding):
    net, config = Net(), FULL + f'[layers]\nmethod = "minmax"\nrounding = "{rounding}"\n'
    # Whole numbers have no rounding error, and those up to 128 saturate on no CPU, whatever the weights.
    x = net.input(ROWS, draw=lambda rng, _: rng.integers(0, 129, ROWS))
    y = net.MatMul(x, floats(net.rng.uniform(0.6, 1, (WIDTH, 64))), name="it")
    calibration = [{x: floats(net.rng.integers(0, 256, ROWS))} for _ in range(200)]
    full, paired = (
        quantize_model(net.model(y), calibration, net.feeds(4), config=config, target=target(profile))
        for profile in ("full_range_weights = true", "")
    )
    (codes,), (paired_codes,) = full.initializers(np.int8), paired.initializers(np.int8)
    assert codes.max() == 127 and codes.min() > 64 and paired_codes.max() < 80
    assert full.int8("it") and full.sqnr > paired.sqnr + 4


def test_an_operator_that_the_runtime_lacks_stays_float(target):
    net = Net()
    y = net.conv(net.Sigmoid(net.conv(net.input(), "before"), name="it"), "after")
    out = quantized(net, y, target=target('float_operators = ["Sigmoid"]'))
    assert quantized(net, y).int8("it") and out.float("it") and out.int8("before", "after")
    assert "runtime has no 8-bit Sigmoid" in out.decisions["it"].reason


def test_a_layer_takes_another_format_or_stays_float(target):
    net = Net()
    weights = (net.random(1, 4 * 32, width, spread=0.2) for width in (WIDTH, 32))
    y = net.LSTM(net.MatMul(net.input(TOKENS), net.matrix(), name="product"), *weights, hidden_size=32, name="lstm")
    out = quantized(net, y, config="dynamic", target=target('skip_formats = ["dynamic", "lstm"]'))
    assert (out.kernel("product"), out.kernel("lstm")) == ("MatMulIntegerToFloat", "LSTM")
    assert not out.written_ops["DynamicQuantizeLinear"] and "format 'lstm'" in out.decisions["lstm"].reason


@pytest.mark.parametrize(
    ("config", "profile", "skips_padding"),
    [
        ("full", "", True),
        ("full", 'skip_rewrites = ["padding"]', False),
        (FULL + "[prepare]\nskip = []\n", 'skip_rewrites = ["padding"]', False),
        ("portable", "", False),
        ('extends = "portable"\n[prepare]\nskip = []\n', "", True),
    ],
)
def test_a_skip_replaces_the_rewrites_of_a_preset_and_not_those_of_the_target(target, config, profile, skips_padding):
    net = Encoder()
    model = net.model(net.classify(net.hidden()))
    out = quantize_model(model, net.feeds(12), net.feeds(4, 1), config=config, target=target(profile))
    assert out.running_ops["NonZero"] == skips_padding


def test_both_profiles_hold_and_a_saved_config_keeps_them(target, tmp_path):
    net, saved = Net(), tmp_path / "saved.toml"
    y = net.Sigmoid(net.conv(net.input()), name="it")
    config = FULL + "[profile]\nsigned_activations = true\n"
    out = quantized(net, y, config=config, target=target('float_operators = ["Sigmoid"]'), save_config=saved)
    assert out.float("it") and zero_point_types(out) == {np.int8}
    assert quantized(net, y, config=str(saved)).proto.graph == out.proto.graph


def test_a_price_file_without_a_profile_is_written_without_one():
    assert "profile" not in load_target("avx2").to_toml()


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ('skip_rewrites = ["paddng"]', "did you mean 'padding'"),
        ('skip_formats = ["per_row"]', "did you mean 'per-row'"),
        ('float_operators = ["Sigmod"]', "did you mean 'Sigmoid'"),
        ("signed_activations = 1", "signed_activations"),
        ("signed = true", "signed"),
    ],
)
def test_a_bad_profile_is_refused_in_a_price_file_and_in_a_config(target, profile, words):
    net = Net()
    y = net.conv(net.input())
    for options in ({"target": target(profile)}, {"config": f"[profile]\n{profile}\n"}):
        with pytest.raises(qtool.InputError, match=rf"\.toml: .*{words}"):
            quantized(net, y, **options)
