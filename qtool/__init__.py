"""Turn a float ONNX model into an int8 one that is faster on onnxruntime and still right."""

from qtool.version import __version__

# Not from `typing`: this file loads before the command line can catch Ctrl-C, so it imports next to nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from qtool.api.calibrate import CalibrateResult, calibrate
    from qtool.api.inspect import inspect
    from qtool.api.measure import MeasureResult, measure
    from qtool.api.quantize import quantize
    from qtool.api.quantize_result import FolderResult, QuantizeResult
    from qtool.api.record import RecordResult, record
    from qtool.data.options import DataOptions
    from qtool.errors import InputError

__all__ = [
    "CalibrateResult",
    "DataOptions",
    "FolderResult",
    "InputError",
    "MeasureResult",
    "QuantizeResult",
    "RecordResult",
    "__version__",
    "calibrate",
    "inspect",
    "measure",
    "quantize",
    "record",
]

# Imported on first use, so that `qtool --help` need not wait for onnxruntime.
_HOMES = {
    "CalibrateResult": "qtool.api.calibrate",
    "DataOptions": "qtool.data.options",
    "FolderResult": "qtool.api.quantize_result",
    "InputError": "qtool.errors",
    "MeasureResult": "qtool.api.measure",
    "QuantizeResult": "qtool.api.quantize_result",
    "RecordResult": "qtool.api.record",
    "calibrate": "qtool.api.calibrate",
    "inspect": "qtool.api.inspect",
    "measure": "qtool.api.measure",
    "quantize": "qtool.api.quantize",
    "record": "qtool.api.record",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in _HOMES:
        raise AttributeError(f"module 'qtool' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
