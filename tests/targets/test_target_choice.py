"""Which target a run gets, and what it then writes. No test here depends on a time."""

import json
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from nets import Net
from written import override, quantized, untimed

import qtool
from qtool.cli import main
from qtool.config.read import target_names
from qtool.targets import detect, local, survey
from qtool.targets.target import load_target


@pytest.fixture(autouse=True)
def _model_and_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    onnx.save(net.model(products(net, 64)), "model.onnx")
    np.save("feeds.npy", net.random(12, 64, 256))


def products(net, rows):
    return net.linear(net.Relu(net.linear(net.input((1, rows, 256)), "up", 256, 512)), "down", 512, 256)


def cpu(machine, block, speedup, features=""):
    found = {"architecture": machine, "channel_block": block, "int8_speedup": speedup, "features": {*features.split()}}
    return mock.patch.multiple(detect, **{name: mock.Mock(side_effect=[value] * 99) for name, value in found.items()})


def invoke(command):
    with untimed():
        return CliRunner().invoke(main, [*command.split(), "--threads", "1"])


def quantize(flags):
    result = invoke(f"quantize model.onnx -o out.onnx --json {flags}")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), Path("out.onnx").read_bytes()


def prices(multiply_add):
    formats = (f"{name}.multiply_add = {multiply_add}\n" for name in ("int8", "dynamic", "per-row"))
    Path("prices.toml").write_text('extends = "avx2"\n[kernels.product]\n' + "".join(formats))
    return Path("prices.toml").resolve()


def test_quick_int8_takes_the_products():
    net = Net()
    out = quantized(net, products(net, 64), config="default", target=prices(0.004))
    assert out.int8("up", "down") and out.summary.target == "prices"


def test_slow_int8_keeps_them_float_with_their_weights_in_8_bits():
    net = Net()
    out = quantized(net, products(net, 64), config="default", target=prices(0.02))
    assert out.float("up", "down") and "would not be faster" in out.decisions["up"].reason
    assert sum(array.size for array in out.initializers(np.int8)) == 2 * 256 * 512
    assert "Cast" not in out.running_ops and out.sqnr > 35


def test_the_same_slow_int8_takes_them_at_one_row():
    net = Net()
    assert quantized(net, products(net, 1), config="default", target=prices(0.02)).int8("up", "down")


@pytest.mark.parametrize(("name", "pads"), [("vnni-amd", True), ("avx2", False)])
def test_channels_are_padded_to_the_block_of_the_class(name, pads):
    net = Net()
    y = net.conv(net.Relu(net.conv(net.input(), None, 16, 24)), None, 24, 16)
    assert ("Pad" in quantized(net, y, config=override(op="Conv", path="float"), target=name).written_ops) == pads


@pytest.mark.parametrize(
    ("machine", "block", "speedup", "features", "name"),
    [
        ("x86-64", 16, 9.0, "VNNI", "vnni-amd"),
        ("x86-64", 16, 3.5, "VNNI", "vnni-amd"),
        ("x86-64", 16, 2.4, "VNNI", "vnni-intel"),
        ("x86-64", 16, 2.4, "VNNI AMX", "amx"),
        ("x86-64", 16, 2.4, "", "avx512"),
        ("x86-64", 8, 1.8, "VNNI", "avx-vnni"),
        ("x86-64", 8, 3.6, "", "avx2"),
        ("x86-64", 8, 1.8, "", "avx2"),
        ("x86-64", 8, 1.1, "", "avx2-slow"),
        ("arm64", 16, AssertionError("timed"), "", "arm64"),
    ],
)
def test_auto_takes_the_nearest_class(machine, block, speedup, features, name):
    with cpu(machine, block, speedup, features):
        assert detect.nearest_class().name == name


