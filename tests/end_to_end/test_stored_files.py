"""Files that a release has written open in every later one. Never write `stored/` again: add to it."""

import json
import shutil
import tomllib
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from bad_luck import run
from nets import open_session

from qtool.decisions import stored_decisions
from qtool.targets.target import load_target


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


def json_of(command):
    return json.loads(run(f"{command} --json").stdout)


def entries(table, place=()):
    """Each value of a nested table, with the keys that lead to it."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from entries(value, (*place, key))
        else:
            yield (*place, key), tuple(value) if isinstance(value, list | tuple) else value


def test_a_price_file_of_release_0_2_0():
    written = tomllib.loads(Path("0.2.0/prices.toml").read_text())
    assert set(entries(written)) <= set(entries(msgspec.to_builtins(load_target("0.2.0/prices.toml"))))
    result = json_of("quantize float.onnx --data feeds.npy --target 0.2.0/prices.toml -o out.onnx")
    assert result["passed"] and result["target"] == written["name"]


def test_feeds_that_release_0_2_0_recorded_give_the_model_that_their_source_gives():
    run("quantize float.onnx --data 0.2.0/recorded/float --config full -o recorded.onnx")
    run("quantize float.onnx --data feeds.npy --config full -o direct.onnx")
    assert Path("recorded.onnx").read_bytes() == Path("direct.onnx").read_bytes()


@pytest.mark.parametrize("source", ["--data 0.2.0/recorded/decoder", "--calibration 0.2.0/decoder.calibration"])
def test_a_decoders_feeds_and_calibration_of_release_0_2_0(source):
    result = json_of(f"quantize 0.2.0/decoder.onnx {source} --config full -o out.onnx")
    assert result["int8_percent"] > 50 and "step" in {rate["phase"] for rate in result["rates"]}
    feed = dict(np.load("0.2.0/recorded/decoder/0000.npz"))
    assert sqnr_db(*(open_session(model).run(["logits"], feed) for model in ("0.2.0/decoder.onnx", "out.onnx"))) > 20


def test_a_calibration_of_release_0_2_0_keeps_its_labels_and_where_its_feeds_came_from():
    command = "quantize float.onnx --calibration 0.2.0/labelled.calibration --config full -o out.onnx"
    # The stored labels are the float model's own answers, all of which are class 2.
    assert json_of(f"{command} --max-accuracy-drop 100")["accuracy"]["reference"] == 100
    Path("wrong.txt").write_text("0\n" * 6)
    assert json_of(f"{command} --labels wrong.txt")["accuracy"]["reference"] == 0


def decisions_in(model):
    return stored_decisions({entry.key: entry.value for entry in onnx.load(model).metadata_props}, model)


def test_decisions_of_release_0_2_0():
    (entry,) = onnx.load("0.2.0/searched.onnx").metadata_props
    decisions = decisions_in("0.2.0/searched.onnx")
    assert (decisions.written_by, decisions.config, decisions.target) == ("0.2.0", "default", "avx2")
    for group in json.loads(entry.value)["groups"]:
        for name in group.pop("nodes"):
            assert group.items() <= vars(decisions.nodes[name]).items()
    moves = json_of("inspect 0.2.0/searched.onnx")["fallbacks"]
    assert sorted((move["nodes"], move["noise_percent"], move["cost_percent"]) for move in moves) == [
        (["project"], 15.2, 11.4),
        (["query", "key", "value"], 51.8, 34.3),
    ]


def test_a_config_that_release_0_2_0_saved_repeats_its_decisions():
    result = json_of("quantize transformer.onnx --data transformer.npz --config 0.2.0/saved.toml -o out.onnx")
    assert (result["passed"], result["min_sqnr"], result["target"], result["int8_layers"]) == (True, 42, "avx2", 2)
    then, now = (decisions_in(model).nodes for model in ("0.2.0/searched.onnx", "out.onnx"))
    assert [now[name] for name in ("query", "project")] == [then[name] for name in ("query", "project")]
    assert sqnr_db(transformer_outputs("0.2.0/searched.onnx"), transformer_outputs("out.onnx")) > 42
