"""The command: gates, exit codes, filters, and the text and JSON that it prints."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from inspect_models import codes, mlp_pair, qdq, random, run, write, write_feeds

from qtool.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Arguments that compare a model, half of it in int8 and rather coarse, with its reference."""
    folder = tmp_path_factory.mktemp("pair")
    reference, model = mlp_pair(folder, middle_scale=0.5)
    proto = onnx.load(model)
    (last,) = [node for node in proto.graph.node if node.name == "second"]
    last.input[1] = "float_w2"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(random(64, 10, seed=2) / 8, "float_w2"))
    onnx.save(proto, model)
    return model, "--reference", reference, "--data", write_feeds(folder / "feeds", x=(16, 64))


@pytest.mark.parametrize(
    ("flag", "met", "missed"),
    [("--min-int8", 80, 90), ("--min-sqnr", 10, 30), ("--min-speedup", 0.0001, 10000), ("--min-agreement", 50, 100)],
)
def test_each_gate_passes_and_fails(measured, flag, met, missed):
    passing = run(*measured, flag, met)
    assert passing.exit_code == 0 and re.search(rf"passed +{flag}: [\d.]+.* meets {met}", passing.stdout)
    failing = run(*measured, flag, missed, "--json")
    document = json.loads(failing.stdout)
    (gate,) = document["gates"]
    assert failing.exit_code == 1 and not document["passed"] and gate["value"] < gate["limit"] == missed
    assert re.search(rf"{flag}: [\d.]+.* is below {missed}", failing.stderr)


def test_a_float_model_misses_the_int8_gate_whatever_a_config_would_do(measured):
    result = run(measured[2], "--min-int8", 1, "--quiet")
    assert (result.exit_code, result.stdout) == (1, "") and "0.0% is below 1%" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--min-sqnr", 20], "add --reference"),
        (["--min-speedup", 1], "add --reference"),
        (["--min-agreement", 90], "add --reference"),
        (["--min-int8", "nan"], "not a finite number"),
        (["--min-int8", 101], "not in the range"),
        (["--reference", "float.onnx"], "add --data"),
        (["--labels", "labels.txt"], "add --reference"),
        (["--config", "full"], "is quantized"),
        (["--json", "--markdown"], "choose one"),
        (["--name", "frist"], "did you mean 'first'"),
        (["--op", "Matmul"], "did you mean 'MatMul'"),
    ],
)
def test_bad_usage_exits_2(measured, arguments, message):
    result = run(measured[0], *arguments)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_gates_with_nothing_to_measure_are_refused(tmp_path):
    model = write(tmp_path / "m.onnx", "g (float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }")
    feeds = write_feeds(tmp_path / "feeds", x=(16, 1))
    for arguments in (["--min-int8", 0], ["--reference", model, "--data", feeds, "--min-agreement", 0]):
        result = run(model, *arguments)
        assert result.exit_code == 2 and "cannot be measured" in result.stderr


def test_models_that_onnxruntime_refuses_and_unlike_references(measured, tmp_path):
    header = "g (float[N, 64] x) => (float[N, 10] y)"
    unknown = write(tmp_path / "unknown.onnx", f"{header} {{ y = com.microsoft.Nothing(x) }}")
    failing = write(tmp_path / "failing.onnx", f"{header} {{ y = Reshape(x, to) }}", to=np.array([-1, 10]))
    renamed = write(tmp_path / "renamed.onnx", "g (float[N, 64] x) => (float[N, 64] other) { other = Neg(x) }")
    model, _, reference, _, feeds = measured
    for arguments, culprit, fact in [
        ([unknown], unknown, "cannot load"),
        ([failing], failing, "cannot run"),
        ([failing, "--reference", reference, "--data", feeds], failing, "cannot run"),
        ([model, "--reference", unknown, "--data", feeds], unknown, "cannot load"),
        ([model, "--reference", failing, "--data", feeds], failing, "cannot run"),
        ([model, "--reference", renamed, "--data", feeds], renamed, "has the outputs other"),
    ]:
        result = run(*arguments)
        assert result.exit_code == 2 and f"error: {culprit}: " in result.stderr and fact in result.stderr


