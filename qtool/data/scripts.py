"""Running a user's Python file, for a function that gives data or scores outputs."""

import inspect
import os
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from qtool.errors import InputError, nearest
from qtool.files import opened


def load_function(script: Path, name: str | None, purpose: str) -> Any:
    """Run a script, and return its function `name`. `purpose` says what the function should be, for messages."""
    with opened(script) as file:
        code = file.read()
    with running(script, purpose):
        module = sys.modules["qtool_user_script"] = types.ModuleType("qtool_user_script")
        module.__file__ = str(script)
        exec(compile(code, str(script), "exec"), vars(module))
    own = [key for key, item in vars(module).items() if inspect.isfunction(item) and item.__globals__ is vars(module)]
    if not name:
        raise InputError(script, "needs the name of a function", f"write {script}:{own[0] if own else 'FUNCTION'}")
    if name not in vars(module):
        raise InputError(script, f"has no function '{name}'", nearest(name, own) if own else f"define a {purpose}")
    return vars(module)[name]


@contextmanager
def running(script: Path, purpose: str) -> Iterator[None]:
    """Surround a user's code: put its folder on the path, keep it off standard output, and shorten its errors."""
    folder = str(script.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with output_to_stderr():
            yield
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(script)]
        where = f"{script}, line {lines[-1]}" if lines else script
        remedy = f"fix the script; it must define a {purpose}"
        if isinstance(error, ImportError):
            remedy = "install the module in the environment that qtool runs in"
        raise InputError(where, f"raised {type(error).__name__}: {error}", remedy) from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send standard output to standard error, including what C libraries and child processes print."""
    sys.stdout.flush()
    original = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)
