"""A fill works on the codes, with its input's scale and zero point."""

import numpy as np
import pytest
from nets import IMAGE, WIDTH, Net, floats
from onnx import numpy_helper
from written import quantized

from qtool.numerics.ranges import QuantParams

BORDER = [0, 0, 1, 1] * 2
FIRST_ROW = np.broadcast_to(np.arange(6)[:, None] == 0, (6, 6))


def like(net, a, value):
    return net.ConstantOfShape(net.Shape(a), value=numpy_helper.from_array(floats([value])))


def plane(value, *shape):
    return np.full(shape, value, np.float32)


# Each writes the value at [0, 0, 0, 0].
FILLS = {
    "Pad": lambda n, a, v: n.Pad(a, BORDER, v, name="it"),
    "Pad with axes": lambda n, a, v: n.Pad(a, [1, 1], v, [2], name="it"),
    "Where": lambda n, a, v: n.Where(FIRST_ROW, v, a, name="it"),
    "Where, mirrored": lambda n, a, v: n.Where(~FIRST_ROW, a, v, name="it"),
    "Where of a ConstantOfShape": lambda n, a, v: n.Where(FIRST_ROW, like(n, a, v), a, name="it"),
    "Where of an Expand": lambda n, a, v: n.Where(FIRST_ROW, n.Expand(v, n.Shape(a)), a, name="it"),
    "ScatterElements": lambda n, a, v: n.ScatterElements(
        a, np.zeros((2, WIDTH, 1, 6), np.int64), plane(v, 2, WIDTH, 1, 6), axis=2, name="it"
    ),
    "ScatterND": lambda n, a, v: n.ScatterND(a, [[0, 0]], plane(v, 1, 6, 6), name="it"),
    "Concat": lambda n, a, v: n.Concat(like(n, a, v), a, axis=2, name="it"),
}


@pytest.mark.parametrize("value", [0.5, 12.0, -12.0])
@pytest.mark.parametrize("fill", FILLS)
def test_a_fill_keeps_the_range_which_widens_to_hold_it(fill, value):
    net = Net()
    y = FILLS[fill](net, net.conv(net.input(("batch", *IMAGE[1:])), "first"), value)
    result = quantized(net, y, net.conv(y, "last"))
    scale, zero_point = result.params_after("first")
    assert result.params_before("last") == (scale, zero_point) and result.decisions["it"].rule == "fill"
    assert result.int8("first", "it", "last") and result.running_ops["QuantizeLinear"] == 1
    assert result.got[y][0][0, 0, 0, 0] == pytest.approx(value, abs=0.51 * scale) and result.sqnr > 28


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_conv_pad_conv_never_returns_to_float(mode):
    net = Net()
    result = quantized(net, net.conv(net.Pad(net.conv(net.input(), "first"), BORDER, mode=mode, name="it")))
    assert result.params_after("first")[1] > 100  # so padding with code 0 would be far off
    assert result.running_ops["QuantizeLinear"] == result.running_ops["DequantizeLinear"] == 1
    assert result.int8("it") and result.sqnr > 30


def test_a_value_outside_a_range_saturates_and_never_wraps():
    codes = QuantParams(0.1, 100).encode(np.array([-np.inf, -3e38, -10.1, 0.0, 0.5, 15.6, 3e38, np.inf]))
    assert codes.tolist() == [0, 0, 0, 100, 105, 255, 255, 255]


@pytest.mark.parametrize("value", [300.0, -1e9, np.inf])
def test_a_fill_that_would_crowd_out_the_values_stays_float(value):
    net = Net()
    result = quantized(net, y := net.Pad(net.conv(net.input(), "first"), BORDER, value, name="it"))
    assert result.float("it") and result.params_after("first")[0] < 0.05
    assert result.got[y][0][0, 0, 0, 0] == np.float32(value)


@pytest.mark.parametrize(
    ("mask", "reader"),
    [
        (-np.inf, lambda net, y: net.MaxPool(y, kernel_shape=[2, 2])),
        (-1e9, lambda net, y: net.Relu(y)),
        (-3e38, lambda net, y: net.ReduceMax(y, [2])),
        (np.inf, lambda net, y: net.ReduceMin(y, [2])),
    ],
)
def test_a_mask_saturates_where_its_reader_discards_it(mask, reader):
    net = Net()
    result = quantized(net, reader(net, net.Where(FIRST_ROW, mask, net.conv(net.input(), "first"), name="it")))
    assert result.int8("it") and "saturates" in result.decisions["it"].reason
    assert result.params_after("first")[0] < 0.05 and result.sqnr > 28


def test_a_mask_that_fills_a_whole_window_comes_through():
    net = Net()
    result = quantized(net, y := net.ReduceMax(net.Where(FIRST_ROW, -1e9, net.conv(net.input()), name="it"), [3]))
    assert result.float("it") and result.got[y][0][0, 0, 0, 0] == np.float32(-1e9)


def test_a_fill_of_a_masks_size_among_large_values_is_no_fault():
    net = Net()
    y = net.Pad(net.conv(net.input(spread=2000), "first"), BORDER, 6000.0)
    result = quantized(net, net.Sigmoid(net.Mul(y, 1e-3)))
    assert result.int8("first") and not result.broken_promises() and result.sqnr > 30


def test_a_fill_that_is_fed_stays_float():
    net = Net()
    result = quantized(net, net.Pad(net.conv(net.input()), BORDER, net.input((), "value", spread=9), name="it"))
    assert result.float("it") and result.sqnr > 30
