"""Small models, and programs that run them in a Python of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

import qtool

PLAIN = "(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }"
PRELUDE = """
import os, sys
import numpy as np
import onnxruntime as ort

def open_model(model="model.onnx"):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])

def x(value, rows=1):
    return np.full((rows, 4), value, np.float32)
"""


def save_model(path="model.onnx", graph=PLAIN):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> net {graph}')
    if "w)" in graph:
        model.graph.initializer.append(onnx.numpy_helper.from_array(2 * np.eye(4, dtype=np.float32), "w"))
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return model


def program(code, *, bare=False):
    """The command that runs the code."""
    Path("app.py").write_text(("" if bare else PRELUDE) + textwrap.dedent(code))
    return [sys.executable, "app.py"]


def recorded(code, output="feeds", **options):
    result = qtool.record(program(code), output, **options)
    assert result.exit_code == 0
    return result


def start(*arguments, **options):
    """`qtool record -o feeds`, from a shell's point of view."""
    code = f"import sys; sys.path.insert(0, {str(Path(qtool.__file__).parents[1])!r}); import qtool.__main__"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", code, "record", "-o", "feeds", *arguments]
    return subprocess.Popen(command, text=True, start_new_session=os.name == "posix", **pipes | options)


def finish(process, given=None):
    stdout, stderr = process.communicate(given, timeout=120)
    return process.returncode, stdout, stderr


def feeds_in(folder="feeds/model"):
    return [dict(np.load(path)) for path in sorted(Path(folder).iterdir())]


def values_in(folder="feeds/model"):
    return [int(feed["x"].flat[0]) for feed in feeds_in(folder)]
