"""What the installed qtool offers its users, as one fact a line.

Run this file with a release's Python to get that release's contract: `python contract.py > stored/contract-X.txt`.
"""

import contextlib
import dataclasses
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import click
import numpy as np
import onnx
from click.testing import CliRunner

import qtool
from qtool.cli import main
from qtool.targets.target import load_target

STORED = Path(__file__).resolve().with_name("stored")
QUANTIZE = "quantize float.onnx --data feeds.npy --config format-1.toml -o out.onnx"
COMPARE = "inspect format-1.onnx --reference float.onnx --data feeds.npy --labels labels.txt"
GOALS = {
    "labels": "labels.txt",
    "metric": "metric.py:score",
    "min_agreement": 1,
    "max_kl": 9,
    "max_accuracy_drop": 100,
    "max_metric_drop": 9,
}
GOAL_FLAGS = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in GOALS.items())
DECODER = "0.2.0/decoder.onnx --data 0.2.0/recorded/decoder"
RUNS = {
    "calibrate": "calibrate float.onnx --data feeds.npy -o out.calibration",
    "quantize": QUANTIZE,
    "quantize-below-floor": f"{QUANTIZE} --min-sqnr 150",
    "inspect-float": "inspect lstm.onnx",
    "inspect-calibration": "inspect format-1.calibration",
    "inspect-comparison": f"{COMPARE} --min-int8 1 --min-sqnr 1 --min-speedup 0 --min-agreement 1",
    "inspect-missed-gate": "inspect format-1.onnx --min-int8 100",
    "bad-input": "inspect absent.onnx",
    "bad-usage": "quantize float.onnx",
    "interrupted": "calibrate float.onnx --data interrupt.py:feeds -o out.calibration",
    "quantize-goals": f"{QUANTIZE} {GOAL_FLAGS} --target 0.2.0/prices.toml",
    "quantize-decoder": f"quantize {DECODER} --config full -o decoder.int8.onnx",
    "inspect-decoder": f"inspect decoder.int8.onnx --reference {DECODER}",
    "inspect-goals": f"inspect format-1.onnx --reference float.onnx --data feeds.npy {GOAL_FLAGS}",
    "inspect-changed-answers": "inspect negated.onnx --reference float.onnx --data feeds.npy --labels labels.txt",
    "inspect-fallbacks": "inspect 0.2.0/searched.onnx",
    "measure": "measure -o out.toml",
    "measure-bad-output": "measure -o .",
}
PROGRAM = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession("float.onnx").run(None, {"x": numpy.load("feeds.npy")[:1]})
sys.exit(3)
"""
RECORDED = {"record-failing-program": [sys.executable, "-c", PROGRAM], "record-absent-program": ["./absent"]}
JSON_TYPES = {bool: "flag", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def command_line():
    for name, command in {"qtool": main, **main.commands}.items():
        arguments = [parameter.name for parameter in command.params if isinstance(parameter, click.Argument)]
        needed = [parameter for parameter in command.params if parameter.name in arguments and parameter.required]
        yield from (f"command {name} takes {count} arguments" for count in range(len(needed), len(arguments) + 1))
        for option in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
            for flag in option.opts:
                yield f"flag {name} {flag} {'stands alone' if option.is_flag else 'takes a value'}"
                if option.multiple:
                    yield f"flag {name} {flag} repeats"
                yield from (f"flag {name} {flag} takes {word}" for word in getattr(option.type, "choices", ()))


def python_names():
    for name in qtool.__all__:
        item = getattr(qtool, name)
        yield f"python qtool.{name}"
        if inspect.isfunction(item) or dataclasses.is_dataclass(item):
            for place, parameter in enumerate(inspect.signature(item).parameters.values()):
                yield f"python qtool.{name}({parameter.name}=)"
                if parameter.default is not parameter.empty:
                    yield f"python qtool.{name}({parameter.name}=) is optional"
                if inspect.isfunction(item) and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    yield f"python qtool.{name}({parameter.name}=) is in place {place}"
    yield from (f"python qtool.InputError.{name}" for name in vars(qtool.InputError("subject", "fact", "remedy")))


def runs():
    """Exit codes and JSON keys. Like `results`, it needs the working directory that `lay_out` makes."""
    for name, command in RUNS.items():
        result = _invoke(command)
        yield f"exit {name} {result.exit_code}"
        if result.stdout:
            yield from _keys(f"json {command.split()[0]} ", json.loads(result.stdout))
    for name, command in RECORDED.items():
        yield f"exit {name} {CliRunner().invoke(main, ['record', '-o', 'recorded', '--', *command]).exit_code}"
    with mock.patch("json.dumps", side_effect=RuntimeError):
        yield f"exit fault {_invoke(RUNS['calibrate']).exit_code}"


def results():
    common = {"data": "feeds.npy", "threads": 1}
    yield from _fields("result calibrate()", qtool.calibrate("float.onnx", output="out.calibration", **common))
    yield from _fields("result quantize()", qtool.quantize("float.onnx", "out.onnx", config="format-1.toml", **common))
    compared = qtool.inspect("format-1.onnx", reference="float.onnx", labels="labels.txt", min_sqnr=1, **common)
    for report in (compared, qtool.inspect("lstm.onnx", threads=1), qtool.inspect("format-1.calibration")):
        yield from _fields("result inspect()", report)
    judged = qtool.quantize("float.onnx", "out.onnx", config="format-1.toml", **GOALS, **common)
    decoding = {"data": "0.2.0/recorded/decoder", "threads": 1}
    for result in (judged, qtool.quantize("0.2.0/decoder.onnx", "decoder.int8.onnx", config="full", **decoding)):
        yield from _fields("result quantize()", result)
    for report in (
        qtool.inspect("negated.onnx", reference="float.onnx", **GOALS, **common),
        qtool.inspect("decoder.int8.onnx", reference="0.2.0/decoder.onnx", **decoding),
        qtool.inspect("0.2.0/searched.onnx", threads=1),
    ):
        yield from _fields("result inspect()", report)
    yield from _fields("result record()", qtool.record([sys.executable, "-c", PROGRAM], "recorded"))
    with _stored_prices():
        yield from _fields("result measure()", qtool.measure("out.toml"))


def _stored_prices():
    """Timing the kernels takes half a minute, and has no part in the names of a result. tests/targets times them."""
    return mock.patch("qtool.api.measure.measure_target", return_value=load_target("0.2.0/prices.toml"))


def _invoke(command):
    with _stored_prices():
        return CliRunner().invoke(main, f"{command} --json --threads 1")


def _keys(place, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{place}.{key}" + ("" if item is None else f" is a {JSON_TYPES[type(item)]}")
            yield from _keys(f"{place}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _keys(f"{place}[]", item)


def _fields(place, value):
    if dataclasses.is_dataclass(value):
        for name in (name for name in dir(value) if not name.startswith("_")):
            yield f"{place}.{name}"
            yield from _fields(f"{place}.{name}", getattr(value, name))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _fields(f"{place}[]", item)


def lay_out():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    shutil.copy(STORED.parents[1] / "fixtures" / "memory.dynamo.onnx", "lstm.onnx")
    Path("labels.txt").write_text("0\n" * len(np.load("feeds.npy")))
    Path("interrupt.py").write_text("def feeds():\n    raise KeyboardInterrupt\n")
    Path("metric.py").write_text("def score(outputs, reference, feed):\n    return 1.0\n")
    onnx.save(_negated(onnx.load("float.onnx")), "negated.onnx")


def _negated(model):
    """A classifier that changes every answer."""
    last = model.graph.node[-1]
    output, last.output[0] = last.output[0], "scores"
    model.graph.node.append(onnx.helper.make_node("Neg", ["scores"], [output]))
    return model


SURVEYS = {("command", "flag"): command_line, ("python",): python_names, ("exit", "json"): runs, ("result",): results}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        lay_out()
        print("\n".join(sorted({fact for survey in SURVEYS.values() for fact in survey()})))
