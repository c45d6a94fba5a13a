"""The rules on files as PyTorch's exporters write them. tests/fixtures/make_fixtures.py makes the files."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from nets import Net
from written import FULL, quantize_model

FIXTURES = Path(__file__).parents[1] / "fixtures"


def exported(name, config="full"):
    path, net = FIXTURES / f"{name}.onnx", Net()
    net.input([axis.dim_value for axis in onnx.load(path).graph.input[0].type.tensor_type.shape.dim])
    result = quantize_model(path, net.feeds(12), net.feeds(4, seed=1), config=config)
    assert not result.broken_promises() and result.sqnr > 28
    return result


def decisions_of(result, *ops):
    found = ((result.nodes.get(name), decision) for name, decision in result.decisions.items())
    return [decision for node, decision in found if node is not None and node.op_type in ops]


@pytest.mark.parametrize("name", ["memory.dynamo", "memory.functions"])
def test_a_subclass_of_a_subclass_of_lstm(name):
    result = exported(name)
    assert result.running_ops["DynamicQuantizeLSTM"] == 2 and result.written_ops["QuantizeLinear"] == 1
    assert [(head.int8, head.family) for head in decisions_of(result, "MatMul")] == [(True, "")]


@pytest.mark.parametrize(
    ("name", "weights"), [("split_gates.dynamo", 8), ("fused_gates.script", 2), ("cell_loop.unoptimized", 2)]
)
def test_an_unrolled_lstm(name, weights):
    result = exported(name)
    *gates, head = decisions_of(result, "Gemm", "MatMul")
    assert len(gates) >= weights * 2.5 and all(gate.int8 and gate.family == "LSTM" for gate in gates)
    assert head.int8 and not head.family and len(result.initializers(np.int8)) == weights + 1
    assert all(d.family == "LSTM" and not d.int8 for d in decisions_of(result, "Sigmoid", "Tanh", "Mul"))


@pytest.mark.parametrize("name", ["blocks.dynamo", "blocks.script", "blocks.functions"])
def test_wrappers_scalars_fills_and_a_cat_stay_in_8_bits(name):
    result = exported(name)
    assert (result.running_ops["QLinearConv"], result.running_ops["QLinearAdd"]) == (4, 3)
    assert result.running_ops["QuantizeLinear"] == result.running_ops["DequantizeLinear"] == 1
    assert [d.rule for d in decisions_of(result, "Where", "ScatterElements", "ScatterND", "Pad")] == ["fill"] * 3


@pytest.mark.parametrize(
    ("name", "config", "wrapped"),
    [
        ("blocks.functions", "full", 2),
        ("blocks.dynamo", "full", 0),
        ("blocks.dynamo", FULL + '[classes]\nSkip = "FloatFunctional"\n', 2),
    ],
)
def test_a_wrapper_is_known_by_its_function_or_its_declaration(name, config, wrapped):
    assert [add.family for add in decisions_of(exported(name, config), "Add")].count("FloatFunctional") == wrapped


def test_the_files_name_no_source_file():
    contents = [path.read_bytes() for path in FIXTURES.glob("*.onnx")]
    assert len(contents) == 8 and not any(re.search(rb"\w\.py\b|site-packages", content) for content in contents)
