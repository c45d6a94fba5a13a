"""Every goal reaches `quantize` from a flag, a config, a calibration file and Python."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from nets import WIDTH, Net, open_session
from onnx import TensorProto, helper
from written import untimed

import qtool
from qtool.cli import main

METRICS = """
def same(outputs, reference, feed):
    return (outputs["logits"].argmax(1) == reference["logits"].argmax(1)).mean()
def raises(outputs, reference, feed):
    raise ValueError("two\\nlines")
def nan(outputs, reference, feed):
    return 1.0 if (outputs["logits"] == reference["logits"]).all() else float("nan")
def nothing(outputs, reference, feed):
    print("chatter")
def rows(outputs, reference, feed):
    return outputs["logits"]
def short(outputs):
    return 1
"""
GOALS = {
    "min_sqnr": {"min_sqnr": 90},
    "min_agreement": {"min_agreement": 100},
    "max_kl": {"max_kl": 1e-9},
    "max_accuracy_drop": {"max_accuracy_drop": 0, "labels": "labels.npy"},
    "max_metric_drop": {"max_metric_drop": 0, "metric": "metrics.py:same"},
}
CONFIG = 'extends = "full"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A classifier with many close calls, its data, and its own answers as labels."""
    monkeypatch.chdir(tmp_path)
    net = Net()
    model = net.model(net.Identity(net.linear(net.input(("N", WIDTH)), "head", fan_out=10), outputs=["logits"]))
    x = net.random(2400, WIDTH) * np.float32([30] + [1] * (WIDTH - 1))
    labels = open_session(model).run(None, {"x": x})[0].argmax(1)
    onnx.save(model, "model.onnx")
    for suffix, part in {"": slice(None), "_a": slice(1200), "_b": slice(1200, None)}.items():
        np.save(f"x{suffix}.npy", x[part]), np.save(f"labels{suffix}.npy", labels[part])
    (tmp_path / "metrics.py").write_text(METRICS)
    with untimed():
        yield tmp_path


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--threads", "1"], catch_exceptions=False)


def quantize(*flags, data=("--data", "x.npy", "--batch-size", 200)):
    return run("quantize", "model.onnx", "-o", "out.onnx", "--json", *data, *flags)


def calibrate(part, *flags, batch=200):
    run("calibrate", "model.onnx", "--data", f"x{part}.npy", "--batch-size", batch, "-o", f"c{part}", *flags)
    return "--calibration", f"c{part}"


def as_flags(goal):
    return [word for key, value in goal.items() for word in ("--" + key.replace("_", "-"), value)]


@pytest.mark.parametrize("key", GOALS)
def test_a_goal_means_the_same_wherever_it_comes_from(folder, key):
    goal = GOALS[key]
    (folder / "goal.toml").write_text(CONFIG + "".join(f"{name} = {value!r}\n" for name, value in goal.items()))
    runs = [
        quantize("--config", "full", *as_flags(goal)),
        quantize("--config", "goal.toml"),
        quantize("--config", "goal.toml", data=calibrate("")),
    ]
    options = qtool.DataOptions(batch_size=200)
    result = qtool.quantize(
        "model.onnx", "out.onnx", data="x.npy", data_options=options, config="full", threads=1, **goal
    )
    (wanted,) = result.goals
    assert wanted.name == key.replace("_", "-") and not result.passed
    for each in runs:
        assert each.exit_code == 1 and [found["value"] for found in json.loads(each.stdout)["goals"]] == [wanted.value]


@pytest.mark.parametrize("key", GOALS)
def test_the_search_reaches_it(folder, key):
    (folder / "search.toml").write_text(CONFIG + "[search]\nfidelity = true\n")
    result = quantize("--config", "search.toml", *as_flags(GOALS[key]))
    assert result.exit_code == 0 and json.loads(result.stdout)["int8_layers"] == 0


@pytest.mark.parametrize("flags", [("--batch-size", 70), ("--batch-size", 7, "--max-feeds", 12), ("--max-feeds", 9)])
def test_labels_follow_their_samples(flags):
    result = quantize("--config", "full", "--labels", "labels.npy", data=("--data", "x.npy", *flags))
    assert json.loads(result.stdout)["accuracy"]["reference"] == 100


