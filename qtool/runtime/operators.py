"""The operators that exist, for checking the names in a config."""

from __future__ import annotations

import functools

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime


@functools.cache
def known_operators() -> frozenset[str]:
    """Return the names of the standard operators, and those of other domains as `domain.Name`."""
    named = [(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()]
    named += [(kernel.domain, kernel.op_name) for kernel in runtime.get_all_opkernel_def()]
    return frozenset(f"{domain}.{name}" if domain else name for domain, name in named)
