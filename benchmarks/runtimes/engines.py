"""Handing models to a runtime in another process.

A job is a folder. Its job.json lists the models and their feeds, with each tensor's bytes in a file of its own. The
runner runs each model on all its feeds, profiles it if asked, and then times the models in turns. It leaves
result.json, and the outputs in the form of the feeds.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.case import Feed

RUNNERS = Path(__file__).resolve().parent / "runners"
TIMED = ("wasm", "openvino")
EMULATED = {"arm64": "neoverse-n1", "arm64-basic": "cortex-a72"}  # the CPU that qemu plays for each target
_TURN_SECONDS, _TIMED_FEEDS = 0.1, 2


@dataclass(frozen=True)
class Outcome:
    """`costs` are per feed: CPU nanoseconds in each round, or one count of instructions under emulation."""

    version: str
    outputs: list[Feed]
    costs: list[float]
    kernels: list[dict]  # of the first feed: "node", "op", and the best time as "ns"
    error: str = ""


def run(target: str, jobs: Sequence[tuple[Path, Sequence[Feed]]], rounds: int = 0, profiled: int = 0) -> list[Outcome]:
    """Run each model on its feeds, on one thread of that target's runtime. `profiled` is a number of runs."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = [
            {"path": str(path.resolve()), "feeds": [_stored(feed, folder, f"{at}-{n}") for n, feed in enumerate(feeds)]}
            for at, (path, feeds) in enumerate(jobs)
        ]
        timing = {"rounds": rounds * (target in TIMED), "seconds": _TURN_SECONDS, "timed": _TIMED_FEEDS}
        (folder / "job.json").write_text(json.dumps({"models": models, "profiled": profiled, **timing}))
        command, variables = _command(target, folder)
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | {key: str(path) for key, path in variables.items()}
        done = subprocess.run([*command, folder], env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"error: the runner for {target} failed (see benchmarks/README.md): {done.stderr[-800:]}")
        answer = json.loads((folder / "result.json").read_text())
        counts = (float(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("counted "))
        for result in answer["results"]:
            result["outputs"] = [_loaded(entries, folder) for entries in result["outputs"]]
            if target in EMULATED and result["outputs"]:
                result["costs"] = [next(counts) / len(result["outputs"])]
        return [Outcome(answer["version"], **result) for result in answer["results"]]


def _command(target: str, scratch: Path) -> tuple[list[str | Path], dict[str, Path]]:
    if not os.environ.get("RUNTIMES"):
        sys.exit("error: $RUNTIMES names no folder; benchmarks/README.md says how to fill one")
    root = Path(os.environ["RUNTIMES"]).resolve()
    if target == "wasm":
        # A browser moves hot code to V8's optimizing compiler within seconds. These flags start there.
        return ["node", "--no-liftoff", "--wasm-lazy-compilation", RUNNERS / "web.mjs", root / "web"], {}
    if target == "openvino":
        return [sys.executable, "-S", RUNNERS / "native.py", "openvino"], {"PYTHONPATH": root / "openvino"}
    arm, counter = root / "arm64", scratch / "counter.so"
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", counter, RUNNERS / "counter.c"], check=True)
    qemu = [arm / "qemu/usr/bin/qemu-aarch64", "-cpu", EMULATED[target], "-plugin", counter, "-L", arm / "root"]
    variables = {"PYTHONPATH": arm / "site", "LD_LIBRARY_PATH": arm / "qemu/usr/lib/x86_64-linux-gnu"}
    return [*qemu, arm / "root/usr/bin/python3.11", "-S", RUNNERS / "native.py", "onnxruntime"], variables


def _stored(feed: Feed, folder: Path, prefix: str) -> dict[str, dict]:
    entries = {}
    for index, (name, array) in enumerate(feed.items()):
        array.tofile(folder / (file := f"input-{prefix}-{index}"))
        entries[name] = {"file": file, "dtype": array.dtype.name, "shape": array.shape}
    return entries


def _loaded(entries: dict[str, dict], folder: Path) -> Feed:
    return {name: np.fromfile(folder / e["file"], e["dtype"]).reshape(e["shape"]) for name, e in entries.items()}
