"""Each float rewrite fires where it should, leaves look-alikes alone, and changes no output."""

import math
from collections import Counter

import numpy as np
import onnx
import pytest
from nets import IMAGE, ROWS, TOKENS, WIDTH, Net, floats, open_session
from written import sqnr

from qtool import InputError
from qtool.graph.load import load_model
from qtool.graph.save import serialize
from qtool.passes import pipeline
from qtool.passes.pattern import at_each

NAMES = [rewrite.name for rewrite in (*pipeline.REWRITES, pipeline.FOLD_SCALARS)]
# These have their cases in test_decoder_rewrites.py.
DECODER_REWRITES = {
    "equal-weights",
    "shape-arithmetic",
    "tied-table",
    "rotary",
    "attention",
    "cached-keys",
    "packed-qkv",
}
SIGNAL = (3, WIDTH, 8)


def erf_gelu(n, x, half=0.5, order=0, root=2**0.5):
    gate = n.Add(n.Erf(n.Div(x, root)), 1.0)
    return [
        lambda: n.Mul(n.Mul(x, gate), half),
        lambda: n.Mul(n.Mul(half, x), gate),
        lambda: n.Mul(x, n.Mul(gate, half)),
    ][order]()


def tanh_gelu(n, x, cube, coefficient=0.044715):
    inner = n.Mul(n.Add(x, n.Mul(cube, coefficient)), math.sqrt(2 / math.pi))
    return n.Mul(n.Mul(x, 0.5), n.Add(n.Tanh(inner), 1.0))


def normalized(n, x, axis=-1, centred=True):
    y = n.Sub(x, n.ReduceMean(x, axes=[axis])) if centred else x
    return n.Div(y, n.Sqrt(n.Add(n.ReduceMean(n.Pow(y, 2.0), axes=[axis]), 1e-2)))


def flat_softmax(n, x, axis):
    return n.Reshape(n.Softmax(n.Flatten(x, axis=axis)), n.Shape(x))


def batch_norm(n, x):
    return n.BatchNormalization(x, n.random(WIDTH), n.random(WIDTH), n.random(WIDTH), 1 + n.random(WIDTH) ** 2)


def per_channel(n):
    return n.random(WIDTH, 1, 1)


