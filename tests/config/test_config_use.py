"""Overrides, exclusions, changed rows and presets, by their effect on the written model."""

import numpy as np
import pytest
from nets import IMAGE, ROWS, TOKENS, WIDTH, Net
from written import FULL, override, quantized

from qtool import InputError
from qtool.config.schema import PATHS
from qtool.decisions import stored_decisions

BETWEEN = {
    "nothing": lambda net, x: x,
    "Relu": lambda net, x: net.Relu(x),
    "Reshape": lambda net, x: net.Reshape(x, [2, WIDTH, 4, -1]),
    "MaxPool": lambda net, x: net.MaxPool(x, kernel_shape=[1, 1], strides=[1, 2]),
    "Transpose": lambda net, x: net.Transpose(x, perm=[0, 1, 3, 2]),
}
NAMES = ("/stem/conv", "/body/conv", "/head/conv")


def chain(between="nothing"):
    net = Net()
    x = net.input((2, WIDTH, 8, 8))
    for name in NAMES:
        x = BETWEEN[between](net, net.conv(x, name))
    return net, x


def keeps_weight(net, result, name):
    (node,) = (node for node in net.nodes if node.name == name)
    (original,) = (tensor for tensor in net.constants if tensor.name == node.input[1])
    return result.nodes[name].inputs[1].const_value.tobytes() == original.raw_data


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("excluded", NAMES)
def test_an_excluded_convolution_runs_in_float_with_its_own_weights(excluded, between):
    net, y = chain(between)
    result = quantized(net, y, exclude=excluded)
    assert result.running_ops["QLinearConv"] == 2 and result.float(excluded) and keeps_weight(net, result, excluded)
    assert result.decisions[excluded].reason == f"excluded by --exclude '{excluded}'" and result.sqnr > 26


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.linear(x, "it", 64, 64),
        lambda net, x: net.linear(net.Reshape(x, [2, -1, 64]), "it", 64, 64),
        lambda net, x: net.Gemm(x, net.matrix(64, 64), net.random(64), name="it"),
        lambda net, x: net.Relu(net.MatMul(x, net.matrix(64, 64), name="it")),
    ],
)
def test_a_float_product_after_codes_stays_float(middle, store):
    net = Net()
    y = net.linear(middle(net, net.Reshape(net.conv(net.input()), [-1, 64])), "last", 64)
    result = quantized(net, y, config=FULL + override(name="it", path="float", store=store))
    assert result.float("it") and result.int8("last") and result.sqnr > 28
    assert any(array.shape == (64, 64) for array in result.initializers(np.int8 if store else np.float32))


def test_a_float_convolution_stays_float_when_the_runtime_folds_its_neighbours_into_it():
    net = Net()
    x = net.Pad(net.conv(net.input()), [0, 0, 1, 1] * 2, name="it_pad")
    y = net.conv(net.Mul(net.Conv(x, net.kernel(), name="it"), 0.5))
    assert quantized(net, y, exclude="it*").running_ops["QLinearConv"] == 2


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, a, b: net.Add(a, b, name="it"),
        lambda net, a, b: net.Concat(a, b, axis=2, name="it"),
        lambda net, a, b: net.Sigmoid(net.Add(a, b), name="it"),
        lambda net, a, b: net.Where(net.Greater("x", 0.0), a, b, name="it"),
        lambda net, a, b: net.MatMul(a, b, name="it"),
    ],
)
def test_an_excluded_operator_is_not_fused_with_its_neighbours_conversions(middle):
    net = Net()
    x = net.input()
    result = quantized(net, net.conv(middle(net, net.conv(x), net.conv(x))), exclude="it")
    assert result.float("it") and result.running_ops["QLinearConv"] == 3


def test_a_layer_is_excluded_by_the_name_of_a_node_that_was_folded_into_it():
    net = Net()
    y = net.Mul(net.conv(net.input(), "conv"), 1 + net.random(WIDTH, 1, 1) / 5, name="gain")
    assert quantized(net, net.conv(y), exclude="gain").float("conv")


def test_a_pattern_for_a_node_that_was_folded_away_only_warns(caplog):
    net = Net()
    assert quantized(net, net.conv(net.Identity(net.input(), name="noop"), "conv"), exclude="noop").int8("conv")
    assert "--exclude 'noop' matches only nodes that were folded away" in caplog.text


def test_the_last_override_wins_and_a_flag_wins_over_it():
    config = FULL + override(op="Conv", path="float") + override(name="/[bh]*", op="Conv", path="observe")
    result = quantized(*chain(), config=config, exclude=["/head/*"])
    assert result.float("/stem/conv", "/head/conv") and result.int8("/body/conv")


def test_an_op_is_matched_as_the_file_spells_it():
    net = Net()
    result = quantized(net, net.linear(net.input(ROWS), "it"), config=FULL + override(op="MatMul", path="float"))
    assert result.nodes["it"].op_type == "Gemm" and result.float("it")


