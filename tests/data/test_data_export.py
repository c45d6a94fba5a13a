"""A model in the folder of a Hugging Face export, and that folder given as the model."""

import pytest
import soundfile
from click.testing import CliRunner
from data_support import Model, write, write_tokenizer
from PIL import Image

from qtool.cli import main


def export(path, declared):
    return write(path, Model(declared).proto.SerializeToString())


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--threads", "1"])


def calibrate(model, data, *flags):
    return run("calibrate", model, "--data", data, "-o", data.with_name("out"), *flags)


@pytest.mark.parametrize("name", ["model.onnx", "encoder.onnx", "onnx/model.onnx"])
def test_the_tokenizer_is_found_beside_the_model(tmp_path, name):
    tokenizer, texts = write_tokenizer(tmp_path / "export"), write(tmp_path / "a.txt", "good\nbad\n")
    model = export(tmp_path / "export" / name, "int64[batch,n] input_ids")
    for given in (model, tmp_path / "export"):
        result = calibrate(given, texts)
        assert result.exit_code == 0 and f"found {tokenizer} beside the model" in result.stderr
    elsewhere = write(tmp_path / "other.onnx", model.read_bytes())
    assert "needs a tokenizer" in calibrate(elsewhere, texts).stderr
    assert run("inspect", elsewhere, "--reference", tmp_path / "export", "--data", texts).exit_code == 0
    assert "would be overwritten" in run("calibrate", model, "--data", texts, "-o", tokenizer).stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("preprocessor_config.json", '{"size": 4, "image_mean": 0.25}'),
        ("processor_config.json", '{"image_processor": {"size": 4, "image_mean": 0.25}}'),
        ("config.json", '{"pretrained_cfg": {"input_size": [3, 4, 4], "mean": 0.25}}'),
    ],
)
def test_the_preprocessor_is_found_unless_flags_describe_the_pixels(tmp_path, name, content):
    model, settings = export(tmp_path / "model.onnx", "float[1,3,4,4] x"), write(tmp_path / name, content)
    Image.new("RGB", (4, 4)).save(photo := tmp_path / "a.png")
    line = calibrate(model, photo).stderr
    assert "mean 0.25" in line and f"found {settings}" in line
    line = calibrate(model, photo, "--std", "2").stderr
    assert "mean 0, std 2" in line and "found" not in line


def test_audio_takes_its_rate_from_beside_the_model(tmp_path):
    model = export(tmp_path / "model.onnx", "float[1,n] x")
    write(tmp_path / "preprocessor_config.json", '{"sampling_rate": 16000}')
    soundfile.write(clip := tmp_path / "a.wav", [0.0, 0.5] * 100, 8000)
    assert "16000 Hz" in calibrate(model, clip).stderr
    write(tmp_path / "preprocessor_config.json", '{"size": 224}')
    assert "recording: 8000 Hz" in calibrate(model, clip).stderr


def test_a_folder_of_several_models_is_refused_by_their_names(tmp_path):
    for name in ("encoder.onnx", "decoder.onnx"):
        export(tmp_path / name, "float[1] x")
    result = run("inspect", tmp_path)
    assert result.exit_code == 2 and "several models ('decoder.onnx', 'encoder.onnx')" in result.stderr
    export(tmp_path / "model.onnx", "float[1] x")
    assert f"model: {tmp_path / 'model.onnx'}" in run("inspect", tmp_path).stderr
