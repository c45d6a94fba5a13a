"""Builds the node table, and its totals by operator, family and kernel."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import onnx_ir as ir

from qtool.analysis.execution.remainder import float_remainder, stored_tensors
from qtool.analysis.execution.runs import FOLDED, Execution, Kernel
from qtool.analysis.inspection import Inspection
from qtool.analysis.report import (
    ADDED,
    NO_RULE,
    UNDECIDED,
    FallbackGroup,
    Finding,
    FloatHolder,
    KernelCount,
    NodeGroup,
    NodeRow,
    Report,
    grouped,
)
from qtool.decisions import Decision
from qtool.errors import InputError, nearest
from qtool.graph.query import bodies, name_of
from qtool.ops.kernels import kernel_spec
from qtool.ops.table import spec_of


def node_rows(inspection: Inspection, findings: Iterable[Finding]) -> tuple[NodeRow, ...]:
    listed, execution = inspection.inspected.listed, inspection.execution
    flagged: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        for name in finding.nodes:
            flagged[name].append(finding)
    holders = {inner: name_of(node) for node in listed for body in bodies(node) for inner in body}
    weights = stored_tensors(execution)
    times = {kernel_node.origin: ms for kernel_node, ms in inspection.kernel_ms.items()}

    def row(node: ir.Node) -> NodeRow:
        name, kernel = name_of(node), execution.kernels.get(node, FOLDED)
        decision = inspection.decisions.nodes.get(name)
        undecided = ADDED if inspection.decisions.nodes and inspection.quantized else NO_RULE
        return NodeRow(
            name,
            node.op_type,
            kernel.int8,
            kernel.op,
            decision.rule if decision else undecided,
            decision.reason if decision else _reason(node, kernel, execution, flagged[name]),
            planned_int8=decision.int8 if decision else None,
            planned_kernel=decision.kernel if decision else None,
            family=decision.family if decision else "",
            subgraph=holders.get(node, ""),
            multiply_adds=round(inspection.work.by_node.get(node, 0)),
            weight_bytes=sum(tensor.nbytes for tensor in weights.get(node, ())),
            ms=times.get(node),
            findings=tuple(dict.fromkeys(finding.code for finding in flagged[name])),
        )

    return tuple(map(row, listed))


def _reason(node: ir.Node, kernel: Kernel, execution: Execution, findings: list[Finding]) -> str:
    """Return the reason of a node that qtool added, or of any node that another tool wrote."""
    if cause := next((finding.cause for finding in findings if finding.code == "unfused"), None):
        return cause
    if node not in execution.optimized_of:
        return "computed once, at load" if kernel == FOLDED else "the runtime does without it"
    is_own = execution.optimized_of[node].origin is node
    if is_own and spec_of(node).converts:
        return "converts a weight on every run" if node in execution.constants else "converts between float and 8 bits"
    if is_own and kernel_spec(kernel.op).computes == kernel_spec(node.op_type).computes:
        return f"runs on {'an int8' if kernel.int8 else 'a float or integer'} kernel"
    return f"fused into {kernel.op}"


def left_in_float(inspection: Inspection, rows: tuple[NodeRow, ...]) -> tuple[FloatHolder, ...]:
    reasons = {row.name: row.reason for row in rows if row.rule not in UNDECIDED or "unfused" in row.findings}
    return float_remainder(inspection.execution, inspection.work.by_node, reasons)


def fallbacks(decisions: Mapping[str, Decision], rows: Iterable[NodeRow]) -> tuple[FallbackGroup, ...]:
    """Group the nodes that the search moved together, the heaviest first. Groups that removed most noise lead."""
    members: dict[tuple[float, float, str], list[str]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (-row.multiply_adds, -row.weight_bytes)):
        if (found := decisions.get(row.name)) and found.noise_percent is not None:
            members[found.noise_percent, found.cost_percent or 0.0, found.reason.partition(";")[0]].append(row.name)
    groups = (
        FallbackGroup(tuple(names), reason, noise, cost, "weights" if decisions[names[0]].int8 else "time")
        for (noise, cost, reason), names in members.items()
    )
    return tuple(sorted(groups, key=lambda group: -group.noise_percent))


def kernel_counts(execution: Execution) -> tuple[KernelCount, ...]:
    counts = Counter(kernel_node.kernel for kernel_node in execution.nodes)
    return tuple(KernelCount(kernel.op, kernel.int8, count) for kernel, count in counts.most_common())


def with_totals(report: Report) -> Report:
    planned = report.is_preview
    running = (row for row in report.nodes if row.state(planned=planned) != "absent")
    operators = grouped(running, lambda row: (row.op, row.rule, row.state(planned=planned)))
    families = grouped((row for row in report.nodes if row.family), lambda row: (row.family,))
    return replace(report, operators=_totals(operators, planned), families=_totals(families, planned))


def _totals(members: Mapping[Any, list[NodeRow]], planned: bool) -> tuple[NodeGroup, ...]:
    groups = (
        NodeGroup(
            name,
            tuple(rule for rule, _ in Counter(row.rule for row in alike).most_common()),
            max(alike, key=lambda row: (row.multiply_adds, row.weight_bytes)).reason,
            len(alike),
            sum(row.state(planned=planned) == "int8" for row in alike),
            sum(row.multiply_adds for row in alike),
            sum(row.weight_bytes for row in alike),
        )
        for (name, *_), alike in members.items()
    )
    return tuple(sorted(groups, key=lambda group: (-group.multiply_adds, -(group.weight_bytes >> 10), -group.nodes)))


def filtered(report: Report, names: tuple[str, ...], ops: tuple[str, ...], only: str | None) -> Report:
    """Return the report with only these nodes, or tensors of a calibration file. Globs of one kind are alternatives."""
    if report.calibration:
        if ops or only not in (None, "flagged"):
            fact = "is a calibration file, which has tensors and no nodes"
            raise InputError(report.path, fact, "filter it with --name or --only flagged")
        every = report.calibration.tensors
        named = _matching("--name", names, {tensor.name for tensor in every}, "tensor")
        tensors = tuple(t for t in every if t.name in named and (not only or t.outliers or t.masked))
        return replace(report, calibration=replace(report.calibration, tensors=tensors))
    named = _matching("--name", names, {row.name for row in report.nodes}, "node")
    kinds = _matching("--op", ops, {op for row in report.nodes for op in (row.op, row.kernel)}, "operator")
    rows = [row for row in report.nodes if row.name in named and (row.op in kinds or row.kernel in kinds)]
    if only == "flagged":
        return replace(report, nodes=tuple(row for row in rows if row.findings))
    return replace(report, nodes=tuple(row for row in rows if only in (None, row.state(planned=report.is_preview))))


def _matching(flag: str, patterns: tuple[str, ...], choices: set[str], noun: str) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        matches = {choice for choice in choices if choice == pattern or fnmatchcase(choice, pattern)}
        if not matches:
            raise InputError(f"{flag} '{pattern}'", f"matches no {noun}", nearest(pattern, choices))
        found |= matches
    return found if patterns else choices
