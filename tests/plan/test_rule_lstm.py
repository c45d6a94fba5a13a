"""An LSTM adds no observer, whether it is one node or unrolled, and whatever its class is called."""

import numpy as np
import pytest
from nets import IMAGE, WIDTH, Net
from written import FULL, override, quantize_model, quantized

STEPS, BATCH, HIDDEN = 5, 8, 32
SEQUENCE = (STEPS, BATCH, WIDTH)


def weights(net, directions=1, fan_in=WIDTH):
    shapes = (4 * HIDDEN, fan_in), (4 * HIDDEN, HIDDEN), (8 * HIDDEN,)
    return [net.random(directions, *shape, spread=0.2) for shape in shapes]


def assert_one_int8_node(result):
    assert result.kernel("lstm") == "DynamicQuantizeLSTM" and result.decisions["lstm"].rule == "no-observer"
    assert not result.written_ops["QuantizeLinear"] and 30 < result.sqnr < 60


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("extras", ["none", "states", "lengths", "peepholes"])
def test_a_node_in_any_direction_with_any_inputs(direction, extras):
    net, count = Net(), 1 + (direction == "bidirectional")
    more = {
        "none": lambda: [],
        "states": lambda: [None, *(net.input((count, BATCH, HIDDEN), name, spread=0.5) for name in "hc")],
        "lengths": lambda: [net.input((BATCH,), "n", dtype=np.int32, draw=lambda rng, _: rng.integers(1, 6, BATCH))],
        "peepholes": lambda: [None, None, None, net.random(count, 3 * HIDDEN)],
    }[extras]()
    inputs = net.input(SEQUENCE), *weights(net, count), *more
    outputs = net.LSTM(*inputs, hidden_size=HIDDEN, direction=direction, outputs=3, name="lstm")
    assert_one_int8_node(quantized(net, *outputs))


@pytest.mark.parametrize(
    "attributes", [{"layout": 0}, {"clip": 0.5}, {"activations": ["Sigmoid", "Softsign", "Softsign"]}]
)
def test_a_node_that_gives_only_its_last_state_keeps_its_attributes(attributes):
    net = Net()
    net.LSTM(net.input(SEQUENCE), *weights(net), hidden_size=HIDDEN, outputs=["", "last"], name="lstm", **attributes)
    assert_one_int8_node(quantized(net, "last"))


def test_a_batch_first_node_which_onnxruntime_cannot_run_itself():
    def build(layout):
        net = Net()
        x, h = net.input((BATCH, STEPS, WIDTH)), net.input((BATCH, 2, HIDDEN), "h")
        x, h = (x, h) if layout else (net.Transpose(value, perm=[1, 0, 2]) for value in (x, h))
        names = ["y", "last"] if layout else ["steps", "state"]
        options = {"hidden_size": HIDDEN, "direction": "bidirectional", "layout": layout}
        net.LSTM(x, *weights(net, 2), None, h, outputs=names, name="lstm", **options)
        if not layout:
            net.Transpose("steps", perm=[2, 0, 1, 3], outputs=["y"])
            net.Transpose("state", perm=[1, 0, 2], outputs=["last"])
        return net, net.model("y", "last")

    net, model = build(1)
    assert_one_int8_node(quantize_model(model, net.feeds(8), net.feeds(4, seed=1), reference=build(0)[1]))


def test_weights_behind_slice_and_concat_are_weights():
    net = Net()

    def reordered(fan_in):
        stored = net.constant(net.random(4 * HIDDEN, fan_in, spread=0.2))
        gates = [net.Slice(stored, [i * HIDDEN], [(i + 1) * HIDDEN]) for i in (0, 3, 1, 2)]
        return net.Unsqueeze(net.Concat(*gates, axis=0), [0])

    y = net.LSTM(net.input(SEQUENCE), reordered(WIDTH), reordered(HIDDEN), hidden_size=HIDDEN, name="lstm")
    result = quantized(net, y)
    assert_one_int8_node(result)
    assert set(result.written_ops) == {"DynamicQuantizeLSTM"}


