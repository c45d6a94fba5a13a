"""Which kernel onnxruntime really runs for each node of a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from qtool.analysis.matching import GraphPairing, pair_graphs
from qtool.graph.query import RANDOM_OPS, bodies, is_constant, name_of
from qtool.ops.kernels import (
    DEQUANTIZE,
    DYNAMIC_QUANTIZE,
    QUANTIZE,
    OutputType,
    is_layer,
    kernel_spec,
    multiplies_integers,
)
from qtool.ops.table import spec_of, spec_of_kernel

_EIGHT_BITS = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8)


@dataclass(frozen=True)
class Kernel:
    """An operator of the optimized graph, and whether it works on 8-bit numbers.

    A node that was fused has the kernel that took it in. `op` is "folded" for a node computed once, at load, and
    "removed" for one that the runtime found it can do without.
    """

    op: str
    int8: bool

    @property
    def runs(self) -> bool:
        return self.op not in (FOLDED.op, REMOVED.op)


FOLDED = Kernel("folded", False)
REMOVED = Kernel("removed", False)


@dataclass(frozen=True, eq=False)
class OptimizedNode:
    """A node of the optimized graph, and the model's node that it chiefly stands for."""

    node: onnx.NodeProto
    kernel: Kernel
    origin: ir.Node | None
    writes_codes: bool


@dataclass(frozen=True)
class Execution:
    """All that the runtime does for a model. `optimized_of` lacks the nodes that were folded or removed."""

    nodes: list[OptimizedNode]
    optimized_of: Mapping[ir.Node, OptimizedNode]
    kernels: Mapping[ir.Node, Kernel]


def label_of(node: ir.Node) -> str:
    """A node's name; a node without one goes by its first output."""
    return name_of(node) or next(filter(None, map(name_of, node.outputs)), node.op_type)


def kernels_by_node(model: ir.Model, optimized: onnx.GraphProto) -> dict[str, Kernel]:
    """Each node's kernel, by `label_of` the node. `optimized` comes from `open_optimized`."""
    return {label_of(node): kernel for node, kernel in execution_of(model, optimized).kernels.items()}


def execution_of(model: ir.Model, optimized: onnx.GraphProto) -> Execution:
    kernel_nodes: list[OptimizedNode] = []
    optimized_of: dict[ir.Node, OptimizedNode] = {}
    codes: set[str] = set()
    constants = constant_nodes(model)
    for pairing in pair_graphs(model.graph, optimized):
        found = _kernel_nodes(pairing, codes)
        kernel_nodes += found
        optimized_of |= _absorb(pairing.nodes, found, constants)
    kernels: dict[ir.Node, Kernel] = {}
    for node in model.graph.all_nodes():
        if node in optimized_of:
            kernels[node] = optimized_of[node].kernel
        elif node in constants:
            kernels[node] = FOLDED
        else:
            source = _source(node)
            kernels[node] = Kernel(REMOVED.op, source is not None and _holds_codes(source, kernels, optimized_of))
    return Execution(kernel_nodes, optimized_of, kernels)


def constant_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes whose result does not depend on any input."""
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        fixed = all(value is None or is_constant(value) or value.producer() in found for value in node.inputs)
        if fixed and node.op_type not in RANDOM_OPS and not any(bodies(node)):
            found.add(node)
    return found


def _source(node: ir.Node) -> ir.Node | None:
    return node.inputs[0].producer() if node.inputs and node.inputs[0] is not None else None


def _holds_codes(
    node: ir.Node, kernels: Mapping[ir.Node, Kernel], optimized_of: Mapping[ir.Node, OptimizedNode]
) -> bool:
    """Whether the node's result is still in 8 bits at run time."""
    if node in optimized_of and node.op_type != DEQUANTIZE:
        return optimized_of[node].writes_codes
    return kernels.get(node, REMOVED).int8


def _kernel_nodes(pairing: GraphPairing, codes: set[str]) -> list[OptimizedNode]:
    """The optimized nodes with their kernels. Adds the names of 8-bit tensors to `codes`."""
    graph = pairing.optimized
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    codes.difference_update(types)
    codes |= {name for name, dtype in types.items() if dtype in _EIGHT_BITS}
    kernel_nodes = []
    for node, origin in zip(graph.node, pairing.origins, strict=True):
        op, spec = node.op_type, kernel_spec(node.op_type)
        if _gives_codes(node, codes):
            codes.update(name for name in node.output[: None if spec.splits else 1] if not types.get(name))
        writes_codes = not codes.isdisjoint(node.output[:1])
        converts = spec_of_kernel(op).converts or spec.casts
        int8 = multiplies_integers(node) or (writes_codes and not converts)
        kernel_nodes.append(OptimizedNode(node, Kernel(op, int8), origin, writes_codes))
    return kernel_nodes