def test_merged_calibrations_keep_their_labels_and_all_that_they_held_out():
    files = [word for part in ("_a", "_b") for word in calibrate(part, "--labels", f"labels{part}.npy", batch=8)]
    accuracy = json.loads(quantize("--config", "full", "--max-accuracy-drop", 50, data=files).stdout)["accuracy"]
    assert (accuracy["reference"], accuracy["count"]) == (100, 2 * 60 * 8)


@pytest.mark.parametrize("first", [(), ("--labels", "labels_a.npy")])
@pytest.mark.parametrize("flags", [("--max-accuracy-drop", 1), ("--labels", "labels.npy")])
def test_merged_calibrations_need_labels_in_each(first, flags):
    result = quantize(*flags, data=(*calibrate("_a", *first), *calibrate("_b")))
    assert result.exit_code == 2 and "--labels" in result.stderr


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises", "raised ValueError in line 5 on the float model (two lines)"),
        ("nan", "returned nan for a quantized model"),
        ("nothing", "returned None"),
        ("rows", "returned array("),
        ("short", "raised TypeError on the float model"),
        ("absent", "has no function 'absent'"),
    ],
)
def test_a_broken_metric_gets_one_message(folder, function, message):
    result = quantize("--config", "full", "--metric", f"metrics.py:{function}", "--max-metric-drop", 0.1)
    assert (result.exit_code, result.stdout) == (2, "") and not (folder / "out.onnx").exists()
    assert message in result.stderr.splitlines()[-1] and result.stderr.count("error:") == 1


@pytest.mark.parametrize("key", ["min_agreement", "max_kl", "max_accuracy_drop"])
def test_a_goal_that_applies_to_no_output_is_refused(key):
    result = quantize("--output-kind", "logits=signal", *as_flags(GOALS[key]))
    assert result.exit_code == 2 and "is read as signal" in result.stderr


@pytest.mark.parametrize(("feeds", "doubted"), [(8, True), (400, False)])
def test_too_little_data_is_said(feeds, doubted):
    data = "--data", "x.npy", "--batch-size", 2, "--max-feeds", feeds
    notes = json.loads(quantize("--config", "full", "--min-agreement", 70, data=data).stdout)["notes"]
    assert any("cannot show for sure" in note for note in notes) == doubted


def test_an_output_that_is_all_nan_is_not_called_kept():
    net = Net()
    onnx.save(net.model(net.Mul(net.linear(net.input(("N", WIDTH))), np.nan)), "model.onnx")
    result = run("quantize", "model.onnx", "-o", "out.onnx", "--data", "x.npy", "--batch-size", 200)
    assert "nothing shows that it is kept" in result.stderr and "exact" not in result.stdout
    assert quantize("--min-sqnr", 20).exit_code == 2


def test_named_classes_beside_a_map_of_scores():
    """As scikit-learn's converter writes a classifier."""
    model, names = onnx.load("model.onnx"), list("jihgfedcba")
    nodes = [
        helper.make_node("Softmax", ["logits"], ["scores"]),
        helper.make_node("ZipMap", ["scores"], ["chances"], domain="ai.onnx.ml", classlabels_strings=names),
        helper.make_node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0),
        helper.make_node("Gather", ["names", "best"], ["label"]),
    ]
    row = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.node.extend(nodes), model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.initializer.append(helper.make_tensor("names", TensorProto.STRING, [10], [n.encode() for n in names]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("label", TensorProto.STRING, ["N"]))
    model.graph.output.append(helper.make_value_info("chances", helper.make_sequence_type_proto(row)))
    onnx.save(model, "model.onnx")
    np.save("sorted.npy", 9 - np.load("labels.npy"))  # a map has no order, so classes are numbered by name
    found = json.loads(quantize("--config", "full", "--labels", "sorted.npy").stdout)
    label, chances = found["outputs"]
    assert label["answers"] == chances["answers"] == 600 and label["agreement"] == chances["agreement"] < 100
    assert found["accuracy"]["reference"] == 100
