"""A quantization-aware export runs on int8 kernels, on the scales and codes that training chose."""

import numpy as np
import onnx
import pytest
from nets import TOKENS, WIDTH, Net
from written import FULL, quantized

import qtool
from qtool.numerics.weights import common_steps

STEP = float(np.float32(3 / 127))


def rounded(net, x, step=STEP, zero=np.int8(0), between=lambda codes: codes, **axis):  # noqa: B008
    params = net.constant(step), net.constant(zero)
    return net.DequantizeLinear(between(net.QuantizeLinear(x, *params, **axis)), *params, **axis)


def trained(net, weight, peak=127):
    """The weight behind its Q and DQ, and its codes."""
    steps = np.abs(weight).reshape(len(weight), -1).max(1) / np.float32(peak)
    codes = np.rint(weight.T / steps).T.clip(-128, 127)
    return rounded(net, weight, steps, np.zeros(len(weight), np.int8), axis=0), codes


def block(net, x, name, peak=127, **pair):
    weight, codes = trained(net, net.kernel(), peak)
    y = net.Conv(rounded(net, x, **pair), weight, pads=[1] * 4, name=name)
    return net.BatchNormalization(y, *(1 + net.random(WIDTH, spread=0.3) ** 2 for _ in range(4))), codes


def codes_of(result, name):
    codes, _, zero = (value.const_value.numpy() for value in result.nodes[name].inputs[1].producer().inputs)
    return codes.dtype, (codes.T.astype(int) - zero).T


@pytest.mark.parametrize("config", ["full", 'extends = "default"\n[search]\nspeed = false\n'])
def test_signed_pairs_before_each_convolution(config):
    net = Net()
    x, first = block(net, net.input(), "first", peak=127.5)
    y, second = block(net, skip := net.Relu(x), "second")
    y, third = block(net, net.Relu(net.Add(y, rounded(net, skip))), "third", step=2 * STEP)
    result = quantized(net, y, config=config)
    assert result.int8("first", "second", "third") and result.sqnr > 30
    assert [result.params_before(name) for name in ("first", "second", "third")] == [
        (STEP, 128),
        (STEP, 0),
        (2 * STEP, 0),
    ]
    # Only the first layer meets codes above 127, with which its signed weights could saturate.
    for name, dtype, codes in (("first", np.uint8, first), ("second", np.int8, second), ("third", np.int8, third)):
        assert codes_of(result, name)[0] == dtype and np.array_equal(codes_of(result, name)[1], codes)
    assert not result.initializers(np.float32, least_size=WIDTH + 1)


def test_fewer_codes_as_pytorch_writes_them():
    net = Net()

    def between(codes):
        return net.Cast(net.Clip(codes, None, np.uint8(127)), to=2)

    y, codes = block(net, net.input(spread=2), "it", step=2 * STEP, zero=np.uint8(60), between=between)
    result = quantized(net, y)
    assert result.int8("it") and result.params_before("it") == (2 * STEP, 60) and result.sqnr > 36
    assert codes_of(result, "it")[0] == np.int8 and np.array_equal(codes_of(result, "it")[1], codes)


def test_a_linear_layer_whose_weight_is_transposed_after_its_pair():
    net = Net()
    weight, codes = trained(net, net.matrix(WIDTH, 24).T, peak=60)
    y = net.Add(
        net.MatMul(rounded(net, net.input(TOKENS)), net.Transpose(weight, perm=[1, 0]), name="it"), net.random(24)
    )
    result = quantized(net, y)
    assert result.int8("it") and result.params_before("it") == (STEP, 128) and result.sqnr > 60
    assert any(np.array_equal(array, codes.T) for array in result.initializers(np.int8))


def test_inspect_finds_no_saturation_behind_a_clip(tmp_path):
    net = Net()
    x = block(net, net.Relu(net.input()), "first")[0]
    onnx.save(quantized(net, block(net, net.Relu(x), "second")[0]).proto, tmp_path / "int8.onnx")
    assert not [
        found for found in qtool.inspect(tmp_path / "int8.onnx", threads=1).findings if found.severity == "error"
    ]


def test_layers_in_float_read_their_inputs_rounded():
    net = Net()
    y = block(net, net.Relu(block(net, net.input(), "first")[0]), "second")[0]
    result = quantized(net, y, exclude=["first", "second"])
    assert result.float("first", "second") and result.sqnr > 60


def test_only_a_stated_goal_applies(caplog):
    net = Net()
    y = block(net, net.input(), "it")[0]
    assert quantized(net, y, config="default").summary.goals == () and "no default goal" in caplog.text
    assert quantized(net, y, config="default", min_sqnr=60).float("it")


@pytest.mark.parametrize("floor", [None, 10])
def test_a_layer_that_training_left_in_float_is_rounded_only_under_a_goal(floor):
    net = Net()
    x = net.Relu(block(net, net.Relu(block(net, net.input(), "first")[0]), "second")[0])
    result = quantized(
        net, net.conv(x, "head"), config='extends = "default"\n[search]\nspeed = false\n', min_sqnr=floor
    )
    assert result.int8("first", "second") and ("training left it" in result.decisions["head"].reason) == (floor is None)


def test_a_trained_range_does_not_clip_a_tensor_that_only_shares_it():
    net = Net()
    x = net.Relu(block(net, net.input(), "first")[0])
    result = quantized(net, net.Sub(x, 2.0), block(net, x, "second")[0])
    assert result.int8("first", "second") and result.sqnr > 28


@pytest.mark.parametrize("readers", [1, 2])
def test_a_product_that_is_an_output_or_that_two_pairs_read(readers):
    net = Net()

    def linear(x, name=None):
        return net.MatMul(rounded(net, x), net.Transpose(trained(net, net.matrix())[0], perm=[1, 0]), name=name)

    y = linear(net.input(TOKENS), "it")
    result = quantized(net, linear(y), linear(y) if readers == 2 else y)
    assert result.int8("it") and result.broken_promises() == {} and result.sqnr > 40
    assert min(output.sqnr_db for output in result.summary.outputs) > 40


def test_the_rewrite_can_be_skipped():
    net = Net()
    result = quantized(net, block(net, net.input(), "it")[0], config=FULL + '[prepare]\nskip = ["trained-scales"]\n')
    assert "quantized already" in result.decisions["it"].reason and result.sqnr > 100


def test_the_scale_of_a_row_is_found_from_its_values():
    rng = np.random.default_rng(0)
    codes, steps = rng.integers(-40, 41, (6, 99)), rng.uniform(1e-4, 9, 6).astype(np.float32)
    codes[1, :40], codes[2, 50], codes[3, 50], codes[4] = 0, -128, 128, 0
    rows = (codes * steps[:, None]).astype(np.float32)
    rows[5] = rng.standard_normal(99)
    assert common_steps(rows) == pytest.approx(steps * [1, 1, 1, 0, 0, 0], rel=1e-6)
