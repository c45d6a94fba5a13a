"""An int8 product with a float output keeps its kernel, whatever reads that output."""

import pytest
from nets import ROWS, TOKENS, WIDTH, Net
from runtimes import IS_OLD
from written import quantized

READERS = {
    "Relu at the end": lambda net, y: [net.Relu(y)],
    "Relu, then float": lambda net, y: [net.Sin(net.Relu(y))],
    "Relu, then a layer": lambda net, y: [net.linear(net.Relu(y))],
    "Relu of an output": lambda net, y: [y, net.Sin(net.Relu(y))],
    "Relu that is read twice": lambda net, y: [relu := net.Relu(y), net.linear(relu)],
    "Relu beside another reader": lambda net, y: [net.linear(net.Relu(y)), net.Sin(y)],
    "Clip that excludes zero": lambda net, y: [net.linear(net.Clip(y, 0.5, 2.0))],
    "a layer and an output": lambda net, y: [y, net.linear(y)],
    "a layer behind a Reshape": lambda net, y: [net.linear(net.Reshape(y, [2, -1, WIDTH])), net.Sin(y)],
    "a residual": lambda net, y: [net.Add(y, net.Sin("x"))],
    "a vector": lambda net, y: [net.Add(y, net.input((WIDTH,), f"vector{len(net.inputs)}"))],
    "a scalar": lambda net, y: [net.Mul(y, 0.125)],
}
INPUTS = {
    "matrix": lambda net: net.input(ROWS),
    "static": lambda net: net.input(TOKENS),
    "dynamic": lambda net: net.input(("batch", 20, WIDTH)),
    "rank unknown to onnx": lambda net: net.Add(net.repeat(1, x := net.input(ROWS), net.Sin), net.Cos(x)),
}


@pytest.mark.parametrize("shape", INPUTS)
@pytest.mark.parametrize("reader", READERS)
def test_a_product_runs_in_int8(reader, shape):
    net = Net()
    x = INPUTS[shape](net)
    biased, bare = net.linear(x, "biased"), net.MatMul(x, net.matrix(), name="bare")
    result = quantized(net, *READERS[reader](net, biased), *READERS[reader](net, bare))
    assert result.int8("biased", "bare") and not result.broken_promises() and result.sqnr > 26


@pytest.mark.parametrize("shape", [ROWS, TOKENS])
def test_a_plain_stack_of_layers_needs_no_fence(shape):
    net = Net()
    result = quantized(net, net.linear(net.Relu(net.linear(net.linear(net.input(shape))))))
    biases = {tensor.name for tensor in result.optimized.initializer}  # onnxruntime 1.20 dequantizes these as it runs
    restored = {node.input[0] for node in result.optimized.node if node.op_type == "DequantizeLinear"}
    assert not result.written_ops["Sum"] and restored <= (biases if IS_OLD else set())
