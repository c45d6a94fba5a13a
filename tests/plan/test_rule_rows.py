"""Every row of the rule table, and every condition in one, on the kernel that onnxruntime really runs."""

import numpy as np
import pytest
from nets import IMAGE, ROWS, TOKENS, WIDTH, Net, floats
from onnx import numpy_helper
from runtimes import not_on_old
from written import FULL, quantized

from qtool.config.read import rule_table
from qtool.runtime.probe import lacks_kernel

SAME = {"kernel_shape": [3, 3], "pads": [1] * 4}
DOUBLE = floats([1, 1, 2, 2])
PLANE = np.full((1, *IMAGE[1:]), 0.5, np.float32)


def filled(net, a):
    fill = net.ConstantOfShape(net.Shape(a), value=numpy_helper.from_array(floats([0.5])), name="it")
    return net.Where(net.Greater("x", 0.0), fill, a)


# Operator: its kernel, and a node "it" on the quantized tensors `a` and `b`.
OPERATORS = {
    "Add": ("QLinearAdd", lambda n, a, b: n.Add(a, b, name="it")),
    "Mul": ("QLinearMul", lambda n, a, b: n.Mul(a, n.Sigmoid(b), name="it")),
    "Concat": ("QLinearConcat", lambda n, a, b: n.Concat(a, b, axis=1, name="it")),
    "Sigmoid": ("QLinearSigmoid", lambda n, a, b: n.Sigmoid(a, name="it")),
    "HardSigmoid": ("QLinearAdd", lambda n, a, b: n.HardSigmoid(a, alpha=0.3, beta=0.4, name="it")),
    "LeakyRelu": ("QLinearLeakyRelu", lambda n, a, b: n.LeakyRelu(a, alpha=0.2, name="it")),
    "Softmax": ("QLinearSoftmax", lambda n, a, b: n.Softmax(a, name="it")),
    "AveragePool": ("QLinearAveragePool", lambda n, a, b: n.AveragePool(a, **SAME, name="it")),
    "GlobalAveragePool": ("QLinearGlobalAveragePool", lambda n, a, b: n.GlobalAveragePool(n.Relu(a), name="it")),
    "Reshape": ("Reshape", lambda n, a, b: n.Reshape(a, [0, -1], name="it")),
    "Transpose": ("Transpose", lambda n, a, b: n.Transpose(n.Flatten(a), name="it")),
    "Flatten": ("Flatten", lambda n, a, b: n.Flatten(a, name="it")),
    "Squeeze": ("Squeeze", lambda n, a, b: n.Squeeze(n.Slice(a, [0], [1]), [0], name="it")),
    "Unsqueeze": ("Unsqueeze", lambda n, a, b: n.Unsqueeze(a, [0], name="it")),
    "Slice": ("Slice", lambda n, a, b: n.Slice(a, [1], [5], [2], name="it")),
    "Split": ("Split", lambda n, a, b: n.Add(*n.Split(a, axis=1, num_outputs=2, outputs=2, name="it"))),
    "Gather": ("Gather", lambda n, a, b: n.Gather(a, [3, 1], axis=1, name="it")),
    "GatherElements": ("GatherElements", lambda n, a, b: n.GatherElements(a, np.ones(IMAGE, np.int64), name="it")),
    "Tile": ("Tile", lambda n, a, b: n.Tile(a, [1, 1, 2, 1], name="it")),
    "Expand": ("Expand", lambda n, a, b: n.Expand(a, [3, *IMAGE], name="it")),
    "DepthToSpace": ("DepthToSpace", lambda n, a, b: n.DepthToSpace(a, blocksize=2, name="it")),
    "SpaceToDepth": ("SpaceToDepth", lambda n, a, b: n.SpaceToDepth(a, blocksize=2, name="it")),
    "Resize": ("Resize", lambda n, a, b: n.Resize(a, None, DOUBLE, name="it")),
    "MaxPool": ("NhwcMaxPool", lambda n, a, b: n.MaxPool(a, **SAME, name="it")),
    "ReduceMax": ("ReduceMax", lambda n, a, b: n.ReduceMax(a, [2], name="it")),
    "ReduceMin": ("ReduceMin", lambda n, a, b: n.ReduceMin(a, [2], name="it")),
    "Max": ("Max", lambda n, a, b: n.Max(a, b, name="it")),
    "Min": ("Min", lambda n, a, b: n.Min(a, b, 0.5, name="it")),
    "Relu": ("Clip", lambda n, a, b: n.Relu(n.MaxPool(a, **SAME), name="it")),
    "Clip": ("Clip", lambda n, a, b: n.Clip(n.MaxPool(a, **SAME), -1.0, 2.0, name="it")),
    "Pad": ("Pad", lambda n, a, b: n.Pad(a, [0, 0, 1, 1] * 2, 0.5, name="it")),
    "Where": ("Where", lambda n, a, b: n.Where(n.Greater("x", 0.0), a, b, name="it")),
    "ScatterElements": (
        "ScatterElements",
        lambda n, a, b: n.ScatterElements(a, np.ones(PLANE.shape, np.int64), PLANE, name="it"),
    ),
    "ScatterND": ("ScatterND", lambda n, a, b: n.ScatterND(a, [[1]], PLANE, name="it")),
    "ConstantOfShape": ("ConstantOfShape", lambda n, a, b: filled(n, a)),
}
NEWER_KERNELS = ("Max", "Min", "SpaceToDepth")


