"""A program that cannot judge gets one message, and nothing is written."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
from apps import SINGLE, app, command_line, save_classifier

import qtool
from qtool.programs import program
from qtool.programs.scrambled import save_scrambled

CACHED = """
if not Path("cache").exists():
    model = open_model("first.onnx")
    Path("cache").write_text(str([model.run(None, {"x": x})[0].argmax() for x in samples]))
print(Path("cache").read_text())
"""
RUN = "open_model('first.onnx').run(None, {'x': samples[0]})\n"
HAS_INT8 = "b'QuantizeLinear' in Path(open_model('first.onnx')._model_path).read_bytes()"


def quantize(command, **options):
    return qtool.quantize("float", "int8", command=command, config="any-cpu.toml", threads=1, **options)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("raise ValueError('no photos')", {}, r"exited with code 1 \(ValueError: no photos\) on the float models"),
        (RUN + "os.mkdir('made'); print(1)", {}, "in its second run on the float models"),
        (RUN, {}, "printed nothing on standard output"),
        ("print(1)", {}, "opened no InferenceSession"),
        ("open_model('first.onnx'); print(1)", {}, "but no run succeeded"),
        ("open_model('../other.onnx'); print(1)", {}, "opened none of the models given to qtool, but .*other.onnx"),
        (CACHED, {}, "A cached result would agree with any model"),
        (CACHED.replace('not Path("cache").exists()', 'len(Path("runs.log").read_text()) < 3'), {}, "did not run what"),
        (
            RUN + "print(os.urandom(8).hex().translate(str.maketrans('0123456789', 'ghijklmnop')))",
            {},
            "nothing that was",
        ),
        (SINGLE, {"score": "accuracy (.*)"}, "captures no number in the program's output"),
        (SINGLE, {"score": "("}, "is not a regular expression"),
        (RUN + "print('ok', time.time())", {"score": "ok (.*)", "max_metric_drop": 0}, "scored .* and then"),
        (SINGLE, {"data": "random"}, "--data: does not go with a command"),
        (SINGLE, {"max_metric_drop": 1}, "needs a metric"),
    ],
)
def test_one_message_and_no_output(body, options, message):
    save_classifier("other.onnx", 5)
    with pytest.raises(qtool.InputError, match=message):
        quantize(app(body), min_agreement=90, **options)
    assert not Path("int8").exists() and not list(Path().glob(".qtool*"))


def test_a_program_that_cannot_be_hooked_or_started():
    python, *rest = app(SINGLE)
    with pytest.raises(qtool.InputError, match="no Python loaded the recorder"):
        quantize([python, "-E", *rest])
    with pytest.raises(qtool.InputError, match="start it with its Python"):
        quantize(rest)


def test_a_silent_program_still_gives_feeds():
    result = quantize(app(SINGLE.replace("print(", "str(")))
    assert result.passed and result.program.agreement is None and "printed nothing" in result.notes[0]


@pytest.mark.parametrize(
    ("fault", "failure"), [("sys.exit(3)", "exited with code 3"), ("time.sleep(500)", "was still running")]
)
def test_a_candidate_on_which_it_fails_or_hangs_has_missed(fault, failure, monkeypatch):
    monkeypatch.setattr(program, "_HANG_SECONDS", 3.0)
    body = f"if {HAS_INT8} and len(Path('runs.log').read_text()) == 4: {fault}\n" + SINGLE
    result = quantize(app(body), min_agreement=50)
    assert failure in result.program.asked[0].failure and not result.program.asked[0].passed
    assert result.passed and not result.program.failure


def test_if_it_fails_on_every_candidate_the_goal_is_missed():
    command = app("assert not is_quantized(open_model('first.onnx')), 'not my model'\n" + SINGLE)
    done = command_line("quantize", "float", "-o", "int8", "--min-agreement", 50, "--effort", "quick", "--", *command)
    assert (
        done.returncode == 1 and "missed: the program exited with code 1 (AssertionError: not my model)" in done.stderr
    )
    done = command_line("inspect", "int8", "--reference", "float", "--", *command)
    assert done.returncode == 1 and "gate missed: the program exited with code 1" in done.stderr


def test_too_little_output_is_named():
    body = f"print({RUN.strip()}[0].argmax())"
    assert "prints only 1 line" in quantize(app(body), min_agreement=90).notes[0]


ANSWERS = """
model = open_model("first.onnx")
answers = np.array([model.run(None, {"x": x})[0].argmax() for x in samples])
np.save("answers.npy", answers)
if not Path("first.npy").exists():
    np.save("first.npy", answers)
"""


@pytest.mark.parametrize(
    ("ending", "goal"),
    [
        ("for number in range(200): print('done with', number)", {"min_agreement": 99}),
        ("print(*np.load('first.npy'))", {"min_agreement": 99, "compare": "words"}),
        ("print('errors', (answers != np.load('first.npy')).mean())", {"score": "errors (.*)", "max_metric_drop": 0}),
    ],
)
def test_a_judge_that_passes_any_model_is_named(ending, goal):
    command = app(ANSWERS + ending)
    assert any("so any model would pass" in note for note in quantize(command, **goal).notes)
    report = qtool.inspect("int8", reference="float", command=command, **goal)
    assert any("so any model would pass" in note for note in report.notes)


def test_weights_in_constant_nodes_are_scrambled_too():
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[1, 2] x) => (float[1, 2] y) {
        w = Constant<value = float[2, 2] {1, 2, 3, 4}>() y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    assert save_scrambled(Path("model.onnx"), Path("out.onnx"))
    assert ort.InferenceSession("out.onnx").run(None, {"x": [[1.0, 0.0]]})[0].tolist() == [[4, 3]]


def test_a_partial_cache_is_named():
    assert "What it has cached agrees with any model" in quantize(app(CACHED + RUN)).notes[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["python", "app.py"], "a program to run goes after `--`"),
        (["--data", "random", "--compare", "words"], "--compare: is about what a program prints"),
    ],
)
def test_flags_and_words_without_a_command(arguments, message):
    done = command_line("quantize", "float/first.onnx", "-o", "out.onnx", *arguments)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ctrl_c_stops_the_program_and_its_children():
    body = """
    import signal, subprocess
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "500"])
    Path("pids.partial").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.partial", "pids")
    time.sleep(500)
    """
    with subprocess.Popen([sys.executable, "-m", "qtool", "quantize", "float", "-o", "int8", "--", *app(body)]) as run:
        while not Path("pids").exists():
            assert run.poll() is None
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130

    for pid in Path("pids").read_text().split():
        for _ in range(600):
            with suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z":
                    time.sleep(0.05)
                    continue
            break
        else:
            pytest.fail(f"process {pid} survived")
    assert not Path("int8").exists()
