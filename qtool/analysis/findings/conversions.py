"""Time lost to Q and DQ passes: over the whole model, and on islands of int8 that do not repay them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from qtool.analysis.estimates import conversion_ns, float_and_int8_ns
from qtool.analysis.findings.unfused import unfused_groups
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.kernels import OptimizedNode
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import amount, counted, percent, tally
from qtool.graph.query import input_at, is_constant
from qtool.ops.kernels import (
    DEQUANTIZE,
    DYNAMIC_QUANTIZE,
    QUANTIZE,
    is_layer,
    kernel_spec,
)
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.table import spec_of, spec_of_kernel

_NOTABLE_OVERHEAD = 0.10
_NOTABLE_LOSS = 0.02
_NEGLIGIBLE_LOSS = 0.002


def find(inspection: Inspection) -> Iterator[Finding]:
    flow = _Flow(inspection)
    whole = inspection.computing_ns + flow.conversion_ns(flow.passes)
    if whole:
        yield from _overhead(inspection, flow, whole)
        yield from _islands(inspection, flow, whole)


class _Flow:
    """The optimized graph's steps that depend on an input, how they connect, and the elements in each Q and DQ."""

    def __init__(self, inspection: Inspection) -> None:
        inspected = inspection.inspected
        self.sources: dict[OptimizedNode, list[OptimizedNode]] = {}
        self.passes: dict[OptimizedNode, float] = {}
        makers: dict[str, OptimizedNode] = {}
        elements: dict[OptimizedNode, float] = {}
        inputs = {value.name for graph in inspected.model.graphs() for value in graph.inputs if not is_constant(value)}
        for step in inspected.execution.nodes:
            sources = [makers[name] for name in step.node.input if name in makers]
            fixed = not sources and inputs.isdisjoint(step.node.input)
            if step.origin in inspected.constants or (step.origin is None and fixed):
                continue
            self.sources[step] = sources
            makers |= dict.fromkeys(filter(None, step.node.output), step)
            if step.origin is not None:
                elements[step] = inspection.work.sizes.elements(step.origin.outputs[0])
            else:  # a copy or a layout change, the size of what it reads
                elements[step] = elements[sources[0]] if sources else 0.0
            if spec_of_kernel(step.kernel.op).converts:
                self.passes[step] = elements[step]

    def conversion_ns(self, steps: Iterable[OptimizedNode]) -> float:
        return sum(conversion_ns(step.kernel.op, self.passes.get(step, 0.0)) for step in steps)

    def detours(self) -> list[OptimizedNode]:
        """Float steps that read a DQ, and so make the model leave 8 bits."""

        def follows_dq(step: OptimizedNode) -> bool:
            return any(
                source.kernel.op == DEQUANTIZE or (kernel_spec(source.kernel.op).changes_layout and follows_dq(source))
                for source in self.sources[step]
            )

        floats = (step for step in self.sources if not step.kernel.int8)
        return [step for step in floats if _computes(step) and follows_dq(step)]

    def islands(self) -> list[list[OptimizedNode]]:
        """Sets of steps joined by 8-bit tensors, with the Q and DQ nodes on their shores."""
        parent = {step: step for step in self.sources if step.kernel.int8 or step in self.passes}

        def root(step: OptimizedNode) -> OptimizedNode:
            while parent[step] is not step:
                parent[step] = parent[parent[step]]
                step = parent[step]
            return step

        for step in parent:
            for source in self.sources[step]:
                if source.writes_codes and source in parent:
                    parent[root(source)] = root(step)
        members = defaultdict(list)
        for step in parent:
            members[root(step)].append(step)
        return list(members.values())


def _computes(step: OptimizedNode) -> bool:
    spec = spec_of_kernel(step.kernel.op)
    return not (spec.converts or spec.reads_shape or kernel_spec(step.kernel.op).changes_layout)


def _overhead(inspection: Inspection, flow: _Flow, whole: float) -> Iterator[Finding]:
    elements = sum(flow.passes.values())
    measured = inspection.time_share(flow.passes)
    estimate = flow.conversion_ns(flow.passes) / whole
    share = estimate if measured is None else measured
    unfused = unfused_groups(inspection)
    detours = [step for step in flow.detours() if step.origin not in unfused]
    # Where the estimate agrees, half as much measured time is enough, so that noise does not hide the finding.
    if max(share, min(estimate, 2 * share)) >= _NOTABLE_OVERHEAD and detours:
        figure = f"an estimated {share:.0%}" if measured is None else percent(share)
        yield Finding(
            "conversion-overhead",
            "warning",
            f"Q/DQ overhead: {counted(len(flow.passes), 'conversion')} take {figure} of the time",
            f"The model leaves 8 bits for float kernels ({tally(step.kernel.op for step in detours)}), converting "
            f"{amount(elements)} values a run.",
            "Rewrite those operators to ones that fuse, or leave the cheap layers around them in float.",
            names(step.origin for step in detours),
            share,
        )


def _islands(inspection: Inspection, flow: _Flow, whole: float) -> Iterator[Finding]:
    losing: list[list[OptimizedNode]] = []
    loss = 0.0
    unfused = unfused_groups(inspection)
    for island in flow.islands():
        readers = (reader for step in island if step.origin for reader in step.origin.outputs[0].consumers())
        if not any(step.kernel.int8 for step in island) and any(reader in unfused for reader in readers):
            continue  # what is left of a group that did not fuse, which has a finding of its own
        cost = flow.conversion_ns(island)
        saving = sum(_saving(step, inspection) for step in island)
        # Without a Q it starts from stored codes, such as an embedding table, which is there to save space.
        if cost > saving and any(step.kernel.op in (QUANTIZE, DYNAMIC_QUANTIZE) for step in island):
            losing.append(island)
            loss += cost - saving
    if loss / whole >= _NEGLIGIBLE_LOSS:
        steps = [step for island in losing for step in island]
        inside = [step.kernel.op for step in steps if step.kernel.int8 and _computes(step)]
        content = f"too little work ({tally(inside, 2)})" if inside else "no int8 kernel at all"
        severity: Severity = "warning" if loss / whole >= _NOTABLE_LOSS else "note"
        yield Finding(
            "costly-island",
            severity,
            f"{counted(len(losing), 'int8 island')} where Q and DQ cost more than int8 saves",
            f"Between their Q and DQ passes is {content}. Narrow and depthwise layers gain little in int8.",
            "Leave these nodes in float (qtool quantize --exclude), or join them to the int8 layers nearby.",
            names(step.origin for step in sorted(steps, key=lambda step: not step.kernel.int8)),
            min(loss / whole, 1.0),
        )


def _saving(step: OptimizedNode, inspection: Inspection) -> float:
    if step.origin is None or not step.kernel.int8:
        return 0.0
    in_float, in_int8 = float_and_int8_ns(step.origin, inspection.work.sizes)
    return in_float - in_int8
