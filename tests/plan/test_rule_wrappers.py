"""A functional wrapper adds no observer, and each of its operations has exactly one."""

import pytest
from nets import WIDTH, Net
from written import FULL, quantized

KNOWN = "torch.ao.nn.quantized.modules.functional_modules.FloatFunctional"
CLASSES = FULL + '[classes]\n"my.Skip" = "FloatFunctional"\n"my.LongSkip" = "my.Skip"\n'
OPERATIONS = {
    "add": ("QLinearAdd", lambda net, a, b: net.Add(a, b, name="it")),
    "mul": ("QLinearMul", lambda net, a, b: net.Mul(a, b, name="it")),
    "cat": ("QLinearConcat", lambda net, a, b: net.Concat(a, b, axis=1, name="it")),
    "add_relu": ("QLinearAdd", lambda net, a, b: net.Relu(net.Add(a, b, name="it"))),
}


def wrapped(class_name, operation):
    net = Net()
    a, b = net.input(), net.input(name="b", spread=2)
    with net.module(class_name):
        y = OPERATIONS[operation][1](net, a, b)
    return quantized(net, y, config=CLASSES)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_subclass_is_observed_as_its_base_is_even_on_float_inputs(operation):
    base, subclass = wrapped(KNOWN, operation), wrapped("my.LongSkip", operation)
    assert base.kernel("it") == OPERATIONS[operation][0] and base.sqnr > 26
    assert base.written_ops["QuantizeLinear"] == 3  # two inputs, one result
    assert subclass.decisions == base.decisions and subclass.sqnr == base.sqnr
    assert (base.decisions["it"].family, base.decisions["it"].rule) == ("FloatFunctional", "no-observer")


def test_an_undeclared_class_is_no_wrapper():
    result = wrapped("my.FloatFunctionalHelper", "add")
    assert result.float("it") and not result.written_ops["QuantizeLinear"]


def test_every_call_of_a_shared_function_has_its_own_observer_after_the_relu():
    net = Net()
    skip = net.function("my.Join", lambda a, b: net.Relu(net.Add(a, b, name="add"), name="relu"), 2)
    x = net.conv(net.input())
    for name in ("one", "two"):
        x = skip(net.conv(x), x, name=name)
    result = quantized(net, net.conv(x))
    adds, relus = ([name for name in result.decisions if op in name] for op in ("add", "relu"))
    assert [result.decisions[name].family for name in adds] == ["FloatFunctional"] * 2
    assert [reader.name for name in adds for reader in result.nodes[name].successors()] == relus
    first, second = map(result.params_after, relus)
    assert first != second and first[1] == second[1] == 0
    assert result.written_ops["QuantizeLinear"] == 1 + 4 + 2
    assert (result.running_ops["QLinearAdd"], result.running_ops["QLinearConv"]) == (2, 4) and result.sqnr > 26


def test_a_function_that_does_more_than_a_wrapper_is_none():
    net = Net()
    block = net.function("my.Block", lambda a, b: net.Sin(net.Add(a, b, name="/add")), 2)
    result = quantized(net, net.conv(block(net.input(), net.input(name="b"))))
    assert result.float("/add") and not result.decisions["/add"].family


def test_a_wrapper_has_no_observer_for_a_scalar_or_a_shape():
    net = Net()
    x = net.input(("batch", WIDTH, 6, 6))
    with net.module("my.Skip"):
        y = net.Reshape(net.Add(x, 3.0), net.Concat(net.Shape(x, end=1), [-1], axis=0))
    assert not quantized(net, y, config=CLASSES).written_ops["QuantizeLinear"]