def test_stacked_nodes_are_observed_only_by_the_layer_that_reads_them():
    net = Net()
    x = net.linear(net.input(SEQUENCE), "embed")
    for name, fan_in in (("lower", WIDTH), ("upper", HIDDEN)):
        x = net.Squeeze(net.LSTM(x, *weights(net, 1, fan_in), hidden_size=HIDDEN, name=name), [1], name=f"{name}_y")
    result = quantized(net, net.linear(x, "head", HIDDEN))
    assert result.int8("embed", "lower", "upper", "head") and result.sqnr > 28
    assert result.written_ops["QuantizeLinear"] == 2 and result.params_after("lower_y") is None


def test_weights_that_are_fed_stay_float():
    net = Net()
    fed = net.input((1, 4 * HIDDEN, WIDTH), "w", spread=0.2)
    result = quantized(net, net.LSTM(net.input(SEQUENCE), fed, *weights(net)[1:], hidden_size=HIDDEN, name="lstm"))
    assert result.float("lstm") and "not constant" in result.decisions["lstm"].reason and result.sqnr == np.inf


def cell_update(net, i, f, g, o, c, mirrored=False):
    def ordered(*operands):
        return operands[::-1] if mirrored else operands

    c = net.Add(*ordered(net.Mul(*ordered(net.Sigmoid(f), c)), net.Mul(*ordered(net.Sigmoid(i), net.Tanh(g)))))
    return net.Mul(*ordered(net.Sigmoid(o), net.Tanh(c))), c


def make_cell(net, split=False, mirrored=False):
    """One step of a cell whose weights all its steps share."""
    parts, size = (4, HIDDEN) if split else (1, 4 * HIDDEN)
    layers = [
        [(net.constant(net.matrix(fan_in, size)), net.constant(net.random(size) / 5)) for fan_in in (WIDTH, HIDDEN)]
        for _ in range(parts)
    ]

    def step(x, h, c):
        sums = [net.Add(net.Gemm(x, *of_input), net.Gemm(h, *of_state)) for of_input, of_state in layers]
        gates = sums if split else net.Split(sums[0], axis=1, num_outputs=4, outputs=4)
        return cell_update(net, *gates, c, mirrored)

    return step


def assert_only_products_are_int8(result, products):
    members = [name for name, decision in result.decisions.items() if decision.family == "LSTM"]
    int8 = [name for name in members if result.decisions[name].int8]
    assert len(int8) == products and all(result.nodes[name].op_type in ("Gemm", "Conv") for name in int8)
    assert {result.decisions[name].rule for name in members} == {"no-observer"}
    assert not result.broken_promises() and result.int8(*int8) and result.sqnr > 28


@pytest.mark.parametrize(("split", "mirrored"), [(False, False), (True, False), (False, True)])
def test_an_unrolled_lstm_is_found_by_structure_with_every_name_stripped(split, mirrored):
    net = Net()
    x, step = net.input(SEQUENCE), make_cell(net, split, mirrored)
    h = c = net.constant(np.zeros((BATCH, HIDDEN), np.float32))
    for index in range(STEPS):
        h, c = step(net.Gather(x, np.int64(index)), h, c)
    for node in net.nodes:
        node.ClearField("name")
    result, parts = quantized(net, h, c), 4 if split else 1
    assert_only_products_are_int8(result, parts * (2 * STEPS - 1))  # the first state's product is a constant
    assert len(result.initializers(np.int8)) == 2 * parts
    assert result.written_ops["QuantizeLinear"] == 2 * STEPS - 1
    assert all(d.family == "LSTM" for n, d in result.decisions.items() if result.nodes[n].op_type != "Gather")


