"""Run by every Python that starts under `qtool record`, which puts this folder first on PYTHONPATH.

It waits for onnxruntime to be imported, and otherwise leaves the interpreter as it would have been. Any Python 3
must be able to read it, and it imports little, since a program may start many.
"""
# ruff: noqa: PTH100, PTH118, PTH120, PTH123, SIM105 (pathlib and contextlib are slow to import)

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_STAGING = os.environ.get("QTOOL_RECORD_STAGING", "")
_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_HOOK = "_qtool_hook"


def _mark(event: str) -> None:
    try:
        open(os.path.join(_STAGING, event), "a").close()
    except OSError:
        pass


def _attach() -> None:
    _mark("imported")
    try:
        import importlib.util

        spec = importlib.util.spec_from_file_location(_HOOK, os.path.join(_HERE, os.pardir, "hook", "__init__.py"))
        if spec and _HOOK not in sys.modules:
            sys.modules[_HOOK] = importlib.util.module_from_spec(spec)
            importlib.import_module(_HOOK + ".patches").attach(sys.modules[_SESSIONS], _STAGING)
    except Exception:
        _mark("unattached")


class _Watcher:
    """A finder that leaves the finding to the others, and attaches the hook once the sessions' module has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != _SESSIONS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        try:
            execute = spec.loader.exec_module

            def execute_and_attach(module: object) -> None:
                execute(module)
                if module is sys.modules.get(_SESSIONS):
                    _attach()

            spec.loader.exec_module = execute_and_attach
        except AttributeError:
            _mark("unattached")
        return spec


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this


if _STAGING:
    _mark("started")
    if _SESSIONS in sys.modules:  # by a .pth file
        _attach()
    else:
        sys.meta_path.insert(0, _Watcher())
_run_the_hidden_sitecustomize()