def recurrent(op, gates):
    def build(net):
        weights = (net.random(1, gates * 32, size, spread=0.12) for size in (32, 32))
        return net.node(op, net.input((5, 4, 32)), *weights, hidden_size=32, name="it")

    return build


# Operator: its kernel, whether that is an int8 one, and the node.
LAYERS = {
    "Conv": ("QLinearConv", True, lambda n: n.conv(n.input(), "it")),
    "MatMul": ("MatMulIntegerToFloat", True, lambda n: n.MatMul(n.input(TOKENS), n.matrix(), name="it")),
    "Gemm": ("QGemm", True, lambda n: n.Gemm(n.input(ROWS), n.matrix(), n.random(WIDTH), name="it")),
    "LSTM": ("DynamicQuantizeLSTM", True, recurrent("LSTM", 4)),
    "GRU": ("GRU", False, recurrent("GRU", 3)),
    "RNN": ("RNN", False, recurrent("RNN", 1)),
    "ConvTranspose": ("ConvTranspose", False, lambda n: n.ConvTranspose(n.input(), n.kernel(), name="it")),
}
TESTED_APART = {"Identity", "com.microsoft.MultiHeadAttention", "com.microsoft.MoE"}

# Operator and the index of its `unless` entry: a node that meets the condition.
REFUSED = {
    ("AveragePool", 0): lambda n, a: n.AveragePool(a, kernel_shape=[2, 2], dilations=[2, 2], name="it"),
    ("AveragePool", 1): lambda n, a: n.AveragePool(
        a, **SAME, strides=[2, 2], ceil_mode=1, count_include_pad=1, name="it"
    ),
    ("Resize", 0): lambda n, a: n.Resize(a, None, DOUBLE, mode="cubic", name="it"),
    ("Resize", 1): lambda n, a: n.Resize(
        a, floats([0, 0, 0, 0, 1, 1, 1.3, 1.3]), None, [2, WIDTH, 9, 9],
        coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=1.0, name="it",
    ),
    ("Resize", 2): lambda n, a: n.Resize(a, None, 1 / DOUBLE, mode="linear", antialias=1, name="it"),
    **{
        (op, index): lambda n, a, op=op, at=at, reduction=reduction: n.node(
            op, a, at, PLANE, reduction=reduction, name="it"
        )
        for op, at in (("ScatterElements", np.ones(PLANE.shape, np.int64)), ("ScatterND", [[1]]))
        for index, reduction in enumerate(("add", "mul"))
    },
}  # fmt: skip


def test_every_row_has_a_test():
    assert {*OPERATORS, *LAYERS, *TESTED_APART} == set(rule_table().rules)


def test_every_condition_has_a_test():
    assert set(REFUSED) == {(op, i) for op, rule in rule_table().rules.items() for i in range(len(rule.unless))}


@pytest.mark.parametrize("op", OPERATORS)
def test_an_operator_runs_on_codes_when_its_inputs_are_quantized(op):
    net, (kernel, build) = Net(), OPERATORS[op]
    x = net.input(("batch", *IMAGE[1:]) if op == "ConstantOfShape" else IMAGE)
    config = FULL + f'[rules.{op}]\npath = "share"\n' * (op in NEWER_KERNELS)
    result = quantized(net, build(net, net.conv(x), net.conv(x)), config=config)
    if lacks_kernel(op):
        assert result.float("it") and result.sqnr > 26
        return
    assert result.kernel("it") == kernel and result.int8("it")
    assert result.decisions["it"].rule == ("share" if op in NEWER_KERNELS else rule_table().rules[op].path)
    assert result.running_ops["QuantizeLinear"] == result.running_ops["DequantizeLinear"] == 1
    assert result.sqnr > 26


@pytest.mark.parametrize("op", NEWER_KERNELS)
def test_a_kernel_that_the_oldest_onnxruntime_lacks_is_not_written_unasked(op):
    net = Net()
    x = net.input()
    assert quantized(net, OPERATORS[op][1](net, net.conv(x), net.conv(x))).float("it")


