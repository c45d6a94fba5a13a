"""Rotating a product's input spreads its outliers, and the weights undo it."""

import numpy as np
import onnx_ir as ir
import pytest
from decoders import Sizes, feed_for, llama, merged
from nets import Net
from written import FULL, quantize_model, quantized

from qtool.graph.pieces import piece
from qtool.graph.query import rank_of
from qtool.graph.shapes import infer_shapes
from qtool.numerics.rotation import rotated, rotated_moment, rotation

SIZES = Sizes(vocabulary=2500, head_size=32, hidden=256)


def spiky(rng, shape):
    """Each row has its own outlier channel, so smoothing cannot help."""
    rows = rng.normal(size=shape).reshape(-1, shape[-1])
    rows[np.arange(len(rows)), rng.integers(0, shape[-1], len(rows))] *= 60
    return rows.reshape(shape)


def product(depth=256):
    net = Net()
    return net, net.linear(net.input(shape := (2, 24, depth), draw=lambda rng, _: spiky(rng, shape)), "it", depth, 128)


@pytest.mark.parametrize("block", [16, 32, 64])
def test_a_rotation_changes_no_product(block):
    rng = np.random.default_rng(block)
    x, w = rng.normal(size=(50, 128)), rng.normal(size=(7, 128))
    assert np.allclose(rotated(x, block) @ rotated(w, block).T, x @ w.T, atol=1e-4)
    assert np.allclose(rotated_moment(x.T @ x, block), rotated(x, block).T @ rotated(x, block), atol=1e-3)
    assert np.abs(np.ones(block) @ rotation(block)).max() < 3.5, "a common mean must not pile up"


@pytest.mark.parametrize("settings", ["per_row = true", 'smoothing = 0.5\nrounding = "compensated"'])
def test_it_removes_much_of_the_noise_of_outliers(settings):
    config = FULL + f'[layers]\nranges = "dynamic"\n{settings}\n'
    plain, turned = (quantized(*product(), config=config + line) for line in ("", "rotation = true\n"))
    assert turned.int8("it") and turned.sqnr > plain.sqnr + 5


@pytest.mark.parametrize(("depth", "ranges"), [(250, "dynamic"), (256, "static")])
def test_an_odd_width_or_a_calibrated_range_is_not_rotated(depth, ranges):
    out = quantized(*product(depth), config=FULL + f'[layers]\nranges = "{ranges}"\nrotation = true\n')
    assert out.int8("it") and "Reshape" not in out.written_ops


def test_a_tensor_that_leaves_a_probed_piece_keeps_the_rank_that_its_rotation_needs():
    net = Net()
    x = net.Relu(net.input((2, 24, 256)))
    infer_shapes(model := ir.from_proto(net.model(net.Add(net.linear(x, "it", 256, 256), x))))
    assert [rank_of(value) for value in piece(model, list(model.graph)[:2], ()).graph.outputs] == [3, 3]


def test_the_search_finds_it_when_a_goal_needs_it():
    out = quantized(*product(), config="[search]\nspeed = false\n", min_sqnr=32)
    assert out.int8("it") and out.sqnr > 31 and "Reshape" in out.written_ops


@pytest.mark.parametrize("build", [llama, merged])
@pytest.mark.parametrize("form", ["per-row", "blocks4"])
def test_a_tied_table_stays_tied(build, form):
    model = build(SIZES)
    feeds = [feed_for(model, 24, seed=seed, sizes=SIZES) for seed in range(10)]
    config = FULL + "[prepare]\nskip = []\n"
    config += f'[layers]\nranges = "dynamic"\nper_row = true\nformat = "{form}"\nsmoothing = 0.3\n'
    plain, turned = (
        quantize_model(model, feeds[:8], feeds[8:], config=config + line) for line in ("", "rotation = true\n")
    )
    tables = [array for array in turned.initializers(np.int8) if array.ndim == 2 and SIZES.vocabulary in array.shape]
    assert len(tables) == 1 and turned.summary.outputs[0].kl < 2 * plain.summary.outputs[0].kl
    assert turned.written_ops["Reshape"] > plain.written_ops["Reshape"]
