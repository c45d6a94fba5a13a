import os
import pickle
import re
import tracemalloc

import numpy as np
import onnx
import pytest
from data_support import Model, ramp, save, write
from numpy.testing import assert_array_equal

from qtool.data.options import DataOptions
from qtool.data.source import open_data

ROWS = Model("float[batch,3] x")
PAIR = Model("float[batch,3] x", "int64[batch] n")


@pytest.mark.parametrize(
    "stored",
    [ramp(5, 3), ramp(5, 1, 3), ramp(5, 3, dtype=">f8"), ramp(5, 3, dtype=np.int32), np.asfortranarray(ramp(5, 3))],
)
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_one_file_holds_samples_on_its_first_axis(tmp_path, stored, suffix):
    path = save(tmp_path / "d.npy", stored) if suffix == "npy" else save(tmp_path / "d.npz", x=stored)
    arrays = [feed["x"] for feed in ROWS.open(path)]
    assert all(array.dtype == np.float32 and array.flags.c_contiguous and len(array) == 1 for array in arrays)
    assert_array_equal(np.concatenate(arrays), ramp(5, 3))


def test_a_folder_is_read_in_natural_order_past_stray_files(tmp_path):
    folder = tmp_path / "mes données"
    for number in (10, 2, 1):
        save(folder / f"feed {number}.npy", np.full(3, number))
    for stray in (".DS_Store", "._feed 1.npy", "Thumbs.db", "notes.txt", "__MACOSX/a.npy", "labels.npy"):
        write(folder / stray, "stray")
    assert ROWS.values(folder)[:, 0].tolist() == [1, 2, 10]
    assert [path.name for path in ROWS.open(folder).files] == ["feed 1.npy", "feed 2.npy", "feed 10.npy"]


def test_files_in_a_folder_are_ready_feeds_of_any_shape(tmp_path):
    shapes = [(4, 2), (1, 0), (2, 7)]
    for number, shape in enumerate(shapes):
        save(tmp_path / f"{number}.npz", x=ramp(*shape), k=np.int32(number))
    feeds = list(Model("float[batch,length] x", "int64 k").open(tmp_path))
    assert [feed["x"].shape for feed in feeds] == shapes
    assert [(feed["k"].shape, feed["k"].dtype, feed["k"]) for feed in feeds] == [((), np.int64, k) for k in range(3)]


def test_a_fixed_batch_is_filled_and_loses_no_sample(tmp_path):
    model = Model("float[4,3] x")
    expected = ramp(10, 3)[[*range(10), 8, 9]]
    assert_array_equal(model.values(save(tmp_path / "d.npy", ramp(10, 3))), expected)
    for number, start in enumerate((0, 4, 8)):
        save(tmp_path / f"shards/{number}.npy", ramp(10, 3)[start : start + 4])
    assert_array_equal(model.values(tmp_path / "shards"), expected)
    assert "fixed at 4" in model.refusal(tmp_path / "d.npy", "--batch-size", 3)


def test_batch_size_groups_samples_and_shares_scalars(tmp_path):
    path = save(tmp_path / "d.npz", x=ramp(5, 3), k=7, labels=ramp(5))
    feeds = Model("float[batch,3] x", "int64 k").open(path, "--batch-size", 2)
    assert [(len(feed["x"]), feed["k"]) for feed in feeds] == [(2, 7), (2, 7), (1, 7)]


def test_grey_images_may_lack_the_channel_axis(tmp_path):
    values = Model("float[batch,1,4,4] x").values(save(tmp_path / "d.npy", ramp(3, 4, 4)))
    assert_array_equal(values, ramp(3, 1, 4, 4))


def test_max_feeds_is_even(tmp_path):
    assert Model("float[batch] x").values(save(tmp_path / "d.npy", ramp(100)), "--max-feeds", 4).tolist() == [
        12,
        37,
        62,
        87,
    ]


def test_one_npy_for_each_input(tmp_path):
    save(tmp_path / "x.npy", ramp(4, 3))
    save(tmp_path / "n.npy", ramp(4, dtype=np.int32))
    assert [feed["n"].item() for feed in PAIR.open(tmp_path)] == [0, 1, 2, 3]


def test_fill_and_shape(tmp_path):
    model, path = Model("float[batch,width] x", "int64[batch,2] size"), save(tmp_path / "d.npy", ramp(4, 3))
    feeds = model.open(path, "--fill", "size=480,640", "--shape", "x=2,3")
    assert [feed["size"].tolist() for feed in feeds] == [[[480, 640]] * 2] * 2
    assert "--fill" in model.refusal(path)
    assert "3 numbers do not fit" in model.refusal(path, "--fill", "size=1,2,3")
    assert "did you mean 'size'" in model.refusal(path, "--fill", "sise=1")
    assert "does not fit" in model.refusal(path, "--shape", "size=1,3")
    assert "write it like" in model.refusal(path, "--fill", "size")


