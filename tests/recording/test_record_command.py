"""The command around the program: its streams, signals and exit code, the summary, and what can go wrong."""

import os
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from programs import feeds_in, finish, program, recorded, save_model, start, values_in

import qtool
from qtool.cli import main

ONE_RUN = 'open_model().run(None, {"x": x(1)})\n'


def test_streams_arguments_and_the_exit_code_pass_through_and_the_summary_gives_a_command_that_works():
    save_model("my model.onnx")
    command = program("""
        session = open_model("my model.onnx")
        for value in range(9):
            session.run(None, {"x": x(value)})
        print(input(), sys.argv[1:])
        print("complaint", file=sys.stderr)
        sys.exit(3)
    """)
    code, stdout, stderr = finish(start("--max-feeds", "4", "--", *command, "-o", "--help", "--"), "typed\n")
    assert (code, stdout) == (3, "typed ['-o', '--help', '--']\n")
    assert stderr.startswith("complaint\n") and "4 of 9 runs" in stderr and "did not end well" in stderr
    assert CliRunner().invoke(main, [*shlex.split(stderr.splitlines()[-1])[1:], "--threads", "1"]).exit_code == 0
    assert Path("my model.int8.onnx").exists()


def test_quiet_adds_nothing_to_the_programs_output():
    assert finish(start("-q", *program(ONE_RUN))) == (0, "", "") and values_in() == [1]


@pytest.mark.parametrize("inherited", [signal.SIG_DFL, signal.SIG_IGN], ids=["heeded", "ignored"])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to qtool", "to the group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_once(number, send, inherited):
    code = f"""
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number}, signal.SIGUSR1])
        print("ready", flush=True)
        while signal.sigwait([{number}, signal.SIGUSR1]) != signal.SIGUSR1:
            print("got it", flush=True)
        sys.exit(9 if {number} in signal.sigpending() else 5)
    """
    process = start(*program(code, bare=True), preexec_fn=lambda: signal.signal(number, inherited))
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    assert process.stdout.readline() == "got it\n"
    process.send_signal(signal.SIGUSR1)  # passed on after any second copy would have been
    assert finish(process)[:2] == (5, "")


def test_a_program_that_dies_of_a_signal_keeps_its_feeds_and_qtool_dies_alike():
    process = start(*program(ONE_RUN + "print('ready', flush=True)\ninput()"))
    process.stdout.readline()
    process.terminate()
    process.wait(60)
    code, _, stderr = finish(process)
    assert code == -signal.SIGTERM and values_in() == [1] and "qtool quantize model.onnx" in stderr


def test_a_hang_up_under_nohup_stops_neither_qtool_nor_the_program():
    command = program(ONE_RUN + "print('ready', flush=True)\ninput()")
    process = start(*command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert finish(process, "\n")[0] == 0 and values_in() == [1]


def test_an_ignored_signal_and_an_open_descriptor_are_inherited():
    with Path("log").open("w") as log:
        code = f"import os, signal; os.write({log.fileno()}, signal.getsignal(signal.SIGHUP).name.encode())"
        options = {"pass_fds": [log.fileno()], "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)}
        finish(start(sys.executable, "-c", code, **options))
    assert Path("log").read_text() == "SIG_IGN"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["-I", "-c", "pass"], "no Python loaded the recorder"),
        (["-c", "pass"], "did not import onnxruntime"),
        (["-c", "import onnxruntime"], "opened no InferenceSession"),
        (["-c", "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"], "no run of it succeeded"),
    ],
)
def test_when_nothing_is_recorded_the_reason_is_given(arguments, reason):
    result = qtool.record([sys.executable, *arguments], "new/feeds")
    (note,) = result.notes
    assert note.startswith("nothing was recorded") and reason in note
    assert (result.exit_code, result.models) == (0, ()) and not Path("new").exists()


def test_feeds_that_would_spoil_the_folder_are_left_out_and_the_program_sees_its_own_errors():
    save_model("lists.onnx", "(seq(float[n, 4]) xs) => (int64 count) { count = SequenceLength(xs) }")
    result = recorded("""
        session = open_model()
        for bad, words in (({"x": np.zeros((1, 5), np.float32)}, "INVALID_ARGUMENT"), ({}, "x"), (None, "keys")):
            try:
                session.run(None, bad)
            except Exception as error:
                assert words in str(error)
            else:
                sys.exit(1)
        for value in (1, np.nan, 2):
            session.run(None, {"x": x(value)})
        assert open_model("lists.onnx").run(None, {"xs": [x(1), x(2)]})[0] == 2
    """)
    assert values_in() == [1, 2] and len(result.models) == 1
    assert "'x' held NaN or infinity" in str(result.notes) and "'xs' is a seq(tensor(float))" in str(result.notes)