@pytest.mark.parametrize("pattern", ["my.Head", "Head", "my.*"])
def test_an_override_by_class(pattern):
    net = Net()
    x = net.conv(net.input(), "stem")
    with net.module("my.Head"):
        y = net.conv(x, "head")
    result = quantized(net, y, config=FULL + override(class_=pattern, path="float"))
    assert result.int8("stem") and result.float("head")


def test_an_override_can_ask_for_an_operator_on_float_inputs():
    net = Net()
    y = net.Add(net.input(), net.input(name="b"), name="it")
    assert quantized(net, y, config=FULL + override(name="it", path="observe")).kernel("it") == "QLinearAdd"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.conv(x, "it"),
        lambda net, x: net.Slice(x, [0], [1], name="it"),
        lambda net, x: net.Pad(x, [0, 0, 1, 1] * 2, name="it"),
        lambda net, x: net.Add(x, net.Sigmoid(x), name="it"),
        lambda net, x: net.Tanh(x, name="it"),
    ],
)
def test_any_path_on_any_node_runs_as_its_decision_says(middle, path):
    net = Net()
    y = net.conv(middle(net, net.conv(net.input())))
    result = quantized(net, y, config=FULL + override(name="it", path=path))
    assert not result.broken_promises() and result.sqnr > 28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "head/*"}, r"--exclude 'head/\*': matches no node; did you mean '/head/\*'\?"),
        ({"config": FULL + override(op="conv", path="float")}, r"op 'conv' matches no node; did you mean 'Conv'\?"),
        ({"config": FULL + override(name="/stem/conv", op="Relu", path="float")}, "all of its patterns at once"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        quantized(*chain("Relu"), **options)


def test_a_declared_class_that_the_model_lacks_only_warns(caplog):
    assert quantized(*chain(), config=FULL + '[classes]\n"my.Memory" = "LSTM"\n').int8(*NAMES)
    assert "no module of the declared class 'my.Memory'" in caplog.text


def test_a_new_row_is_all_that_an_operator_needs():
    net = Net()
    y = net.conv(net.Compress(net.conv(net.input()), np.arange(6) % 2 == 0, axis=3, name="it"))
    assert quantized(net, y).float("it")
    result = quantized(net, y, config=FULL + '[rules.Compress]\npath = "share"\ndirect = true\n')
    assert result.int8("it") and result.running_ops["QuantizeLinear"] == 1 and result.sqnr > 28


@pytest.mark.parametrize("op", ["Sigmoid", "Relu"])
def test_a_row_can_be_sent_to_float(op):
    net = Net()
    result = quantized(
        net, net.node(op, net.conv(net.input()), name="it"), config=FULL + f'[rules.{op}]\npath = "float"\n'
    )
    assert result.float("it") and result.decisions["it"].reason == f"the rule table leaves {op} in float"


def test_a_changed_key_leaves_the_rest_of_its_row():
    net = Net()
    y = net.Add(net.conv(net.input()), 3.0, name="it")
    result = quantized(net, y, config=FULL + '[rules.Add]\nwith_scalar = "propagate"\n')
    assert result.kernel("it") == "QLinearAdd" and result.params_before("it") != result.params_after("it")


def test_the_dynamic_preset_needs_no_data_and_suits_any_magnitude():
    net = Net()
    x = net.Reshape(net.conv(net.input(IMAGE, spread=1e3), "conv"), [2, -1, WIDTH])
    hidden = net.Relu(net.linear(x, "first"))
    result = quantized(net, net.linear(hidden, "left"), net.linear(hidden, "right"), config="dynamic", data=None)
    assert result.float("conv") and result.kernel("first") == "DynamicQuantizeMatMul" and result.int8("left", "right")
    assert not result.written_ops["QuantizeLinear"] and result.summary.outputs == () and result.sqnr > 30


def test_a_static_preset_asks_for_data():
    net = Net()
    with pytest.raises(InputError, match="give --data or --calibration"):
        quantized(net, net.linear(net.input(TOKENS)), data=None)


def test_a_saved_config_gives_the_same_model(tmp_path):
    config = FULL + '[layers]\nmethod = "minmax"\n[rules.Relu]\npath = "float"\n' + override(op="Conv", smoothing=0.5)
    first = quantized(*chain("Relu"), config=config, exclude="/head/*", save_config=tmp_path / "saved.toml")
    assert quantized(*chain("Relu"), config=(tmp_path / "saved.toml").read_text()).proto == first.proto


def test_equalization_that_is_stated_holds_for_a_float_layer_too():
    """A saved config says both of a layer that the search left in float, and must give the same model again."""
    net = Net()
    y = net.conv(net.Relu(net.conv(net.input(), "first"), name="act"), "second")
    result = quantized(net, y, config=FULL + "[layers]\nequalize = true\n" + override(name="first", path="float"))
    assert "act_out" in stored_decisions(result.model.metadata_props, "it").rescaled
    assert result.float("first") and result.int8("second") and result.sqnr > 30
