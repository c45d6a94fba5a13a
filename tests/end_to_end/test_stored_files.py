"""Files that a release has written open in every later one. Never write `stored/` again: add to it."""

import json
import shutil
from pathlib import Path

import pytest
from bad_luck import run


@pytest.fixture(autouse=True)
def _stored(_working_directory):
    shutil.copytree(Path(__file__).with_name("stored"), ".", dirs_exist_ok=True)


def test_a_calibration_and_a_config_of_format_1():
    summary = json.loads(run("inspect format-1.calibration --json").stdout)["calibration"]
    assert summary["feeds"] == 6 and "x" in {tensor["name"] for tensor in summary["tensors"]}
    command = "quantize float.onnx --calibration format-1.calibration --config format-1.toml -o out --json"
    result = json.loads(run(command).stdout)
    assert (result["layers"], result["int8_layers"], result["min_sqnr"], result["passed"]) == (3, 2, 15, True)


def test_decisions_of_format_1():
    report = json.loads(run("inspect format-1.onnx --reference float.onnx --data feeds.npy --json").stdout)
    nodes = {node["name"]: node for node in report["nodes"]}
    assert (nodes["stem"]["rule"], nodes["stem"]["int8"]) == ("observe", True)
    assert (nodes["head"]["int8"], nodes["head"]["reason"]) == (False, "the head is sensitive")
    assert report["outputs"][0]["sqnr_db"] > 20
