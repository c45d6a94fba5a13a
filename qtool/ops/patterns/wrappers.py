"""What exporters leave of PyTorch's functional wrappers."""

import re
from collections import defaultdict

import onnx_ir as ir

from qtool.graph.modules import functions_of
from qtool.graph.query import is_constant, is_float, op_of
from qtool.ops.table import spec_of

_WRAPPED_OPS = frozenset({"Add", "Mul", "Concat", "MatMul"})
# A strict torch.export records the wrapper's own method in the stack trace.
_WRAPPER_FRAME = re.compile(r'functional_modules\.py", line \d+, in (add|mul|cat|add_relu|matmul)\b')


def can_be_wrapped(node: ir.Node) -> bool:
    return op_of(node) in _WRAPPED_OPS


def has_wrapper_frame(node: ir.Node) -> bool:
    return bool(_WRAPPER_FRAME.search(node.metadata_props.get("pkg.torch.onnx.stack_trace", "")))


def find_wrapper_functions(nodes: list[ir.Node]) -> set[str]:
    """Return the local functions that only do one of a wrapper's operations. The whole model is not one."""
    members = defaultdict(list)
    for node in nodes:
        for function in functions_of(node):
            members[function].append(node)

    def is_wrapper(inside: list[ir.Node]) -> bool:
        work = [node for node in inside if not spec_of(node).moves_data and is_float(node.outputs[0])]
        ops = {op_of(node) for node in work}
        with_weights = any(is_constant(value) for node in work for value in node.inputs)
        return not with_weights and ops in ({"Add"}, {"Add", "Relu"}, {"Mul"}, {"Concat"})

    return {function for function, inside in members.items() if len(inside) < len(nodes) and is_wrapper(inside)}