@pytest.mark.parametrize("op", OPERATORS)
def test_an_operator_asks_for_no_quantized_input(op):
    net = Net()
    x = net.input(("batch", *IMAGE[1:]) if op == "ConstantOfShape" else IMAGE)
    result = quantized(net, OPERATORS[op][1](net, x, net.Sin(x)))
    assert result.float("it") and not result.written_ops["QuantizeLinear"]
    assert result.sqnr == np.inf


@pytest.mark.parametrize("op", LAYERS)
def test_a_layer_has_its_weights_in_8_bits(op):
    net, (kernel, int8, build) = Net(), LAYERS[op]
    result = quantized(net, build(net))
    assert result.kernel("it") == kernel and (result.int8 if int8 else result.float)("it")
    assert result.initializers(np.int8) and not result.initializers(np.float32, least_size=WIDTH * WIDTH)
    assert int8 or "stored in 8 bits" in result.decisions["it"].reason
    assert not result.running_ops["Cast"] and 30 < result.sqnr < 60


def test_an_identity_that_names_an_output_stays_on_codes():
    net = Net()
    a = net.conv(net.input())
    result = quantized(net, a, net.Identity(a, name="it"))
    assert result.decisions["it"].int8 and result.params_before("it") == result.params_after("it") is not None
    assert result.running_ops["QuantizeLinear"] == 1 and result.sqnr > 30


@pytest.mark.parametrize(("op", "index"), REFUSED)
def test_a_refused_node_stays_float_even_between_int8_layers(op, index):
    net = Net()
    result = quantized(net, net.conv(REFUSED[op, index](net, net.conv(net.input(), "first")), "last"))
    assert result.float("it") and result.int8("first", "last")
    assert all(name in result.decisions["it"].reason for name in rule_table().rules[op].unless[index])
    assert result.sqnr > 28


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("batch", [2, "batch"])
@pytest.mark.parametrize(
    ("target", "axes"),
    [
        ([DOUBLE], {}),
        ([floats([2, 3])], {"axes": [3, 2]}),
        pytest.param([None, [9, 12]], {"axes": [-2, -1]}, marks=not_on_old("has no Resize for negative axes")),
    ],
)
def test_a_resize_in_any_spelling_stays_on_the_codes(target, axes, batch, mode):
    net = Net()
    x = net.conv(net.input((batch, *IMAGE[1:])))
    result = quantized(net, net.conv(net.Resize(x, None, *target, mode=mode, name="it", **axes)))
    assert result.int8("it") and result.running_ops["QuantizeLinear"] == 1 and result.sqnr > 26


def test_a_split_with_an_unread_output_stays_on_the_codes():
    net = Net()
    half, _ = net.Split(net.conv(net.input()), axis=1, num_outputs=2, outputs=2, name="it")
    result = quantized(net, net.conv(half, fan_in=WIDTH // 2))
    assert result.int8("it") and result.running_ops["QuantizeLinear"] == 1 and result.sqnr > 28


def test_a_mean_far_smaller_than_its_input_stays_float():
    net = Net()
    a = net.conv(net.input())
    cancelled = net.Add(net.Concat(a, net.Mul(a, -1.0), axis=2), floats(np.linspace(0, 0.004, WIDTH))[:, None, None])
    result = quantized(net, net.conv(net.GlobalAveragePool(cancelled, name="it"), "last"))
    assert "too small" in result.decisions["it"].reason and result.float("it") and result.int8("last")


def test_a_table_is_looked_up_in_8_bits_with_a_scale_per_row():
    net = Net()
    ids = net.input((4, 16), dtype=np.int64, draw=lambda rng, _: rng.integers(-99, 99, (4, 16)))
    table = net.random(99, 32) * floats(np.geomspace(1e-3, 1e3, 99))[:, None]
    result = quantized(net, net.Gather(table, ids, name="it"))
    assert result.int8("it") and [array.shape for array in result.initializers(np.int8)] == [(99, 32)]
    for wanted, got in zip(result.wanted["it_out"], result.got["it_out"], strict=True):
        assert (np.abs(wanted - got) <= np.abs(wanted).max(axis=-1, keepdims=True) / 250).all()


def test_a_product_of_activations_is_int8_except_in_attention():
    net = Net()
    x = net.input(TOKENS)
    keys = net.Transpose(x, perm=[0, 2, 1])
    weights = net.Softmax(net.Mul(net.MatMul(x, keys, name="scores"), 0.1))
    result = quantized(net, net.MatMul(weights, x, name="mix"), net.MatMul(keys, net.Sin(x), name="plain"))
    assert result.float("scores", "mix") and result.kernel("plain") == "MatMulIntegerToFloat" and result.sqnr > 30


def test_an_operator_without_a_row_stays_float_and_says_so():
    net = Net()
    result = quantized(net, net.conv(net.Tanh(net.conv(net.input()), name="it")))
    assert result.float("it") and result.decisions["it"].reason == "the rule table has no row for Tanh"
