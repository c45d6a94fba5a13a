"""Models with an input of ONNX's optional type go through every verb, with it and without it."""

import numpy as np
import onnx
import pytest
from encoders import Encoder
from nets import Net, declare, open_session
from written import sqnr, untimed

import qtool
from qtool.decisions import stored_decisions

WIDTH = 64


def hinted(opset=18, dtype=np.float32):
    """A model with a layer in the branch that reads the hint, and others after it."""
    net = Net(opset=opset)
    x = net.input(("n", WIDTH), dtype=dtype)
    kind = onnx.helper.make_optional_type_proto(declare("hint", dtype, ("n", WIDTH)).type)
    net.inputs.append(onnx.helper.make_value_info("hint", kind))

    def layer(value, name):
        return net.MatMul(value, net.matrix(WIDTH, WIDTH).astype(dtype), name=name)

    def with_hint():
        return net.Add(x, layer(net.Relu(net.OptionalGetElement("hint")), "inner"))

    joined = net.branch(net.OptionalHasElement("hint"), with_hint, lambda: net.Identity(x))
    return net, net.model(layer(net.Relu(layer(joined, "first")), "second"))


def feeds_of(net, every, seed=0):
    """Feeds of which each `every`th has a hint, or none for 0."""
    pairs = enumerate(zip(net.feeds(12, seed), net.feeds(12, seed + 1), strict=True), 1)
    return [feed | ({"hint": other["x"]} if every and number % every == 0 else {}) for number, (feed, other) in pairs]


@pytest.fixture(autouse=True)
def _untimed():
    with untimed():
        yield


@pytest.mark.parametrize(
    ("opset", "dtype", "every"), [(18, np.float32, 0), (18, np.float32, 1), (15, np.float32, 2), (18, np.float16, 2)]
)
def test_calibrate_quantize_and_inspect(tmp_path, opset, dtype, every):
    net, model = hinted(opset, dtype)
    onnx.save(model, source := tmp_path / "float.onnx")
    feeds, result = feeds_of(net, every), tmp_path / "int8.onnx"
    qtool.calibrate(source, feeds, calibration := tmp_path / "calibration", threads=1)
    qtool.quantize(source, result, calibration=calibration, config="full", threads=1)
    decisions = stored_decisions({entry.key: entry.value for entry in onnx.load(result).metadata_props}, result).nodes
    assert [decisions[name].int8 for name in ("inner", "first", "second")] == [every > 0, True, True]
    before, after = open_session(source), open_session(result)
    assert [value.type for value in before.get_inputs()] == [value.type for value in after.get_inputs()]
    unseen = feeds_of(net, every, seed=5)
    assert 20 < sqnr(*([session.run(None, feed)[0] for feed in unseen] for session in (before, after))) < 60
    assert qtool.inspect(result, reference=source, data=feeds_of(net, 2), min_sqnr=10, threads=1).passed


@pytest.mark.parametrize("config", ["default", "dynamic"])
def test_the_result_serves_both_kinds_of_call(tmp_path, config):
    net, model = hinted()
    onnx.save(model, source := tmp_path / "float.onnx")
    data = None if config == "dynamic" else feeds_of(net, 2)
    qtool.quantize(source, result := tmp_path / "int8.onnx", data=data, config=config, threads=1)
    before, after = open_session(source), open_session(result)
    for feed in feeds_of(net, 2, seed=5)[:2]:
        assert sqnr(before.run(None, feed), after.run(None, feed)) > 20
    assert qtool.inspect(result, threads=1).passed


def test_an_optional_sequence_is_left_out_with_a_warning(tmp_path, caplog):
    net, _ = hinted()
    kind = onnx.helper.make_optional_type_proto(onnx.helper.make_sequence_type_proto(declare("item").type))
    net.inputs.append(onnx.helper.make_value_info("history", kind))
    onnx.save(net.model("second_out", net.OptionalHasElement("history")), source := tmp_path / "float.onnx")
    assert qtool.calibrate(source, feeds_of(net, 2), tmp_path / "calibration", threads=1).feeds == 12
    assert "the optional input 'history' is left out" in caplog.text


@pytest.mark.parametrize("first_has_mask", [False, True])
def test_an_encoder_with_an_optional_mask_keeps_its_outputs_with_and_without_it(tmp_path, first_has_mask):
    net = Encoder(opset=18)
    feeds = [
        feed if number % 2 != first_has_mask else {"ids": feed["ids"]} for number, feed in enumerate(net.feeds(12))
    ]
    mask = net.inputs.pop()
    net.inputs.append(onnx.helper.make_value_info("given", onnx.helper.make_optional_type_proto(mask.type)))
    ones = onnx.numpy_helper.from_array(np.ones(1, np.int64))
    branches = lambda: net.OptionalGetElement("given"), lambda: net.ConstantOfShape(net.Shape("ids"), value=ones)
    net.Identity(net.branch(net.OptionalHasElement("given"), *branches), outputs=["mask"])
    feeds = [{name.replace("mask", "given"): array for name, array in feed.items()} for feed in feeds]
    onnx.save(net.model(net.hidden(1)), source := tmp_path / "float.onnx")
    for options in ({"data": feeds, "config": "full"}, {"config": "dynamic"}):
        qtool.quantize(source, result := tmp_path / "int8.onnx", threads=1, **options)
        for feed in feeds[:2]:
            assert sqnr(open_session(source).run(None, feed), open_session(result).run(None, feed)) > 20