def test_declared_shapes_serve_when_made_up_input_does_not(tmp_path):
    text = f"""g (float[3, 32] x, int64[1] row) => (float[1, 8] y) {{
        {qdq("x", "a")} w = DequantizeLinear(w_q, w_s) b = MatMul(a, w) far = Mul(row, hundred) y = Gather(b, far)
    }}"""
    constants = {"s": np.float32(0.1), "z": np.uint8(9), "hundred": np.int64(100), **codes("w", random(32, 8))}
    document = json.loads(run(write(tmp_path / "m.onnx", text, **constants), "--json").stdout)
    assert (document["shapes"], document["multiply_adds"], document["int8_percent"]) == ("declared", 3 * 32 * 8, 100)
    assert "shapes-unknown" in [finding["code"] for finding in document["findings"]]


def test_the_page_never_replaces_an_input(measured, tmp_path):
    model, feed = measured[0], measured[4] / "000.npz"
    for target in (model, feed, tmp_path):
        before = target.is_file() and target.read_bytes()
        assert run(*measured, "--html", target).exit_code == 2
        assert before == (target.is_file() and target.read_bytes())


def test_json_has_the_contract_keys_and_all_are_documented(measured):
    document = json.loads(run(*measured, "--json", "--min-sqnr", 0).stdout)
    assert document["schema"] == 1 and document["speedup"] > 0 and document["outputs"][0]["name"] == "y"
    assert all({"name", "op", "int8", "kernel", "rule", "reason"} <= node.keys() for node in document["nodes"])

    def keys(item):
        if isinstance(item, dict):
            return set(item).union(*map(keys, item.values()))
        return set().union(*map(keys, item)) if isinstance(item, list) else set()

    assert keys(document) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/python.md").read_text()))


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["--op", "MatMul"], ["first", "second"]),
        (["--op", "QLinear*", "--name", "f*", "--name", "r*"], ["first", "relu"]),
        (["--op", "MatMul", "--only", "float"], ["second"]),
        (["--op", "MatMul", "--only", "flagged"], ["second"]),
    ],
)
def test_filters(measured, arguments, names):
    assert [node["name"] for node in json.loads(run(measured[0], *arguments, "--json").stdout)["nodes"]] == names
    assert [line.split()[0] for line in run(measured[0], *arguments).stdout.splitlines()[1 : len(names) + 1]] == names


def test_unnamed_nodes_and_functions_get_rows_of_their_own(tmp_path):
    text = f"""g (float[2, 32] x) => (float[2, 32] y) {{
        b = local.Layer(x, w_q, w_s, s, z) y = local.Layer(b, w_q, w_s, s, z)
    }}
    <domain: "local", opset_import: ["": 17]>
    Layer (x, codes, scale, s, z) => (y) {{ {qdq("x", "a")} w = DequantizeLinear(codes, scale) y = MatMul(a, w) }}"""
    header = '<ir_version: 8, opset_import: ["": 17, "local": 1]>'
    model = write(tmp_path / "m.onnx", text, header, s=np.float32(0.1), z=np.uint8(9), **codes("w", random(32, 32)))
    nodes = json.loads(run(model, "--json").stdout)["nodes"]
    assert len({node["name"] for node in nodes}) == len(nodes) == 8
    assert [node["int8"] for node in nodes if node["op"] == "MatMul"] == [True, True]


@pytest.mark.parametrize(
    ("words", "offered"), [("--min-s", {"--min-sqnr", "--min-speedup"}), ("--config d", {"default", "dynamic"})]
)
def test_shell_completion(words, offered):
    line = f"qtool inspect {words}"
    environment = {"_QTOOL_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
    result = CliRunner().invoke(main, env=environment, prog_name="qtool")
    assert {item.removeprefix("plain,") for item in result.stdout.split()} == offered


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
def test_the_ci_script_gates_the_sample(tmp_path):
    summary = tmp_path / "job summary.md"
    environment = os.environ | {
        "QTOOL": str(Path(sys.executable).with_name("qtool")),
        "MIN_SPEEDUP": "0.01",
        "GITHUB_STEP_SUMMARY": str(summary),
    }
    script = [ROOT / "samples/ci.sh", tmp_path / "out put"]
    passing = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert passing.returncode == 0, passing.stderr
    assert summary.read_text().count("| passed |") == 4 and (tmp_path / "out put/report.html").is_file()
    gate_only = tmp_path / "gate only"  # the model is there already
    gate_only.write_text(f'#!/bin/sh\n[ "$1" != inspect ] || exec "{environment["QTOOL"]}" "$@"\n')
    gate_only.chmod(0o755)
    stricter = environment | {"QTOOL": str(gate_only), "MIN_SQNR": "150"}
    failing = subprocess.run(script, env=stricter, capture_output=True, text=True)
    assert failing.returncode == 1 and "is below 150 dB" in failing.stderr and "| MISSED |" in summary.read_text()
