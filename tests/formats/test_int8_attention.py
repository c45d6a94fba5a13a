"""An unmasked attention runs on integers where that is asked for, or where the search finds that it pays."""

import numpy as np
import onnx
import pytest
from nets import Net, open_session
from written import override, quantize_model, untimed

import qtool

HEADS, WIDE = 2, 128
ASKED = 'extends = "dynamic"\n[layers]\nattention = true\n'


def attention(net, tokens, keys=None, *more, **attributes):
    shapes = ("batch", tokens, WIDE), *[("batch", keys or tokens, WIDE)] * 2
    inputs = (net.input(shape, name) for shape, name in zip(shapes, "qkv", strict=True))
    attributes = {"num_heads": HEADS, "scale": 0.2, "domain": "com.microsoft", "name": "attend"} | attributes
    return net.model(net.Relu(net.MultiHeadAttention(*inputs, *more, **attributes)))


def written(net, model, config, **options):
    return quantize_model(model, net.feeds(4), net.feeds(2, seed=1), config=config, **options)


@pytest.mark.parametrize(
    ("tokens", "keys", "blocks", "opset"), [(9, 9, 1, 13), ("n", "n", 1, 19), (1, 30, 1, 19), (701, 1200, 3, 13)]
)
def test_both_products_run_on_integers(tokens, keys, blocks, opset):
    net = Net(opset=opset)
    result = written(net, attention(net, tokens, keys), ASKED)
    products = result.running_ops["MatMulIntegerToFloat"] + result.running_ops["DynamicQuantizeMatMul"]
    assert result.int8("attend") and products == 2 * blocks
    assert result.sqnr > 24 and result.summary.int8_percent == 100


def test_zeros_and_a_loud_channel_do_no_harm():
    net = Net()
    result = written(net, model := attention(net, 40), ASKED)
    (feed,) = net.feeds(1)
    loud = feed | {"v": feed["v"] * np.where(np.arange(WIDE) == 0, 1e4, 1).astype(np.float32)}
    for given in (loud, *(feed | {name: 0 * feed[name]} for name in "qkv")):
        (wanted,), (got,) = (session.run(None, given) for session in (open_session(model), result.session))
        np.testing.assert_allclose(got[..., 1:], wanted[..., 1:], atol=0.2)


@pytest.mark.parametrize(
    ("more", "attributes", "config"),
    [
        ((None, None, np.zeros((1, 1, 9, 9), np.float32)), {}, ASKED),
        ((), {"unidirectional": 1}, ASKED),
        ((), {}, ASKED + override(name="attend", path="float")),
        ((), {}, "full"),
        ((), {}, "dynamic"),
    ],
)
def test_it_stays_float_with_a_mask_or_unless_asked(more, attributes, config):
    net = Net()
    result = written(net, attention(net, 9, None, *more, **attributes), config)
    assert result.float("attend") and result.sqnr > 100


@pytest.mark.parametrize(
    ("tokens", "options", "int8"),
    [
        (600, {}, True),
        (30, {}, False),
        (600, {"target": "avx2-slow"}, False),
        (600, {"min_sqnr": 50}, False),
        (600, {"config": "portable"}, False),
        (600, {"config": "[search]\nspeed = false\nfidelity = false\n"}, False),
    ],
)
def test_the_search_takes_it_for_long_inputs_if_the_target_and_the_goal_allow(tokens, options, int8):
    net = Net()
    result = written(net, attention(net, tokens), **{"config": "default", "target": "vnni-amd"} | options)
    assert result.int8("attend") == int8 and result.summary.passed


def test_a_saved_config_repeats_it_and_inspect_counts_it(tmp_path):
    net = Net()
    onnx.save(attention(net, 600), source := tmp_path / "float.onnx")
    first, again, saved = (tmp_path / name for name in ("first.onnx", "again.onnx", "saved.toml"))
    with untimed():
        qtool.quantize(source, first, data=net.feeds(4), target="vnni-amd", save_config=saved, threads=1)
        qtool.quantize(source, again, data=net.feeds(4), config=saved, threads=1)
    assert first.read_bytes() == again.read_bytes()
    assert qtool.inspect(first, threads=1).int8_percent == 100
