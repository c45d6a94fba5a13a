"""The CPU and the versions that a figure was measured with."""

import contextlib
import os
import platform
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from benchmarks.process import qtool_command
from benchmarks.results import Environment

# These decide which int8 kernels onnxruntime takes.
INT8_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


def detect(packages: Iterable[str]) -> Environment:
    qtool = subprocess.check_output([*qtool_command(), "--version"], text=True).split()[-1]
    found = {"CPU": _cpu(), "Python": platform.python_version(), "qtool": qtool}
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def describe(environment: Environment) -> str:
    return ", ".join(value if name == "CPU" else f"{name} {value}" for name, value in environment.items())


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    details = [f"{os.cpu_count()} logical cores", *(feature for feature in INT8_FEATURES if feature in flags)]
    return f"{fields.get('model name') or platform.machine()} ({', '.join(details)})"
