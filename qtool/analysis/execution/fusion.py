"""Works out which optimized node each of the model's nodes was fused into."""

from collections.abc import Iterable

import onnx_ir as ir

from qtool.analysis.execution.runs import OptimizedNode
from qtool.graph.query import name_of
from qtool.ops.kernels import DEQUANTIZE, DYNAMIC_QUANTIZE, QUANTIZE, is_layer, kernel_spec
from qtool.ops.table import spec_of


def assign_nodes(
    nodes: list[ir.Node], kernel_nodes: list[OptimizedNode], constants: set[ir.Node]
) -> dict[ir.Node, OptimizedNode]:
    """Give each node its own optimized node, or the one that it was fused into."""
    optimized_of = {kernel_node.origin: kernel_node for kernel_node in kernel_nodes if kernel_node.origin is not None}
    loose = [node for node in nodes if node not in optimized_of]
    computed = [node for node in loose if node not in constants]
    surviving = {name for kernel_node in kernel_nodes for name in kernel_node.node.output}
    ends = {name: pattern for pattern in filter(_is_pattern, kernel_nodes) for name in pattern.node.output}

    def makers(node: ir.Node) -> list[OptimizedNode]:
        found = (value.producer() for value in node.inputs if value and value.name not in surviving)
        return [optimized_of[maker] for maker in found if maker in optimized_of and not spec_of(maker).converts]

    def readers(node: ir.Node) -> list[OptimizedNode]:
        found = (reader for value in node.outputs if value.name not in surviving for reader in value.consumers())
        return [optimized_of[reader] for reader in found if reader in optimized_of]

    def assign(node: ir.Node, candidates: Iterable[OptimizedNode | None]) -> None:
        if node not in optimized_of and (kernel_node := next(filter(None, candidates), None)):
            optimized_of[node] = kernel_node

    for node in computed:  # follow each pattern from the node that it is paired with to its output
        if kernel_spec(node.op_type).ends_pattern:
            assign(node, (maker for maker in makers(node) if maker.spec.fused_from and _is_pattern(maker)))
    named = {name_of(value) for node in nodes for value in node.outputs}
    for node in reversed(computed):  # then back to the tensors that survive; in a blocked layout, none do
        spec = kernel_spec(node.op_type)
        near = spec.ends_pattern and not spec.joins_branches and len(node.outputs[0].consumers()) == 1
        later = [reader for reader in readers(node) if _is_pattern(reader) and (near or reader.node.output[0] in named)]
        found = filter(None, [*(ends.get(name_of(value)) for value in node.outputs), *later])
        assign(node, (pattern for pattern in found if not is_layer(node.op_type) or pattern.spec.holds_layers))
    for node in computed:  # any other kernel takes in what follows it
        assign(node, (maker for maker in makers(node) if _takes_after(maker, node)))
    for node in reversed(loose):  # and what leads up to it
        assign(node, (reader for reader in readers(node) if _takes_before(reader, node, constants)))
    return {
        node: kernel_node
        for node, kernel_node in optimized_of.items()
        if not kernel_spec(node.op_type).vanishes or kernel_node.origin is node
    }


def _is_pattern(kernel_node: OptimizedNode) -> bool:
    """Return whether the kernel replaces a pattern of several small nodes, as a Gelu does."""
    if kernel_node.origin is None:
        return not kernel_node.spec.inserted
    return bool(kernel_node.spec.fused_from) and kernel_node.kernel.op != kernel_node.origin.op_type


def _takes_after(kernel_node: OptimizedNode, node: ir.Node) -> bool:
    takes, follower = kernel_node.spec.takes_after, kernel_spec(node.op_type)
    if node.op_type == QUANTIZE or follower.clamps or follower.vanishes:
        return kernel_node.kernel.int8 or takes
    return takes and not (spec_of(node).moves_data or spec_of(node).reads_shape or is_layer(node.op_type))


def _takes_before(kernel_node: OptimizedNode, node: ir.Node, constants: set[ir.Node]) -> bool:
    if node.op_type in (DEQUANTIZE, DYNAMIC_QUANTIZE):
        return kernel_node.kernel.int8 or kernel_node.spec.blocked
    if kernel_spec(node.op_type).clamps:
        return kernel_node.kernel.op == QUANTIZE
    return node not in constants and node.op_type in kernel_node.spec.takes_before
