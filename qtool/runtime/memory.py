"""Giving freed memory back, so that a large model's sessions do not add up."""

import ctypes
import gc
import platform

import onnx_ir as ir

from qtool.graph.query import initializers

_LARGE_BYTES = 1 << 28


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for _, tensor in initializers(model) if tensor.dtype != ir.DataType.STRING)


def make_room_for(model: ir.Model) -> None:
    """Give freed memory back to the system before a large model is loaded."""
    if weight_bytes(model) > _LARGE_BYTES:
        gc.collect()  # graphs hold reference cycles
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # glibc keeps the fragments that a session frees