def test_an_ambiguous_first_axis_names_the_flag(tmp_path):
    model, path = Model("float[time,batch,3] x"), save(tmp_path / "d.npy", ramp(5, 2, 3))
    assert "--file-holds samples or --file-holds feed" in model.refusal(path)
    assert [feed["x"].shape for feed in model.open(path, "--file-holds", "feed")] == [(5, 2, 3)]
    assert [feed["x"].shape for feed in model.open(path, "--file-holds", "samples")] == [(2, 1, 3)] * 5
    assert "try --file-holds feed" in model.refusal(path, "--file-holds", "feeds")


def test_state_starts_at_zero_or_as_given_and_is_then_left_out(tmp_path):
    model = Model("float[1,3] x", "float[2,batch,4] h")
    for name in "ab":
        save(tmp_path / f"streams/{name}.npy", ramp(3, 3))
    feeds = model.open(tmp_path / "streams", "--state", "h_out=h")
    assert feeds.state == {"h_out": "h"}
    assert ["h" in feed for feed in feeds] == [True, False, False] * 2
    assert_array_equal(next(iter(feeds))["h"], np.zeros((2, 1, 4), np.float32), strict=True)

    given = save(tmp_path / "d.npz", x=ramp(9, 3), h=ramp(2, 1, 4))
    first, second = model.open(given, "--state", "h_out=h", "--max-feeds", 2)
    assert_array_equal(first["h"], ramp(2, 1, 4))
    assert {name: array.tolist() for name, array in second.items()} == {"x": [[3, 4, 5]]}
    assert "output first" in model.refusal(given, "--state", "h=h_out")


