"""What stays in float is named, with its share and its reason, by `quantize` and by `inspect` alike."""

from unittest import mock

import numpy as np
import pytest
from inspect_models import random, run, write
from written import untimed

import qtool


@pytest.fixture
def model(tmp_path):
    text = """g (float[N, 256] x) => (float[N, 128] y) {
        [wide] a = Gemm(x, w1) [relu] b = Relu(a) [narrow] y = MatMul(b, w2)
    }"""
    return write(tmp_path / "float.onnx", text, w1=random(256, 256) / 16, w2=random(256, 128, seed=1) / 16)


def quantized(model, **options):
    with untimed():
        return qtool.quantize(model, model.with_name("int8.onnx"), config="dynamic", threads=1, **options)


def test_both_commands_name_the_operator_and_the_reason(model):
    result = quantized(model, exclude="wide")
    report = qtool.inspect(result.output, threads=1)
    (holder,) = report.left_in_float
    assert (holder.op, holder.nodes, holder.weight_bytes) == ("Gemm", 1, 4 * 256 * 256)
    assert holder.work_percent == pytest.approx(200 / 3) and holder.weight_percent == pytest.approx(88.7, abs=0.2)
    assert holder.reason == next(row.reason for row in report.nodes if row.name == "wide")
    assert result.int8_percent == pytest.approx(report.int8_percent) == pytest.approx(100 / 3)
    (note,) = [note for note in result.notes if note.startswith("1 Gemm keeps 66.7% of the work and 88.")]
    assert note in " ".join(run(result.output).stdout.split())


def test_nothing_is_said_of_a_model_that_is_all_int8(model):
    result = quantized(model)
    assert not any("in float" in note for note in result.notes)
    assert "\nFloat " not in run(result.output).stdout


@pytest.mark.parametrize(
    ("speedup", "gain"), [(1.5, "the speed-up comes from rewrites in float"), (1.0, "int8 gains nothing on this model")]
)
def test_a_result_without_int8_layers_says_where_any_gain_comes_from(model, speedup, gain):
    times = mock.patch("qtool.analysis.execution.speed.alternate", return_value=np.full((9, 2), (speedup, 1.0)))
    with times, mock.patch("qtool.targets.choose.is_near", return_value=True):
        result = quantized(model, exclude=["wide", "narrow"])
    assert result.speedup == speedup and f"{gain}: no layer runs on an int8 kernel" in result.notes
