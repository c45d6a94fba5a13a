"""A model with int8 weights that saturate without VNNI gets the same verdict, as a reference, on every CPU."""

import numpy as np
import onnx
import pytest
from nets import TOKENS, WIDTH, Net, open_session
from written import open_exact, quantize_model, sqnr, untimed

import qtool
from qtool.runtime.saturation import can_saturate

STEP, WEIGHT_STEP = 0.025, 0.003


def pair(net, x, step=STEP, zero=np.uint8(128)):  # noqa: B008
    return net.DequantizeLinear(net.QuantizeLinear(x, step, zero), step, zero)


def full_codes(net, shape=(WIDTH, WIDTH)):
    return net.rng.integers(-127, 128, shape).astype(np.int8)


def trained(net):
    """Two products, as quantization-aware training exports them."""
    x = net.input(TOKENS)
    for _ in range(2):
        weight = pair(net, full_codes(net) * np.float32(WEIGHT_STEP), WEIGHT_STEP, np.int8(0))
        x = net.MatMul(pair(net, x), weight)
    return x


def stored(net, zero=np.int8(0)):  # noqa: B008
    """Two products, as another quantizer writes them."""
    x = net.input(TOKENS)
    for _ in range(2):
        x = net.MatMul(pair(net, x), net.DequantizeLinear(full_codes(net), WEIGHT_STEP, zero))
    return x


def stored_with_one_zero_point(net):
    return stored(net, net.constant(np.int8(0)))


def stored_without_zero_points(net):
    return stored(net, None)


def quantized_at_load(net):
    """onnxruntime itself gives int8 weights to a float convolution between two pairs."""
    weight = full_codes(net, (WIDTH, WIDTH, 1, 1)) * np.float32(WEIGHT_STEP)
    return pair(net, net.Conv(pair(net, net.input()), weight))


def saturates_here(model, feeds):
    exact, default = ([s.run(None, feed)[0] for feed in feeds] for s in (open_exact(model), open_session(model)))
    return sqnr(exact, default) < 30


def test_qtool_knows_whether_this_cpu_saturates():
    net = Net()
    assert can_saturate() == saturates_here(net.model(stored(net)), net.feeds(4))


@pytest.mark.parametrize("build", [trained, quantized_at_load])
def test_quantize_reports_the_error_against_the_exact_model(build, caplog):
    net = Net()
    model = net.model(build(net))
    result = quantize_model(model, net.feeds(12), net.feeds(4, seed=1), min_sqnr=30)
    assert result.summary.passed and result.summary.outputs[0].sqnr_db > 30 and result.sqnr > 30
    assert result.summary.int8_percent == 100 and "saturate" not in caplog.text


@pytest.mark.parametrize("build", [stored, stored_with_one_zero_point, stored_without_zero_points])
def test_layers_that_are_left_as_they_are_send_no_other_to_float(build, caplog):
    net = Net()
    model, feeds = net.model(net.linear(net.Tanh(build(net)), "last")), net.feeds(12)
    result = quantize_model(model, feeds, feeds, min_sqnr=30)
    assert result.summary.passed and result.int8("last")
    assert ("inexact on this CPU" in caplog.text) == saturates_here(model, feeds)


def inspected_beside(model, reference, feeds, folder):
    onnx.save(model, folder / "model.onnx")
    onnx.save(reference, folder / "reference.onnx")
    with untimed():
        report = qtool.inspect(folder / "model.onnx", reference=folder / "reference.onnx", data=feeds, threads=1)
    return report.comparison


@pytest.mark.parametrize("build", [trained, stored, stored_with_one_zero_point, stored_without_zero_points])
def test_inspect_blames_a_model_for_its_own_saturation_only(build, tmp_path):
    net = Net()
    model, feeds = net.model(build(net)), net.feeds(4)
    (output,) = inspected_beside(model, model, feeds, tmp_path).outputs
    assert (output.sqnr_db is not None and output.sqnr_db < 30) == saturates_here(model, feeds)


def test_inspect_beside_a_reference_with_integer_operators(tmp_path):
    net, plain = Net(), Net()
    codes = full_codes(net)
    x = net.QuantizeLinear(net.input(TOKENS), STEP, np.uint8(128))
    product = net.MatMulInteger(x, codes, np.uint8(128), np.int8(0))
    reference = net.model(net.Mul(net.Cast(product, to=1), STEP * WEIGHT_STEP, name="y"))
    model = plain.model(plain.MatMul(plain.input(TOKENS), codes * np.float32(WEIGHT_STEP), name="y"))
    found = inspected_beside(model, reference, net.feeds(4), tmp_path)
    assert found.outputs[0].sqnr_db > 30 and all(layer.sqnr_db > 30 for layer in found.layers)
