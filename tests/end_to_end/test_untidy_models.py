"""Models as people really have them."""

import numpy as np
import onnx
import pytest
from nets import IMAGE, ROWS, TOKENS, WIDTH, Net, declare, floats
from onnx import numpy_helper
from runtimes import not_on_old
from written import quantize_model, quantized, sqnr


def two_convolutions(net, shape=IMAGE):
    return net.conv(net.Relu(net.conv(net.input(shape), "first")), "last")


def quantize_edited(net, model):
    return quantize_model(model, net.feeds(12), net.feeds(4, seed=1))


def assert_both_int8(result):
    assert result.running_ops["QLinearConv"] == 2 and result.sqnr > 28


def test_attention_over_token_ids_with_the_lowest_float_as_its_mask():
    net = Net()
    ids = net.input((4, 8), "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 80, (4, 8)))
    hidden = net.input((1, 1, 8), "hidden", draw=lambda _, index: [[np.arange(8) > 3 + index % 5]])
    x = net.Gather(net.random(80, WIDTH), ids)
    q, k, v = (net.linear(x, name) for name in "qkv")
    scores = net.Div(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), 4.0)
    weights = net.Softmax(net.Add(scores, net.Mul(hidden, np.finfo(np.float32).min)))
    result = quantized(net, net.linear(net.MatMul(weights, v), "out"))
    assert result.int8("q", "k", "v", "out") and result.written_ops["QuantizeLinear"] == 2 and result.sqnr > 28


def test_a_shared_weight_and_bias_serve_inputs_of_different_magnitude():
    net = Net()
    shared = net.constant(net.kernel()), net.constant(net.random(WIDTH))
    outputs = [net.Conv(net.input(name=name, spread=spread), *shared) for name, spread in (("a", 5), ("b", 0.1))]
    result = quantized(net, *outputs)
    assert_both_int8(result)
    assert (len(result.initializers(np.int8)), len(result.initializers(np.int32))) == (1, 2)


def test_a_weight_that_is_both_a_table_and_a_transposed_matrix():
    net = Net()
    ids = net.input((32,), dtype=np.int64, draw=lambda rng, _: rng.integers(0, 64, 32))
    tied = net.constant(net.random(64, 64))
    x = net.Gather(tied, ids, name="table")
    result = quantized(net, net.Gemm(x, tied, transB=1, name="rows"), net.Gemm(x, tied, name="columns"))
    assert result.int8("table", "rows", "columns") and result.sqnr > 30


def test_weights_in_constant_nodes_behind_identity_and_reshape():
    net = Net()

    def constant(array):
        return net.Constant(value=numpy_helper.from_array(array))

    x = net.Conv(net.input(), net.Reshape(constant(net.kernel().ravel()), constant(np.array([WIDTH, WIDTH, 3, 3]))))
    x = net.Relu(net.Add(x, net.Identity(constant(net.random(WIDTH, 1, 1)))))
    result = quantized(net, net.Conv(x, net.Identity(constant(net.kernel()))))
    assert_both_int8(result)
    assert not result.initializers(np.float32, least_size=WIDTH + 1) and not result.written_ops["Constant"]


def test_an_old_model_whose_initializers_are_inputs_too():
    net = Net(opset=8)
    model = net.model(two_convolutions(net))
    model.ir_version = 3
    model.graph.input.extend(declare(tensor.name, shape=tensor.dims) for tensor in net.constants)
    result = quantize_edited(net, model)
    assert_both_int8(result)
    assert [value.name for value in result.proto.graph.input] == ["x"]


def test_operators_of_opset_11_keep_their_old_meaning():
    net = Net(opset=11)
    spread = net.Softmax(two_convolutions(net, (8, WIDTH, 3, 3)), axis=2)
    result = quantized(net, spread, total := net.Squeeze(net.ReduceSum(spread, axes=[2, 3]), axes=[2, 3]))
    assert result.running_ops["QLinearConv"] == 2 and result.sqnr > 26
    assert result.got[total][0] == pytest.approx(1, abs=0.03) and result.model.opset_imports[""] == 13


