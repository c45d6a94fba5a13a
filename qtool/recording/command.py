"""Starting the user's program with the hook in it."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.files import cause_of

Command = str | Sequence[str | os.PathLike[str]]
_STARTUP = Path(__file__).resolve().with_name("startup")


def words_of(command: Command) -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except ValueError as error:
        raise InputError(command, f"is not a command ({str(error).lower()})", "give it as a list of words") from error
    if not words:
        raise InputError("the command", "is empty", "give the program to run, as in `-- python app.py`")
    return words


def start_hooked(
    command: Sequence[str], staging: Path, defaults: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """`defaults` has variables to set unless the user has."""
    search_path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**(defaults or {}), **os.environ, "PYTHONPATH": search_path, "QTOOL_RECORD_STAGING": str(staging)}
    try:
        return subprocess.Popen(command, env=environment, **options)
    except OSError as error:
        raise InputError(command[0], f"cannot be run ({cause_of(error)})", _remedy(command[0])) from error


def _remedy(name: str) -> str:
    if " " in name or "=" in name:
        return "give the command as separate words, and set variables before `qtool`"
    return f"start it with its Python, as in `-- python {name}`" if name.endswith(".py") else "check the command"