def test_a_streaming_cell_keeps_its_state_float():
    net = Net()
    states = [net.input((BATCH, HIDDEN), name, spread=0.5) for name in "hc"]
    result = quantized(net, *make_cell(net)(net.input((BATCH, WIDTH)), *states))
    assert_only_products_are_int8(result, 2)
    assert {n.inputs[0].name for n in result.nodes.values() if n.op_type == "QuantizeLinear"} == {"x", "h"}


def test_a_state_that_calibration_saw_only_as_zeros_gets_a_usable_scale():
    net = Net()
    states = [net.input((BATCH, HIDDEN), name, spread=0.0) for name in "hc"]
    model = net.model(*make_cell(net)(net.input((BATCH, WIDTH)), *states))
    later = [feed | {"h": np.tanh(net.random(BATCH, HIDDEN))} for feed in net.feeds(4, seed=1)]
    assert_only_products_are_int8(quantize_model(model, net.feeds(12), later), 2)


def test_a_convolutional_lstm_does_not_carry_codes_into_its_state():
    net = Net()
    x, h, c = (net.input(IMAGE, name) for name in "xhc")
    total = net.Add(net.conv(x, fan_out=4 * WIDTH), net.conv(h, fan_out=4 * WIDTH))
    result = quantized(net, *cell_update(net, *net.Split(total, axis=1, num_outputs=4, outputs=4), c))
    assert_only_products_are_int8(result, 2)
    assert result.running_ops["QLinearConv"] == 2 and result.written_ops["QuantizeLinear"] == 4


def test_a_gated_unit_is_no_lstm():
    net = Net()
    x = net.input()
    result = quantized(net, net.Mul(net.Sigmoid(net.conv(x), name="gate"), net.Tanh(net.conv(x))))
    assert result.int8("gate") and not any(decision.family for decision in result.decisions.values())


def in_module(class_name, as_function=False):
    """A module with no LSTM's structure, so that only its class can tell."""
    net = Net()
    x = net.input()
    if as_function:
        call = net.function(class_name, lambda x, w: net.Sigmoid(net.Conv(x, w, name="/layer"), name="/gate"), 2)
        return net, call(x, net.kernel())
    with net.module(class_name):
        return net, net.Sigmoid(net.conv(x, "/layer"), name="/gate")


CHAIN = FULL + '[classes]\n"my.Memory" = "LSTM"\n"my.Deep" = "my.Memory"\n"my.Deeper" = "my.Deep"\nBare = "my.Deep"\n'


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(
    ("class_name", "is_lstm"),
    [
        ("torch.nn.modules.rnn.LSTMCell", True),
        ("torch.ao.nn.quantizable.modules.rnn._LSTMLayer", True),
        ("my.Memory", True),
        ("my.Deeper", True),
        ("anywhere.Bare", True),
        ("my.LSTMClassifier", False),
        ("my.LSTM", False),
        ("other.Memory", False),
    ],
)
def test_a_class_is_an_lstm_by_descent_and_never_by_its_name(class_name, is_lstm, as_function):
    result = quantized(*in_module(class_name, as_function), config=CHAIN)
    assert result.int8("/layer") and (result.float if is_lstm else result.int8)("/gate")
    assert result.decisions["/gate"].family == ("LSTM" if is_lstm else "")


def test_an_override_finds_a_module_by_any_of_its_bases():
    result = quantized(*in_module("my.Deeper"), config=CHAIN + override(class_="my.Memory", path="float"))
    assert result.float("/layer") and result.sqnr > 100


def test_the_portable_preset_keeps_the_float_kernel():
    net = Net()
    config = 'extends = "portable"\n[search]\nspeed = false\nfidelity = false\n'
    y = net.LSTM(net.input(SEQUENCE), *weights(net), hidden_size=HIDDEN, name="lstm")
    result = quantized(net, net.linear(y, "head", HIDDEN), config=config)
    assert result.kernel("lstm") == "LSTM" and result.int8("head") and result.sqnr > 28
    assert [opset.domain for opset in result.proto.opset_import] == [""]
    assert not result.written_ops["DynamicQuantizeLinear"]
