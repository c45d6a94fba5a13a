"""`inspect` gates on the goals of `quantize`, with figures that a direct computation gives, and never on nothing."""

import json

import decoders
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from inspect_models import mlp_pair, random, run, write
from written import untimed

import qtool

METRIC = "def same(outputs, reference, feed):\n    return (outputs['y'].argmax(1) == reference['y'].argmax(1)).mean()\n"


@pytest.fixture(autouse=True)
def no_waiting():
    with untimed():
        yield


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A folder with a coarse model, its reference, data and the reference's answers as labels; and both logits."""
    folder = tmp_path_factory.mktemp("classifier")
    inputs = random(120, 64, seed=3)
    wanted, got = (ort.InferenceSession(path).run(None, {"x": inputs})[0] for path in mlp_pair(folder, middle_scale=1))
    np.save(folder / "x.npy", inputs), np.save(folder / "labels.npy", wanted.argmax(1))
    (folder / "metric.py").write_text(METRIC)
    return folder, wanted.astype(float), got.astype(float)


COMPARED = ("int8.onnx", "--reference", "float.onnx", "--data", "x.npy", "--batch-size", 8)


@pytest.mark.parametrize("goal", ["--max-accuracy-drop", "--max-metric-drop", "--max-kl"])
def test_each_ceiling_passes_and_fails_at_the_true_figure(classifier, monkeypatch, goal):
    folder, wanted, got = classifier
    monkeypatch.chdir(folder)
    lost = np.mean(wanted.argmax(1) != got.argmax(1))
    p, q = (side - np.logaddexp.reduce(side, -1, keepdims=True) for side in (wanted, got))
    true, *flags = {
        "--max-accuracy-drop": (100 * lost, "--labels", "labels.npy"),
        "--max-metric-drop": (lost, "--metric", "metric.py:same"),
        "--max-kl": ((np.exp(p) * (p - q)).sum(-1).mean(),),
    }[goal]
    passing, failing = (run(*COMPARED, *flags, goal, true * slack, "--json") for slack in (1.02, 0.98))
    (gate,) = json.loads(failing.stdout)["gates"]
    assert (passing.exit_code, failing.exit_code) == (0, 1) and "is above" in failing.stderr
    assert gate["value"] == pytest.approx(true, rel=1e-3) and gate["bounds"][0] < true < gate["bounds"][1]
    assert "15 feeds cannot show for sure" in passing.stderr


def test_goals_come_from_a_config_and_flags_win(classifier, monkeypatch, tmp_path):
    monkeypatch.chdir(classifier[0])
    (config := tmp_path / "goals.toml").write_text('extends = "default"\nmin_agreement = 99\n')
    assert run(*COMPARED, "--config", config).exit_code == 1
    gates = json.loads(run(*COMPARED, "--config", config, "--min-agreement", 10, "--json").stdout)["gates"]
    assert [(gate["name"], gate["passed"]) for gate in gates] == [("min-agreement", True)]
    assert run("float.onnx", "--config", config).exit_code == 0  # a preview, with nothing to compare
    for arguments in (["int8.onnx", "--config", config], [*COMPARED, "--config", "default"]):
        assert run(*arguments).exit_code == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-accuracy-drop", 1], "add --labels"),
        (["--max-metric-drop", 1], "add --metric"),
        (["--output-kind", "y=signal", "--min-agreement", 1], "is read as signal"),
        (["--output-kind", "z=classes"], "names no output"),
    ],
)
def test_a_goal_that_applies_to_nothing_is_refused(classifier, monkeypatch, flags, message):
    monkeypatch.chdir(classifier[0])
    result = run(*COMPARED, *flags)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 1, "max_feeds": 30}])
def test_changed_answers_are_traced_to_their_samples(classifier, options):
    folder, wanted, got = classifier
    found = qtool.inspect(
        folder / "int8.onnx",
        reference=folder / "float.onnx",
        data=folder / "x.npy",
        data_options=qtool.DataOptions(**options),
        labels=folder / "labels.npy",
        metric=lambda outputs, reference, feed: len(feed["x"]),
        threads=1,
    ).comparison
    assert found.metric.model == options["batch_size"]
    assert len(found.changes) == round(found.accuracy.labels * (1 - found.accuracy.model / 100)) > 0
    for change in found.changes:
        before, after = wanted[change.sample].argmax(), got[change.sample].argmax()
        assert (change.label, change.reference, change.model) == (before, str(before), str(after))


def scaled(path, gains):
    """Four large numbers beside two small ones, as boxes stand beside scores."""
    text = """g (float[N, 4] x, float[N, 2] s) => (float[N, 6] y) {
        boxes = Mul(x, side) scores = Sigmoid(s) joined = Concat<axis = 1>(boxes, scores) y = Mul(joined, gains)
    }"""
    return write(path, text, side=np.float32(640), gains=np.full(6, gains, np.float32))


def compared(folder, before, after, **goals):
    feeds = [{"x": random(8, 4, seed=seed), "s": random(8, 2, seed=seed)} for seed in range(3)]
    model, reference = scaled(folder / "model.onnx", after), scaled(folder / "reference.onnx", before)
    return qtool.inspect(model, reference=reference, data=feeds, threads=1, **goals)


def test_lost_scores_do_not_hide_behind_boxes(tmp_path):
    report = compared(tmp_path, 1, [1, 1, 1, 1, 0, 0], min_sqnr=20)
    assert report.outputs[0].sqnr_db > 50 and not report.passed and report.gates[0].output == "y (scores)"
    assert compared(tmp_path, 1, 1.001, min_sqnr=20).passed


def test_outputs_that_are_all_nan_pass_no_gate_and_are_not_exact(tmp_path):
    with pytest.raises(qtool.InputError, match="nothing to measure"):
        compared(tmp_path, np.nan, np.nan, min_sqnr=20)
    report = compared(tmp_path, np.nan, np.nan, html=tmp_path / "page.html")
    assert "nothing-to-compare" in [finding.code for finding in report.findings]
    assert ">exact<" not in (tmp_path / "page.html").read_text().partition('id="findings"')[0]


def test_a_model_that_gives_nan_agrees_with_nothing(tmp_path):
    report = compared(tmp_path, 1, np.nan, min_agreement=1)
    output = report.outputs[0]
    assert not report.passed and (output.agreement, output.cosine, output.max_error) == (0, None, None)


def test_infinities_that_both_sides_have_are_no_error(tmp_path):
    gains = [1, 1, 1, 1, 1, -np.inf]
    output = compared(tmp_path, gains, gains).outputs[0]
    assert (output.sqnr_db, output.max_error) == (200, 0)


def test_a_decoder_leads_with_its_tokens_and_is_timed_by_phase(tmp_path):
    model, source, result = decoders.gpt2(), tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(model, source)
    qtool.quantize(source, result, config="dynamic", threads=1)
    (tmp_path / "feeds").mkdir()
    for seed in range(3):
        np.savez(tmp_path / f"feeds/{seed}.npz", **decoders.feed_for(model, new=12, seed=seed))
    lines = run(result, "--reference", source, "--data", tmp_path / "feeds", "--max-kl", 1).stdout.splitlines()
    assert "of 36 tokens unchanged" in lines[2] and lines[3].startswith("KL") and "in logits" in lines[4]
    assert next(line for line in lines if "present" in line).startswith("Left out")
    assert [line.split()[0] for line in lines if "tokens/s" in line] == ["Prompt", "Step"]
