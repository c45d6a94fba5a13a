"""The exact rewrites for convolutions that stay float."""

import numpy as np
import onnx_ir as ir
import pytest
from nets import Net, open_session
from written import override, quantized, sqnr

from qtool.passes.after_quantization import polish


def squeeze_and_excite(net, channels=24):
    """Ends with a residual Add, pooling and a product."""
    stem = net.Relu(net.conv(net.input(("batch", 16, "height", "width")), None, 16, channels))
    x = net.Conv(stem, net.random(channels, 1, 3, 3), net.random(channels), group=channels, pads=[1] * 4)
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), net.kernel(channels, channels, 1)))
    x = net.Add(net.conv(net.Mul(x, gate), None, channels, channels), stem)
    return net.MatMul(net.Flatten(net.GlobalAveragePool(x)), net.matrix(channels, 4))


def polished(model, skip=()):
    result = polish(ir.from_proto(model), skip, 16)
    return result and ir.to_proto(result)


def assert_equal_outputs(net, model, other):
    for feed in net.feeds(3):
        assert sqnr(open_session(model).run(None, feed), open_session(other).run(None, feed)) > 100


def test_channels_are_padded_to_whole_blocks():
    net = Net()
    model = net.model(squeeze_and_excite(net))
    wide = polished(model)
    assert [a.i for node in wide.graph.node for a in node.attribute if a.name == "group"] == [32]
    assert_equal_outputs(net, model, wide)


@pytest.mark.parametrize("leak", ["output", "softmax", "concat"])
def test_channels_that_anything_else_can_see_are_left_alone(leak):
    net = Net()
    x = net.conv(net.input(), None, 16, 24)
    seen = {"output": lambda: x, "softmax": lambda: net.Softmax(x, axis=1), "concat": lambda: net.Concat(x, x, axis=1)}
    assert polished(net.model(net.conv(x, None, 24, 16), seen[leak]())) is None


def test_a_residual_add_of_dynamic_size_gets_its_shapes_declared():
    net = Net()
    model = net.model(squeeze_and_excite(net, 32))
    declared = polished(model)
    first, second = (value.type for value in declared.graph.value_info if value.type.tensor_type.shape.dim[0].dim_param)
    assert first == second
    assert_equal_outputs(net, model, declared)


def test_an_add_of_tensors_that_may_differ_in_size_does_not():
    net = Net()
    x = net.input(("batch", 16, "height", "width"))
    strided = net.Conv(x, net.kernel(), strides=[4, 4], pads=[1] * 4)
    assert polished(net.model(net.Relu(net.Add(net.conv(x), strided)))) is None


def test_the_default_preset_polishes_what_it_leaves_in_float():
    net = Net()
    out = quantized(net, squeeze_and_excite(net), config=override(op="Conv", path="float"))
    assert any(node.op_type == "Pad" for node in out.proto.graph.node)
    assert "Pad" not in out.running_ops
    assert out.sqnr > 100


def test_a_stem_is_padded_as_far_as_its_pooling():
    net = Net()
    pooled = net.MaxPool(net.Relu(net.conv(net.input(), None, 16, 24)), kernel_shape=[2, 2], strides=[2, 2])
    model = net.model(net.Abs(pooled))
    wide = polished(model)
    assert [node.op_type for node in wide.graph.node][-3:] == ["MaxPool", "Slice", "Abs"]
    assert_equal_outputs(net, model, wide)


@pytest.mark.parametrize("perm", [None, [0, 3, 2, 1], [0, 2, 3, 1]])
def test_a_softmax_over_channels_is_spelled_out(perm):
    net = Net()
    x = net.Mul(net.input(("batch", 5, 12, 9)), np.float32(100))  # these would overflow an Exp
    y = net.Softmax(net.Transpose(x, perm=perm), axis=-1) if perm else net.Softmax(x, axis=1)
    model = net.model(net.Transpose(y, perm=np.argsort(perm).tolist()) if perm else y)
    spelled_out = polished(model)
    assert not {"Softmax", "Transpose"} & {node.op_type for node in spelled_out.graph.node}
    assert_equal_outputs(net, model, spelled_out)
    assert polished(model, ["inner-softmax"]) is None


@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 12, 9), 3), ((2, 5, 12, 9), 2), ((2, 10, 1, 1), 1)])
def test_a_softmax_that_the_runtime_does_quickly_stays(shape, axis):
    net = Net()
    assert polished(net.model(net.Softmax(net.input(shape), axis=axis))) is None
