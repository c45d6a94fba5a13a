"""Calibration and int8 kernels inside If, Loop and Scan bodies."""

import numpy as np
import pytest
from nets import ROWS, TOKENS, WIDTH, Net, declare
from written import FULL, override, quantized


def test_both_branches_use_outer_tensors_and_weights_which_are_stored_once():
    net = Net()
    shared = net.constant(net.kernel())
    x = net.Relu(net.Conv(net.input(), shared, pads=[1] * 4, name="stem"))
    y = net.branch(net.flag(), lambda: net.Conv(x, shared, pads=[1] * 4, name="again"), lambda: net.conv(x, "other"))
    result = quantized(net, y)
    assert result.int8("stem", "again", "other") and result.sqnr > 28
    assert len(result.initializers(np.int8)) == 2 and result.running_ops["QuantizeLinear"] == 1


def test_a_branch_that_no_feed_reaches_stays_float_and_works():
    net = Net()
    x, never = net.conv(net.input()), net.flag(draw=lambda rng, index: False)
    y = net.branch(never, lambda: net.Sigmoid(net.conv(x, "cold"), name="gate"), lambda: net.conv(x, "hot"))
    result = quantized(net, y)
    assert result.int8("hot") and result.float("cold", "gate")
    assert result.decisions["cold"].reason == "no calibration feed reaches it"
    (gated,) = result.session.run(None, result.feeds[0] | {"flag": np.array(True)})
    assert gated.min() > 0 and gated.max() < 1


def test_a_loops_range_covers_every_iteration():
    net = Net()
    y = net.repeat(4, net.input(ROWS), lambda carried: net.Gemm(carried, 1.5 * net.matrix(), name="step"))
    result = quantized(net, y)
    assert result.kernel("step") == "QGemm" and result.params_before("step")[0] > 0.07 and result.sqnr > 24


def test_a_loop_ends_by_its_condition_and_gathers_its_steps():
    net = Net()

    def step(index, _, carried):
        y = net.linear(carried, "step")
        return net.Less(index, np.int64(2)), y, net.Relu(y)

    body = net.body(step, declare("index", np.int64, ()), declare("going", bool, ()), declare("carried"))
    result = quantized(net, *net.Loop(None, np.bool_(True), net.input(ROWS), body=body, outputs=2))
    assert result.int8("step") and result.sqnr > 28


@pytest.mark.parametrize(("axis", "backwards"), [(0, 0), (1, 1)])
def test_a_scan_along_any_axis(axis, backwards):
    net = Net()

    def step(state, item):
        new = net.Tanh(net.Add(net.linear(state, "of_state"), net.linear(item, "of_item")))
        return new, net.Identity(new)

    shape = (TOKENS[1 - axis], WIDTH)
    body = net.body(step, declare("state", shape=shape), declare("item", shape=shape))
    options = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_input_directions": [backwards]}
    result = quantized(net, *net.Scan(net.input(shape, "first"), net.input(TOKENS), body=body, outputs=2, **options))
    assert result.int8("of_state", "of_item") and result.sqnr > 26


def test_bodies_nest_and_reach_two_graphs_up():
    net = Net()
    x, flag = net.conv(net.input(), "stem"), net.flag()

    def step(carried):
        return net.branch(flag, lambda: net.Add(net.conv(carried, "a"), x, name="add"), lambda: net.conv(x, "b"))

    result = quantized(net, net.repeat(2, x, step))
    assert result.int8("stem", "a", "b", "add") and result.sqnr > 26


def test_branches_may_use_the_same_names_and_hold_their_own_weights():
    net = Net()
    x = net.input()

    def branch(gain):
        body = net.body(lambda: net.Conv(x, net.constant(gain * net.kernel(), "w"), name="conv"))
        body.initializer.append(net.constants.pop())
        return body

    result = quantized(net, net.If(net.flag(), then_branch=branch(1), else_branch=branch(50)))
    assert result.running_ops["QLinearConv"] == 2 and result.sqnr > 30
    assert len({result.params_after(name) for name in result.decisions if name.startswith("conv")}) == 2


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ('[layers]\nranges = "dynamic"\n', "DynamicQuantizeMatMul"),
        ("[layers]\nsmoothing = 0.5\n", "MatMulIntegerToFloat"),
        (override(name="step", path="float", store=True), "MatMul"),
    ],
)
def test_every_form_of_a_layer_loads_in_a_body(settings, kernel):
    net = Net()
    y = net.repeat(2, net.input((32, 32)), lambda carried: net.linear(carried, "step", 32, 32))
    result = quantized(net, y, config=FULL + settings)
    assert result.kernel("step") == kernel and result.initializers(np.int8) and result.sqnr > 28


def test_a_body_may_read_a_float_slice_of_codes():
    """Unfenced, this graph makes onnxruntime's optimizer abort the process."""
    net = Net()
    part = net.Slice(net.conv(net.input(), "first"), [0], [4], [3], name="slice")
    y = net.branch(net.flag(), lambda: net.Sin(part), lambda: net.Cos(part))
    result = quantized(net, y, net.Tanh(part), exclude="slice")
    assert result.int8("first") and result.float("slice") and result.sqnr > 28
