"""Initializers that are inputs too."""

import numpy as np
import onnx
import pytest
from nets import ROWS, WIDTH, Net, declare, floats, open_session
from written import quantize_model, sqnr, untimed

import qtool


def listing(model, *names):
    """The model with these initializers among its inputs, or with all."""
    chosen = (tensor for tensor in model.graph.initializer if tensor.name in names or not names)
    model.graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in chosen)
    return model


def defaults(result):
    return [value.name for value in result.session.get_overridable_initializers()]


SETTINGS = {
    "neutral divisor": (floats([1]), floats([0.25]), lambda n, y, given: n.Div(y, given)),
    "bias": (np.zeros(WIDTH, np.float32), floats(range(WIDTH)), lambda n, y, given: n.Add(y, given)),
    "shape": (np.array([4, -1]), np.array([8, -1]), lambda n, y, given: n.Cast(n.Shape(n.Reshape(y, given)), to=1)),
    "row": (np.array([0]), np.array([2]), lambda n, y, given: n.Add(y, n.Gather(n.random(3, WIDTH), given))),
    "bound": (floats(6), floats(0.5), lambda n, y, given: n.Clip(y, None, given)),
}


@pytest.mark.parametrize("in_data", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_can_still_be_fed_or_left_out(name, in_data, caplog):
    net, (default, other, use) = Net(), SETTINGS[name]
    y = net.linear(net.input(ROWS), "layer")
    model = listing(net.model(use(net, y, net.constant(default, "setting")), y), "setting")
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()
    data = [feed | {"setting": other} if in_data and i % 2 else feed for i, feed in enumerate(net.feeds(12))]
    plain, fed = net.feeds(2, seed=1)
    result = quantize_model(model, data, [plain, fed | {"setting": other}])
    assert result.int8("layer") and result.sqnr > 28 and defaults(result) == ["setting"]
    assert "cannot be fed" not in caplog.text


def test_listed_weights_become_constants_with_a_word_and_a_setting_beside_them_stays(caplog):
    net = Net()
    x = net.BatchNormalization(net.conv(net.input(), "first"), *(1 + net.random(WIDTH) ** 2 for _ in range(4)))
    x = net.Flatten(net.GlobalMaxPool(net.conv(net.Clip(x, 0.0, 6.0), "second")))
    y = net.Add(net.MatMul(x, net.Transpose(net.matrix()), name="last"), net.random(WIDTH))
    model = listing(net.model(net.Div(y, net.constant(2.0, "temperature"))))
    result = quantize_model(model, net.feeds(12), net.feeds(2, seed=1))
    assert result.int8("first", "second", "last") and defaults(result) == ["temperature"] and result.sqnr > 25
    assert "cannot be fed to the result (12: 'constant0'" in caplog.text


def test_a_weight_that_the_data_feeds_stays_an_input_by_way_of_a_calibration_file(tmp_path):
    net = Net()
    x = net.MatMul(net.linear(net.input(ROWS)), net.constant(net.matrix(), "adapter"))
    onnx.save(listing(net.model(x), "adapter"), model := tmp_path / "model.onnx")
    feeds = [feed | {"adapter": net.matrix()} if i > 4 else feed for i, feed in enumerate(net.feeds(9))]
    qtool.calibrate(model, feeds[:-1], tmp_path / "file", threads=1)
    with untimed():
        qtool.quantize(model, tmp_path / "int8.onnx", calibration=tmp_path / "file", config="full", threads=1)
    assert sqnr(*(open_session(path).run(None, feeds[-1]) for path in (model, tmp_path / "int8.onnx"))) > 28


def test_nothing_is_said_of_a_file_too_old_to_take_weights_as_inputs(caplog):
    net = Net(opset=8)
    model = net.model(net.conv(net.input()))
    model.ir_version = 3
    model.graph.input.extend(declare(tensor.name, shape=tensor.dims) for tensor in net.constants)
    assert defaults(quantize_model(model, net.feeds(4), net.feeds(1))) == [] and "cannot be fed" not in caplog.text
