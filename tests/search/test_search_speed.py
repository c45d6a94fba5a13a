"""What the default preset leaves in float because int8 would not be faster."""

from unittest import mock

import numpy as np
import pytest
from nets import Net
from written import override, quantized

WIDE = (1, 64, 16, 16)


def wide_conv(net, x, name=None):
    return net.conv(x, name, 64, 64)


def depthwise(net, x, name, channels=24):
    return net.Conv(x, net.random(channels, 1, 3, 3, spread=0.3), group=channels, pads=[1] * 4, name=name)


def test_wide_convolutions_run_in_int8():
    net = Net()
    out = quantized(net, wide_conv(net, net.Relu(wide_conv(net, net.input(WIDE)))), config="default")
    assert out.running_ops["QLinearConv"] == 2
    assert out.summary.int8_percent == 100
    assert out.sqnr > 30


def test_a_depthwise_convolution_between_float_activations_stays_float():
    net = Net()
    y = net.Tanh(depthwise(net, net.Tanh(net.input((1, 24, 32, 32))), "filter"))
    out = quantized(net, y, config="default")
    assert "QLinearConv" not in out.running_ops and "QuantizeLinear" not in out.running_ops
    assert "would not be faster" in out.decisions["filter"].reason
    assert any("no layer runs on an int8 kernel" in note for note in out.summary.notes)
    assert out.summary.passed


def test_the_same_convolution_joins_a_region_that_is_in_int8_anyway():
    net = Net()
    x = net.Relu(wide_conv(net, net.input(WIDE)))
    out = quantized(net, wide_conv(net, depthwise(net, x, "filter", 64)), config="default")
    assert out.running_ops["QLinearConv"] == 3
    assert out.running_ops["QuantizeLinear"] == 1


def test_a_tiny_product_is_not_worth_its_conversion():
    net = Net()
    out = quantized(net, net.linear(net.input((1, 16)), "head"), config="default")
    assert not out.decisions["head"].int8
    assert out.sqnr > 100


def test_a_layer_that_the_user_sends_to_int8_goes_there_however_slow():
    net = Net()
    y = depthwise(net, net.input((1, 24, 32, 32)), "filter")
    out = quantized(net, y, config=override(name="filter", path="observe"))
    assert out.running_ops["QLinearConv"] == 1


@pytest.mark.parametrize("challenger_wins", [False, True])
def test_the_clock_decides_between_the_candidates(challenger_wins):
    net = Net()
    x = depthwise(net, net.Tanh(wide_conv(net, net.input(WIDE), "wide")), "filter", 64)
    with mock.patch("qtool.search.speed.alternate", return_value=np.array([[2.0 if challenger_wins else 0.5, 1.0]])):
        out = quantized(net, x, config="default", tune=True)
    # The cost model's choice is the first candidate, and the float model the last.
    assert out.sqnr > 20 and out.decisions["wide"].int8 != challenger_wins
    assert "when timed" in out.decisions["wide" if challenger_wins else "filter"].reason
