"""Finds the kernel that onnxruntime really runs for each node of a model."""

import onnx
import onnx_ir as ir

from qtool.analysis.execution.fusion import assign_nodes
from qtool.analysis.execution.matching import pair_graphs
from qtool.analysis.execution.runs import FOLDED, REMOVED, Execution, Kernel, OptimizedNode
from qtool.graph.query import RANDOM_OPS, bodies, input_at, is_constant
from qtool.ops.kernels import DEQUANTIZE, QUANTIZE, OutputType, kernel_spec, multiplies_integers
from qtool.ops.table import spec_of_kernel

_EIGHT_BITS = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)


def execution_of(model: ir.Model, optimized: onnx.GraphProto) -> Execution:
    """Return what the runtime does for the model. `optimized` comes from `open_optimized`."""
    kernel_nodes: list[OptimizedNode] = []
    optimized_of: dict[ir.Node, OptimizedNode] = {}
    codes: set[str] = set()
    stored: dict[str, tuple[int, ...]] = {}
    constants = constant_nodes(model)
    for nodes, graph, origins in pair_graphs(model.graph, optimized):
        found = _kernel_nodes(graph, origins, codes, stored)
        kernel_nodes += found
        optimized_of |= assign_nodes(nodes, found, constants)
    kernels: dict[ir.Node, Kernel] = {}
    for node in model.graph.all_nodes():
        if node in optimized_of:
            kernels[node] = optimized_of[node].kernel
        elif node in constants:
            kernels[node] = FOLDED
        elif (source := input_at(node, 0)) is None or (maker := source.producer()) is None:
            kernels[node] = REMOVED
        elif maker in optimized_of and maker.op_type != DEQUANTIZE:  # it is in 8 bits if its input still is
            kernels[node] = Kernel(REMOVED.op, optimized_of[maker].writes_codes)
        else:
            kernels[node] = Kernel(REMOVED.op, kernels.get(maker, REMOVED).int8)
    return Execution(kernel_nodes, optimized_of, kernels, constants)


def constant_nodes(model: ir.Model) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        fixed = all(value is None or is_constant(value) or value.producer() in found for value in node.inputs)
        if fixed and node.op_type not in RANDOM_OPS and not any(bodies(node)):
            found.add(node)
    return found


def _kernel_nodes(
    graph: onnx.GraphProto, origins: list[ir.Node | None], codes: set[str], stored: dict[str, tuple[int, ...]]
) -> list[OptimizedNode]:
    """Return the optimized nodes with their kernels. Add 8-bit tensors to `codes`, and weights to `stored`."""
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    codes.difference_update(types)
    codes |= {name for name, dtype in types.items() if dtype in _EIGHT_BITS}
    stored |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    kernel_nodes = []
    for node, origin in zip(graph.node, origins, strict=True):
        op, spec = node.op_type, kernel_spec(node.op_type)
        if _gives_codes(node, codes):
            codes.update(name for name in node.output[: None if spec.splits else 1] if not types.get(name))
        writes_codes = not codes.isdisjoint(node.output[:1])
        converts = spec_of_kernel(op).converts or spec.casts
        int8 = multiplies_integers(node) or (writes_codes and not converts)
        weight = stored.get(node.input[0], ()) if node.input else ()
        if weight and (op == QUANTIZE or spec_of_kernel(op).moves_data):
            stored[node.output[0]] = weight
        restores = op == DEQUANTIZE or (spec.casts and node.input[0] in codes and not writes_codes)
        kernel_nodes.append(OptimizedNode(node, Kernel(op, int8), origin, writes_codes, weight if restores else ()))
    return kernel_nodes


def _gives_codes(node: onnx.NodeProto, codes: set[str]) -> bool:
    """Return whether the first output is 8-bit. The optimized graph states the types of few tensors, or none."""
    spec = kernel_spec(node.op_type)
    match spec.output_type:
        case OutputType.INPUT:
            return not codes.isdisjoint(node.input[spec.data_input : spec.data_input + 1])
        case OutputType.SCALE:
            return any(node.input[spec.output_scale :])
        case OutputType.ATTRIBUTE:
            return any(found.i in _EIGHT_BITS or found.t.data_type in _EIGHT_BITS for found in node.attribute)
    return spec.output_type is OutputType.CODES
