"""Experts in one tensor, and weights in bfloat16, get as few bits as any other weights."""

import math

import numpy as np
import pytest
from nets import Net, open_session
from onnx import TensorProto, helper
from written import FULL, quantized, sqnr

from qtool.runtime.probe import takes_attribute

EXPERTS = 4
BLOCKS = FULL + '[layers]\nformat = "blocks4"\n'
needs_quick_qmoe = pytest.mark.skipif(
    not takes_attribute("com.microsoft.QMoE", "accuracy_level"), reason="this onnxruntime has no integer QMoE"
)


def experts(net, rows, columns):
    return net.random(EXPERTS, rows, columns, spread=1 / math.sqrt(rows))


def picked(net, width, reached=EXPERTS):
    picks = net.input((1, 2), "picks", dtype=np.int64, draw=lambda rng, _: rng.integers(0, reached, (1, 2)))
    return net.MatMul(
        net.input((6, 1, 1, width)), net.Gather(experts(net, width, width), picks, name="pick"), name="it"
    )


def batched(net, width):
    return net.MatMul(net.input((EXPERTS, 6, width)), experts(net, width, width), name="it")


def sliced(net, width):
    first = net.input((1,), "first", dtype=np.int64, draw=lambda _, index: [index % EXPERTS])
    return net.MatMul(net.input((6, width)), net.Slice(experts(net, width, width), first, net.Add(first, [1]), [0]))


def mixture(net, width, *, normalized=1, shunned=0, tokens=2):
    shift = -50 * (np.arange(EXPERTS) >= EXPERTS - shunned)
    scores = net.input((tokens, EXPERTS), "scores", draw=lambda rng, _: rng.standard_normal((tokens, EXPERTS)) + shift)
    up = experts(net, 4 * width, width), net.random(EXPERTS, 4 * width, spread=0.1)
    down = experts(net, width, 2 * width), net.random(EXPERTS, width, spread=0.1)
    form = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": normalized}
    return net.MoE(net.input((tokens, width)), scores, *up, *down, name="it", domain="com.microsoft", **form)


def size(result):
    return result.summary.size / result.summary.float_size


@pytest.mark.parametrize("form", [picked, batched, sliced])
@pytest.mark.parametrize(("config", "most", "least_sqnr"), [(FULL, 0.31, 33), (BLOCKS, 0.22, 20)])
def test_small_experts_are_stored_and_cost_nothing_at_run_time(form, config, most, least_sqnr):
    net = Net()
    result = quantized(net, form(net, 96), config=config)
    assert size(result) < most and result.sqnr > least_sqnr
    assert not result.running_ops.keys() & {"Cast", "Mul", "DequantizeLinear"}


@pytest.mark.parametrize("form", [picked, batched])
@pytest.mark.parametrize(("config", "most", "least_sqnr"), [(FULL, 0.28, 30), (BLOCKS, 0.18, 20)])
def test_large_experts_run_on_integer_kernels(form, config, most, least_sqnr):
    net = Net()
    result = quantized(net, form(net, 512), config=config)
    assert result.int8(*(f"it_expert{number}" for number in range(EXPERTS))) and not result.broken_promises()
    assert size(result) < most and result.sqnr > least_sqnr
    assert not any("experts" in note for note in result.summary.notes)


@pytest.mark.parametrize("width", [64, 256])
def test_the_router_keeps_its_weights(width):
    net = Net()
    x = net.MatMul(net.input(("tokens", width)), net.matrix(width, width), name="before")
    _, picks = net.TopK(net.Softmax(net.MatMul(x, net.matrix(width, EXPERTS), name="router")), [2], outputs=2)
    result = quantized(net, net.MatMul(net.Unsqueeze(x, [1, 2]), net.Gather(experts(net, width, width), picks)))
    assert result.int8("before") and result.float("router") and "picks experts" in result.decisions["router"].reason


def test_the_name_of_the_product_excludes_all_its_experts():
    net = Net()
    assert quantized(net, picked(net, 256), exclude="it").sqnr > 90


@pytest.mark.parametrize(("width", "node"), [(64, "pick"), (256, "it")])
def test_experts_that_the_data_misses_are_rounded_like_the_others_and_named(width, node):
    net = Net()
    result = quantized(net, picked(net, width, reached=2), config="default")
    assert any(f"not judged: 2, 3 of '{node}'" in note for note in result.summary.notes)
    assert size(result) < 0.35 and (width < 256 or result.int8("it_expert0", "it_expert3"))
    feed = result.feeds[0] | {"picks": result.feeds[0]["picks"] + 2}
    (wanted,), (got,) = (s.run(None, feed) for s in (open_session(net.model("it_out")), result.session))
    assert sqnr([wanted], [got]) > 30


@needs_quick_qmoe
@pytest.mark.parametrize("normalized", [0, 1])
@pytest.mark.parametrize(("config", "most", "least_sqnr"), [(FULL, 0.29, 33), (BLOCKS, 0.19, 15)])
def test_a_fused_mixture_runs_as_qmoe(normalized, config, most, least_sqnr):
    net = Net()
    result = quantized(net, mixture(net, 128, normalized=normalized, shunned=1), config=config)
    assert result.kernel("it") == "QMoE" and result.int8("it") and result.summary.int8_percent == 100
    assert size(result) < most and result.sqnr > least_sqnr
    assert any("not judged: 3 of 'it'" in note for note in result.summary.notes)


@needs_quick_qmoe
@pytest.mark.parametrize(("width", "tokens", "kernel"), [(256, 1, "QMoE"), (128, 256, "MoE"), (72, 1, "MoE")])
def test_a_mixture_is_only_stored_where_qmoe_is_slower_or_cannot_run_it(width, tokens, kernel):
    net = Net()
    result = quantized(net, mixture(net, width, tokens=tokens), config="default", target="avx2")
    assert result.kernel("it") == kernel and size(result) < 0.31 and result.sqnr > 30


def bfloat16(net, array):
    name, bits = f"weight{len(net.constants)}", (array.view(np.uint32) >> 16).astype(np.uint16)
    net.constants.append(helper.make_tensor(name, TensorProto.BFLOAT16, array.shape, bits.tobytes(), raw=True))
    return name


def widened(net, x):
    return net.Cast(x, to=TensorProto.FLOAT)


def test_bfloat16_weights_are_quantized_wherever_their_cast_stands():
    net = Net()
    ids = net.input((8,), "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 200, 8))
    x = widened(net, net.Gather(bfloat16(net, net.random(200, 128)), ids))
    x = widened(net, net.Cast(x, to=TensorProto.BFLOAT16))
    x = net.MatMul(x, widened(net, net.Transpose(bfloat16(net, net.matrix(128, 128)))), name="first")
    result = quantized(net, net.MatMul(x, widened(net, bfloat16(net, net.matrix(128, 128))), name="second"))
    assert result.int8("first", "second") and size(result) < 0.6 and result.sqnr > 30


def test_a_product_in_bfloat16_is_quantized_though_onnxruntime_cannot_run_it():
    net, plain = Net(), Net()
    weight = net.matrix(128, 128)
    x = net.Cast(net.input((8, 128)), to=TensorProto.BFLOAT16)
    y = net.Cast(net.MatMul(x, bfloat16(net, weight), name="it"), to=TensorProto.FLOAT, name="y")
    result = quantized(net, y, reference=plain.model(plain.MatMul(plain.input((8, 128)), weight, name="y")))
    assert result.int8("it") and result.sqnr > 30
