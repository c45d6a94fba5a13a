"""`quantize` and `inspect` with a command."""

import json
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import onnxruntime as ort
import pytest
from apps import PIPELINE, SINGLE, app, command_line, contents, printed, runs, save_classifier

import qtool

SCORED = """
model = open_model("first.onnx")
answers = np.array([model.run(None, {"x": x})[0].argmax() for x in samples])
if not Path("truth.npy").exists():
    np.save("truth.npy", answers)
print("accuracy:", (answers == np.load("truth.npy")).mean())
"""


def quantize(body=PIPELINE, model="float", output="int8", **options):
    return qtool.quantize(model, output, command=app(body), **{"config": "any-cpu.toml", "threads": 1, **options})


def true_agreement(body, work=0):
    before, after = (Counter(printed(app(body, folder, work))) for folder in ("float", "int8"))
    return 100 * (before & after).total() / before.total()


def test_a_pipeline_gets_a_folder_that_its_program_runs_on():
    before = contents("float")
    result = quantize(compare="lines", min_agreement=98)
    assert result.passed and 2 < runs() == result.program.runs <= 10
    assert result.program.agreement == true_agreement(PIPELINE) >= 98
    low, high = result.program.agreement_interval
    assert low < result.program.agreement <= high and result.program.count == 200
    assert sum(model.result.int8_layers for model in result.models) > 0 and result.size < 0.9 * result.float_size
    assert contents("int8").keys() == {"first.onnx", "parts/second.onnx", "config.json", "parts/vocab.txt"}
    assert result.left_out == ("unused.onnx",) and contents("float") == before
    assert all(model.timing.reference_seconds > 0 < model.timing.seconds for model in result.models)


def test_the_judge_replaces_the_default_goals():
    save_classifier("float/first.onnx", 1, wild=3)
    Path("strict.toml").write_text('extends = "any-cpu.toml"\n[goals.signal]\nmin_sqnr = 60\n')
    fed, judged = (quantize(SINGLE, config="strict.toml", **goal) for goal in ({}, {"min_agreement": 50}))
    assert fed.models[0].result.int8_layers == 0 and fed.program.runs == 3 and fed.program.agreement > 99
    assert judged.models[0].result.int8_layers == 4 and judged.models[0].result.goals == ()


def test_a_stated_goal_holds_beside_the_judge():
    (model,) = quantize(SINGLE, min_agreement=50, min_sqnr=38).models
    assert model.result.passed and model.result.outputs[0].sqnr_db >= 38


def test_a_score_can_be_the_judge():
    result = quantize(SCORED, score=r"accuracy: (\S+)", max_metric_drop=0.011)
    (line,) = printed(app(SCORED, "int8"))
    assert result.passed and result.program.score.reference == 1
    assert result.program.score.model == float(line.split()[1]) >= 0.989


def test_a_tolerance_lets_printed_numbers_move():
    body = SINGLE.replace("argmax()", "max():.4f")
    exact, tolerant = (quantize(body, min_agreement=95, **options) for options in ({}, {"tolerance": 0.2}))
    assert [result.models[0].result.int8_layers for result in (exact, tolerant)] == [0, 4]
    assert exact.passed and tolerant.passed


def test_one_file_with_a_command_and_its_saved_config():
    options = {"model": "float/first.onnx", "body": SINGLE}
    result = quantize(**options, output="one/", min_agreement=99, save_config="saved.toml")
    again = quantize(**options, output="again.onnx", config="saved.toml")
    assert result.output == Path("one/first.onnx") and again.program.runs == 4
    assert again.program.agreement == result.program.agreement >= 99 == again.program.min_agreement
    assert result.output.read_bytes() == again.output.read_bytes()


def test_a_model_that_is_opened_as_bytes_or_in_a_child_is_swapped():
    save_classifier("float/first.onnx", 1, wild=3)
    body = """
    import multiprocessing
    def work():
        model = ort.InferenceSession(path_or_bytes=(folder / "first.onnx").read_bytes())
        print(*(model.run(None, {"x": x})[0].argmax() for x in samples), flush=True)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), child.join()
    """
    result = quantize(body, compare="words", min_agreement=50)
    assert result.program.count == 200 and 50 < result.program.agreement < 100 and result.program.seconds > 0


def test_a_model_that_is_opened_and_never_run_is_copied():
    result = quantize("open_model('unused.onnx')\n" + SINGLE)
    assert result.copied == ("unused.onnx",) and result.left_out == ("parts/second.onnx",)
    assert ort.InferenceSession("int8/unused.onnx") and "first.onnx_data" not in contents("int8")


def test_a_link_to_a_model_gets_the_same_result():
    Path("float/alias.onnx").symlink_to("first.onnx")
    result = quantize(SINGLE, min_agreement=50)
    written = contents("int8")
    assert len(result.models) == 1 and written["alias.onnx"] == written["first.onnx"] and result.program.agreement < 100


def test_effort_and_a_time_limit_bound_the_runs():
    body = SINGLE.replace("argmax()", "max():.2f")
    assert quantize(body, min_agreement=80, effort="quick").program.runs <= 6
    late = quantize(body, min_agreement=100, time_limit=0.01)
    assert late.program.runs == 3 and not late.passed and any("time limit" in note for note in late.notes)


