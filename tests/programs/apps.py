"""A tiny folder of models, and programs that use it."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH, CLASSES = 96, 24

# The first model picks a token for each sample, and the second reads that token's row of a table.
PIPELINE = """
first, second = open_model("first.onnx"), open_model("parts/second.onnx")
table = np.random.default_rng(json.loads((folder / "config.json").read_text())["seed"]).normal(size=(CLASSES, WIDTH))
for number, x in enumerate(samples):
    token = first.run(None, {"x": x})[0].argmax()
    answer = second.run(None, {"x": (table[token] + x).astype(np.float32)})[0]
    print(f"sample {number}: token {token}, class {answer.argmax()}")
"""
SINGLE = """
model = open_model("first.onnx")
for number, x in enumerate(samples):
    print(f"sample {number}: class {model.run(None, {'x': x})[0].argmax()}")
"""
_START = f"""
import json, os, sys, time
from pathlib import Path
import numpy as np
import onnxruntime as ort

WIDTH, CLASSES, folder = {WIDTH}, {CLASSES}, Path(sys.argv[1])
samples = np.random.default_rng(int([*sys.argv, 0][2])).normal(size=(200, 1, WIDTH)).astype(np.float32)
with open("runs.log", "a") as log:
    log.write(".")

def open_model(name):
    return ort.InferenceSession(str(folder / name))

def is_quantized(session):
    return "qtool" in str(session.get_modelmeta().custom_metadata_map) or "qtool-" in str(session._model_path)
"""


def save_classifier(path, seed, *, layers=4, wild=0, external=False):
    """The first `wild` layers have weights with long tails, and so make most of the noise."""
    rng, nodes, weights, x = np.random.default_rng(seed), [], [], "x"
    for layer in range(layers):
        weight = rng.normal(size=(WIDTH, CLASSES if layer == layers - 1 else WIDTH)) * np.sqrt(2 / WIDTH)
        weight *= rng.standard_t(3, weight.shape) ** 2 / 8 if layer < wild else 1
        weights.append(numpy_helper.from_array(weight.astype(np.float32), f"w{layer}"))
        y = "y" if layer == layers - 1 else f"product{layer}"
        nodes.append(helper.make_node("MatMul", [x, f"w{layer}"], [y], f"{Path(path).stem}/{layer}"))
        if y != "y":
            nodes.append(helper.make_node("Tanh", [y], [x := f"hidden{layer}"], f"tanh{layer}"))
    ends = [[helper.make_tensor_value_info(name, 1, [1, size])] for name, size in (("x", WIDTH), ("y", CLASSES))]
    graph = helper.make_graph(nodes, "classifier", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=f"{Path(path).name}_data")


def save_folder(root="float"):
    save_classifier(f"{root}/first.onnx", 1, wild=1, external=True)
    save_classifier(f"{root}/parts/second.onnx", 2)
    save_classifier(f"{root}/unused.onnx", 3, external=True)
    Path(root, "config.json").write_text(json.dumps({"seed": 7}))
    Path(root, "parts/vocab.txt").write_text("a\nb\n")
    Path("any-cpu.toml").write_text("[search]\nspeed = false\n")


def app(body, folder="float", work=0):
    """Write the program, and return its command."""
    Path("app.py").write_text(_START + textwrap.dedent(body))
    return [sys.executable, "app.py", folder, str(work)]


def printed(command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def runs():
    return len(Path("runs.log").read_text())


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def command_line(*arguments, **options):
    words = [sys.executable, "-m", "qtool", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)
