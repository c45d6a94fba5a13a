"""Input past the limits is refused before it can take the memory."""

import io
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from bad_luck import COMMANDS, WIDTH, model_of, process, run, save, the_error
from runtimes import IS_OLD

from qtool import limits

MEMORY_CAP = "resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))"
SIGNATURE = f"(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y)"


def refusal_under_cap(command):
    done = process(command, setup=MEMORY_CAP)
    return the_error(done.returncode, done.stdout, done.stderr)


def nested_branches(depth):
    nodes = "t0 = MatMul(x, w)"
    for level in range(depth):
        taken, other = (
            f"a () => (float[] t{level}) {{ {nodes} }}",
            f"b () => (float[] e{level}) {{ e{level} = Neg(x) }}",
        )
        nodes = f"t{level + 1} = If (c) <then_branch = {taken}, else_branch = {other}>"
    condition = "top = ReduceMax <keepdims = 0> (x)  c = Cast <to = 9> (top)"
    return model_of(f"{SIGNATURE} {{ {condition}  {nodes}  y = Identity(t{depth}) }}")


def nested_functions(depth, calls=1, last="b = Neg(a)"):
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    text = f"{SIGNATURE} {{ t = local.F{depth - 1}(x)  y = MatMul(t, w) }} {header} F0 (a) => (b) {{ {last} }}"
    for level in range(1, depth):
        chain = " ".join(f"v{call + 1} = local.F{level - 1}(v{call})" for call in range(calls))
        text += f" {header} F{level} (v0) => (v{calls}) {{ {chain} }}"
    return model_of(text, opsets='"": 17, "local": 1')


def huge_constant():
    nodes = "big = ConstantOfShape(size)  top = ReduceMax(big)  y = Add(x, top)"
    return model_of(f"{SIGNATURE} {{ {nodes} }}", size=np.array([40_000, 40_000]))


def huge_sparse_weight():
    model = model_of()
    values, places = onnx.numpy_helper.from_array(np.float32([1]), "big"), onnx.numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [40_000, 40_000]))
    return model


PAST = {
    "subgraphs": (lambda: nested_branches(limits.MAX_NESTING + 1), "more than 24 deep"),
    "functions": (lambda: nested_functions(limits.MAX_NESTING + 1), "more than 24 deep"),
    "inlined nodes": (lambda: nested_functions(10, calls=10), "more than 1,000,000 nodes"),
    "constant": (huge_constant, "over the limit of 1 GB"),
}


@pytest.mark.parametrize("command", COMMANDS[:3])
@pytest.mark.parametrize("name", PAST)
def test_a_model_past_a_limit(name, command):
    make, words = PAST[name]
    message = refusal_under_cap(command.format(save(make())))
    assert "bad.onnx" in message and words in message


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (huge_constant, "over the limit of 1 GB"),
        (huge_sparse_weight, "limit of 1 GB"),
        (lambda: nested_functions(2, last="b = local.F1(a)"), "calls itself"),
    ],
)
def test_a_reference_past_a_limit(make, words):
    assert words in refusal_under_cap(COMMANDS[3].format(save(make())))


@pytest.mark.parametrize("make", [nested_branches, nested_functions])
def test_nesting_at_the_limit_is_taken(make):
    # Each level of subgraphs doubles the time that onnxruntime 1.20 takes to load a model.
    depth = 6 if IS_OLD and make is nested_branches else limits.MAX_NESTING
    run("quantize --data feeds.npy -o out --config full", save(make(depth)))
    run("inspect out")


def test_weights_in_place_of_a_model_are_not_read():
    with Path("weights.bin").open("wb") as file:
        file.truncate(3 << 30)
    assert "over the 2 GB" in refusal_under_cap("inspect weights.bin")


@pytest.mark.parametrize("command", ["inspect bad.onnx", "quantize bad.onnx -o out --config dynamic"])
def test_no_feed_is_made_up_for_a_huge_input(command):
    shape = f"float[50000, 50000, {WIDTH}]"
    save(model_of(f"({shape} x) => ({shape} y) {{ y = MatMul(x, w) }}"))
    done = process(command, setup=MEMORY_CAP)
    assert done.returncode == 0, done.stderr


def write_archive(name, members, claimed_size):
    """An archive whose last member claims that size."""
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
        archive.infolist()[-1].file_size = claimed_size


@pytest.mark.parametrize("command", [*COMMANDS[:2], COMMANDS[3]])
def test_data_that_unpacks_past_the_limit(command):
    np.save(array := io.BytesIO(), np.zeros((4, WIDTH)))
    write_archive("big.npz", {"x.npy": array.getvalue()}, limits.MAX_UNPACKED_BYTES + 1)
    message = refusal_under_cap(command.format("model.onnx").replace("feeds.npy", "big.npz"))
    assert "big.npz: unpacks to more than the limit" in message


@pytest.mark.parametrize("command", ["quantize model.onnx -o out --calibration big", "inspect big"])
def test_a_calibration_that_unpacks_past_the_limit(command):
    with zipfile.ZipFile(Path(__file__).with_name("stored") / "format-1.calibration") as sound:
        members = {name: sound.read(name) for name in ("qtool-calibration.json", "arrays.bin")}
    write_archive("big", members, limits.MAX_CALIBRATION_BYTES + 1)
    assert "unpacks to more than the limit" in refusal_under_cap(command)
