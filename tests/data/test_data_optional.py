"""Inputs of ONNX's optional type, in each sort of data."""

import numpy as np
import onnx
import pytest
import soundfile
from data_support import Model, ramp, save, write, write_tokenizer
from PIL import Image

from qtool.data.options import DataOptions
from qtool.data.source import open_data
from qtool.data.workloads import workload_of

HINT = "optional(float[batch,1]) hint"
HINTED = Model("float[batch,2] x", HINT)
X, ONE = ramp(1, 2), np.ones((1, 1), np.float32)


def hints(feeds):
    return [feed["hint"].item() if "hint" in feed else None for feed in feeds]


def test_array_files_may_give_it_in_some_feeds(tmp_path):
    save(tmp_path / "named/0.npz", x=X)
    assert hints(HINTED.open(tmp_path / "named")) == [None]
    assert "no feed gives the optional input 'hint'" in HINTED.messages
    save(tmp_path / "named/1.npz", x=X, hint=ONE)
    save(tmp_path / "named/2.npz", arr_0=X, arr_1=2 * ONE)
    save(tmp_path / "named/3.npy", X)
    assert hints(HINTED.open(tmp_path / "named")) == [None, 1, 2, None]
    assert "no feed gives" not in HINTED.messages
    assert "gives 'hint', unlike others in its batch" in HINTED.refusal(tmp_path / "named", "--batch-size", 2)
    for name, array in (("0/x", X), ("1/x", X), ("1/hint", ONE)):
        save(tmp_path / f"apart/{name}.npy", array)
    assert hints(HINTED.open(tmp_path / "apart")) == [None, 1]
    assert hints(HINTED.open(tmp_path / "named/0.npz", "--fill", "hint=3")) == [3]


def test_onnx_test_data_holds_it_as_an_optional_value_or_a_tensor(tmp_path):
    given = onnx.numpy_helper.from_optional(None, dtype=onnx.OptionalProto.TENSOR), onnx.numpy_helper.from_optional(ONE)
    for number, hint in enumerate([*given, onnx.numpy_helper.from_array(2 * ONE)]):
        write(tmp_path / f"test_data_set_{number}/input_0.pb", hint.SerializeToString())
        write(tmp_path / f"test_data_set_{number}/input_1.pb", onnx.numpy_helper.from_array(X).SerializeToString())
    assert hints(Model(HINT, "float[batch,2] x").open(tmp_path)) == [None, 1, 2]


def test_python_may_give_none_and_labels_are_not_taken_for_it():
    model = Model("float[batch,2] x", "optional(float[batch,1,1]) hint")
    data = [{"x": X}, {"x": X, "hint": None}, (X, None), (X, np.array([7])), X, (X, ONE[None], np.array([7]))]
    for feeds in (data, iter(data)):
        assert hints(open_data(feeds, model.inputs, model.outputs, DataOptions())) == [None] * 5 + [1]


def test_a_model_may_have_only_optional_inputs(tmp_path):
    model = Model("optional(float[batch,2]) x", HINT)
    save(tmp_path / "0.npz", hint=ONE)
    save(tmp_path / "1.npy", X)
    assert [list(feed) for feed in model.open(tmp_path)] == [["hint"], ["x"]]
    assert "gives none of the optional inputs" in model.refusal(save(tmp_path / "2.npz", other=X))
    assert model.values(write(tmp_path / "a.csv", "a,b\n1.5,2\n")).tolist() == [[1.5, 2]]


def test_giving_it_does_not_start_a_new_stream(tmp_path):
    for number, extra in enumerate([{}, {"hint": ONE}]):
        save(tmp_path / f"{number}.npz", x=X, **extra)
    feeds = Model("float[batch,2] x", HINT, "float[1,2] h").open(tmp_path, "--state", "h_out=h")
    assert ["h" in feed for feed in feeds] == [True, False]


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("a,b\n1.5,2\n3.5,4\n", (), [None, None]),
        ("hint,a,b\n,1.5,2\n5,3.5,4\n", (), [None, 5]),
        ("a,hint,b\n1.5,6,2\n3.5,5,4\n", ("--columns", "a,b"), [None, None]),
        ("a,c,b\n1.5,6,2\n3.5,5,4\n", ("--columns", "a,b,c"), [6, 5]),
        ("1.5,2,6\n3.5,4,5\n", (), [6, 5]),
    ],
)
def test_tables(tmp_path, content, flags, expected):
    feeds = HINTED.open(write(tmp_path / "a.csv", content), *flags)
    assert hints(feeds) == expected
    assert [feed["x"].tolist() for feed in feeds] == [[[1.5, 2]], [[3.5, 4]]]


def test_images_sound_and_text_fill_the_optional_inputs_that_they_know(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    model = Model("optional(float[1,3,4,4]) earlier", "float[1,3,4,4] x", "optional(int64[1,4,4]) pixel_mask")
    assert [list(feed) for feed in model.open(tmp_path / "a.png")] == [["x", "pixel_mask"]]
    soundfile.write(tmp_path / "a.wav", np.zeros(9), 8000)
    (feed,) = Model(HINT, "float[batch,n] x", "optional(int64) sr").open(tmp_path / "a.wav")
    assert (list(feed), feed["sr"]) == (["x", "sr"], 8000)
    optional = "int64[batch,n]) attention_mask", "float[layers,heads]) head_mask", "float[batch,2,past,4]) past_key"
    model = Model(HINT, "int64[batch,n] input_ids", *(f"optional({rest}" for rest in optional))
    flags = "--tokenizer", write_tokenizer(tmp_path), "--batch-size", 2
    (feed,) = model.open(write(tmp_path / "a.txt", "bad\ngood film\n"), *flags)
    assert list(feed) == ["input_ids", "attention_mask"]
    assert feed["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_random_data_gives_it():
    assert {feed["hint"].shape for feed in HINTED.open("random")} == {(1, 1)}


def test_a_decoder_starts_without_an_optional_cache_and_then_gets_its_own():
    model = Model(
        "int64[batch,n] input_ids", "int64[batch,all] attention_mask", "optional(float[batch,past,4]) past_key"
    )
    workload, text = workload_of({}, model.inputs, ["present_key"]), np.ones((1, 9), np.int64)
    calls = workload.calls(lambda feed: {"present_key": ramp(1, 7, 4)}, [{"input_ids": text, "attention_mask": text}])
    assert [("past_key" in feed, workload.phase_of(feed)) for feed, _ in calls] == [
        (False, ("prompt", 7)),
        *[(True, ("step", 1))] * 2,
    ]
    feed = next(iter(model.open("random", "--max-length", 5)))
    assert [array.shape[1] for array in feed.values()] == [5, 10, 5]
