"""HardSigmoid and hard-swish stay in 8 bits between int8 convolutions."""

import pytest
from nets import WIDTH, Net
from written import FULL, quantized

SIGNED = FULL + "[profile]\nsigned_activations = true\n"


def test_a_mobile_block_has_no_conversion_inside():
    net = Net(opset=17)
    x = net.HardSwish(net.Mul(net.conv(net.input(), "first"), 3.0))
    gate = net.HardSigmoid(net.Conv(net.GlobalAveragePool(x), net.random(WIDTH, WIDTH, 1, 1)), alpha=1 / 6)
    out = quantized(net, net.conv(net.Mul(x, gate), "last"))
    conversions = [op for op in out.running_ops if op in ("QuantizeLinear", "DequantizeLinear")]
    assert len(conversions) == 2 and "HardSigmoid" not in out.running_ops and out.sqnr > 25


@pytest.mark.parametrize("config", [FULL, SIGNED])
@pytest.mark.parametrize(("alpha", "beta"), [(0.2, 0.5), (3.0, 0.0), (1.5, -0.5), (0.7, 1.2)])
@pytest.mark.parametrize("shares_a_wider_range", [False, True])
def test_it_saturates_where_the_float_one_does(config, alpha, beta, shares_a_wider_range):
    net = Net()
    y = net.HardSigmoid(net.conv(net.input()), alpha=alpha, beta=beta, name="it")
    out = quantized(net, net.Add(y, -1.5) if shares_a_wider_range else y, config=config)
    assert out.decisions["it"].int8 or config == SIGNED
    assert "HardSigmoid" not in out.written_ops and out.sqnr > 30


def test_a_falling_one_stays_float():
    net = Net()
    out = quantized(net, net.HardSigmoid(net.conv(net.input()), alpha=-0.5, name="it"))
    assert out.float("it") and out.sqnr > 30
