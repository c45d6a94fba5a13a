"""Running a command in a process of its own, to learn what it costs."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Run:
    status: int
    seconds: float
    peak_bytes: int


def qtool_command() -> list[str]:
    program, *arguments = shlex.split(os.environ.get("QTOOL") or "qtool")
    found = shutil.which(program)
    if found is None:
        sys.exit(f"error: '{program}' is not a command; put qtool on PATH or name it in $QTOOL")
    return [str(Path(found).absolute()), *arguments]


def measure(command: Command, log: Path) -> Run:
    """Paths in the command must be absolute: it runs in a scratch folder, because some tools drop files there."""
    launcher = [sys.executable, "-I", "-S", HERE / "launcher.py"]
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        report = subprocess.check_output([*launcher, *command], cwd=scratch, stderr=output, text=True)
    status, seconds, peak = report.split()
    return Run(int(status), round(float(seconds), 2), int(peak))


def module_command(module: str) -> list[str]:
    """Runs a module of this package from any working directory."""
    return ["env", f"PYTHONPATH={HERE.parent}", sys.executable, "-m", module]


def last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2]
