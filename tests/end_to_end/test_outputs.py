"""An output never replaces an input, and an earlier output outlives whatever stops a run."""

import os
import signal
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from bad_luck import LAYER, WIDTH, contents, model_of, normal, process, refusal, run, save, save_external, the_error

WRITERS = (
    "calibrate split.onnx --data feeds --config mine.toml -o",
    "quantize split.onnx --data feeds --config mine.toml -o",
    "quantize split.onnx --data feeds --config mine.toml -o out --save-config",
    "inspect split.onnx --data feeds --config mine.toml --html",
)


@pytest.fixture
def inputs():
    save_external(location="weights.html")  # inputs named like pages get past the check of what --html replaces
    Path("feeds").mkdir()
    Path("feeds.npy").rename("feeds/one.npy")
    Path("base.html").write_text('extends = "full"')
    Path("mine.toml").write_text('extends = "base.html"')


def refused_as_an_input(command, name):
    Path("soft.html").symlink_to(name)
    Path("hard.html").hardlink_to(name)
    Path("here").symlink_to(".")
    before = contents()
    for spelling in (name, "soft.html", "hard.html", f"here/{name}", f"absent/../{name}"):
        message = refusal(command, spelling)
        assert "is also an input" in message or "is not a web page" in message
    assert contents() == before


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize("name", ["split.onnx", "weights.html", "feeds/one.npy", "mine.toml", "base.html"])
def test_an_output_never_replaces_the_model_the_data_or_a_config(inputs, command, name):
    refused_as_an_input(command, name)


@pytest.mark.parametrize("command", ["quantize model.onnx --calibration ranges -o", "inspect ranges --html"])
def test_an_output_never_replaces_a_calibration(command):
    run("calibrate model.onnx --data feeds.npy -o ranges")
    refused_as_an_input(command, "ranges")


@pytest.mark.parametrize("name", ["labels.txt", "split.onnx", "weights.html"])
def test_a_page_never_replaces_the_labels_or_the_reference(inputs, name):
    Path("labels.txt").write_text("1\n" * 12)
    refused_as_an_input("inspect model.onnx --reference split.onnx --data feeds --labels labels.txt --html", name)


@pytest.mark.parametrize("command", ["quantize text.onnx -o", "inspect text.onnx --html"])
def test_an_output_never_replaces_the_tokenizer(command):
    tokenizers = pytest.importorskip("tokenizers")
    Path("tokenizer.json").write_text(
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "one": 1}, "?")).to_str()
    )
    Path("lines.txt").write_text("one\ntwo\n")
    save(model_of(f"(int64[n, t] input_ids) => (float[n, t, {WIDTH}] y) {{ y = Gather(w, input_ids) }}"), "text.onnx")
    verb, model, flag = command.split()
    refused_as_an_input(f"{verb} {model} --data lines.txt --tokenizer tokenizer.json {flag}", "tokenizer.json")


@pytest.mark.parametrize("other", ["out", "./sub/../out", "link", "out/mine.toml"])
def test_two_outputs_never_share_a_path(other):
    Path("link").symlink_to("out")
    assert "another output" in refusal("quantize model.onnx --data feeds.npy -o out --save-config", other)


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize(
    "name", ["feeds", "model.onnx/out", "loop", "x" * 300, "new/" + "x" * 300, "pipe"], ids=lambda name: name[:14]
)
def test_an_output_that_cannot_be_written_is_refused_before_the_model_is_read(inputs, command, name):
    if name == "feeds" and command.startswith("quantize") and command.endswith(" -o"):
        name = "model.onnx/"  # a folder would take the model under its own name
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    Path("split.onnx").write_bytes(b"")
    assert refusal(command, name).startswith(f"error: {name}")


def test_a_bad_config_is_refused_before_the_model_is_read():
    Path("mine.toml").write_text("min_sqnr = ")
    for command in WRITERS:
        assert "mine.toml: is not valid TOML" in refusal(command, "new")


def test_new_folders_are_made_and_a_link_is_written_through():
    Path("link").symlink_to("new/deep/out.onnx")
    run("quantize model.onnx --data feeds.npy -o link")
    assert Path("link").is_symlink() and onnx.load("new/deep/out.onnx").graph.node


