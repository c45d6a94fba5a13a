"""Layers under other names are found, keep their outputs, and run in int8."""

import numpy as np
import onnx
import pytest
from nets import ROWS, TOKENS, WIDTH, Net, declare, floats, open_session
from preparing import ops_of, rewritten
from runtimes import not_on_old
from written import quantize_model, quantized

MS = {"domain": "com.microsoft"}
BATCH, LENGTH, _ = TOKENS


def assert_int8(tmp_path, net, *outputs, layers=("it",)):
    """Returns the operators of the float model, which is exact."""
    model = net.model(*outputs)
    ops = ops_of(rewritten(tmp_path, model, net.feeds(3)))
    result = quantize_model(model, net.feeds(8), net.feeds(3, seed=1))
    assert result.int8(*layers) and result.sqnr > 26
    return ops


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        pytest.param("Relu", [], marks=not_on_old("treats the addend otherwise")),
        ("Clip", [0.0, 1.5]),
        ("LeakyRelu", [0.2]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_a_fused_convolution(tmp_path, activation, parameters):
    net = Net(opset=11)
    options = {"activation": activation, "pads": [1] * 4} | ({"activation_params": parameters} if parameters else {})
    x = net.input()
    addend = [x] if activation == "Relu" else []
    assert_int8(tmp_path, net, net.FusedConv(x, net.kernel(), net.random(WIDTH), *addend, name="it", **options, **MS))


def test_a_fused_gemm(tmp_path):
    net, options = Net(), {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1, "alpha": 0.5}
    assert_int8(
        tmp_path, net, net.FusedGemm(net.input(ROWS), net.matrix(), net.random(WIDTH), name="it", **options, **MS)
    )


@pytest.mark.parametrize("options", [{"alpha": 0.5, "transB": 1}, {"transA": 1}])
def test_a_fused_product_with_weights_and_one_without(tmp_path, options):
    net = Net()
    y = net.FusedMatMul(net.input((3, WIDTH, WIDTH)), net.matrix(), name="it", **options, **MS)
    assert assert_int8(tmp_path, net, net.FusedMatMul(y, y, transB=1, **MS)).count("FusedMatMul") == 1


def test_a_model_that_onnxruntime_saved_at_its_highest_level(tmp_path):
    net = Net(opset=13)
    x = net.Relu(net.conv(net.input((1, 3, 12, 12)), fan_in=3, fan_out=32))
    x = net.Clip(net.Conv(x, net.kernel(1, 32), pads=[1] * 4, group=32), 0.0, 6.0)
    x = net.Relu(net.Add(net.conv(x, fan_in=32, fan_out=32), x))
    x = net.Add(x, net.Conv(net.GlobalAveragePool(x), net.kernel(32, 32, 1)))
    x = net.conv(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), fan_in=32, fan_out=32)
    x = net.Resize(x, None, floats([1, 1, 2, 2]), coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    x = net.conv(net.Sin(net.conv(x, fan_in=32, fan_out=20)), fan_in=20, fan_out=10)
    open_session(net.model(net.Transpose(x, perm=[0, 2, 3, 1])), tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    assert {node.domain for node in rewritten(tmp_path, saved, net.feeds(2)).graph.node} == {""}
    result = quantize_model(saved, net.feeds(8), net.feeds(2, seed=1))
    assert result.running_ops["QLinearConv"] == 7 and result.sqnr > 22


def integers(net, name, shape, draw):
    return net.input(shape, name, dtype=np.int32, draw=lambda rng, _: draw(rng))


MASKS = {
    "none": lambda n: None,
    "lengths": lambda n: integers(n, "mask", ("rows",), lambda rng: rng.integers(1, LENGTH + 1, BATCH)),
    "ends and starts": lambda n: integers(n, "mask", ("rows",), lambda rng: [4, 5, 3] * 2 + [0, 2, 1] * 2),
    "keys": lambda n: integers(
        n, "mask", (BATCH, LENGTH), lambda rng: np.arange(LENGTH) <= rng.integers(0, 5, (BATCH, 1))
    ),
    "pairs": lambda n: integers(n, "mask", (BATCH, LENGTH, LENGTH), lambda rng: [np.tri(LENGTH)] * BATCH),
}


@pytest.mark.parametrize("mask", MASKS)
def test_fused_attention(tmp_path, mask):
    net = Net()
    inputs = net.input(TOKENS), net.matrix(WIDTH, 40), net.random(40), MASKS[mask](net), None, net.random(1, 2, 5, 5)
    y = net.Attention(*inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 24], scale=0.3, name="it", **MS)
    assert "MultiHeadAttention" in assert_int8(tmp_path, net, y)


def test_fused_causal_attention_with_a_cache(tmp_path):
    net = Net()
    inputs = net.input(TOKENS), net.matrix(WIDTH, 48), net.random(48), None, net.input((2, BATCH, 2, "n", 8), "past")
    assert_int8(tmp_path, net, *net.Attention(*inputs, num_heads=2, unidirectional=1, name="it", outputs=2, **MS))


@pytest.mark.parametrize("given", ["mask", "segments and positions"])
def test_a_fused_embedding(tmp_path, given):
    net, shape = Net(opset=12), (BATCH, LENGTH)
    ids, bits = (
        integers(net, name, shape, lambda rng, n=n: rng.integers(0, n, shape)) for name, n in (("ids", 99), ("bits", 2))
    )
    words, places, kinds, affine = (
        net.random(99, WIDTH),
        net.random(99, WIDTH),
        net.random(2, WIDTH),
        net.random(2, WIDTH),
    )
    inputs = (
        (None, words, places, None, *affine, bits)
        if given == "mask"
        else (bits, words, places, kinds, *affine, None, ids)
    )
    outputs = net.EmbedLayerNormalization(ids, *inputs, name="it", outputs=3, **MS)
    assert "EmbedLayerNormalization" not in assert_int8(tmp_path, net, *outputs)


EINSUMS = [
    ("btd,df->btf", TOKENS, (WIDTH, 8), "MatMul"),
    ("...d, fd", TOKENS, (8, WIDTH), "MatMul"),
    ("btd,dhe->bhte", ("batch", 5, WIDTH), (WIDTH, 2, 4), "MatMul Reshape Transpose"),
    ("...he,hed->...d", ("batch", 5, 4, 4), (4, 4, 8), "Reshape MatMul"),
    ("bchw,oc->bohw", (2, WIDTH, 3, 5), (8, WIDTH), "Transpose MatMul Transpose"),
    ("btd,d->bt", TOKENS, (WIDTH,), "MatMul Reshape"),
]


@pytest.mark.parametrize(("equation", "shape", "weight", "ops"), EINSUMS)
def test_an_einsum_with_a_constant(tmp_path, equation, shape, weight, ops):
    net = Net()
    y = net.Einsum(net.input(shape), net.random(*weight), equation=equation, name="it")
    assert assert_int8(tmp_path, net, y) == ops.split()


def test_an_einsum_with_its_weight_first_takes_in_its_bias(tmp_path):
    net = Net()
    y = net.Einsum(net.random(2, 4, WIDTH), net.input(TOKENS), equation="hed,btd->bthe", name="it")
    assert assert_int8(tmp_path, net, net.Add(y, net.random(2, 4))) == ["MatMul", "Add", "Reshape"]


@pytest.mark.parametrize(
    ("equation", "weight"), [("btd,tdf->btf", (5, WIDTH, 3)), ("btd,df->bf", (WIDTH, 3)), ("btd,f->btdf", (3,))]
)
def test_an_einsum_that_is_no_plain_layer_stays(tmp_path, equation, weight):
    net = Net()
    model = net.model(net.Einsum(net.input(TOKENS), net.random(*weight), equation=equation))
    assert ops_of(rewritten(tmp_path, model, net.feeds(1))) == ["Einsum"]


def carrying(net, x, weight, step, tag):
    """A Loop that carries the weight, and gives it out again."""
    inputs = declare(f"i{tag}", np.int64, ()), declare(f"go{tag}", bool, ()), declare(f"w{tag}"), declare(f"h{tag}")
    body = net.body(lambda _, going, w, h: (net.Identity(going), *step(w, h)), *inputs)
    return net.Loop(np.int64(2), np.bool_(True), weight, x, body=body, outputs=2)


@pytest.mark.parametrize("nested", [False, True])
def test_weights_that_a_loop_carries(tmp_path, nested):
    net = Net()

    def step(w, h):
        return net.Identity(w), net.Tanh(net.MatMul(h, net.Transpose(w), name="it"))

    outer = (lambda w, h: carrying(net, h, w, step, "inner")) if nested else step
    weight, y = carrying(net, net.input(ROWS), net.matrix(), outer, "outer")
    assert_int8(tmp_path, net, y, *[weight] * nested)


def test_a_weight_that_a_loop_changes_stays_in_it(tmp_path):
    net = Net()
    _, y = carrying(net, net.input(ROWS), net.matrix(), lambda w, h: (net.Neg(w), net.MatMul(h, w)), "")
    assert len(rewritten(tmp_path, net.model(y), net.feeds(2)).graph.node[0].input) == 4


def test_weights_that_a_scan_carries(tmp_path):
    net = Net()

    def step(h, w, row):
        state = net.Tanh(net.Add(net.MatMul(h, w, name="it"), row))
        return state, net.Identity(w), net.Neg(state)

    shapes = {"h": (5, WIDTH), "w": (WIDTH, WIDTH), "row": (5, WIDTH)}
    body = net.body(step, *(declare(name, shape=shape) for name, shape in shapes.items()))
    inputs = np.zeros((5, WIDTH), np.float32), net.matrix(), net.input(TOKENS)
    last, _, every = net.Scan(*inputs, body=body, num_scan_inputs=1, outputs=3)
    assert_int8(tmp_path, net, last, every)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_of_some_axes_between_int8_convolutions(policy, mode):
    net, options = Net(), {"axes": [3, 2], "mode": mode, "keep_aspect_ratio_policy": policy}
    result = quantized(net, net.conv(net.Resize(net.conv(net.input((2, WIDTH, 6, 9))), None, None, [13, 4], **options)))
    assert result.running_ops["QLinearConv"] == 2 and result.sqnr > 26


def test_a_pad_of_fed_axes_between_int8_convolutions():
    net = Net()
    axes = net.input((2,), "axes", dtype=np.int64, draw=lambda _, index: [[2, 3], [-1, 0]][index % 2])
    result = quantized(net, net.conv(net.Pad(net.conv(net.input()), [1, 2, 0, 3], floats(0.5), axes)))
    assert result.running_ops["QLinearConv"] == 2 and result.sqnr > 28