def test_the_command_line_says_what_changed_as_text():
    body = SINGLE.replace("sample {number}", "\\x1b[2J<script>{number}") + "print('took', time.perf_counter(), 's')"
    flags = "quantize", "float", "-o", "int8", "--config", "any-cpu.toml", "--min-agreement", 50
    done = command_line(*flags, "--html", "page.html", "--", *app(body))
    assert done.returncode == 0 and "will run up to about 9 times" in done.stderr.splitlines()[0]
    for text in (
        "first.onnx",
        "of 201 lines unchanged",
        "in onnxruntime",
        "- \\x1b[2J<script>",
        "'took * s'",
        "unused.onnx",
    ):
        assert text in done.stdout
    page = Path("page.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "\x1b" not in page + done.stdout
    document = json.loads(command_line(*flags, "--json", "-q", "--", *app(SINGLE)).stdout)
    assert document["program"]["agreement"] == true_agreement(SINGLE) < 100


def test_inspect_gates_folders_and_files_on_other_work():
    quantize(min_agreement=50)
    agreement = true_agreement(PIPELINE, work=1)
    for folder in ("float", "int8"):  # the command may name either
        report = qtool.inspect("int8", reference="float", command=app(PIPELINE, folder, 1), min_agreement=agreement)
        assert report.passed and report.program.agreement == agreement < 100 and len(report.models) == 2
    flags = "--min-agreement", agreement + 0.1, "--html", "page.html", "--", *app(PIPELINE, work=1)
    done = command_line("inspect", "int8", "--reference", "float", "--markdown", *flags)
    assert done.returncode == 1 and "is below" in done.stderr and "Changed lines" in done.stdout
    assert "Changed lines" in Path("page.html").read_text()
    one = qtool.inspect(
        "int8/first.onnx", reference="float/first.onnx", command=app(SINGLE), min_agreement=100, min_sqnr=5
    )
    assert [gate.passed for gate in one.gates] == [False, True] and one.to_dict()["program"]["changes"]


def test_inspect_takes_another_tools_names_and_gates_each_model():
    save_classifier("theirs/first_quantized.onnx", 1, wild=1)
    save_classifier("theirs/parts/second_quantized.onnx", 9)
    report = qtool.inspect("theirs", reference="float", command=app(PIPELINE), min_sqnr=20)
    assert report.program.agreement < 30
    assert [(gate.output, gate.passed) for gate in report.gates] == [
        ("y of first_quantized.onnx", True),
        ("y of parts/second_quantized.onnx", False),
    ]
    Path("theirs/first_quantized.onnx").rename("theirs/other.onnx")
    with pytest.raises(qtool.InputError, match=r"has no model to take the place of float.first.onnx"):
        qtool.inspect("theirs", reference="float", command=app(PIPELINE))


def test_inspect_swaps_the_bytes_of_the_folder_that_is_judged():
    save_classifier("other/parts/second.onnx", 8)
    body = SINGLE.replace('open_model("first.onnx")', 'ort.InferenceSession((folder / "second.onnx").read_bytes())')
    report = qtool.inspect("other/parts", reference="float/parts", command=app(body, "other/parts"))
    assert report.program.agreement < 20


def test_a_model_that_may_be_needed_is_not_left_out():
    edited = "import onnx\nort.InferenceSession(onnx.load(folder / 'unused.onnx').SerializeToString())\n"
    assert quantize(edited + SINGLE, config="dynamic").left_out == ()
    result = quantize(SINGLE + "if is_quantized(model): open_model('unused.onnx')", output="two", config="dynamic")
    assert result.copied == ("unused.onnx",) and result.left_out == ("parts/second.onnx",)


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_an_untidy_program_agrees_with_itself(unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    body = """
    import multiprocessing
    folder = folder.absolute()
    os.chdir("..")
    for step in range(5 + os.getpid() % 7):
        print(f"\\r{step}%", end="")
    print("\\rloaded", flush=True)
    os.write(1, b"caf\\xe9\\n")
    def work(part):
        model = open_model("first.onnx")
        for number, x in enumerate(samples):
            binding = model.io_binding()
            binding.bind_cpu_input("x", x), binding.bind_output("y"), model.run_with_iobinding(binding)
            print(time.time(), part, number, {"cat", "dog", "cow"}, binding.copy_outputs_to_cpu()[0].argmax())
        os._exit(0)
    children = [multiprocessing.get_context("fork").Process(target=work, args=[part]) for part in range(2)]
    [child.start() for child in children], [child.join() for child in children]
    """
    shutil.copytree("float", "same")
    command = ["sh", "-c", shlex.join(app(body)) + " && true"]
    result = qtool.inspect("same", reference="float", command=command, min_agreement=100).program
    assert (result.agreement, result.count, result.varying_lines) == (100, 402, 400)


def test_a_changed_line_shows_its_change_and_not_its_time():
    result = quantize(SINGLE.replace("sample {number}", "{time.time()} sample {number}"), min_agreement=50).program
    assert result.changes and all(c.reference[:9] == c.model[:9] == "* sample " for c in result.changes)


def test_a_file_on_standard_input_serves_every_run():
    Path("input.txt").write_text("word\n")
    with Path("input.txt").open() as file:
        command = app("assert sys.stdin.read() == 'word\\n'\n" + SINGLE)
        assert command_line("quantize", "float", "-o", "int8", "--", *command, stdin=file).returncode == 0
