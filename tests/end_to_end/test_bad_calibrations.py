"""Calibration files that are wrong, and several that merge."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from bad_luck import WIDTH, model_of, normal, refusal, run, save

import qtool

QUANTIZE = "quantize model.onnx -o out.onnx --config full --calibration"
MANIFEST = "qtool-calibration.json"


@pytest.fixture
def ranges():
    run("calibrate model.onnx --data feeds.npy -o ranges")
    return Path("ranges")


def edit(path, change):
    with zipfile.ZipFile(path) as archive:
        manifest, arrays = json.loads(archive.read(MANIFEST)), archive.read("arrays.bin")
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(MANIFEST, json.dumps(manifest))
        archive.writestr("arrays.bin", arrays)


@pytest.mark.parametrize(
    "spoil", [lambda raw: raw[:-30], lambda raw: raw[:200], lambda raw: raw[:-900] + bytes(8) + raw[-892:]]
)
def test_a_damaged_file(ranges, spoil):
    ranges.write_bytes(spoil(ranges.read_bytes()))
    for command in (QUANTIZE, "inspect"):
        assert "ranges: is damaged" in refusal(command, ranges)


def narrow_channels(manifest):
    for channels in manifest["tensors"]["x"]["channels"].values():
        for name in set(channels) - {"count"}:
            channels[name]["shape"] = [5]


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(feeds=0),
        lambda manifest: manifest.update(state={"y": "absent"}),
        lambda manifest: manifest["held_out"][1].clear(),
        lambda manifest: manifest["held_out"][1]["x"].update(shape=[1, 5]),
        lambda manifest: manifest["samples"][0]["x"].update(dtype="<i4"),
        narrow_channels,
    ],
)
def test_a_sound_archive_whose_content_does_not_suit_the_model(ranges, change):
    edit(ranges, change)
    assert "ranges: is damaged" in refusal(QUANTIZE, ranges)


def test_a_file_from_a_newer_qtool(ranges):
    edit(ranges, lambda manifest: manifest.update(format=2, qtool="9.0"))
    for command in (QUANTIZE, "inspect"):
        assert "qtool 9.0 in format 2, which is newer; upgrade" in refusal(command, ranges)


def test_a_file_of_another_model_among_good_ones(ranges):
    run("calibrate --data feeds.npy -o others", save(model_of(w=normal(WIDTH, WIDTH, seed=5)), "other.onnx"))
    assert "others: was made for another model ('other.onnx'" in refusal(QUANTIZE, ranges, "--calibration", "others")


@pytest.mark.parametrize(
    ("name", "words"),
    [("feeds.npy", "not a calibration file"), ("absent", "no such file"), (".", "is a folder"), ("lfs", "lfs pull")],
)
def test_something_else_in_its_place(name, words):
    Path("lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    message = refusal(QUANTIZE, name)
    assert message.startswith(f"error: {name}: ") and words in message


@pytest.mark.parametrize("flag", ["--max-feeds 3", "--mean 0", "--bgr", "--state y=x"])
def test_a_readers_flag_without_data(ranges, flag):
    assert f"{flag.split()[0]}: says how to read data" in refusal(f"{QUANTIZE} ranges {flag}")


def test_data_options_without_data_from_python(ranges):
    with pytest.raises(qtool.InputError, match="--max-feeds"):
        qtool.quantize("model.onnx", "out.onnx", calibration=ranges, data_options=qtool.DataOptions(max_feeds=3))


def test_data_and_a_calibration_together(ranges):
    assert "give one of them" in refusal(f"{QUANTIZE} ranges --data feeds.npy")


def input_range():
    graph = onnx.load("out.onnx").graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    node = next(node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] == "x")
    scale, zero = (arrays[name].item() for name in node.input[1:])
    return -zero * scale, (255 - zero) * scale


@pytest.mark.parametrize("lacking", [False, True], ids=["alike", "one lacks the tensor"])
def test_files_merge_in_any_order_and_cover_both_halves(lacking):
    for name, ends in (("low", (-8, 0)), ("high", (0, 3))):
        np.save(f"{name}.npy", np.random.default_rng(0).uniform(*ends, (12, WIDTH)))
        run(f"calibrate model.onnx --data {name}.npy -o {name}")
    if lacking:
        edit("low", lambda manifest: manifest["tensors"].pop("x"))
    written = set()
    for order in (["low", "high"], ["high", "low"], ["high", "low", Path("high").resolve()]):
        run("quantize model.onnx -o out.onnx --config full", *(f"--calibration={name}" for name in order))
        written.add(Path("out.onnx").read_bytes())
    assert len(written) == 1
    assert input_range() == pytest.approx((-8, 3), abs=0.15)


def test_files_with_different_state_do_not_merge(ranges):
    graph = f"(float[1, {WIDTH}] x, float[1, {WIDTH}] h) => (float[1, {WIDTH}] y) {{ t = MatMul(x, w)  y = Add(t, h) }}"
    save(model_of(graph), "model.onnx")
    run("calibrate model.onnx --data feeds.npy -o carried --state y=h")
    run("calibrate model.onnx --data feeds.npy -o filled --fill h=0")
    run(f"{QUANTIZE} carried")
    assert "filled: was made with another --state" in refusal(f"{QUANTIZE} carried --calibration filled")