@pytest.mark.parametrize("machine", [("x86-64", 16, 9.0, "VNNI"), ("x86-64", 4, 2.0), ("riscv64", 1, 2.0)])
def test_auto_measures_a_cpu_that_is_far_from_every_class_once(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    measured = msgspec.structs.replace(load_target(str(prices(0.02))), name="odd")
    with cpu(*machine), mock.patch.object(local, "measure_target", return_value=measured) as measure:
        results = [quantize("--data feeds.npy --target auto")[0] for _ in range(2)]
    assert measure.call_count == 1 and [(r["target"], r["int8_layers"]) for r in results] == [("odd", 0)] * 2


def test_classes_that_only_a_measurement_tells_apart_lie_well_apart():
    classes = [load_target(name) for name in target_names()]
    for one, other in ((a, b) for a in classes for b in classes if a.int8_speedup >= b.int8_speedup and a is not b):
        if len({(each.runtime, each.architecture, each.channel_block, each.features) for each in (one, other)}) == 1:
            assert one.int8_speedup / other.int8_speedup > 1.5, (one.name, other.name)


def test_the_class_is_reported_stored_and_saved_and_gives_the_same_bytes():
    with cpu("x86-64", 8, 1.0):
        result, written = quantize("--data feeds.npy --target auto --save-config saved.toml")
    stored = {entry.key: entry.value for entry in onnx.load("out.onnx").metadata_props}
    assert result["target"] == json.loads(stored["qtool.decisions"])["target"] == "avx2-slow"
    assert quantize("--data feeds.npy --config saved.toml")[1] == written
    printed = invoke("quantize model.onnx -o out.onnx --data feeds.npy --target avx2-slow").stdout
    assert "avx2-slow" in printed and Path("out.onnx").read_bytes() == written


def test_a_calibration_serves_any_target():
    qtool.calibrate("model.onnx", "feeds.npy", "calibration", threads=1)
    layers = [
        quantize(f"--calibration calibration --target {name}")[0]["int8_layers"] for name in (prices(0.02), "avx2")
    ]
    assert layers == [0, 2]


def test_a_saved_config_finds_its_price_file_from_anywhere():
    Path("configs").mkdir()
    written = quantize(f"--data feeds.npy --target {prices(0.02).name} --save-config configs/saved.toml")[1]
    assert quantize("--data feeds.npy --config configs/saved.toml")[1] == written


def test_the_flag_wins_over_the_config_and_that_over_the_environment(monkeypatch):
    monkeypatch.setenv("QTOOL_TARGET", "arm64")
    Path("own.toml").write_text('extends = "dynamic"\ntarget = "avx2"\n')
    flags = "--config dynamic", "--config own.toml", "--config own.toml --target avx512"
    assert [quantize(each)[0]["target"] for each in flags] == ["arm64", "avx2", "avx512"]


def test_nothing_is_timed_for_a_config_that_uses_no_prices():
    with cpu("x86-64", 8, AssertionError("timed")):
        assert quantize("--data feeds.npy --config full --target auto")[0]["target"] is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--target avx-2 -o out", "did you mean 'avx2'"), ("--target prices.toml -o prices.toml", "prices.toml")],
)
def test_a_wrong_target_or_one_that_would_be_overwritten_is_bad_input(flags, words):
    before = prices(0.02).read_text()
    result = invoke(f"quantize model.onnx --data feeds.npy {flags}")
    assert result.exit_code == 2 and words in result.stderr and Path("prices.toml").read_text() == before


def test_measure_writes_a_file_that_quantize_takes():
    smallest = sorted(
        survey.layer_shapes(), key=lambda shape: -shape.rows * shape.inputs * shape.outputs * shape.groups
    )
    few = {"MAPS": [(1, 16, 8, 8)], "SEQUENCES": [(1, 4, 64)], "layer_shapes": {s.kind: s for s in smallest}.values}
    with mock.patch.multiple(survey, **few):
        result = invoke("measure -o here.toml --json")
    assert result.exit_code == 0, result.stderr
    measured, document = load_target("here.toml"), json.loads(result.stdout)
    assert measured.kernels["product"]["float"] != load_target(document["nearest"]).kernels["product"]["float"]
    assert quantize("--data feeds.npy --target here.toml")[0]["target"] == document["cpu"] == measured.name
