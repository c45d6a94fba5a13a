"""Asking the installed onnxruntime for the 8-bit kernels that its older releases lack."""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir

from qtool.runtime.session import RuntimeRefusal, Session, unoptimized

_CALLS = {
    "Max": "Max(x, x)",
    "Min": "Min(x, x)",
    "DepthToSpace": "DepthToSpace <blocksize = 2> (x)",
    "SpaceToDepth": "SpaceToDepth <blocksize = 2> (x)",
    "Where": "Where(mask, x, x)",
}


@functools.cache
def lacks_kernel(op: str, dtype: str = "uint8") -> bool:
    if op not in _CALLS:
        return False
    signature = f"({dtype}[1,4,2,2] x, bool mask) => ({dtype}[] y)"
    text = f'<ir_version: 8, opset_import: ["": 13]> probe {signature} {{ y = {_CALLS[op]} }}'
    try:
        Session(ir.serde.deserialize_model(onnx.parser.parse_model(text)), 1, unoptimized)
    except RuntimeRefusal:
        return True
    return False