@pytest.mark.parametrize("names", [("x", "n"), ("", "")])
def test_onnx_test_data_sets(tmp_path, names):
    for number in range(2):
        for index, array in enumerate((ramp(2, 3) + number, ramp(2, dtype=np.int64))):
            tensor = onnx.numpy_helper.from_array(array, names[index])
            write(tmp_path / f"test_data_set_{number}/input_{index}.pb", tensor.SerializeToString())
        write(tmp_path / f"test_data_set_{number}/output_0.pb", "ignored")
    assert PAIR.values(tmp_path)[:, 0].tolist() == [0, 3, 1, 4]
    write(tmp_path / "test_data_set_1/input_0.pb", b"\xff\xff")
    assert "input_0.pb: is damaged" in PAIR.refusal(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": ramp(2, 3), "n": ramp(2)}, "rename 'X' to 'x'"),
        ({"x": ramp(2, 4), "n": ramp(2)}, "'x' has shape [2, 4], and the model takes [batch, 3]"),
        ({"x": ramp(2, 3), "n": ramp(3)}, "'x' holds 2 samples and 'n' holds 3"),
        ({"x": [[0, 0, 0], [0, np.nan, 0]], "n": ramp(2)}, "index 1: 'x' holds NaN"),
        ({"x": [[0, 1, -np.inf]], "n": [0]}, "holds infinity"),
        ({"x": [[0, 0, 1e300]], "n": [0]}, "float32 cannot"),
        ({"x": ramp(1, 3), "n": [0.5]}, "int64 cannot"),
        ({"x": ramp(1, 3), "n": ["a"]}, "holds text"),
        ({"x": ramp(0, 3), "n": ramp(0)}, "no samples"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, arrays, message):
    refusal = PAIR.refusal(save(tmp_path / "d.npz", **arrays))
    assert message in refusal
    assert "d.npz" in refusal


def test_a_bad_value_in_a_batch_names_its_own_sample(tmp_path):
    path = save(tmp_path / "d.npy", np.where(ramp(4, 3) == 7, np.nan, 0))
    assert "index 2: 'x' holds NaN at [0, 1]" in ROWS.refusal(path, "--batch-size", 4)


def test_an_additive_mask_may_hold_minus_infinity(tmp_path):
    path = tmp_path / "d.npy"
    for name, row in (("x", [0, 0, -np.inf]), ("attn_bias", [0, -0.5, -np.inf]), ("mask", [-np.inf] * 3)):
        assert Model(f"float[batch,3] {name}").values(save(path, [row])).tolist() == [row]
    for value, message in ((np.nan, "NaN"), (np.inf, "infinity")):
        assert f"holds {message} at [0, 2]" in Model("float[1,3] mask").refusal(save(path, [[0, -np.inf, value]]))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("past", [(2, 0, 4), (0, 1, 4)])
def test_the_calls_of_a_decoder_are_read_as_they_are(tmp_path, batch, past):
    model = Model("int64[batch,n] ids", "float[batch,past,4] key", "bool[1] use_cache_branch")
    calls = [
        {"ids": ramp(batch, 3, dtype=int), "key": ramp(min(batch, past[0]), *past[1:]), "use_cache_branch": [False]},
        {"ids": ramp(batch, 1, dtype=int), "key": ramp(batch, 3, 4), "use_cache_branch": [True]},
    ]
    first, _ = [save(tmp_path / f"{number}.npz", **call) for number, call in enumerate(calls)]
    for data, expected in ((tmp_path, calls), (first, calls[:1])):
        for feed, call in zip(model.open(data), expected, strict=True):
            for name, array in call.items():
                assert_array_equal(feed[name], np.asarray(array), strict=True)


def test_sampling_keeps_the_members_of_an_uncompressed_archive_apart(tmp_path):
    np.savez(tmp_path / "d.npz", a=ramp(40, 2000), b=-ramp(40, 2000))
    feeds = Model("float[batch,2000] a", "float[batch,2000] b").open(tmp_path / "d.npz", "--max-feeds", 4)
    assert [(feed["a"][0, 0], feed["b"][0, 0]) for feed in feeds] == [(2000 * n, -2000 * n) for n in (5, 15, 25, 35)]


def test_an_error_names_only_the_inputs_at_fault(tmp_path):
    model, arrays = Model(*(f"float[1,2] in{n}" for n in range(19))), {f"in{n}": ramp(1, 2) for n in range(19)}
    lacking = save(tmp_path / "a.npz", **{name: arrays[name] for name in arrays.keys() - {"in7", "in9"}})
    misshapen = save(tmp_path / "b.npz", **arrays | {"in7": ramp(1, 3)})
    assert set(re.findall("in[0-9]+", model.refusal(lacking))) == {"in7", "in9"}
    assert set(re.findall("in[0-9]+", model.refusal(misshapen))) == {"in7"}
    assert set(re.findall("in[0-9]+", model.refusal(misshapen, "--file-holds", "feed"))) == {"in7"}


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_loaded(tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")])
    disguised = write(tmp_path / "c.npy", pickle.dumps(trap))
    for path in (save(tmp_path / "a.npy", trap), save(tmp_path / "b.npz", x=trap), disguised):
        assert "never loads" in ROWS.refusal(path)
    assert not (tmp_path / "sprung").exists()


def test_damaged_files_are_refused(tmp_path):
    for path in (save(tmp_path / "a.npy", ramp(9, 3)), save(tmp_path / "b.npz", x=ramp(9, 3))):
        assert f"{path.name}: is " in ROWS.refusal(write(path, path.read_bytes()[:-30]))
    assert "git lfs pull" in ROWS.refusal(write(tmp_path / "c.npy", "version https://git-lfs.github.com/spec/v1\n"))


def test_limits(tmp_path, monkeypatch):
    path = save(tmp_path / "d.npz", x=np.zeros((1000, 3)))
    monkeypatch.setattr("qtool.data.shapes.MAX_FEED_BYTES", 1000)
    assert "for one feed" in ROWS.refusal(path, "--file-holds", "feed")
    monkeypatch.setattr("qtool.data.readers.arrays.npy.MAX_UNPACKED_BYTES", 1000)
    assert "unpacks to more than" in ROWS.refusal(path)


def test_no_data(tmp_path):
    assert "it is empty" in ROWS.refusal(tmp_path)
    assert "unpack it first" in ROWS.refusal(write(tmp_path / "photos.zip", "PK"))
    assert "unpack it first" in ROWS.refusal(tmp_path)
    assert "does not exist; did you mean 'photos.zip'" in ROWS.refusal(tmp_path / "photo.zip")


def test_a_flag_for_another_format_is_refused(tmp_path):
    assert "--mean: has no effect" in ROWS.refusal(save(tmp_path / "d.npy", ramp(2, 3)), "--mean", "0.5")


@pytest.mark.parametrize("name", ["d.npy", "d.npz", "shards/d.npy"])
def test_a_large_file_is_streamed(tmp_path, name):
    large = np.zeros((600, 16384), np.float32)
    path = save(tmp_path / name, x=large) if name.endswith("z") else save(tmp_path / name, large)
    tracemalloc.start()
    try:
        feeds = open_data(path.parent, Model("float[batch,16384] x").inputs, [], DataOptions())
        assert sum(1 for _ in feeds) == 600
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 20
    finally:
        tracemalloc.stop()
