"""A folder in and a folder out, from recorded feeds or from data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from apps import PIPELINE, WIDTH, app, contents, printed, save_classifier

import qtool
from qtool.programs import destination

DATA = {"x": np.random.default_rng(0).normal(size=(24, WIDTH)).astype(np.float32)}


def quantize(model="float", output="int8", **options):
    return qtool.quantize(model, output, **{"config": "dynamic", "threads": 1, **options})


def test_recorded_feeds_go_to_their_models():
    qtool.record(app(PIPELINE), "feeds")
    result = quantize(data="feeds", config="any-cpu.toml", exclude="second/1", output_kinds={"y": "classes"})
    assert [(model.name, model.result.int8_layers) for model in result.models][1] == ("parts/second.onnx", 3)
    assert result.copied == ("unused.onnx",) and "no feeds for unused.onnx" in result.notes[-1]
    assert contents("int8").keys() == contents("float").keys() - {"first.onnx_data"}
    assert len(printed(app(PIPELINE, "int8"))) == 200
    report = qtool.inspect("int8", reference="float", data="feeds", min_sqnr=100)
    assert [gate.passed for gate in report.gates] == [False, False] and report.program is None


def test_a_setting_must_suit_one_model_of_the_folder():
    qtool.record(app(PIPELINE), "feeds", max_feeds=8)
    for setting in ({"exclude": "third/*"}, {"output_kinds": {"z": "classes"}}, {"max_kl": 0.1}):
        with pytest.raises(qtool.InputError, match=r"matches no node|names no output|applies to no output"):
            quantize(data="feeds", **setting)
    with pytest.raises(qtool.InputError, match="--save-config: applies to one model, and there are 2"):
        quantize(data="feeds", save_config="saved.toml")
    assert not Path("int8").exists()


def test_models_of_one_name_find_their_feeds():
    for part, seed in (("text", 1), ("image", 2)):
        save_classifier(f"twins/{part}/model.onnx", seed)
    body = "for part in ('text', 'image'): open_model(part + '/model.onnx').run(None, {'x': samples[0]})"
    qtool.record(app(body, "twins"), "feeds")
    assert [model.name for model in quantize("twins", data="feeds").models] == ["image/model.onnx", "text/model.onnx"]
    shutil.rmtree("feeds/model-image")
    Path("feeds/model-text").rename("feeds/model")
    with pytest.raises(qtool.InputError, match="could hold the feeds of"):
        quantize("twins", data="feeds")


def test_other_data_needs_a_folder_of_one_model():
    with pytest.raises(qtool.InputError, match="is a folder with several models"):
        quantize(data=DATA)
    assert quantize("float/parts", data=DATA).models[0].result.output == Path("int8/second.onnx")
    assert contents("int8").keys() == {"second.onnx", "vocab.txt"}


def test_a_folder_of_one_model_is_inspected_as_that_model():
    qtool.record(app(PIPELINE), "feeds", max_feeds=8)
    quantize("float/parts")
    report = qtool.inspect("int8", reference="float/parts", data="feeds", min_sqnr=5)
    assert report.passed and Path(report.to_dict()["path"]) == Path("int8/second.onnx")


def test_an_output_that_names_a_file_still_gets_one():
    assert quantize("float/parts", "out.onnx").output.is_file()
    save_classifier("export/model.onnx", 1), save_classifier("export/model_fp16.onnx", 2)
    assert quantize("export", "model.int8", data=DATA).output.is_file()
    Path("plain").touch()
    assert quantize("float/parts", "plain").output.stat().st_size


def test_one_model_goes_into_a_folder_that_is_named_as_one():
    assert quantize("float/first.onnx", "new/").output == Path("new/first.onnx")
    assert quantize("float/unused.onnx", "new").output == Path("new/unused.onnx")
    with pytest.raises(qtool.InputError, match="would be overwritten"):
        quantize("float/first.onnx", "float/")


def test_one_model_does_not_replace_the_users_in_a_folder():
    save_classifier("mine/first.onnx", 5)
    before = contents("mine")
    with pytest.raises(qtool.InputError, match=r"first.onnx: is in the way"):
        quantize("float/first.onnx", "mine/")
    assert contents("mine") == before
    assert all(quantize("float/first.onnx", "new/").passed for _ in range(2))


def test_empty_subfolders_are_kept():
    for name in ("results", "parts/logs"):
        Path("float", name).mkdir()
        quantize()
        assert Path("int8", name).is_dir()


def test_a_download_cache_of_links_becomes_plain_files():
    Path("float/config.json").rename("blob")
    Path("float/config.json").symlink_to("../blob")
    Path("float/parts/loop").symlink_to("..")
    Path("float/.git").mkdir()
    Path("float/.git/HEAD").touch()
    quantize()
    assert not Path("int8/config.json").is_symlink() and len(contents("int8")) == 5


def test_a_second_run_replaces_only_what_qtool_wrote():
    quantize()
    Path("int8/notes.txt").write_text("mine")
    before = contents("int8")
    quantize(exclude="first/0")
    after = contents("int8")
    assert (
        after.keys() == before.keys() and after["notes.txt"] == b"mine" and after["first.onnx"] != before["first.onnx"]
    )


@pytest.mark.parametrize("name", ["config.json", "first.onnx", "parts"])
def test_a_file_of_the_users_in_the_way_is_kept(name):
    Path("int8").mkdir()
    Path("int8", name).write_text("mine")
    with pytest.raises(qtool.InputError, match=f"{name}: is in the way"):
        quantize()
    assert contents("int8") == {name: b"mine"}


@pytest.mark.parametrize("output", ["float", "float/int8", "link", "through"])
def test_the_source_is_never_touched(output):
    Path("link").symlink_to("float")
    Path("through").mkdir()
    Path("through/parts").symlink_to("../float/parts")
    before = contents("float")
    with pytest.raises(qtool.InputError, match="which qtool does not touch"):
        quantize(output=output)
    assert contents("float") == before


@pytest.mark.parametrize("moves", range(0, 8, 2))
def test_an_interruption_leaves_the_earlier_result_whole(moves, monkeypatch):
    quantize()
    shutil.rmtree("int8/parts")
    before, move, done = contents("int8"), shutil.move, []

    def interrupted(source, target):
        done.append(target)
        if len(done) == moves + 1:
            raise KeyboardInterrupt
        return move(source, target)

    monkeypatch.setattr(destination.shutil, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quantize(exclude="*/0")
    assert contents("int8") == before and not Path("int8/parts").exists()


def test_a_damaged_model_leaves_no_folder():
    Path("float/unused.onnx").write_bytes(b"not a model")
    with pytest.raises(qtool.InputError, match=r"unused.onnx"):
        quantize(output="deep/int8")
    assert not Path("deep").exists() and not list(Path().glob(".qtool*"))