def _gives_codes(node: onnx.NodeProto, codes: set[str]) -> bool:
    """Whether the first output is 8-bit. The optimized graph states the types of few tensors, or none."""
    spec = kernel_spec(node.op_type)
    match spec.output_type:
        case OutputType.INPUT:
            return not codes.isdisjoint(node.input[spec.data_input : spec.data_input + 1])
        case OutputType.SCALE:
            return any(node.input[spec.output_scale :])
        case OutputType.ATTRIBUTE:
            return any(found.i in _EIGHT_BITS or found.t.data_type in _EIGHT_BITS for found in node.attribute)
    return spec.output_type is OutputType.CODES


def _absorb(
    nodes: list[ir.Node], kernel_nodes: list[OptimizedNode], constants: set[ir.Node]
) -> dict[ir.Node, OptimizedNode]:
    """Give each node its own optimized node, or the one that it was fused into."""
    optimized_of = {kernel_node.origin: kernel_node for kernel_node in kernel_nodes if kernel_node.origin is not None}
    loose = [node for node in nodes if node not in optimized_of]
    computed = [node for node in loose if node not in constants]
    surviving = {name for kernel_node in kernel_nodes for name in kernel_node.node.output}
    ends = {
        name: kernel_node
        for kernel_node in kernel_nodes
        if _is_pattern(kernel_node)
        for name in kernel_node.node.output
    }

    def makers(node: ir.Node) -> list[OptimizedNode]:
        found = (value.producer() for value in node.inputs if value and value.name not in surviving)
        return [optimized_of[maker] for maker in found if maker in optimized_of and not spec_of(maker).converts]

    def readers(node: ir.Node) -> list[OptimizedNode]:
        found = (reader for value in node.outputs if value.name not in surviving for reader in value.consumers())
        return [optimized_of[reader] for reader in found if reader in optimized_of]

    def assign(node: ir.Node, candidates: Iterable[OptimizedNode | None]) -> None:
        if node not in optimized_of and (kernel_node := next(filter(None, candidates), None)):
            optimized_of[node] = kernel_node

    for node in computed:  # a pattern runs from its heart to its output
        if kernel_spec(node.op_type).ends_pattern:
            assign(
                node,
                (
                    kernel_node
                    for kernel_node in makers(node)
                    if kernel_spec(kernel_node.kernel.op).hearts and _is_pattern(kernel_node)
                ),
            )
    named = {name_of(value) for node in nodes for value in node.outputs}
    for node in reversed(computed):  # and back to the tensors that survive, which in a blocked layout none do
        spec = kernel_spec(node.op_type)
        near = spec.ends_pattern and not spec.joins_branches and len(node.outputs[0].consumers()) == 1
        later = [
            kernel_node
            for kernel_node in readers(node)
            if _is_pattern(kernel_node) and (near or kernel_node.node.output[0] in named)
        ]
        found = filter(None, [*(ends.get(name_of(value)) for value in node.outputs), *later])
        assign(
            node,
            (
                kernel_node
                for kernel_node in found
                if not is_layer(node.op_type) or kernel_spec(kernel_node.kernel.op).holds_layers
            ),
        )
    for node in computed:  # any other kernel takes in what follows it
        assign(node, (kernel_node for kernel_node in makers(node) if _takes_after(kernel_node, node)))
    for node in reversed(loose):  # and what leads up to it
        assign(node, (kernel_node for kernel_node in readers(node) if _takes_before(kernel_node, node, constants)))
    return {
        node: kernel_node
        for node, kernel_node in optimized_of.items()
        if not kernel_spec(node.op_type).vanishes or kernel_node.origin is node
    }


def _is_pattern(kernel_node: OptimizedNode) -> bool:
    spec = kernel_spec(kernel_node.kernel.op)
    if kernel_node.origin is None:
        return not spec.inserted
    return bool(spec.hearts) and kernel_node.kernel.op != kernel_node.origin.op_type


def _takes_after(kernel_node: OptimizedNode, node: ir.Node) -> bool:
    takes, follower = kernel_spec(kernel_node.kernel.op).takes_after, kernel_spec(node.op_type)
    if node.op_type == QUANTIZE or follower.clamps or follower.vanishes:
        return kernel_node.kernel.int8 or takes
    return takes and not (spec_of(node).moves_data or spec_of(node).reads_shape or is_layer(node.op_type))


def _takes_before(kernel_node: OptimizedNode, node: ir.Node, constants: set[ir.Node]) -> bool:
    spec = kernel_spec(kernel_node.kernel.op)
    if node.op_type in (DEQUANTIZE, DYNAMIC_QUANTIZE):
        return kernel_node.kernel.int8 or spec.blocked
    if kernel_spec(node.op_type).clamps:
        return kernel_node.kernel.op == QUANTIZE
    return node not in constants and node.op_type in spec.takes_before
