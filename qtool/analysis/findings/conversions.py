"""Finds time lost to Q and DQ passes: over the whole model, and on int8 islands that save less than they cost."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from qtool.analysis.execution.estimates import Estimates
from qtool.analysis.execution.runs import OptimizedNode
from qtool.analysis.findings.unfused import unfused_groups
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.report import Finding
from qtool.analysis.wording import amount, percent, tally
from qtool.errors import counted
from qtool.graph.query import reachable
from qtool.ops.kernels import DEQUANTIZE, DYNAMIC_QUANTIZE, QUANTIZE
from qtool.ops.table import spec_of_kernel

_NOTABLE_OVERHEAD = 0.10
_NOTABLE_LOSS = 0.02
_NEGLIGIBLE_LOSS = 0.002


def find(inspection: Inspection) -> Iterator[Finding]:
    unfused = unfused_groups(inspection)  # these have a finding of their own
    yield from _overhead(inspection, unfused)
    yield from _costly_islands(inspection.estimates, unfused)


def _converts(node: OptimizedNode) -> bool:
    return spec_of_kernel(node.kernel.op).converts


def _computes(node: OptimizedNode) -> bool:
    return not (_converts(node) or spec_of_kernel(node.kernel.op).reads_shape or node.spec.changes_layout)


def _overhead(inspection: Inspection, unfused: Collection[ir.Node]) -> Iterator[Finding]:
    estimates = inspection.estimates

    def follows_dq(node: OptimizedNode) -> bool:
        sources = estimates.sources[node]
        return any(s.kernel.op == DEQUANTIZE or (s.spec.changes_layout and follows_dq(s)) for s in sources)

    floats = (node for node in estimates.sources if not node.kernel.int8 and node.origin not in unfused)
    detours = [node for node in floats if _computes(node) and follows_dq(node)]
    conversions = list(filter(_converts, estimates.sources))
    measured, estimate = inspection.time_share(conversions), estimates.share(conversions)
    share = estimate if measured is None else measured
    # Where the estimate agrees, half as much measured time is enough, so that noise does not hide the finding.
    if max(share, min(estimate, 2 * share)) >= _NOTABLE_OVERHEAD and detours:
        figure = f"an estimated {share:.0%}" if measured is None else percent(share)
        yield Finding(
            "conversion-overhead",
            "warning",
            f"Q/DQ overhead: {counted(len(conversions), 'conversion')} take {figure} of the time",
            f"The model leaves 8 bits for float kernels ({tally(detour.kernel.op for detour in detours)}), converting "
            f"{amount(sum(estimates.elements[node] for node in conversions))} values a run.",
            "Rewrite those operators to ones that fuse, or leave the cheap layers around them in float.",
            names(node.origin for node in detours),
            share,
        )


def _islands(estimates: Estimates) -> Iterator[list[OptimizedNode]]:
    """Yield the sets of optimized nodes that are joined by 8-bit tensors, with the Q and DQ nodes around them."""
    joined = {node: list[OptimizedNode]() for node in estimates.sources if node.kernel.int8 or _converts(node)}
    for node in joined:
        for source in estimates.sources[node]:
            if source.writes_codes and source in joined:
                joined[node].append(source)
                joined[source].append(node)
    while joined:
        yield reachable([next(iter(joined))], joined.pop)


def _costly_islands(estimates: Estimates, unfused: Collection[ir.Node]) -> Iterator[Finding]:
    losing: list[list[OptimizedNode]] = []
    loss = 0.0
    for island in _islands(estimates):
        readers = (reader for member in island if member.origin for reader in member.origin.outputs[0].consumers())
        if not any(node.kernel.int8 for node in island) and any(reader in unfused for reader in readers):
            continue
        lost = sum(estimates.ns[node] - estimates.float_ns[node] for node in island)
        # Without a Q it starts from stored codes, such as an embedding table, which is there to save space.
        # The Q must be the model's: the runtime adds pairs of its own when it moves a Transpose past a DQ.
        if lost > 0 and any(node.origin and node.kernel.op in (QUANTIZE, DYNAMIC_QUANTIZE) for node in island):
            losing.append(island)
            loss += lost / estimates.total_ns
    if loss >= _NEGLIGIBLE_LOSS:
        members = [member for island in losing for member in island]
        inside = [member.kernel.op for member in members if member.kernel.int8 and _computes(member)]
        content = f"too little work ({tally(inside, 2)})" if inside else "no int8 kernel at all"
        yield Finding(
            "costly-island",
            "warning" if loss >= _NOTABLE_LOSS else "note",
            f"{counted(len(losing), 'int8 island')} where Q and DQ cost more than int8 saves",
            f"Between their Q and DQ passes is {content}. Narrow and depthwise layers gain little in int8.",
            "Leave these nodes in float (qtool quantize --exclude), or join them to the int8 layers nearby.",
            names(member.origin for member in sorted(members, key=lambda member: not member.kernel.int8)),
            loss,
        )
