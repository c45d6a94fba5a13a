"""Labels stay with their samples on the way through a calibration file."""

import numpy as np
import onnx
import pytest
from nets import Net, floats
from PIL import Image
from written import untimed

import qtool


@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("most", [None, 5])
def test_classes_from_folders(tmp_path, batch, most):
    """The model names an image's strongest colour, and so does its folder. The last batch is not full."""
    net = Net()
    colours = net.ReduceMean(net.input((batch, 3, 8, 8)), [2, 3], keepdims=0)
    onnx.save(net.model(net.Softmax(net.MatMul(colours, floats(np.eye(3))))), model := tmp_path / "model.onnx")
    for index in range(39):
        pixels = net.rng.integers(0, 100, (8, 8, 3)) + 150 * np.eye(3)[index % 3]
        (folder := tmp_path / "photos" / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    options = qtool.DataOptions(max_feeds=most, mean=(0, 0, 0), std=(1, 1, 1))
    qtool.calibrate(model, tmp_path / "photos", tmp_path / "stored", labels="folders", data_options=options, threads=1)
    with untimed():
        result = qtool.quantize(
            model, tmp_path / "int8.onnx", calibration=tmp_path / "stored", config="full", threads=1
        )
    assert result.accuracy.reference == result.accuracy.model == 100
