"""Data that cannot calibrate a model gets a warning, and good data gets none."""

import numpy as np
import onnx
import pytest
from nets import ROWS, WIDTH, Net, floats

import qtool


@pytest.fixture
def warnings_for(tmp_path, caplog):
    def calibrate(model, feeds, **options):
        onnx.save(model, tmp_path / "model.onnx")
        caplog.clear()
        qtool.calibrate(tmp_path / "model.onnx", feeds, tmp_path / "stored", threads=1, **options)
        return " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")

    return calibrate


def test_constant_data(warnings_for):
    net = Net()
    model, feeds = net.model(net.linear(net.input(ROWS))), net.feeds(8)
    assert not warnings_for(model, feeds)
    assert "all feeds are the same" in warnings_for(model, feeds[:1] * 8)
    assert "one value throughout" in warnings_for(model, [{"x": np.ones(ROWS, np.float32)}] * 8)


def test_a_silent_stream_is_constant_though_its_state_moves(warnings_for):
    net = Net()
    state = net.Tanh(net.linear(net.Add(net.input(ROWS), net.input(ROWS, "h"))))
    model, options = net.model(net.linear(state), state), qtool.DataOptions(state={state: "h"})
    assert "constant" in warnings_for(model, [{"x": np.zeros(ROWS, np.float32)}] * 8, data_options=options)


@pytest.mark.parametrize(
    ("top", "front", "after", "warned"),
    [
        (255, 1, "Relu", True),
        (255, 1, "Batch", True),
        (1, 1, "Relu", False),
        (255, 255, "Relu", False),
        (255, 1, "Instance", False),
    ],
)
def test_pixels_of_0_to_255(warnings_for, top, front, after, warned):
    net, ones = Net(), floats(np.ones(WIDTH))
    x = net.input((1, 3, 8, 8), draw=lambda rng, index: rng.uniform(0, top, (1, 3, 8, 8)))
    x = net.conv(net.Div(x, float(front)), fan_in=3)
    if after != "Relu":
        x = net.node(f"{after}Normalization", x, *[ones] * (4 if after == "Batch" else 2))
    assert ("pixels from 0 to 255" in warnings_for(net.model(net.conv(net.Relu(x))), net.feeds(4))) == warned


@pytest.mark.parametrize("both", [False, True])
def test_a_branch_that_no_feed_takes(warnings_for, both):
    net = Net()
    x, flag = net.Relu(net.linear(net.input(ROWS))), net.flag(draw=lambda rng, index: both and index % 2)

    def layers():
        return net.linear(net.Relu(net.linear(x)))

    said = warnings_for(net.model(net.branch(flag, layers, layers, "choice")), net.feeds(12))
    assert not said if both else "the branch 'then_branch' of node 'choice'" in said and "else" not in said
