"""Which format a layer gets."""

import pytest
from nets import TOKENS, WIDTH, Net
from written import FULL, override, quantized

import qtool


def test_a_row_that_gives_gru_a_kernel_does_not_make_it_an_lstm():
    net = Net()
    weights = (net.random(1, 3 * 64, width, spread=0.2) for width in (WIDTH, 64))
    y = net.GRU(net.input(TOKENS), *weights, hidden_size=64, name="gru")
    out = quantized(net, y, config=FULL + '[rules.GRU]\nkernels = ["DynamicQuantizeLSTM"]\n')
    assert out.kernel("gru") == "GRU" and out.sqnr > 35
    assert "no int8 kernel for GRU" in out.decisions["gru"].reason


@pytest.mark.parametrize(("name", "kernel"), [("static", "QGemm"), ("per-row", "DynamicQuantizeMatMul")])
def test_a_format_can_be_named_and_layers_that_it_does_not_suit_keep_theirs(name, kernel):
    net = Net()
    y = net.linear(net.Reshape(net.conv(net.input(), "conv"), [-1, WIDTH]), "product")
    out = quantized(net, y, config=FULL + f'[layers]\nformat = "{name}"\n')
    assert (out.kernel("conv"), out.kernel("product")) == ("QLinearConv", kernel) and out.sqnr > 30


def test_an_unknown_format_is_refused_with_the_nearest():
    net = Net()
    with pytest.raises(qtool.InputError, match="did you mean 'per-row'"):
        quantized(net, net.conv(net.input(), "conv"), config=override(name="conv", format="per_row"))
