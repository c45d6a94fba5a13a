"""Files that a release has written open in every later one. Never write `stored/` again: add to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from bad_luck import run
from nets import open_session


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


def sqnr_db(wanted, got):
    return 10 * np.log10(np.sum(np.square(wanted)) / np.sum(np.square(np.subtract(wanted, got)), initial=1e-20))


def transformer_outputs(model):
    """At the tokens that are not padding."""
    session, data = open_session(model), np.load("transformer.npz")
    rows = zip(data["input_ids"], data["attention_mask"], strict=True)
    feeds = [{"input_ids": ids[None], "attention_mask": mask[None]} for ids, mask in rows]
    return np.concatenate([session.run(None, feed)[0][feed["attention_mask"] == 1] for feed in feeds])


def stream_outputs(model):
    session, state, outputs = open_session(model), np.zeros((1, 16), np.float32), []
    for row in np.load("stream.npy"):
        y, state = session.run(["y", "h_next"], {"x": row[None], "h": state})
        outputs.append(y)
    return outputs


@pytest.mark.parametrize("config", ["default", "full", "portable"])
@pytest.mark.parametrize(("name", "outputs"), [("transformer", transformer_outputs), ("stream", stream_outputs)])
def test_a_calibration_of_release_0_1_0_still_quantizes_its_model(name, outputs, config):
    command = f"quantize {name}.onnx --calibration {name}.calibration --config {config} -o out.onnx --json"
    result = json.loads(run(command).stdout)
    assert result["passed"] and result["judged_on"] == 6
    # A preset that searches may find that layers this small gain nothing.
    assert config != "full" or result["int8_percent"] > 80
    assert sqnr_db(outputs(f"{name}.onnx"), outputs("out.onnx")) > (33 if config == "full" else 20)
