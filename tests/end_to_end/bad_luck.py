"""Small models and their data, and the command line run on them, in this process or in one of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner
from written import untimed

from qtool.cli import main

WIDTH = 96  # a square weight of this size is large enough to go into external data
LAYER = f"(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ [layer] y = MatMul(x, w) }}"
COMMANDS = (
    "calibrate {} --data feeds.npy -o out",
    "quantize {} --data feeds.npy -o out",
    "inspect {}",
    "inspect model.onnx --reference {} --data feeds.npy",
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def model_of(graph=LAYER, *, opsets='"": 17', ir_version=8, **weights):
    """`graph` is in ONNX text syntax, from the signature on."""
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{opsets}]> net {graph}")
    for name, array in (weights or {"w": normal(WIDTH, WIDTH)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def save(model, name="bad.onnx"):
    Path(name).write_bytes(model.SerializeToString())
    return name


def save_external(name="split.onnx", location="weights.data"):
    onnx.save(model_of(), name, save_as_external_data=True, location=location)
    return name


def invoke(command, *arguments):
    with untimed():
        return CliRunner().invoke(main, [*command.split(), *map(str, arguments), "--threads", "1"])


def run(command, *arguments):
    result = invoke(command, *arguments)
    assert result.exit_code == 0, result.stderr
    return result


def the_error(code, stdout, stderr):
    """The one message of a run that ended as bad input."""
    assert (code, stdout) == (2, ""), stderr
    *notes, message = stderr.splitlines()
    assert all(note.startswith(("data: ", "warning: ", "Timing ", "[")) for note in notes), stderr
    assert message.startswith("error: ") and "; " in message, stderr
    return message


def refusal(command, *arguments):
    result = invoke(command, *arguments)
    return the_error(result.exit_code, result.stdout, result.stderr)


def process(command, *arguments, setup="", environment=(), **options):
    """Run in a process of its own, after the Python code `setup`. Its scratch files go to `scratch/`."""
    Path("scratch").mkdir(exist_ok=True)
    code = f"import os, resource, signal\n{setup}\nfrom qtool.cli import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", code, *command.split(), *arguments, "--threads", "1"],
        env=os.environ | {"TMPDIR": str(Path("scratch").resolve()), "OPENBLAS_NUM_THREADS": "1"} | dict(environment),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace", "timeout": 120} | options,
    )


def contents():
    """Every file under the working directory."""
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
