"""The Add that holds a MatMul's bias: what its stored decision says, and what excluding it does."""

import numpy as np
import pytest
from nets import TOKENS, WIDTH, Net
from runtimes import not_on_old
from written import FULL, quantized

ANY_BATCH = ("batch", 5, WIDTH)


@pytest.mark.parametrize(
    ("shape", "layers", "int8"),
    [
        pytest.param(TOKENS, "", True, marks=not_on_old("merges an Add only with a product of matrices")),
        (ANY_BATCH, "", False),
        (ANY_BATCH, 'ranges = "dynamic"', True),
        (TOKENS, 'ranges = "dynamic"\nper_row = true', False),
    ],
)
def test_the_decision_says_where_the_bias_is_added(shape, layers, int8):
    net = Net()
    result = quantized(net, net.linear(net.input(shape), "it"), config=f"{FULL}[layers]\n{layers}\n")
    assert result.int8("it") and (result.int8 if int8 else result.float)("it_bias")


@pytest.mark.parametrize(("shape", "ranges"), [(TOKENS, "static"), (ANY_BATCH, "static"), (ANY_BATCH, "dynamic")])
def test_an_excluded_bias_stays_as_it_is(shape, ranges):
    net = Net()
    bias = net.random(WIDTH)
    y = net.Add(net.MatMul(net.input(shape), net.matrix(), name="it"), bias, name="add")
    result = quantized(
        net, net.linear(y, "next"), exclude="add", config=f"{FULL}[layers]\nsmoothing = 0.5\nranges = {ranges!r}\n"
    )
    assert result.int8("it", "next") and result.float("add") and result.sqnr > 30
    assert any(np.array_equal(array, bias) for array in result.initializers(np.float32))
