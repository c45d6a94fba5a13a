"""Concat and Add propagate; with a scalar, Add and Mul share; and the guards on shared ranges."""

import numpy as np
import pytest
from nets import TOKENS, WIDTH, Net, floats
from written import quantized, sqnr


def test_a_concat_of_convolutions_is_quantized_and_their_input_once():
    net = Net()
    x = net.input()
    result = quantized(net, net.Concat(net.conv(x), net.conv(x), axis=0, name="cat"))
    assert result.int8("cat") and result.written_ops["QuantizeLinear"] == 4 and result.sqnr > 30


def test_a_concat_of_inputs_stays_exact_though_convolutions_read_it():
    net = Net()
    x = net.input()
    joined = net.Concat(x, x, axis=0, name="cat")
    result = quantized(net, joined, net.conv(joined, "c"), net.conv(joined, "d"))
    assert result.float("cat") and result.int8("c", "d") and result.running_ops["QuantizeLinear"] == 1
    assert sqnr(result.wanted[joined], result.got[joined]) == np.inf


@pytest.mark.parametrize(("op", "attributes"), [("Concat", {"axis": 1}), ("Add", {}), ("Mul", {}), ("Max", {})])
def test_one_float_input_leaves_the_node_and_that_input_float(op, attributes):
    net = Net()
    x = net.input()
    result = quantized(net, net.node(op, net.conv(x, "c"), net.Sin(x, name="sin"), name="it", **attributes))
    assert result.int8("c") and result.float("it")
    assert result.params_after("sin") is None and result.params_after("it") is None


def test_identity_and_reshape_ask_for_nothing_and_a_shape_is_left_alone():
    net = Net()
    x = net.input(("batch", WIDTH, 6, 6))
    shape = net.Concat(net.Shape(x, end=2), [4, 9], axis=0, name="shape")
    y = net.Reshape(net.Identity(x), shape, name="reshape")
    result = quantized(net, net.Concat(net.conv(y), net.conv(y), axis=0, name="cat"))
    assert result.params_before("reshape") is None and result.params_after("reshape") and result.int8("cat")
    assert result.decisions["shape"].reason == "integer or shape arithmetic"


def test_a_residual_add_uses_the_codes_that_a_layer_asked_for():
    net = Net()
    x = net.input()
    result = quantized(net, net.Add(net.conv(x, "c"), x, name="add"))
    assert result.int8("add") and result.params_before("add", 1) == result.params_before("c")
    assert result.params_after("add") not in (result.params_before("add", 0), result.params_before("add", 1))


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Add", lambda net, a: (a, 3.0)),
        ("Add", lambda net, a: (-3.0, a)),
        ("Add", lambda net, a: (a, floats([3]))),
        ("Add", lambda net, a: (a, net.Cast(np.int64(3), to=1))),
        ("Add", lambda net, a: (a, net.Constant(value_float=3.0))),
        ("Sub", lambda net, a: (a, 3.0)),
        ("Mul", lambda net, a: (a, 2.0)),
        ("Mul", lambda net, a: (-0.5, a)),
        ("Div", lambda net, a: (a, 2.0)),
    ],
)
def test_a_scalar_shares_its_inputs_observer_over_a_range_that_covers_both(op, operands):
    net = Net()
    a = net.conv(net.input(), "c")
    result = quantized(net, a, net.node(op, *operands(net, a), name="it"))
    assert result.int8("it") and result.decisions["it"].rule == "share"
    assert result.params_after("c") == result.params_after("it") and result.sqnr > 28


def test_a_constant_per_channel_is_no_scalar():
    net = Net()
    result = quantized(net, net.Mul(net.Relu(net.conv(net.input())), 2 + net.random(WIDTH, 1, 1), name="it"))
    assert result.kernel("it") == "QLinearMul" and result.params_before("it") != result.params_after("it")
    assert result.sqnr > 28


def test_a_large_factor_gets_a_range_of_its_own():
    net = Net()
    result = quantized(net, net.Mul(net.conv(net.input()), 640.0, name="it"))
    assert result.int8("it") and result.params_after("it")[0] > 500 * result.params_before("it")[0] and result.sqnr > 30


def test_a_large_offset_stays_float():
    net = Net()
    result = quantized(net, net.Sub(net.Add(net.conv(net.input()), 1000.0, name="it"), 1000.0))
    assert result.float("it") and result.sqnr > 30


def test_a_chain_of_small_factors_does_not_starve_its_first_tensor():
    net = Net()
    first = y = net.conv(net.input())
    for _ in range(5):
        y = net.Mul(y, 3.0)
    assert quantized(net, first, y).sqnr > 22


def test_boxes_do_not_share_a_range_with_scores():
    net = Net()
    x = net.input()
    boxes, scores = net.Mul(net.Sigmoid(net.conv(x, "b", fan_out=4)), 640.0), net.Sigmoid(net.conv(x, "s"))
    y = net.Reshape(net.Concat(boxes, scores, axis=1, name="cat"), [2, 4 + WIDTH, -1])
    result = quantized(net, y, net.ReduceMax(net.Slice(y, [4], [99], [1]), [1]))
    assert result.int8("b", "s") and result.float("cat") and result.sqnr > 30
    assert sqnr(*([array[:, 4:] for array in side[y]] for side in (result.wanted, result.got))) > 30


def test_a_small_constant_is_not_joined_to_a_large_activation_on_its_scale():
    net = Net()
    token = net.random(2, 1, 6, 6, spread=0.01)
    result = quantized(net, y := net.Concat(token, net.conv(net.input()), axis=1, name="cat"))
    assert result.float("cat") and np.array_equal(result.got[y][0][:, :1], token)


@pytest.mark.parametrize("mask", [-1e4, -1e9, float(np.finfo(np.float32).min), -np.inf])
@pytest.mark.parametrize("how", ["constant", "computed", "where"])
def test_a_mask_value_enters_no_range(mask, how):
    net = Net()
    x = net.input()
    scores, hidden = net.conv(x, "scores"), np.arange(6) > 3
    masked = {
        "constant": lambda: net.Add(scores, floats(np.where(hidden, mask, 0)), name="it"),
        "computed": lambda: net.Add(scores, net.Where(net.And(net.Less(x, 1.0), hidden), mask, 0.0), name="it"),
        "where": lambda: net.Where(hidden, mask, scores, name="it"),
    }[how]()
    result = quantized(net, net.conv(net.Softmax(masked), "last"))
    assert result.float("it") and result.int8("scores", "last") and result.sqnr > 26
    assert all(n.inputs[1].const_value.numpy() < 0.1 for n in result.nodes.values() if n.op_type == "QuantizeLinear")


def test_a_layer_that_reads_a_mask_stays_float():
    net = Net()
    x = net.input(TOKENS)
    result = quantized(net, net.MatMul(net.Where(net.Greater(x, 2.0), -1e9, x), net.matrix(), name="it"))
    assert result.float("it") and "mask" in result.decisions["it"].reason