@not_on_old("has no opset 28")
def test_an_opset_without_quantization_kernels_is_lowered():
    net = Net(opset=28)
    result = quantized(net, two_convolutions(net))
    assert_both_int8(result)
    assert result.model.opset_imports[""] == 27


def test_nameless_nodes_and_tensors_with_the_names_that_qtool_would_choose():
    net = Net()
    x = net.Conv(net.input(), net.constant(net.kernel(), "scale"), pads=[1] * 4, outputs=["x_q"])
    x = net.Mul(net.Relu(x, outputs=["x_dq"]), net.constant(2.0, "zero_point"), outputs=["scale_int8"])
    y = net.Conv(x, net.constant(net.kernel(), "scale_scale"), pads=[1] * 4, outputs=["Conv"])
    for node in net.nodes:
        node.ClearField("name")
    assert_both_int8(quantized(net, y))


def test_nodes_in_reverse_order():
    net = Net()
    model = net.model(net.Add(two_convolutions(net), "x"))
    model.graph.node.reverse()
    assert_both_int8(quantize_edited(net, model))


def test_dynamic_axes_names_and_metadata_are_kept():
    net = Net(opset=11)
    model = net.model(two_convolutions(net, ("batch", WIDTH, "height", "width")))
    for axis, name in ((2, "height"), (3, "width")):
        model.graph.output[0].type.tensor_type.shape.dim[axis].dim_param = name
    model.doc_string, model.producer_name, model.model_version, model.domain = "about", "maker", 7, "org.example"
    model.graph.doc_string, model.graph.input[0].doc_string, model.graph.output[0].doc_string = "graph", "in", "out"
    model.metadata_props.add(key="labels", value="cat,dog")
    result = quantize_edited(net, model)
    assert_both_int8(result)
    for field in ("doc_string", "producer_name", "model_version", "domain"):
        assert getattr(result.proto, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(result.proto.graph, field) == getattr(model.graph, field)
    assert result.model.metadata_props["labels"] == "cat,dog"


def test_a_cache_that_is_sometimes_empty():
    net = Net()
    past = net.input((6, "before", WIDTH), "past", draw=lambda rng, i: rng.standard_normal((6, i % 2 * 4, WIDTH)))
    present = net.Concat(past, net.linear(net.input(TOKENS), "new"), axis=1)
    result = quantized(net, present, net.linear(present, "all"), net.linear(past, "old"))
    assert result.int8("new", "all", "old") and result.sqnr > 30


def test_a_float16_model_keeps_its_interface():
    net = Net(opset=17)
    x = net.input(dtype=np.float16)
    first, last = (net.kernel().astype(np.float16) for _ in range(2))
    y = net.Conv(net.Relu(net.Conv(x, first, pads=[1] * 4)), last, pads=[1] * 4)
    result = quantized(net, y)
    assert_both_int8(result)
    assert result.got[y][0].dtype == np.float16


def test_a_partly_quantized_model_is_not_quantized_twice():
    net = Net()

    def rounded(x, scale):
        params = net.constant(scale), net.constant(np.uint8(128))
        return net.DequantizeLinear(net.QuantizeLinear(x, *params), *params)

    codes = np.rint(net.kernel() / 0.006).clip(-63, 63).astype(np.int8)
    x, weight = rounded(net.input(), 0.03), net.DequantizeLinear(codes, 0.006)
    x = rounded(net.Conv(x, weight, pads=[1] * 4, name="first"), 0.04)
    result = quantized(net, net.conv(net.Relu(rounded(net.Add(x, x, name="add"), 0.08))))
    assert_both_int8(result)
    assert result.kernel("add") == "QLinearAdd" and "quantized already" in result.decisions["first"].reason
    assert result.int8("first", "add") and result.decisions["first"].kernel == "QLinearConv"
    assert any(np.array_equal(array, codes) for array in result.initializers(np.int8))


def test_external_weights_are_not_needed_afterwards(tmp_path):
    net = Net()
    onnx.save(net.model(two_convolutions(net)), tmp_path / "model.onnx", save_as_external_data=True, location="w.bin")
    result = quantize_edited(net, tmp_path / "model.onnx")
    assert_both_int8(result)
    assert b"w.bin" not in result.proto.SerializeToString()


def test_an_output_that_a_relu_reads_keeps_its_negative_values():
    net = Net()
    features = net.conv(net.input())
    result = quantized(net, features, net.conv(net.Relu(features)))
    assert_both_int8(result)
    assert result.got[features][0].min() < -1


def test_the_float_parameters_of_a_resize_are_not_quantized():
    net = Net(opset=13)
    roi, scales = (net.Constant(value=numpy_helper.from_array(floats(v))) for v in ([], [1, 1, 2, 2]))
    result = quantized(net, net.conv(net.Resize(net.conv(net.input()), roi, scales, name="it")))
    assert_both_int8(result)
    assert result.nodes["it"].inputs[2].const_value.numpy().tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("attributes", "bias"),
    [
        ({"transB": 1, "alpha": 0.5, "beta": 2.0}, (WIDTH,)),
        ({"transA": 1}, (WIDTH,)),
        ({}, (1, WIDTH)),
        ({"beta": 0.5}, ()),
        ({"beta": 3.0}, (128, 1)),
    ],
)
def test_a_square_gemm_with_any_attributes(attributes, bias):
    net = Net()
    weight = net.matrix() * floats(np.geomspace(0.3, 3, WIDTH))
    x = net.input((WIDTH, 128) if "transA" in attributes else (128, WIDTH))
    result = quantized(net, net.Gemm(x, weight, net.random(*bias), name="it", **attributes))
    assert result.kernel("it") == "QGemm" and result.sqnr > 32


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_between_int8_layers(groups):
    net = Net()
    weight = net.random(32, WIDTH // groups, 2, 2) * floats(np.geomspace(0.1, 1, WIDTH // groups))[:, None, None]
    y = net.ConvTranspose(net.conv(net.input(), fan_out=32), weight, strides=[2, 2], group=groups, name="it")
    result = quantized(net, net.conv(y))
    assert_both_int8(result)
    assert result.kernel("it") == "ConvTranspose" and not any(
        "_weight_q" in t.name for t in result.optimized.initializer
    )


def test_a_layer_after_operators_whose_types_onnx_cannot_infer():
    net = Net()
    x = net.BiasGelu(net.MatMul(net.input(TOKENS), net.matrix(), name="a"), net.random(WIDTH), domain="com.microsoft")
    x = net.SkipLayerNormalization(x, "x", 1 + net.random(WIDTH) / 5, domain="com.microsoft")
    result = quantized(net, net.linear(x, "b"))
    assert result.int8("a", "b") and result.sqnr > 30


def test_batch_normalization_is_folded_before_ranges_are_measured():
    net = Net()
    spread, ones = floats(np.geomspace(0.05, 20, WIDTH)), np.ones(WIDTH, np.float32)
    x = net.Conv(net.input(), net.kernel() * spread[:, None, None, None])
    x = net.Relu(net.BatchNormalization(x, ones, 0 * ones, spread / 10, spread**2))
    result = quantized(net, net.conv(net.BatchNormalization(x, ones, 0 * ones, ones / 2, ones / 3)))
    assert_both_int8(result)
    assert result.written_ops["BatchNormalization"] == 1


def test_weights_that_are_not_finite_stay_float():
    net = Net()
    weight = net.matrix()
    weight[0, 0] = np.inf
    result = quantized(net, y := net.Gemm(net.input(ROWS), weight, name="it"))
    assert result.float("it") and sqnr(result.wanted[y], result.got[y]) == np.inf


def test_an_output_that_is_an_input_or_a_constant():
    net = Net()
    x = net.input()
    result = quantized(net, net.conv(x, "conv"), x, net.Neg(net.random(3)))
    assert result.int8("conv") and sqnr(result.wanted[x], result.got[x]) == np.inf
