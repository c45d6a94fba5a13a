"""Finds time lost to Q and DQ passes: over the whole model, and on int8 islands that save less than they cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from qtool.analysis.execution.estimates import conversion_ns, float_and_int8_ns
from qtool.analysis.execution.runs import OptimizedNode
from qtool.analysis.findings.unfused import unfused_groups
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import amount, counted, percent, tally
from qtool.graph.query import is_constant
from qtool.ops.kernels import DEQUANTIZE, DYNAMIC_QUANTIZE, QUANTIZE
from qtool.ops.table import spec_of_kernel

_NOTABLE_OVERHEAD = 0.10
_NOTABLE_LOSS = 0.02
_NEGLIGIBLE_LOSS = 0.002


def find(inspection: Inspection) -> Iterator[Finding]:
    flow = _Flow(inspection)
    whole = inspection.computing_ns + flow.conversion_ns(flow.conversions)
    if whole:
        yield from _overhead(inspection, flow, whole)
        yield from _islands(inspection, flow, whole)


class _Flow:
    """The optimized nodes that depend on an input, how they connect, and the elements in each Q and DQ."""

    def __init__(self, inspection: Inspection) -> None:
        inspected, self._target = inspection.inspected, inspection.target
        self.sources: dict[OptimizedNode, list[OptimizedNode]] = {}
        self.conversions: dict[OptimizedNode, float] = {}
        makers: dict[str, OptimizedNode] = {}
        elements: dict[OptimizedNode, float] = {}
        inputs = {value.name for graph in inspected.model.graphs() for value in graph.inputs if not is_constant(value)}
        for kernel_node in inspected.execution.nodes:
            sources = [makers[name] for name in kernel_node.node.input if name in makers]
            fixed = not sources and inputs.isdisjoint(kernel_node.node.input)
            if kernel_node.origin in inspected.constants or (kernel_node.origin is None and fixed):
                continue
            self.sources[kernel_node] = sources
            makers |= dict.fromkeys(filter(None, kernel_node.node.output), kernel_node)
            if kernel_node.origin is not None:
                elements[kernel_node] = inspection.work.sizes.elements(kernel_node.origin.outputs[0])
            else:  # a copy or a layout change, the size of what it reads
                elements[kernel_node] = elements[sources[0]] if sources else 0.0
            if spec_of_kernel(kernel_node.kernel.op).converts:
                self.conversions[kernel_node] = elements[kernel_node]

    def conversion_ns(self, kernel_nodes: Iterable[OptimizedNode]) -> float:
        return sum(
            conversion_ns(self._target, node.kernel.op, self.conversions.get(node, 0.0)) for node in kernel_nodes
        )

    def detours(self) -> list[OptimizedNode]:
        """Return the float nodes that read a DQ, and so make the model leave 8 bits."""

        def follows_dq(kernel_node: OptimizedNode) -> bool:
            return any(
                source.kernel.op == DEQUANTIZE or (source.spec.changes_layout and follows_dq(source))
                for source in self.sources[kernel_node]
            )

        floats = (kernel_node for kernel_node in self.sources if not kernel_node.kernel.int8)
        return [kernel_node for kernel_node in floats if _computes(kernel_node) and follows_dq(kernel_node)]

    def islands(self) -> list[list[OptimizedNode]]:
        """Return the sets of optimized nodes that are joined by 8-bit tensors, with the Q and DQ nodes around them."""
        parent = {node: node for node in self.sources if node.kernel.int8 or node in self.conversions}

        def root(kernel_node: OptimizedNode) -> OptimizedNode:
            while parent[kernel_node] is not kernel_node:
                parent[kernel_node] = parent[parent[kernel_node]]
                kernel_node = parent[kernel_node]
            return kernel_node

        for kernel_node in parent:
            for source in self.sources[kernel_node]:
                if source.writes_codes and source in parent:
                    parent[root(source)] = root(kernel_node)
        members = defaultdict(list)
        for kernel_node in parent:
            members[root(kernel_node)].append(kernel_node)
        return list(members.values())


def _computes(kernel_node: OptimizedNode) -> bool:
    spec = spec_of_kernel(kernel_node.kernel.op)
    return not (spec.converts or spec.reads_shape or kernel_node.spec.changes_layout)


def _overhead(inspection: Inspection, flow: _Flow, whole: float) -> Iterator[Finding]:
    elements = sum(flow.conversions.values())
    measured = inspection.time_share(flow.conversions)
    estimate = flow.conversion_ns(flow.conversions) / whole
    share = estimate if measured is None else measured
    unfused = unfused_groups(inspection)
    detours = [kernel_node for kernel_node in flow.detours() if kernel_node.origin not in unfused]
    # Where the estimate agrees, half as much measured time is enough, so that noise does not hide the finding.
    if max(share, min(estimate, 2 * share)) >= _NOTABLE_OVERHEAD and detours:
        figure = f"an estimated {share:.0%}" if measured is None else percent(share)
        yield Finding(
            "conversion-overhead",
            "warning",
            f"Q/DQ overhead: {counted(len(flow.conversions), 'conversion')} take {figure} of the time",
            f"The model leaves 8 bits for float kernels ({tally(detour.kernel.op for detour in detours)}), converting "
            f"{amount(elements)} values a run.",
            "Rewrite those operators to ones that fuse, or leave the cheap layers around them in float.",
            names(kernel_node.origin for kernel_node in detours),
            share,
        )


def _islands(inspection: Inspection, flow: _Flow, whole: float) -> Iterator[Finding]:
    losing: list[list[OptimizedNode]] = []
    loss = 0.0
    unfused = unfused_groups(inspection)
    for island in flow.islands():
        readers = (reader for member in island if member.origin for reader in member.origin.outputs[0].consumers())
        if not any(kernel_node.kernel.int8 for kernel_node in island) and any(reader in unfused for reader in readers):
            continue  # what is left of a group that did not fuse, which has a finding of its own
        cost = flow.conversion_ns(island)
        saving = sum(_saving(kernel_node, inspection) for kernel_node in island)
        # Without a Q it starts from stored codes, such as an embedding table, which is there to save space.
        if cost > saving and any(kernel_node.kernel.op in (QUANTIZE, DYNAMIC_QUANTIZE) for kernel_node in island):
            losing.append(island)
            loss += cost - saving
    if loss / whole >= _NEGLIGIBLE_LOSS:
        members = [member for island in losing for member in island]
        inside = [member.kernel.op for member in members if member.kernel.int8 and _computes(member)]
        content = f"too little work ({tally(inside, 2)})" if inside else "no int8 kernel at all"
        severity: Severity = "warning" if loss / whole >= _NOTABLE_LOSS else "note"
        yield Finding(
            "costly-island",
            severity,
            f"{counted(len(losing), 'int8 island')} where Q and DQ cost more than int8 saves",
            f"Between their Q and DQ passes is {content}. Narrow and depthwise layers gain little in int8.",
            "Leave these nodes in float (qtool quantize --exclude), or join them to the int8 layers nearby.",
            names(member.origin for member in sorted(members, key=lambda member: not member.kernel.int8)),
            min(loss / whole, 1.0),
        )


def _saving(kernel_node: OptimizedNode, inspection: Inspection) -> float:
    if kernel_node.origin is None or not kernel_node.kernel.int8:
        return 0.0
    in_float, in_int8 = float_and_int8_ns(inspection.target, kernel_node.origin, inspection.work.sizes)
    return in_float - in_int8
