from dataclasses import replace

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from data_support import Model, ramp, save, write
from PIL import Image

from qtool.cli import main
from qtool.data.labels import read_labels
from qtool.data.options import DataOptions
from qtool.data.source import open_data
from qtool.errors import InputError


def feeds_of(data, declared="float[batch] x", **options):
    return open_data(data, Model(declared).inputs, [], DataOptions(**options))


@pytest.mark.parametrize(
    "content",
    [
        "2\n0\n1",
        "\ufefflabel\r\n2\r\n\r\n0\r\n1\r\n",
        "2.0e+00\n0.0\n1.0\n",
        "id;label\n7;2\n8;0\n9;1\n",
        ",0\n0,2\n1,0\n2,1\n",
        "id,class_id\n7,2\n8,0\n9,1\n",
    ],
)
def test_labels_in_text(tmp_path, content):
    assert read_labels(write(tmp_path / "labels.txt", content), feeds_of({"x": ramp(3)})).tolist() == [2, 0, 1]


@pytest.mark.parametrize("array", [[2, 0, 1], [[2.0], [0.0], [1.0]], np.eye(3)[[2, 0, 1]]])
def test_labels_in_arrays(tmp_path, array):
    for path in (save(tmp_path / "labels.npy", array), save(tmp_path / "both.npz", x=ramp(3), y=array)):
        assert read_labels(path, feeds_of({"x": ramp(3)})).tolist() == [2, 0, 1]


@pytest.mark.parametrize("max_feeds", [None, 2])
@pytest.mark.parametrize("declared", ["float[batch] x", "float[4] x"])
@pytest.mark.parametrize("data", [{"x": ramp(11)}, [{"x": part} for part in np.split(ramp(11), [4, 8])]])
def test_labels_follow_sampling_and_batching(tmp_path, data, declared, max_feeds):
    feeds = feeds_of(data, declared, max_feeds=max_feeds)
    labels = read_labels(save(tmp_path / "labels.npy", ramp(11)), feeds)
    assert labels.tolist() == np.concatenate([feed["x"] for feed in feeds]).tolist()


def test_labels_by_file_name(tmp_path):
    for name in ("cats/1.png", "cats/2.png", "dogs/1.png"):
        Image.new("L", (2, 2)).save(write(tmp_path / name, ""))
    feeds = feeds_of(tmp_path, "float[1,1,2,2] x")
    path = write(tmp_path / "labels.csv", "file,label\ndogs\\1.png,5\n2,4\n./cats/1.png,3\nother.png,9\n")
    assert read_labels(path, feeds).tolist() == [3, 4, 5]
    with pytest.raises(InputError, match="has 2 rows for"):
        read_labels(write(path, "1.png,3\n2.png,4\n1.png,5\n"), feeds)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n2\n", "holds 2 labels, and data holds 3 samples"),
        ("1\n2.5\n3\n", "line 2: '2.5' is not a class number"),
        ("cat\ndog\ncat\n", "not a class number"),
        ("1,2\n3,4\n5,6\n", "which column"),
        ("id\n0\n1\n2\n", "no numbers but the ids in column 'id'"),
        ("image_id,kind\n2,cat\n0,dog\n1,cat\n", "no numbers but the ids"),
        ("0,cat\n1,dog\n2,cat\n", "no numbers but the ids"),
        ("x,y,activity\n1,2,0\n3,4,1\n5,6,0\n", "'y' that may be the labels or a feature"),
    ],
)
def test_bad_labels(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_labels(write(tmp_path / "labels.csv", content), feeds_of({"x": ramp(3)}))


def test_labels_reach_inspect(tmp_path):
    onnx.save(Model("float[batch,3] x").proto, model := tmp_path / "model.onnx")
    data, labels = save(tmp_path / "d.npy", np.eye(3)[[0, 1, 2, 0]]), tmp_path / "labels.txt"
    arguments = ["inspect", model, "--reference", model, "--data", data, "--labels", labels, "--threads", 1]
    write(labels, "0\n1\n2\n1\n")
    assert "75.0% -> 75.0%" in CliRunner().invoke(main, list(map(str, arguments))).stdout
    write(labels, "0\n")
    refused = CliRunner().invoke(main, list(map(str, arguments)))
    assert (refused.exit_code, "holds 1 labels" in refused.stderr) == (2, True)
    write(labels, "1\n2\n3\n1\n")
    refused = CliRunner().invoke(main, list(map(str, arguments)))
    assert (refused.exit_code, "has the classes 0 to 2; subtract 1" in refused.stderr) == (2, True)


def test_labels_from_class_folders(tmp_path):
    for name in ("c10/1.png", "c2/deeper/1.png", "c2/2.png", "Z/1.png"):
        Image.new("L", (2, 2)).save(write(tmp_path / name, ""))
    write(tmp_path / ".cache/stray", "")
    (tmp_path / "a without samples").mkdir()
    feeds = feeds_of(tmp_path, "float[1,1,2,2] x")
    assert [path.parent.name for path in feeds.sample_files] == ["c2", "deeper", "c10", "Z"]
    assert read_labels("folders", replace(feeds, class_count=4)).tolist() == [3, 3, 2, 0]
    with pytest.raises(InputError, match=r"has 4 folders .* and the model has 1000 classes"):
        read_labels("folders", replace(feeds, class_count=1000))
    with pytest.raises(InputError, match="is in no class's folder"):
        read_labels("folders", feeds_of(tmp_path / "c2", "float[1,1,2,2] x"))
    with pytest.raises(InputError, match="is not a folder"):
        read_labels("folders", feeds_of({"x": ramp(3)}))