@pytest.mark.parametrize(("kind", "dtype"), [("float", "float32"), ("float16", "float16")])
def test_record_keeps_exactly_the_values_that_data_takes(kind, dtype):
    save_model(graph=f"({kind}[n, 3] m, {kind}[n, 3] bias) => ({kind}[n, 3] y) {{ y = Add(m, bias) }}")
    plain, hidden, lowest = [1, 2, 3], -np.inf, float(np.finfo(dtype).min)
    good = [([0, 0, hidden], plain), ([0, lowest, hidden], plain), (plain, [-0.5, 1, hidden])]
    bad = [([0, 1, hidden], plain), (plain, [0, 0, np.inf]), (plain, [0, hidden, np.nan])]
    recorded(f"""
        from math import inf, nan
        session = open_model()
        for m, bias in {good + bad}:
            session.run(None, dict(m=np.array([m], "{dtype}"), bias=np.array([bias], "{dtype}")))
    """)
    assert [(feed["m"][0].tolist(), feed["bias"][0].tolist()) for feed in feeds_in()] == good
    qtool.calibrate("model.onnx", data="feeds/model", output="model.calibration", threads=1)
    for m, bias in bad:
        with pytest.raises(qtool.InputError, match=r"holds (NaN|infinity)"):
            qtool.calibrate("model.onnx", data=[{"m": [m], "bias": [bias]}], output="model.calibration", threads=1)


def test_feeds_with_and_without_an_optional_input_are_recorded_and_read():
    save_model(graph="(float[n, 4] x, optional(float[n, 4]) hint) => (bool y) { y = OptionalHasElement(hint) }")
    recorded("""
        session = open_model()
        for feed in ({"x": x(1)}, {"x": x(2), "hint": None}, {"x": x(3), "hint": x(4)}):
            session.run(None, feed)
    """)
    assert [list(feed) for feed in feeds_in()] == [["x"], ["x"], ["x", "hint"]]
    assert qtool.calibrate("model.onnx", "feeds/model", "model.calibration", threads=1).feeds == 3


def test_a_disk_that_takes_no_more_stops_the_recording_and_not_the_program():
    result = recorded("""
        import resource
        session = open_model()
        session.run(None, {"x": x(1)})
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        for value in (2, 3):
            assert session.run(None, {"x": x(value, 1000)})[0][0, 0] == 2 * value
    """)
    (note,) = result.notes
    assert values_in() == [1] and "recording stopped early" in note


def test_a_program_that_removes_the_folder_runs_on():
    result = recorded(f"import shutil\n{ONE_RUN}shutil.rmtree('feeds')\n{ONE_RUN}")
    assert result.models == () and "removed feeds" in result.notes[0]


def test_the_users_files_are_neither_replaced_nor_mixed_with_feeds():
    Path("feeds/model").mkdir(parents=True)
    mine = [Path("feeds/model/0000.npz"), Path("feeds/model-2")]
    for path in mine:
        path.write_text("mine")
    result = recorded(ONE_RUN)
    assert all(path.read_text() == "mine" for path in mine) and list(Path("feeds/model").iterdir()) == mine[:1]
    assert values_in("feeds/model-3") == [1]
    assert result.notes == ("feeds/model is taken and was left as it is; the new feeds are in feeds/model-3",)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-o feeds -- ./absent", "./absent: cannot be run"),
        ("-o feeds -- app.py", "python app.py"),
        ("-o feeds -- 'python app.py'", "separate words"),
        (f"-o model.onnx -- {sys.executable} app.py", "is not a folder"),
        (f"-o model.onnx/feeds -- {sys.executable} app.py", "cannot be written"),
        (f"-o feeds --max-feeds 0 -- {sys.executable} app.py", "--max-feeds"),
        ("-o feeds", "Missing argument"),
    ],
    ids=range(7),
)
def test_bad_usage_is_refused_before_the_program_runs(arguments, words):
    program("open('ran', 'w')", bare=True)
    result = CliRunner().invoke(main, f"record {arguments}")
    assert result.exit_code == 2 and words in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["app.py", "model.onnx"]
