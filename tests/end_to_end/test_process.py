"""Faults, streams and locales: qtool as a shell or a CI job sees it."""

import json
import os
from pathlib import Path

import pytest
from bad_luck import LAYER, WIDTH, invoke, model_of, process, run, save, save_external, the_error

NOISY_READER = f"""
import os
import numpy as np
def feeds():
    print("from Python")
    os.system("echo from a child process")
    for seed in range(4):
        yield {{"x": np.random.default_rng(seed).normal(size=(1, {WIDTH}))}}
"""
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_a_fault_exits_70_and_says_how_to_report_it(monkeypatch):
    monkeypatch.delenv("QTOOL_TRACEBACK", raising=False)
    monkeypatch.setattr("qtool.api.model_run.search_model", lambda *arguments, **options: 1 / 0)
    result = invoke("quantize model.onnx --data feeds.npy -o out")
    assert result.exit_code == 70 and "ZeroDivisionError" in result.stderr and "Traceback" not in result.stderr
    assert "QTOOL_TRACEBACK=1 and report" in result.stderr
    monkeypatch.setenv("QTOOL_TRACEBACK", "1")
    assert "Traceback" in invoke("quantize model.onnx --data feeds.npy -o out").stderr


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("calibrate model.onnx -o out", 0),
        ("quantize model.onnx -o out --config full --min-sqnr 90", 1),
        ("inspect model.onnx --reference model.onnx --min-int8 50", 1),
    ],
)
def test_with_json_standard_output_is_one_document_whatever_the_reader_prints(command, code):
    Path("reader.py").write_text(NOISY_READER)
    done = process(f"{command} --data reader.py:feeds --json")
    assert (done.returncode, json.loads(done.stdout)["schema"]) == (code, 1)
    assert "from a child process" in done.stderr


@pytest.mark.parametrize("command", ["quantize model.onnx -o out", "inspect model.onnx --reference model.onnx --full"])
def test_no_colour_or_animation_without_a_terminal(command):
    done = process(f"{command} --data feeds.npy", environment={"TERM": "xterm-256color"}, errors=None)
    assert done.returncode == 0 and done.stdout
    assert not set(b"\x1b\r\b") & set(done.stdout + done.stderr)


@pytest.mark.parametrize("environment", [ASCII, {"PYTHONIOENCODING": "cp1252"}], ids=["ascii", "cp1252"])
def test_names_that_the_locale_cannot_spell(environment):
    model = model_of()
    model.graph.node[0].name = "couche/é/层"
    model.graph.node[0].output[0] = model.graph.output[0].name = "输出"
    save(model, "modèle 层.onnx")
    for command, *paths in (
        ("quantize --data feeds.npy --config full --save-config out.toml -o", "résultat 层.onnx", "modèle 层.onnx"),
        ("inspect --data feeds.npy --nodes --full --html out.html --reference", "modèle 层.onnx", "résultat 层.onnx"),
        ("inspect --markdown --nodes", "résultat 层.onnx"),
    ):
        done = process(command, *paths, environment=environment)
        assert done.returncode == 0 and done.stdout, done.stderr
    assert "couche/é/层" in Path("out.html").read_text(encoding="utf-8")


def test_a_path_that_is_not_utf_8():
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    for name in (save_external(), "weights.data"):
        Path(name).rename(folder / name)
    run("calibrate --data feeds.npy -o", folder / "ranges", folder / "split.onnx")
    run("quantize --calibration", folder / "ranges", "-o", folder / "out", folder / "split.onnx")
    run("inspect --data feeds.npy --min-sqnr 20 --reference", folder / "split.onnx", folder / "out")


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("quantize model.onnx --data feeds.npy -o out", 0),
        ("inspect model.onnx --nodes --html out", 0),
        ("inspect model.onnx --json --min-int8 50 --html out", 1),
    ],
)
def test_a_closed_pipe_changes_neither_the_work_nor_the_exit_code(command, code):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert process(command, stdout=pipe, stderr=pipe).returncode == code
    assert Path("out").exists()


def test_streams_that_were_never_open():
    done = process("quantize model.onnx --data feeds.npy -o out", preexec_fn=lambda: os.closerange(0, 3))
    assert done.returncode == 0
    run("inspect out")


def test_standard_output_on_a_full_disk():
    with Path("report.json").open("w") as file:
        limit = "import qtool.api.inspect as verb\ninspect = verb.inspect\nverb.inspect = lambda *given, **flags: "
        limit += "[inspect(*given, **flags), resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))][0]"
        done = process("inspect model.onnx --json", setup=limit, stdout=file)
    assert "standard output: cannot be written" in the_error(done.returncode, "", done.stderr)


CONFIG = 'extends = "full"\n\n[[override]]\nname = "layer"\npath = "float"\nreason = "gardé"\n'


@pytest.mark.parametrize(
    "content",
    [CONFIG.encode("utf-8-sig"), CONFIG.replace("\n", "\r\n").encode(), CONFIG.encode("utf-16")],
    ids=["byte-order mark", "CRLF", "UTF-16"],
)
def test_a_config_as_windows_saves_it_gives_the_same_model(content):
    save(model_of(LAYER.replace("[layer] y = MatMul(x, w)", "[layer] t = MatMul(x, w)  y = MatMul(t, w)")), "two.onnx")
    Path("clean.toml").write_bytes(CONFIG.encode())
    Path("mes réglages").mkdir()
    Path("mes réglages/été 1.toml").write_bytes(content)
    run("quantize two.onnx --data feeds.npy -o clean --config clean.toml")
    run("quantize two.onnx --data feeds.npy -o other --config", "mes réglages/été 1.toml")
    assert Path("other").read_bytes() == Path("clean").read_bytes()
    assert "gardé" in {node["reason"] for node in json.loads(run("inspect other --json").stdout)["nodes"]}
