"""Declared shapes are hints, and so is onnx's inference where onnxruntime computes another size."""

import numpy as np
import pytest
from nets import WIDTH, Net, declare, floats, open_session
from preparing import ops_of, rewritten
from written import quantize_model


def signal(net, lengths=(8, 8, 20, 5)):
    return net.input((1, WIDTH, "time"), draw=lambda rng, i: rng.standard_normal((1, WIDTH, lengths[i % len(lengths)])))


def conv(net, x):
    return net.Conv(x, net.random(WIDTH, WIDTH, 3, spread=0.15), pads=[1, 1])


def sizes(value):
    return [axis.dim_param or axis.dim_value or None for axis in value.type.tensor_type.shape.dim]


def test_a_stale_output_shape_is_neither_used_nor_written_even_if_the_data_agrees_with_it():
    net = Net()
    features = net.Relu(conv(net, signal(net)))
    model = net.model(features, conv(net, features))
    model.graph.output[0].CopyFrom(declare(features, shape=(1, WIDTH, 8)))
    result = quantize_model(model, [feed for feed in net.feeds(16) if feed["x"].shape[2] == 8], net.feeds(4, seed=1))
    assert result.running_ops["QLinearConv"] == 2 and result.sqnr > 28
    assert sizes(result.proto.graph.output[0]) == [1, WIDTH, None]


def test_an_output_whose_last_axis_varies_is_judged_and_stays_int8_without_the_speed_model():
    net = Net()
    model = net.model(conv(net, signal(net, (8, 9, 20, 11, 14))))
    config = 'extends = "default"\n[search]\nspeed = false\n'
    assert quantize_model(model, net.feeds(20), net.feeds(2, seed=1), config=config).running_ops["QLinearConv"] == 1


def test_a_name_that_ties_two_sizes_wrongly_goes_only_where_nodes_read_the_output(tmp_path):
    net = Net()
    half = net.MaxPool(signal(net), kernel_shape=[2], strides=[2])
    model = net.model(half, last := net.Relu(half))
    for index, name in enumerate((half, last)):
        model.graph.output[index].CopyFrom(declare(name, shape=(1, WIDTH, "time")))
    outputs = rewritten(tmp_path, model, net.feeds(4)).graph.output
    assert list(map(sizes, outputs)) == [[1, WIDTH, None], [1, WIDTH, "time"]]


def test_a_true_shape_that_inference_cannot_confirm_is_kept(tmp_path):
    net = Net()
    x = signal(net)
    y = net.Reshape(x, net.Cast(net.Cast(net.Shape(x), to=1), to=7))
    model = net.model(y, net.Relu(y))
    model.graph.output[0].CopyFrom(declare(y, shape=(1, WIDTH, "time")))
    assert rewritten(tmp_path, model, net.feeds(4)).graph.output == model.graph.output


def test_stale_shapes_of_branches(tmp_path):
    net = Net()
    x = signal(net)
    model = net.model(conv(net, net.branch(net.flag(), lambda: net.Relu(x), lambda: net.Neg(x))))
    feed = net.feeds(3)[2]
    wanted = open_session(model).run(None, feed)
    for branch in model.graph.node[0].attribute:
        branch.g.output[0].CopyFrom(declare(branch.g.output[0].name, shape=(1, WIDTH, 8)))
    proto = rewritten(tmp_path, model, net.feeds(2))
    assert np.array_equal(wanted, open_session(proto).run(None, feed))
    assert ops_of(proto) == ["If", "Conv"] and sizes(proto.graph.node[0].attribute[0].g.output[0]) == [None] * 3


@pytest.mark.parametrize("grows", [False, True])
def test_a_loop_keeps_the_declared_size_of_its_state_only_if_that_holds(tmp_path, grows):
    net = Net()
    y = net.repeat(2, net.input((1, WIDTH, 4)), lambda x: conv(net, net.Concat(x, x, axis=2) if grows else x))
    model = net.model(y)
    carried = model.graph.node[0].attribute[0].g.input[2]
    carried.CopyFrom(declare(carried.name, shape=(1, WIDTH, 4)))
    body = rewritten(tmp_path, model, net.feeds(2)).graph.node[0].attribute[0].g
    assert sizes(body.input[2]) == [1, WIDTH, None if grows else 4]
    assert any(node.op_type == "Conv" for node in body.node) == grows


UNLIKE_ONNX = {
    "max pool": lambda n, x: n.MaxPool(x, kernel_shape=[2], strides=[3], pads=[1, 1], ceil_mode=1),
    "average pool": lambda n, x: n.AveragePool(x, kernel_shape=[1], strides=[2], ceil_mode=1, count_include_pad=1),
    "dilated pool": lambda n, x: n.MaxPool(
        n.Slice(x, [2], [9], [2]), kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"
    ),
    "resize": lambda n, x: n.Resize(x, None, floats([1, 1, 0.7])),
}


@pytest.mark.parametrize("name", UNLIKE_ONNX)
def test_a_size_that_onnx_infers_wrongly_is_not_folded(tmp_path, name):
    net = Net(opset=17)
    shape = ("batch", WIDTH, 11 if name == "max pool" else 10)
    y = UNLIKE_ONNX[name](net, net.input(shape))
    model = net.model(conv(net, y), net.Cast(net.Gather(net.Shape(y), [2]), to=1))
    model.graph.output[0].CopyFrom(declare(model.graph.output[0].name, shape=[None] * 3))
    assert "Shape" in ops_of(rewritten(tmp_path, model, net.feeds(2)))


def test_a_loop_that_runs_no_step_keeps_the_shape_of_its_empty_result(tmp_path):
    net = Net()
    x, steps = net.input(("rows", WIDTH)), net.input((), "steps", dtype=np.int64, draw=lambda _, index: 2 - index)
    inputs = declare("step", np.int64, ()), declare("going", bool, ())
    body = net.body(
        lambda step, going: (net.Identity(going), net.Reshape(net.Gather(x, step), net.Abs([WIDTH]))), *inputs
    )
    body.output[1].CopyFrom(declare(body.output[1].name, shape=(WIDTH,)))
    model = net.model(net.Loop(steps, np.bool_(True), body=body))
    assert sizes(rewritten(tmp_path, model, net.feeds(3)).graph.node[-1].attribute[0].g.output[1]) == [WIDTH]