def short(n, x, size=3, **attributes):
    return n.Conv(x, n.random(8, WIDTH // attributes.get("group", 1), size), n.random(8), **attributes)


def token(n, x, index=0, also=lambda n, x: x):
    return n.Gather(n.Add(also(n, n.Relu(n.linear(x))), x), np.int64(index), axis=1)


# Rewrite: cases of input shape, graph, and the operators that must result; None where the graph must stay as it is.
CASES = {
    "no-ops": [
        (ROWS, lambda n, x: n.Sin(n.Dropout(n.Identity(n.Cast(n.Concat(x, axis=0), to=1)))), "Sin"),
        (ROWS, lambda n, x: n.Identity(n.Sin(n.Div(n.Mul(1.0, n.Sub(n.Add(x, 0.0), 0.0)), 1.0))), "Sin"),
        (ROWS, lambda n, x: n.Identity(x), None),
        (ROWS, lambda n, x: n.Sin(n.Sub(0.0, x)), None),
        (ROWS, lambda n, x: n.Sin(n.Add(x, np.zeros((2, *ROWS), np.float32))), None),
    ],
    "gelu": [
        *((ROWS, lambda n, x, order=order: erf_gelu(n, x, order=order), "Gelu") for order in range(3)),
        (ROWS, lambda n, x: tanh_gelu(n, x, n.Pow(x, 3.0)), "Gelu"),
        (ROWS, lambda n, x: tanh_gelu(n, x, n.Mul(n.Mul(x, x), x)), "Gelu"),
        (ROWS, lambda n, x: erf_gelu(n, x, half=0.6), None),
        (ROWS, lambda n, x: erf_gelu(n, x, root=1.5), None),
        (ROWS, lambda n, x: erf_gelu(n, x, half=floats([[[0.5]]])), None),
        (ROWS, lambda n, x: tanh_gelu(n, x, n.Pow(x, 3.0), 0.05), None),
    ],
    "layer-norm": [
        (TOKENS, lambda n, x: n.Add(n.Mul(normalized(n, x), n.random(WIDTH)), n.random(WIDTH)), "LayerNormalization"),
        (TOKENS, lambda n, x: normalized(n, x, 2), "LayerNormalization"),
        (TOKENS, lambda n, x: n.Mul(normalized(n, x), n.random(5, 1)), "LayerNormalization Mul"),
        (TOKENS, lambda n, x: normalized(n, x, 1), None),
        (TOKENS, lambda n, x: normalized(n, x, centred=False), None),
    ],
    "softmax": [
        (("batch", 5, WIDTH), lambda n, x: flat_softmax(n, x, 2), "Softmax"),
        (("batch", 5, WIDTH), lambda n, x: flat_softmax(n, x, 1), None),
    ],
    "hard-swish": [
        (IMAGE, lambda n, x: n.Div(n.Mul(x, n.Clip(n.Add(x, 3.0), 0.0, 6.0)), 6.0), "HardSigmoid Mul"),
        (IMAGE, lambda n, x: n.Mul(n.Mul(n.Clip(n.Add(3.0, x), 0.0, 6.0), 1 / 6), x), "HardSigmoid Mul"),
        (IMAGE, lambda n, x: n.Div(n.Clip(n.Add(x, 3.0), 0.0, 6.0), 6.0), "HardSigmoid"),
        (IMAGE, lambda n, x: n.Div(n.Clip(n.Add(x, 2.0), 0.0, 6.0), 6.0), None),
        (IMAGE, lambda n, x: n.Div(6.0, n.Clip(n.Add(n.Abs(x), 3.0), 0.0, 6.0)), None),
    ],
    "canonical": [
        (IMAGE, lambda n, x: n.ReduceMean(x, axes=[-1, 2], keepdims=0), "GlobalAveragePool Flatten"),
        (IMAGE, lambda n, x: n.ReduceMean(x, axes=[1, 2]), None),
        (ROWS, lambda n, x: n.Div(n.Sub(x, 2.0), 2 + n.random(WIDTH) ** 2), "Add Mul"),
        (ROWS, lambda n, x: n.Div(2.0, n.Sub(9.0, x)), None),
        (ROWS, lambda n, x: n.Sum(n.Pow(x, 2.0), x), "Mul Add"),
        (ROWS, lambda n, x: n.Sum(n.Pow(x, 3.0), x, x), None),
        (("batch", WIDTH), lambda n, x: n.Expand(2.0, n.Shape(x)), "Shape ConstantOfShape"),
        (ROWS, lambda n, x: n.MatMul(x, n.matrix()), "Gemm"),
        (TOKENS, lambda n, x: n.MatMul(x, n.matrix()), None),
        (ROWS, lambda n, x: n.Gemm(x, n.matrix(32), n.random(1, WIDTH), transA=1, alpha=2.0), "Transpose Gemm"),
        (ROWS, lambda n, x: n.Gemm(x, n.matrix(), x, beta=0.5), "Gemm Mul Add"),
    ],
    "affine": [
        (IMAGE, lambda n, x: n.Add(n.Mul(batch_norm(n, n.conv(x)), per_channel(n)), per_channel(n)), "Conv"),
        (IMAGE, lambda n, x: batch_norm(n, n.ConvTranspose(x, n.kernel())), "ConvTranspose"),
        (ROWS, lambda n, x: batch_norm(n, n.Gemm(x, n.matrix(), transB=1)), "Gemm"),
        (ROWS, lambda n, x: n.Mul(n.Gemm(x, n.matrix(), n.random(WIDTH)), n.random(WIDTH)), "Gemm"),
        ((1, WIDTH, WIDTH, WIDTH), lambda n, x: n.Add(n.conv(x), n.random(WIDTH)), None),
        (IMAGE, lambda n, x: n.Add(batch_norm(n, y := n.conv(x)), y), None),
        (IMAGE, lambda n, x: n.Conv(batch_norm(n, n.Conv(x, w := n.constant(n.kernel()))), w), None),
        (IMAGE, lambda n, x: n.Add(n.conv(x), 3.0), None),
    ],
    "scalars": [
        (IMAGE, lambda n, x: n.Add(n.Mul(0.5, n.conv(x)), 3.0), "Conv"),
        (IMAGE, lambda n, x: n.Add(n.Relu(n.conv(x)), 3.0), None),
    ],
    "grouped-conv": [
        (IMAGE, lambda n, x: n.Conv(x, n.random(2 * WIDTH, 1, 3, 3), n.random(2 * WIDTH), group=WIDTH), "Gather Conv"),
        (IMAGE, lambda n, x: n.Conv(x, n.random(WIDTH, 4, 3, 3), group=WIDTH // 4, strides=[2, 2]), "Conv"),
        (IMAGE, lambda n, x: n.Conv(x, n.random(WIDTH, 2, 1, 3), group=WIDTH // 2), "Conv"),
        (IMAGE, lambda n, x: n.Conv(x, n.random(WIDTH, 1, 3, 3), group=WIDTH), None),
        (IMAGE, lambda n, x: n.Conv(x, n.random(8 * WIDTH, 1, 3, 3), group=WIDTH), None),
        (IMAGE, lambda n, x: n.Conv(x, n.random(2 * WIDTH, 1, 1, 1), group=WIDTH), None),
        (IMAGE, lambda n, x: n.Conv(x, n.random(WIDTH, 8, 3, 3), group=WIDTH // 8), None),
    ],
    "short-conv": [
        (SIGNAL, lambda n, x: short(n, x, pads=[1, 1]), "Transpose Pad Gather Reshape MatMul Add Transpose"),
        (SIGNAL, lambda n, x: short(n, x, 4, strides=[2]), "Transpose Reshape Gather Reshape MatMul Add Transpose"),
        (SIGNAL, lambda n, x: short(n, x, dilations=[3]), "Transpose Gather Reshape MatMul Add Transpose"),
        (("batch", WIDTH, 1), lambda n, x: short(n, x, pads=[1, 1]), "Transpose Reshape MatMul Add Transpose"),
        ((3, WIDTH, 40), short, None),
        (SIGNAL, lambda n, x: short(n, x, group=2), None),
        (SIGNAL, lambda n, x: short(n, x, auto_pad="SAME_UPPER"), None),
    ],
    "one-token": [
        (TOKENS, token, "Gather MatMul Add Relu Add Gather"),
        (TOKENS, lambda n, x: token(n, x, -1), "Gather MatMul Add Relu Add Gather"),
        (TOKENS, lambda n, x: token(n, x, 2), None),
        (TOKENS, lambda n, x: token(n, x, also=lambda n, y: n.Softmax(y, axis=1)), None),
        (TOKENS, lambda n, x: token(n, x, also=lambda n, y: n.Add(y, n.random(5, WIDTH))), None),
    ],
}  # fmt: skip


def prepared(tmp_path, net, output, only):
    """The model after the named rewrite alone, which must have passed its check and must be exact on other feeds."""
    model = net.model(output)
    onnx.save(model, tmp_path / "model.onnx")
    others = tuple(name for name in NAMES if name != only)
    result = pipeline.prepare(load_model(tmp_path / "model.onnx"), net.feeds(1), others, threads=1)
    assert result.skipped == others
    onnx.checker.check_model(rewritten := serialize(result.folded), full_check=True)
    for feed in net.feeds(3, seed=1):
        (wanted,), (got,) = (open_session(each).run(None, feed) for each in (model, rewritten))
        assert wanted.shape == got.shape and sqnr([wanted], [got]) > 100
    return rewritten.graph


def test_every_rewrite_has_cases_of_both_kinds():
    """The others have files of their own."""
    assert set(CASES) == set(NAMES[NAMES.index("no-ops") :]) - {*DECODER_REWRITES, "unmasked-attention", "experts"}
    assert all({ops is None for *_, ops in cases} == {True, False} for cases in CASES.values())


@pytest.mark.parametrize(("name", "index"), [(name, i) for name, cases in CASES.items() for i in range(len(cases))])
def test_a_rewrite(tmp_path, name, index):
    net, (shape, build, ops) = Net(opset=13), CASES[name][index]
    graph = prepared(tmp_path, net, build(net, net.input(shape)), name)
    wanted = ops.split() if ops else [node.op_type for node in net.nodes]
    assert Counter(node.op_type for node in graph.node) == Counter(wanted)


@pytest.mark.parametrize(("dilation", "kept"), [(1, False), (2, True)])
def test_an_average_pool_loses_dilations_that_do_nothing(tmp_path, dilation, kept):
    net = Net()
    y = net.AveragePool(net.input(), kernel_shape=[2, 2], dilations=[1, dilation])
    (node,) = prepared(tmp_path, net, y, "canonical").node
    assert any(attribute.name == "dilations" for attribute in node.attribute) == kept


@pytest.mark.parametrize("fed", [False, True])
def test_a_pad_loses_its_axes(tmp_path, fed):
    net, widths = Net(), [1, 2, 3, 4]
    given = net.input((4,), "widths", dtype=np.int64, draw=lambda *_: widths) if fed else widths
    graph = prepared(tmp_path, net, net.Pad(net.input(), given, None, [-1, 1]), "canonical")
    assert len(graph.node[-1].input) == 2


def test_a_resize_loses_its_axes(tmp_path):
    net, options = Net(), {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear", "axes": [3, 2]}
    y = net.Resize(net.input(), floats([0.1, 0.2, 0.7, 0.9]), None, [5, 9], **options)
    (node,) = prepared(tmp_path, net, y, "canonical").node
    assert "axes" not in [attribute.name for attribute in node.attribute]


def test_constants_and_static_axes_are_folded_but_not_dynamic_ones_or_large_fills(tmp_path):
    net = Net()
    shape = net.Shape(x := net.input(("batch", WIDTH)))
    batch, width = (net.Gather(shape, [axis]) for axis in range(2))
    y = net.Reshape(x, net.Concat(net.Mul(width, [1]), batch, axis=0))
    large = net.Expand(net.Sqrt(4.0), [1000, WIDTH, 1])
    ops = sorted(node.op_type for node in prepared(tmp_path, net, net.Add(y, large), None).node)
    assert ops == ["Add", "Concat", "Expand", "Gather", "Reshape", "Shape"]


def test_a_rewrite_that_changes_the_outputs_is_left_out_with_a_warning(tmp_path, monkeypatch, caplog):
    @at_each("Sin")
    def wrong(editor, node):
        editor.bypass(node, node.inputs[0])

    rewrites = [pipeline.Rewrite(r.name, wrong) if r.name == "gelu" else r for r in pipeline.REWRITES]
    monkeypatch.setattr(pipeline, "REWRITES", tuple(rewrites))
    net = Net()
    onnx.save(net.model(net.Cos(net.Identity(net.Sin(net.input())))), tmp_path / "model.onnx")
    result = pipeline.prepare(load_model(tmp_path / "model.onnx"), net.feeds(1), threads=1)
    assert result.skipped == ("gelu",) and [node.op_type for node in result.model.graph] == ["Sin", "Cos"]
    assert "'gelu' changes this model's outputs" in caplog.text


def test_a_constant_that_would_exhaust_the_memory_is_refused(tmp_path):
    net = Net()
    onnx.save(net.model(net.Add(net.input((1,)), net.ConstantOfShape([1 << 20, 1 << 20]))), tmp_path / "model.onnx")
    with pytest.raises(InputError, match="over the limit"):
        pipeline.prepare(load_model(tmp_path / "model.onnx"), net.feeds(1), threads=1)
