"""Reports that draw on qtool's own stages: previews, stored decisions and calibration files."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from inspect_models import mlp_pair, random, run, write_feeds
from nets import Net, floats
from written import FULL, untimed

from qtool.api.inspect import inspect
from qtool.api.quantize import quantize
from qtool.cli import main

ROOT = Path(__file__).parents[2]


def qtool(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--threads", "1"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


def test_a_preview_gives_rules_work_and_weights(tmp_path):
    model = mlp_pair(tmp_path)[0]
    report = inspect(model, threads=1)
    first = next(row for row in report.nodes if row.name == "first")
    assert (report.kind, report.int8_percent, report.planned_int8_percent) == ("float", 0, 100)
    assert (first.rule, first.int8, first.planned_int8) == ("observe", False, True) and first.reason
    assert (first.multiply_adds, first.weight_bytes) == (64 * 64, 64 * 64 * 4)

    config = tmp_path / "keep.toml"
    config.write_text('extends = "full"\n[[override]]\nname = "first"\npath = "float"\n')
    assert inspect(model, config=config, threads=1).planned_int8_percent == pytest.approx(100 * 10 / 74)


def test_a_preview_groups_nodes_by_family():
    result = run(ROOT / "samples/fashion.onnx")
    assert re.search(r"^Family .*\nLSTM +\d+/\d+", result.stdout, re.MULTILINE)
    assert len(result.stdout.splitlines()) < 24


def test_a_model_from_qtool_explains_itself(tmp_path):
    model, feeds = mlp_pair(tmp_path)[0], write_feeds(tmp_path / "feeds", 8, x=(16, 64))
    qtool("quantize", model, "--data", feeds, "--config", "full", "-o", tmp_path / "out.onnx")
    report = inspect(tmp_path / "out.onnx", threads=1)
    assert (report.kind, report.config, report.int8_percent, report.findings) == ("quantized", "full", 100, ())
    layers = [row for row in report.nodes if row.multiply_adds]
    assert [(row.name, row.rule, row.int8) for row in layers] == [
        ("first", "observe", True),
        ("second", "observe", True),
    ]
    assert {row.rule for row in report.nodes if row.op == "QuantizeLinear"} == {"added"}


@pytest.mark.parametrize("spike", [1, 500])
def test_a_calibration_file_shows_ranges_and_marks_outliers(tmp_path, spike):
    model, file = mlp_pair(tmp_path)[0], tmp_path / "model.calibration"
    (tmp_path / "feeds").mkdir()
    for index in range(6):
        inputs = random(200, 64, seed=index)
        inputs[0, 0] = spike
        np.savez(tmp_path / f"feeds/{index}.npz", x=inputs)
    qtool("calibrate", model, "--data", tmp_path / "feeds", "-o", file)

    found = json.loads(run(file, "--json", "--name", "x").stdout)["calibration"]
    (tensor,) = found["tensors"]
    assert (found["model"], found["feeds"], tensor["outliers"]) == ("float.onnx", 6, spike > 1)
    assert 2.4 < tensor["bulk"][1] < 2.8 and (spike == 1 or tensor["seen"][1] == spike)
    assert bool(re.search(r"^x .* outliers$", run(file).stdout, re.MULTILINE)) == (spike > 1)
    assert {*found, *tensor} <= set(re.findall(r"`(\w+)`", (ROOT / "docs/python.md").read_text()))
    assert run(file, "--markdown", "--html", tmp_path / "page.html").exit_code == 0
    assert run(file, "--min-int8", 1).exit_code == 2


def uneven_convolutions(net, loudness):
    middle = net.Relu(net.Conv(net.input((1, 64, 8, 8)), net.kernel(64, 64) * loudness[:, None, None, None]))
    return net.Conv(middle, net.kernel(64, 64) / loudness[None, :, None, None])


def uneven_normalization(net, loudness):
    normal = net.LayerNormalization(net.input((32, 64)), loudness, np.zeros(64, np.float32))
    return net.MatMul(normal, net.matrix(64, 64) / loudness[:, None])


def uneven_products(net, loudness):
    middle = net.Relu(net.MatMul(net.input((32, 64)), net.matrix(64, 64) * loudness))
    return net.MatMul(middle, net.matrix(64, 64) / loudness[:, None])


def compared_layers(folder, net, output, config):
    source, result = folder / "float.onnx", folder / "int8.onnx"
    onnx.save(net.model(output), source)
    (folder / "config.toml").write_text(config)
    with untimed():
        quantize(source, result, data=net.feeds(12), config=folder / "config.toml", threads=1)
        return inspect(result, reference=source, data=net.feeds(4, seed=1), threads=1).comparison.layers


@pytest.mark.parametrize("build", [uneven_convolutions, uneven_normalization, uneven_products])
def test_channels_that_were_rescaled_on_purpose_do_not_count_as_error(tmp_path, build):
    net = Net()
    y = build(net, floats(np.geomspace(1, 50, 64)))
    layers = compared_layers(tmp_path, net, y, FULL + "[layers]\nequalize = true\nsmoothing = 0.8\n")
    rescaled = json.loads(onnx.load(tmp_path / "int8.onnx").metadata_props[0].value)["rescaled"]
    assert rescaled.keys() & {layer.tensor for layer in layers}
    assert min(layer.sqnr_db for layer in layers) > 25


def test_clipping_where_the_next_function_is_flat_does_not_count_as_error(tmp_path):
    net = Net()
    x = net.Conv(net.input(), net.kernel(), floats([-60] * 8 + [0] * 8), name="conv")
    first = compared_layers(tmp_path, net, net.Mul(x, net.Sigmoid(x)), FULL)[1]
    assert first.node == "conv" and first.range[0] > -7 and first.sqnr_db > 30
