"""Files that are not models, models that cannot run, and models that are merely unusual."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from bad_luck import COMMANDS, LAYER, WIDTH, invoke, model_of, normal, refusal, run, save, save_external

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 36864\n"
WHOLE = model_of().SerializeToString()
ROW = f"float[n, {WIDTH}]"


def refused_everywhere(name, *words):
    for command in COMMANDS:
        message = refusal(command.format(name))
        assert all(word in message for word in words), message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (WHOLE[: len(WHOLE) // 2], "truncated"),
        (WHOLE[:-6], "truncated"),
        (POINTER, "git lfs pull"),
        (pickle.dumps({"weight": 1}, 2), "torch.onnx.export"),
        (b"\x1c\0\0\0TFL3" + bytes(64), "TFLite"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x1f\x8b\x08\0", "unpack"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_model(content, words):
    Path("bad.onnx").write_bytes(content)
    refused_everywhere("bad.onnx", "bad.onnx", words)


def test_a_pytorch_checkpoint():
    with zipfile.ZipFile("net.pt", "w") as archive:
        archive.writestr("net/data.pkl", pickle.dumps({}))
    refused_everywhere("net.pt", "net.pt", "PyTorch")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (os.mkdir, "is a folder"),
        (os.mkfifo, "not a regular file"),
        (lambda name: None, "no such file"),
        (lambda name: Path(name).symlink_to(name), "symbolic links"),
    ],
)
def test_a_path_that_is_not_a_file(make, words):
    make("bad.onnx")
    refused_everywhere("bad.onnx", "bad.onnx", words)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (Path.unlink, "is missing"),
        (lambda path: os.truncate(path, 1000), "truncated"),
        (lambda path: path.write_bytes(POINTER), "git lfs pull"),
    ],
)
def test_external_data_that_is_not_all_there(spoil, words):
    save_external()
    spoil(Path("weights.data"))
    refused_everywhere("split.onnx", "weights.data", words)


@pytest.mark.parametrize("location", ["../weights.data", "{}/weights.data", "link.data"])
def test_external_data_outside_the_folder(location, tmp_path):
    model = onnx.load(save_external(), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    Path("inner").mkdir()
    Path("inner/link.data").symlink_to("../weights.data")
    refused_everywhere(save(model, "inner/bad.onnx"), "bad.onnx", "outside the model's folder")


def test_a_model_and_its_data_linked_from_a_download_cache():
    save_external()
    for folder in ("blobs", "snapshot"):
        Path(folder).mkdir()
    for blob, name in enumerate(("split.onnx", "weights.data")):
        Path("snapshot", name).symlink_to(Path("..", Path(name).rename(f"blobs/{blob}")))
    for command in COMMANDS:
        run(command.format("snapshot/split.onnx"))


def test_a_constant_node_in_external_data():
    model = model_of()
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    onnx.save(model, "split.onnx", save_as_external_data=True, convert_attribute=True)
    for command in COMMANDS:
        run(command.format("split.onnx"))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (model_of(opsets='"": 99'), "99"),
        (model_of(ir_version=99), "IR version"),
        (model_of(LAYER.replace("MatMul", "MatMool")), "MatMool"),
        (model_of(LAYER.replace("MatMul", "vendor.Fused"), opsets='"": 17, "vendor": 1'), "Fused"),
        (model_of(LAYER.replace("(x, w)", "(x, absent)")), "absent"),
        (model_of(LAYER.replace("(x, w)", "(x, y)")), "onnxruntime"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_onnxruntime_cannot_load(model, words):
    refused_everywhere(save(model), "bad.onnx", "onnxruntime cannot load it", words)


def test_an_attribute_without_a_type():
    model = model_of()
    model.graph.node[0].attribute.add(name="alpha")
    refused_everywhere(save(model), "bad.onnx", "damaged", "'alpha'")


@pytest.mark.parametrize(("shape", "words"), [((4, 4, 1), "stride of 0"), ((4,), "too few axes")])
def test_a_convolution_that_would_kill_an_older_runtime(shape, words):
    model = model_of(LAYER.replace("MatMul", "Conv <strides = [0]>"), w=normal(*shape))
    refused_everywhere(save(model), "bad.onnx", words)


def test_the_newest_opset_is_moved_down_or_refused():
    save(model_of(opsets='"": 28', ir_version=10))
    result = invoke("quantize bad.onnx --data feeds.npy -o out --config full")
    if invoke("inspect bad.onnx").exit_code:
        assert result.exit_code == 2 and "upgrade onnxruntime" in result.stderr
    else:
        assert json.loads(run("inspect out --json").stdout)["int8_percent"] == 100


def test_a_model_that_qtool_wrote_is_not_quantized_again():
    run("quantize model.onnx --data feeds.npy -o int8.onnx")
    for command in COMMANDS[:2]:
        assert "int8.onnx: is a model that qtool has quantized already" in refusal(command.format("int8.onnx"))


@pytest.mark.parametrize(
    ("stored", "words"), [('{"format": 2, "qtool": "9.0"}', "upgrade qtool"), ('{"format": 1', "damaged")]
)
def test_stored_decisions_that_cannot_be_read(stored, words):
    model = model_of()
    onnx.helper.set_model_props(model, {"qtool.decisions": stored})
    assert words in refusal("inspect", save(model))


@pytest.mark.parametrize(
    "graph",
    [
        f"(seq({ROW}) x) => ({ROW} y) {{ t = ConcatFromSequence <axis = 0> (x)  y = MatMul(t, w) }}",
        f"""(map(int64, float) x) => (float[1, {WIDTH}] y) {{
            t = ai.onnx.ml.DictVectorizer <int64_vocabulary = {list(range(WIDTH))}> (x)  y = MatMul(t, w) }}""",
    ],
    ids=["sequence", "map"],
)
def test_an_input_that_is_not_a_tensor_takes_no_data(graph):
    save(model_of(graph, opsets='"": 17, "ai.onnx.ml": 1'))
    for command in (*COMMANDS[:2], "inspect {0} --reference {0} --data feeds.npy"):
        assert "'x' is not a tensor" in refusal(command.format("bad.onnx"))
    run("inspect bad.onnx")
    assert json.loads(run("quantize bad.onnx -o out --config dynamic --json").stdout)["int8_layers"] == 1


def sparse(as_node):
    model, weight = model_of(), normal(WIDTH, WIDTH)
    del model.graph.initializer[:]
    places = np.argwhere(weight > 0) if as_node else np.flatnonzero(weight > 0)
    parts = onnx.numpy_helper.from_array(weight[weight > 0], "w"), onnx.numpy_helper.from_array(places)
    tensor = onnx.helper.make_sparse_tensor(*parts, weight.shape)
    if as_node:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=tensor))
    else:
        model.graph.sparse_initializer.append(tensor)
    return model


def with_output(declaration, nodes=""):
    graph = f"({ROW} x) => ({ROW} y, {declaration}) {{ y = MatMul(x, w)  {nodes} }}"
    return model_of(graph, opsets='"": 17, "ai.onnx.ml": 1')


def with_weight(value):
    weight = normal(WIDTH, WIDTH)
    weight[3, 5] = value
    return model_of(w=weight)


UNUSUAL = {
    "sequence output": (with_output(f"seq({ROW}) z", "z = SequenceConstruct(y, y)"), 1),
    "map output": (
        with_output("seq(map(int64, float)) z", f"z = ai.onnx.ml.ZipMap <classlabels_int64s = {[*range(WIDTH)]}> (y)"),
        1,
    ),
    "string output": (with_output(f"string[n, {WIDTH}] z", "z = Cast <to = 8> (x)"), 1),
    "output that is an input": (with_output(f"{ROW} x"), 1),
    "output that is a weight": (with_output(f"float[{WIDTH}, {WIDTH}] w"), 1),
    "duplicate output": (with_output(f"{ROW} y"), 1),
    "sparse initializer": (sparse(as_node=False), 1),
    "sparse constant": (sparse(as_node=True), 1),
    "float64": (model_of(LAYER.replace("float", "double"), w=normal(WIDTH, WIDTH).astype(np.float64)), 0),
    "NaN weight": (with_weight(np.nan), 0),
    "infinite weight": (with_weight(np.inf), 0),
    "no layers": (model_of(f"({ROW} x) => ({ROW} y) {{ y = Identity(x) }}"), 0),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_model_goes_through_every_command(name):
    model, int8_layers = UNUSUAL[name]
    save(model, "odd.onnx")
    run("inspect odd.onnx --html float.html")
    run("calibrate odd.onnx --data feeds.npy -o ranges")
    run("inspect ranges --json")
    run("quantize odd.onnx --calibration ranges -o default.onnx")
    summary = json.loads(run("quantize odd.onnx --calibration ranges -o out.onnx --config full --json").stdout)
    assert summary["int8_layers"] == int8_layers
    run("inspect out.onnx --reference odd.onnx --data feeds.npy --min-sqnr 25 --json --html page.html")
    assert onnx.load("out.onnx").graph.output == model.graph.output
    ort.InferenceSession("out.onnx")


def test_a_map_output_outlives_a_change_of_opset():
    model = onnx.ModelProto.FromString(UNUSUAL["map output"][0].SerializeToString())
    model.opset_import[0].version = 9
    run("quantize --data feeds.npy -o out --config full", save(model))
    assert onnx.load("out").graph.output == model.graph.output


def test_a_string_input():
    graph = f"(string[n, {WIDTH}] x) => ({ROW} y) {{ t = Cast <to = 1> (x)  y = MatMul(t, w) }}"
    np.save("words.npy", normal(12, WIDTH).astype(str))
    run("calibrate --data words.npy -o ranges", save(model_of(graph), "odd.onnx"))
    run("quantize odd.onnx --calibration ranges -o out.onnx --config full")
    run("inspect out.onnx --reference odd.onnx --data words.npy --min-sqnr 25 --min-int8 100")


def test_a_model_without_inputs():
    save(model_of(f"() => ({ROW} y) {{ y = MatMul(w, w) }}"))
    assert "has no inputs" in refusal("quantize bad.onnx --data random -o out")


@pytest.mark.parametrize("position", range(8))
def test_a_feed_that_the_model_fails_on_is_refused_even_if_it_is_held_out(position):
    save(model_of(f"(int64[n] x) => ({ROW} y) {{ t = Gather(w, x)  y = MatMul(t, w) }}"), "table.onnx")
    np.save("feeds.npy", np.where(np.arange(8) == position, 1000 + position, np.arange(8)))
    for command in COMMANDS[:2]:
        assert "out of data bounds" in refusal(command.format("table.onnx"))
