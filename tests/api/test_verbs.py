"""`calibrate` and `quantize` from the command line and from Python, and the package's boundaries."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from nets import ROWS, WIDTH, Net
from written import FULL, quantized, untimed

import qtool
from qtool.cli import main
from qtool.config.schema import METHODS

EVERYTHING = FULL + '[layers]\nsmoothing = 0.5\nequalize = true\nrounding = "compensated"\n'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with `model.onnx`, `other.onnx`, `feeds/` and `everything.toml`."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("model.onnx", "other.onnx")):
        net = Net(seed)
        x = net.conv(net.Relu(net.conv(net.input(("batch", WIDTH, 6, 6)), "stem")))
        onnx.save(net.model(net.linear(net.Reshape(net.Add(x, "x"), [0, -1, WIDTH]), "head")), name)
    (tmp_path / "feeds").mkdir()
    for index, feed in enumerate(net.feeds(12)):
        np.savez(tmp_path / "feeds" / f"{index:02}.npz", **feed)
    (tmp_path / "everything.toml").write_text(EVERYTHING)
    return tmp_path


def run(command, code=0):
    with untimed():
        result = CliRunner().invoke(main, [*command.split(), "--threads", "1"], catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def test_two_processes_write_the_same_bytes(folder):
    for seed in "12":
        command = f"-m qtool quantize model.onnx --data feeds --config everything.toml --threads 1 -o {seed}.onnx"
        python(*command.split(), PYTHONHASHSEED=seed)
    assert (folder / "1.onnx").read_bytes() == (folder / "2.onnx").read_bytes()


@pytest.mark.parametrize("config", ["full", "everything.toml", "dynamic", "default"])
def test_a_calibration_file_gives_the_same_bytes_as_the_data(folder, config):
    run(f"calibrate model.onnx --data feeds -o ranges --config {config}")
    run(f"quantize model.onnx --calibration ranges -o later.onnx --config {config}")
    run(f"quantize model.onnx --data feeds -o now.onnx --config {config}")
    assert (folder / "later.onnx").read_bytes() == (folder / "now.onnx").read_bytes()


def test_a_calibration_file_is_repeatable_holds_no_pickle_and_fits_only_its_model(folder):
    for name in ("ranges", "again"):
        run(f"calibrate model.onnx --data feeds -o {name}")
    assert (folder / "ranges").read_bytes() == (folder / "again").read_bytes()
    with zipfile.ZipFile(folder / "ranges") as archive:
        assert archive.namelist() == ["qtool-calibration.json", "arrays.bin"]
        assert json.loads(archive.read("qtool-calibration.json"))["format"] == 1
    assert "made for another model" in run("quantize other.onnx --calibration ranges -o out.onnx", code=2).stderr
    assert not (folder / "out.onnx").exists()


def test_json_is_one_document_with_a_schema(folder):
    calibrated = json.loads(run("calibrate model.onnx --data feeds -o ranges --json").stdout)
    assert (calibrated["schema"], calibrated["feeds"]) == (1, 12)
    summary = json.loads(run("quantize model.onnx --calibration ranges -o out.onnx --config full --json").stdout)
    assert (summary["schema"], summary["layers"], summary["int8_layers"], summary["int8_percent"]) == (1, 3, 3, 100)
    assert summary["size"] == (folder / "out.onnx").stat().st_size < summary["float_size"]
    assert [(output["name"], output["sqnr_db"] > 25) for output in summary["outputs"]] == [("head_bias_out", True)]


def test_json_of_an_exact_result_is_valid(folder):
    result = run("quantize model.onnx --data feeds -o out.onnx --config full --exclude * --json")
    assert json.loads(result.stdout)["int8_layers"] == 0


def test_the_summary_and_quiet(folder):
    command = "quantize model.onnx --data feeds -o out.onnx --config full"
    assert all(word in run(command).stdout for word in ("size", "3 of 3 layers", "speed-up", "dB"))
    assert run(command + " --quiet").stdout == ""


def test_an_input_is_never_overwritten(folder):
    before = (folder / "model.onnx").read_bytes()
    run("quantize model.onnx --data feeds -o model.onnx --config full", code=2)
    assert (folder / "model.onnx").read_bytes() == before


def test_the_range_methods_differ_on_long_tails_and_all_serve():
    scales = {}
    for method in METHODS:
        net = Net()
        x = net.input((512, WIDTH), draw=lambda rng, _: rng.laplace(size=(512, WIDTH)))
        result = quantized(net, net.linear(x, "it"), config=f'{FULL}[layers]\nmethod = "{method}"\n')
        scales[method] = result.params_before("it")[0]
        assert result.sqnr > 28, method
    assert len(set(scales.values())) == len(METHODS) and max(scales, key=scales.get) == "minmax"


def test_a_percentile_leaves_out_its_share_of_the_values():
    net = Net()
    x = net.input(ROWS, draw=lambda rng, _: rng.uniform(0, 1, ROWS))
    result = quantized(net, net.linear(x, "it"), config=FULL + '[layers]\nmethod = "percentile"\npercentile = 80\n')
    assert 255 * result.params_before("it")[0] == pytest.approx(0.8, abs=0.03)


def imported_by(code):
    names = python("-c", f"import sys\n{code}\nprint(*sys.modules)").splitlines()[-1].split()
    return {name.partition(".")[0] for name in names}


def test_help_imports_nothing_heavy():
    code = "from qtool.cli import main\nfor verb in ([], ['calibrate'], ['quantize'], ['inspect']):\n"
    loaded = imported_by(code + "    main([*verb, '--help'], standalone_mode=False)")
    assert "click" in loaded and not loaded & {"numpy", "onnx", "onnxruntime", "onnx_ir", "sympy", "PIL", "rich"}


def test_numerics_imports_no_onnx():
    code = "import pkgutil, qtool.numerics as n\nfor m in pkgutil.iter_modules(n.__path__):\n"
    loaded = imported_by(code + "    __import__('qtool.numerics.' + m.name)")
    assert "numpy" in loaded and not loaded & {"onnx", "onnxruntime", "onnx_ir"}


def test_the_public_namespace():
    verbs = {"calibrate", "quantize", "inspect", "measure", "record"}
    assert set(qtool.__all__) == verbs | {
        "CalibrateResult",
        "FolderResult",
        "MeasureResult",
        "QuantizeResult",
        "RecordResult",
        "DataOptions",
        "InputError",
        "__version__",
    }
    assert all(callable(getattr(qtool, name)) for name in qtool.__all__ if name != "__version__")
    assert not hasattr(qtool, "quantise")
