"""Asking the installed onnxruntime what only it knows: its operators, its 8-bit kernels, and the types they give."""

import functools

import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from qtool.graph.query import defined_in
from qtool.runtime.session import RuntimeRefusal, Session, unoptimized
from qtool.runtime.streamed import weights_to_inputs

BYTE_BLOCKS = "MatMulNBits with 8 bits"
_CALLS = {
    "Max": "Max(x, x)",
    "Min": "Min(x, x)",
    "DepthToSpace": "DepthToSpace <blocksize = 2> (x)",
    "SpaceToDepth": "SpaceToDepth <blocksize = 2> (x)",
    "Where": "Where(mask, x, x)",
    BYTE_BLOCKS: "com.microsoft.MatMulNBits <K = 32, N = 1, bits = 8, block_size = 32> (row, codes, scales)",
}


@functools.cache
def lacks_kernel(op: str, dtype: str = "uint8") -> bool:
    """Return whether this is one of the older releases that cannot run the operator on 8 bits."""
    if op not in _CALLS:
        return False
    inputs = f"{dtype}[1,4,2,2] x, bool mask, float[1,32] row, uint8[1,1,32] codes, float[1] scales"
    graph = f"probe ({inputs}) => (int64 y) {{ found = {_CALLS[op]} y = Size(found) }}"
    text = f'<ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]> {graph}'
    try:
        Session(ir.from_onnx_text(text), 1, unoptimized)
    except RuntimeRefusal:
        return True
    return False


@functools.cache
def known_operators() -> frozenset[str]:
    """Return the names of the standard operators, and those of other domains as `domain.Name`."""
    named = [(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()]
    named += [(kernel.domain, kernel.op_name) for kernel in runtime.get_all_opkernel_def()]
    return frozenset(f"{domain}.{name}" if domain else name for domain, name in named)


@functools.cache
def takes_attribute(op: str, name: str) -> bool:
    """Return whether this release knows an attribute of one of its own operators, given as `domain.Name`."""
    schemas = runtime.get_all_operator_schema()
    return any(f"{schema.domain}.{schema.name}" == op and name in schema.attributes for schema in schemas)


def ask_runtime_for_types(model: ir.Model) -> None:
    """Fill in the types that onnx cannot infer, such as those after onnxruntime's own operators."""
    if all(value.type is not None for value in defined_in(model.graph) if value.name):
        return
    copy = model.clone()
    copy.graph.outputs.extend(value for value in defined_in(copy.graph) if value.name and value.type is None)
    weights_to_inputs(copy.graph)  # it does not run, and so need not load them
    try:
        reported = {output.name: output.type for output in Session(copy, 1, unoptimized).runtime.get_outputs()}
    except RuntimeRefusal:
        return
    for value in defined_in(model.graph):
        if value.type is None and reported.get(value.name) == "tensor(float)":
            value.type = ir.TensorType(ir.DataType.FLOAT)
