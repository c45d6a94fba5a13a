"""Writing a calibration and reading it back."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from qtool import InputError
from qtool.calibration.file import read_calibration, write_calibration
from qtool.calibration.statistics import Calibration, TensorStatistics

STORED = Path(__file__).parents[1] / "end_to_end" / "stored"
MANIFEST = "qtool-calibration.json"


def members(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST)), archive.read("arrays.bin")


def edited(change, path):
    manifest, arrays = members(STORED / "stream.calibration")
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(MANIFEST, json.dumps(manifest))
        archive.writestr("arrays.bin", arrays)
    return path


@pytest.mark.parametrize("name", ["format-1", "transformer", "stream"])
def test_a_stored_file_opens_whole(name, tmp_path):
    write_calibration(read_calibration(STORED / f"{name}.calibration"), tmp_path / "again")
    (manifest, arrays), (again, arrays_again) = members(STORED / f"{name}.calibration"), members(tmp_path / "again")
    assert arrays_again == arrays
    assert all(again[key] == value for key, value in manifest.items() if key != "qtool")


def test_every_kind_of_array_and_name_comes_back(tmp_path):
    feed = {
        "text": np.array([["naïve", ""]], object),
        "no text": np.zeros((0, 2), object),
        "flag": np.array(True),
        "empty": np.zeros((1, 0, 4), np.float16),
        "swapped": np.arange(3, dtype=">i4"),
    }
    masked = TensorStatistics()
    masked.add(np.array([[1, -np.inf]], np.float32), (1,))
    name = "not-utf8-\udcff.onnx"
    tensors = {"unseen": TensorStatistics(), "masked": masked}
    write_calibration(Calibration(name, "0", 1, tensors, samples=(feed,)), tmp_path / "file")
    found = read_calibration(tmp_path / "file")
    assert found.model_name == name and found.tensors["masked"].non_finite and not found.tensors["unseen"].count
    assert all(np.array_equal(found.samples[0][key], array) for key, array in feed.items())


def test_a_key_from_a_later_release_is_passed_over(tmp_path):
    assert read_calibration(edited(lambda manifest: manifest.update(later=1), tmp_path / "file")).feed_count == 24


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest.pop("fingerprint"), "fingerprint"),
        (lambda manifest: manifest.update(feeds="24"), "feeds"),
        (lambda manifest: manifest.update(samples=[]), "samples"),
        (lambda manifest: manifest["samples"][0]["x"].update(dtype="|O8"), "dtype"),
        (lambda manifest: manifest["samples"][0]["x"].update(shape=[-1]), "shape"),
        (lambda manifest: manifest["samples"][0]["x"].pop("offset"), "no place"),
        (lambda manifest: manifest["tensors"]["x"].update(extremes=[0, float("nan")]), "extremes"),
        (lambda manifest: manifest["tensors"]["x"].update(extremes=[1, 0]), "range"),
    ],
)
def test_damage_is_named(change, words, tmp_path):
    with pytest.raises(InputError, match=f"is damaged .*{words}"):
        read_calibration(edited(change, tmp_path / "file"))
