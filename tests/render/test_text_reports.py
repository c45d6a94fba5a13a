"""The report in a terminal and in Markdown."""

import json
import re

import numpy as np
import onnx
from inspect_models import chain_pair, run, write_feeds

from qtool.analysis.report import Gate
from qtool.render.gates import verdict

HOSTILE = "[red]<img src=x>|`a`\x1b[2J\n# b"


def test_a_near_miss_shows_enough_digits():
    assert verdict(Gate("min-sqnr", 20, 19.996, "dB", False, "y")) == "--min-sqnr: 19.996 dB is below 20 dB on y"


def test_a_ceiling_is_missed_from_above():
    assert verdict(Gate("max-kl", 0.01, 0.010004, "nats", False)) == "--max-kl: 0.010004 nats is above 0.01 nats"
    assert verdict(Gate("max-metric-drop", 0.5, 0.25, "", True)) == "--max-metric-drop: 0.25 meets 0.5"


def test_the_summary_fits_one_screen_with_answers_and_findings_first(tmp_path):
    reference, model = chain_pair(tmp_path, 6, name="a/very/long/path" * 9)
    proto = onnx.load(model)
    for tensor in proto.graph.initializer:
        if tensor.name in ("s", "w0_q"):
            spoiled = np.float32(1e20) if tensor.name == "s" else np.full((16, 16), 127, np.int8)
            tensor.CopyFrom(onnx.numpy_helper.from_array(spoiled, tensor.name))
    onnx.save(proto, model)
    gates = ["--min-int8", 1, "--min-sqnr", 20, "--min-speedup", 1, "--min-agreement", 99]
    compared = [model, "--reference", reference, "--data", write_feeds(tmp_path / "feeds", t0=(4, 16)), *gates]
    for arguments in ([reference], [model], compared):
        lines = run(*arguments).stdout.splitlines()
        assert len(lines) < 24 and max(map(len, lines)) <= 80
        assert arguments != [model] or lines[2].startswith("error")
    labels = [line.split()[0] for line in lines[2:] if line[:1].strip()]
    assert labels[:3] == ["Answers", "SQNR", "error"]


def test_names_from_a_model_stay_text(tmp_path):
    reference, model = chain_pair(tmp_path, 2, name=HOSTILE)
    arguments = [model, "--reference", reference, "--data", write_feeds(tmp_path / "feeds", t0=(4, 16)), "--nodes"]
    text = run(*arguments, "--full").stdout
    assert "\x1b" not in text and r"[red]<img src=x>|`a`\x1b[2J\n# b/0" in text
    assert f"{HOSTILE}/0" in [node["name"] for node in json.loads(run(*arguments, "--json").stdout)["nodes"]]
    markdown = run(*arguments, "--markdown").stdout
    assert r"| `` [red]<img src=x>\x7c`a`\x1b[2J\n# b/0 `` |" in markdown
    assert "<img" not in re.sub(r"`` .*? ``|\\<", "", markdown) and "\n# b" not in markdown