QUANTIZE = "quantize wide.onnx --data feeds.npy -o out/int8.onnx --config full"
EXTERNAL = "import qtool.graph.save\nqtool.graph.save.MAX_EMBEDDED_BYTES = 0\n"
# Does something at the nth flush to disk: the first is of the external data, the second of the model.
AT_FLUSH = """
flushes, fsync = [], os.fsync
def flush(file):
    flushes.append(file)
    if len(flushes) == {}:
        {}
    fsync(file)
os.fsync = flush
"""
FULL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))"
WHEN_SAVING = """
import qtool.api.model_run as verb
save = verb.save_model
verb.save_model = lambda *arguments: ({}, save(*arguments))[1]
"""


@pytest.fixture
def earlier(monkeypatch):
    """An output with external data, from other weights than those that `wide.onnx` has now."""
    monkeypatch.setattr("qtool.graph.save.MAX_EMBEDDED_BYTES", 0)
    graph = LAYER.replace(f"{WIDTH}] y", "256] y")
    save(model_of(graph, w=normal(WIDTH, 256)), "wide.onnx")
    run(QUANTIZE)
    save(model_of(graph, w=normal(WIDTH, 256, seed=2)), "wide.onnx")
    assert len(list(Path("out").iterdir())) == 2
    return contents()


def test_new_external_data_replaces_the_old(earlier):
    run(QUANTIZE)
    names = {str(path) for path in Path("out").iterdir()}
    assert len(names) == 2 and names & set(earlier) == {"out/int8.onnx"}
    (got,) = ort.InferenceSession("out/int8.onnx").run(None, {"x": (x := normal(4, WIDTH))})
    assert np.corrcoef(got.ravel(), (x @ normal(WIDTH, 256, seed=2)).ravel())[0, 1] > 0.99


@pytest.mark.parametrize(
    ("flush", "action", "code"),
    [
        (2, "signal.raise_signal(signal.SIGINT)", 130),
        (1, "signal.raise_signal(signal.SIGTERM)", 143),
        (2, "raise OSError(28, 'No space left on device')", 2),
        (1, "1 / 0", 70),
    ],
)
def test_a_run_that_is_stopped_while_saving_leaves_everything_as_it_was(earlier, flush, action, code):
    setup = "signal.signal(signal.SIGINT, signal.default_int_handler)\n" + EXTERNAL + AT_FLUSH.format(flush, action)
    done = process(QUANTIZE, setup=setup)
    assert done.returncode == code and "Traceback" not in done.stderr
    assert contents() == earlier and not any(Path("scratch").glob("qtool*"))


@pytest.mark.parametrize("flush", [1, 2])
def test_an_earlier_output_outlives_a_kill(earlier, flush):
    done = process(QUANTIZE, setup=EXTERNAL + AT_FLUSH.format(flush, "signal.raise_signal(signal.SIGKILL)"))
    assert done.returncode == -signal.SIGKILL
    assert earlier.items() <= contents().items()


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        (FULL_DISK.format(0), "scratch files cannot be written"),
        (FULL_DISK.format(4096), "scratch files cannot be written"),
        (WHEN_SAVING.format(FULL_DISK.format(4096)), "an earlier file there is untouched"),
    ],
    ids=["no room", "little room", "when saving"],
)
def test_a_full_disk(earlier, setup, words):
    done = process(QUANTIZE, setup=EXTERNAL + setup)
    assert words in the_error(done.returncode, done.stdout, done.stderr)
    assert contents() == earlier


@pytest.mark.parametrize("room", [100, 4096])
def test_a_full_disk_under_onnxruntimes_own_files_is_not_blamed_on_the_model(room):
    done = process("inspect model.onnx", setup=FULL_DISK.format(room))
    assert "scratch files cannot be written" in the_error(done.returncode, done.stdout, done.stderr)


def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run(earlier):
    setup = "import time, weakref\nclass Doomed: pass\n" + WHEN_SAVING.format(
        "weakref.finalize(Doomed(), signal.raise_signal, signal.SIGTERM) and [time.sleep(0.1) for _ in range(300)]"
    )
    done = process(QUANTIZE, setup=setup)
    assert done.returncode == 143 and "Traceback" not in done.stderr
    assert contents() == earlier
