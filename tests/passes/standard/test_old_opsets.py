"""Raising the opset keeps what onnxruntime did at the old one."""

import numpy as np
import pytest
from nets import Net, floats, open_session
from preparing import prepare, rewritten

from qtool.graph.save import serialize
from qtool.passes.standard.opset import convert_opset


def to_sixteen(n, x):
    sides = n.Slice(n.Cast(n.Shape(x), to=1), [2], [4])
    return n.Resize(x, n.Concat(floats([1, 1]), n.Div(floats([16, 16]), sides), axis=0))


def positive(n, *shape):
    return [1 + n.random(*shape) ** 2 for _ in range(4)]


SIDES = [(16, 16), (20, 24), (7, 23), (9, 10)]
CASES = {
    "shrinking resize": (10, lambda n, x: n.Resize(x, floats([1, 1, 0.6, 0.7]))),
    "growing resize": (10, lambda n, x: n.Resize(x, floats([1, 1, 1.7, 2.5]))),
    "mixed resize": (10, lambda n, x: n.Resize(x, floats([1, 1, 0.6, 1.7]))),
    "computed resize": (10, to_sixteen),
    "linear resize": (10, lambda n, x: n.Resize(x, floats([1, 1, 0.6, 1.7]), mode="linear")),
    "upsample 9": (9, lambda n, x: n.Upsample(x, floats([1, 1, 1.7, 2.5]))),
    "upsample 7": (7, lambda n, x: n.Upsample(x, scales=[1.0, 1.0, 1.5, 2.0], mode="linear")),
    "tensorflow resize": (11, lambda n, x: n.Resize(
        x, floats([]), floats([1, 1, 0.6, 1.7]), coordinate_transformation_mode="tf_half_pixel_for_nn"
    )),
    "reflecting pad": (10, lambda n, x: n.Pad(x, pads=[0, 0, 1, 2] * 2, mode="reflect", value=0.0)),
    "pad of doubles": (10, lambda n, x: n.Pad(n.Cast(x, to=11), pads=[0, 0, 1, 2] * 2, value=2.0)),
    "image scaler": (8, lambda n, x: n.ImageScaler(x, scale=2.0, bias=[1.0, 2.0, 3.0, 4.0])),
    "affine": (8, lambda n, x: n.Affine(x, alpha=2.0, beta=1.0)),
    "thresholded relu": (9, lambda n, x: n.ThresholdedRelu(x, alpha=0.5)),
    "batch norm by position": (7, lambda n, x: n.BatchNormalization(
        n.Slice(x, starts=[0, 0], ends=[3, 3], axes=[2, 3]), *positive(n, 4, 3, 3), spatial=0
    )),
    "layer norm": (12, lambda n, x: n.LayerNormalization(n.Transpose(x, perm=[0, 2, 3, 1]), *positive(n, 4)[:2])),
    "hardmax": (11, lambda n, x: n.Hardmax(x, axis=2)),
}  # fmt: skip


def image(net):
    return net.input((2, 4, "height", "width"), draw=lambda rng, i: rng.standard_normal((2, 4, *SIDES[i])))


@pytest.mark.parametrize("name", CASES)
def test_an_old_operator(tmp_path, name):
    net = Net(opset=CASES[name][0])
    model = net.model(CASES[name][1](net, image(net)))
    (opset,) = rewritten(tmp_path, model, net.feeds(len(SIDES))).opset_import
    assert opset.version == 13


def test_a_group_normalization_across_opset_21(tmp_path):
    net = Net(opset=18)
    model, (feed,) = net.model(net.GroupNormalization(image(net), *positive(net, 2)[:2], num_groups=2)), net.feeds(1)
    convert_opset(raised := prepare(tmp_path, model, [feed]).model, 21)
    assert np.allclose(*(open_session(each).run(None, feed)[0] for each in (model, serialize(raised))), atol=1e-4)
