"""How each kind of layer reads its weights."""

import numpy as np
import onnx_ir as ir
import pytest

from qtool.ops.find import find_layer


def layout_of(kind, shape, **attributes):
    weight = ir.val("w", const_value=ir.Tensor(np.ones(shape, np.float32), name="w"))
    layer = find_layer(ir.node("Layer", [ir.val("x"), weight], attributes), kind, [1])
    return layer and layer.weights[0].layout


@pytest.mark.parametrize(
    ("kind", "shape", "options", "channels"),
    [
        ("conv", (6, 4, 3, 2), {}, 6),
        ("conv", (6, 2, 3), {"group": 2}, 6),
        ("transposed-conv", (4, 6, 3, 3), {}, 6),
        ("matrix", (4, 6), {}, 6),
        ("matrix", (4, 6), {"transB": 1}, 4),
        ("recurrent", (2, 8, 3), {}, 16),
        ("table", (9, 4), {}, 9),
    ],
)
def test_a_layout_turns_a_weight_into_rows_and_back(kind, shape, options, channels):
    weight, layout = np.random.default_rng(0).normal(size=shape), layout_of(kind, shape, **options)
    rows, gains = layout.rows(weight), np.arange(channels)
    assert rows.shape == (channels, layout.depth) and np.array_equal(layout.weight(rows), weight)
    assert np.array_equal(layout.rows(weight * layout.broadcast(gains)), rows * gains[:, None])


def test_a_shape_that_does_not_fit_its_kind_is_no_layer():
    assert layout_of("matrix", (2, 3, 4)) is layout_of("conv", (3, 4)) is layout_of("matrix", (0, 4)) is None


def test_a_depthwise_kernel_does_not_pair_its_weights():
    assert layout_of("conv", (8, 2, 3, 3), group=4).paired and not layout_of("conv", (8, 1, 3, 3), group=8).paired
