"""No written weight pair can saturate, and no bias can overflow, so every CPU computes the same integers."""

import numpy as np
import pytest
from nets import Net, floats
from written import FULL, quantized

ROUNDINGS = ["nearest", "compensated"]


def crowded(net, *shape):
    """Weights in which neighbours of one sign are nearly as large as the largest."""
    signs = net.rng.choice([-1, 1], shape, p=net.rng.permutation([0.15, 0.85]))
    return floats(signs * net.rng.uniform(0.6, 1, shape))


def correlated_input(net, *shape):
    """Its channels move together, so that GPTQ has much to pass on."""
    return net.input(shape, draw=lambda rng, _: rng.standard_normal() + 0.3 * rng.standard_normal(shape))


def layer(kind, net, depth):
    """A node, and how to see its written codes as [output channel, K] in the order in which the kernel pairs them."""
    if kind in ("Conv", "grouped Conv", "Conv with a channel multiplier"):
        groups, fan_in = {"Conv": (1, depth), "grouped Conv": (2, depth)}.get(kind, (2, 1))
        y = net.Conv(correlated_input(net, 2, groups * fan_in, 6, 6), crowded(net, 16, fan_in, 3, 3), group=groups)
        return y, lambda codes: codes.transpose(0, 2, 3, 1).reshape(16, -1)
    x = correlated_input(net, 6, 4, depth) if kind in ("MatMul", "LSTM") else correlated_input(net, 24, depth)
    if kind == "LSTM":
        y = net.LSTM(x, crowded(net, 1, 32, depth), crowded(net, 1, 32, 8), hidden_size=8)
        return y, lambda codes: codes[0].T
    if kind == "transposed Gemm":
        return net.Gemm(x, crowded(net, 40, depth), transB=1), lambda codes: codes if len(codes) == 40 else codes.T
    return net.node(kind, x, crowded(net, depth, 40)), np.transpose


KINDS = ["Conv", "grouped Conv", "Conv with a channel multiplier", "MatMul", "Gemm", "transposed Gemm", "LSTM"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_pair_of_written_weights_adds_up_to_more_than_128(kind, rounding, seed):
    net = Net(seed)
    y, as_rows = layer(kind, net, depth=(3, 8, 17, 34)[seed])
    more = ("", "smoothing = 0.5", 'ranges = "dynamic"', "")[seed]
    result = quantized(net, y, config=f'{FULL}[layers]\nrounding = "{rounding}"\n{more}\n')
    written = result.initializers(np.int8)
    assert len(written) == 1 + (kind == "LSTM")
    for rows in (as_rows(codes).astype(int) for codes in written):
        sums = np.abs(rows[:, 0:-1:2] + rows[:, 1::2])
        assert 120 < sums.max() <= 128


def test_a_depthwise_convolution_cannot_saturate_and_takes_the_whole_range():
    net = Net()
    (codes,) = quantized(net, net.Conv(net.input(), crowded(net, 16, 1, 3, 3), group=16)).initializers(np.int8)
    assert (np.abs(codes).max(axis=(1, 2, 3)) == 127).all()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("kind", ["Conv", "MatMul", "Gemm"])
def test_real_kernels_agree_with_exact_integers_on_extreme_inputs(kind, rounding):
    net, shape = Net(), {"Conv": (32, 17, 3, 3), "MatMul": (4, 8, 153), "Gemm": (32, 153)}[kind]
    x = net.input(shape, draw=lambda rng, _: rng.choice([0, 1, 1, 1], shape))
    y = net.node(kind, x, crowded(net, 16, 17, 3, 3) if kind == "Conv" else crowded(net, 153, 16), name="it")
    result = quantized(net, y, config=f'{FULL}[layers]\nmethod = "minmax"\nrounding = "{rounding}"\n')
    scale, zero_point = result.params_before("it")
    assert result.int8("it") and (round(1 / scale), zero_point) == (255, 0)

    def stored(position):
        return [value.const_value.numpy() for value in result.nodes["it"].inputs[position].producer().inputs]

    codes, scales, _ = stored(1)
    matrix = (codes.reshape(16, -1).T if kind == "Conv" else codes).astype(np.int64)
    bias = stored(2)[0] if len(result.nodes["it"].inputs) > 2 else 0
    for feed, got in zip(result.feeds, result.got[y], strict=True):
        exact = (255 * feed[x].astype(np.int64).reshape(32, -1) @ matrix + bias) * (scale * scales.astype(float))
        if kind == "Conv":
            step, zero = result.params_after("it")
            assert np.abs(got.reshape(32, -1) - exact.clip(-zero * step, (255 - zero) * step)).max() < 0.501 * step
        else:
            np.testing.assert_allclose(got.reshape(32, -1), exact, rtol=1e-6)


@pytest.mark.parametrize("spread", [1, 1e-6])
@pytest.mark.parametrize("kind", ["Conv", "Gemm", "MatMul"])
@pytest.mark.parametrize("settings", ["", 'rounding = "compensated"\nsmoothing = 0.5\n'])
def test_a_channel_with_vanishing_weights_still_gives_its_bias(kind, spread, settings):
    net = Net()
    factors, bias = floats([0, 1e-6, 1e-9, 1e-12, 1e-20, 1e-30, 1e-38, 1e-44] + [1] * 8), floats(np.linspace(1, 2, 16))
    if kind == "Conv":
        y = net.Conv(net.input(spread=spread), net.kernel() * factors[:, None, None, None], bias, name="it")
    else:
        x = net.input((4, 8, 16)[kind == "Gemm" :], spread=spread)
        y = net.Add(net.MatMul(x, net.matrix() * factors, name="it"), bias)
    result = quantized(net, y, config=f"{FULL}[layers]\n{settings}")
    (codes,) = result.initializers(np.int32)
    assert result.int8("it") and np.abs(codes.astype(np.int64)).max() < 2**31 - 255 * 127 * 144
    got = np.moveaxis(result.got[y][0], 1, -1) if kind == "Conv" else result.got[y][0]
    assert np.abs(got[..., :8] - bias[:8]).max() < 0.03 and result.sqnr > 30
