"""Finds what would not run on a named target, or would run slowly there, from its profile and prices alone."""

from collections.abc import Iterator

import onnx_ir as ir

from qtool.analysis.execution.elsewhere import is_taken, written_format
from qtool.analysis.execution.estimates import float_and_int8_ns, weight_layout
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.report import Finding, grouped
from qtool.analysis.wording import percent, tally
from qtool.errors import listed
from qtool.formats.static import STATIC
from qtool.formats.stored import STORED
from qtool.graph.query import attribute, op_of
from qtool.ops.kernels import kernel_spec
from qtool.ops.table import spec_of
from qtool.targets.support import missing_nodes, unstated_attributes
from qtool.targets.target import FLOAT_PRICES, Target

_SLOWER = 1.15  # prices are off by about this much
_NOTABLE_SHARE, _LARGE_SHARE = 0.02, 0.1


def find(inspection: Inspection) -> Iterator[Finding]:
    if target := inspection.target:
        yield from _refused(inspection.inspected.model, target)
        yield from _layers(inspection, target)


def _refused(model: ir.Model, target: Target) -> Iterator[Finding]:
    profile, fact = target.profile, f"would not load on {target.name}"
    if nodes := list(missing_nodes(model, profile)):
        cause = f"{target.runtime} lacks {listed(sorted({op_of(node) for node in nodes}), quote='')}."
        remedy = "Export the model in standard operators that it has, and without another runtime's optimizer."
        yield Finding("target-refuses", "error", f"{_tally(nodes)} {fact}", cause, remedy, names(nodes), 1.0)
    if nodes := [node for node in model.graph.all_nodes() if unstated_attributes(node, profile)]:
        unstated = sorted({name for node in nodes for name in unstated_attributes(node, profile)})
        cause = f"{target.runtime} has no default for {listed(unstated)}."
        remedy = f"Write that out. {_again(target)}"
        yield Finding("target-refuses", "error", f"{_tally(nodes)} {fact}", cause, remedy, names(nodes), 1.0)


def _layers(inspection: Inspection, target: Target) -> Iterator[Finding]:
    constants, sizes = inspection.execution.constants, inspection.work.sizes
    running = [node for node in inspection.inspected.model.graph.all_nodes() if node not in constants]
    formats = {node: written_format(node, constants) if spec_of(node).layer else FLOAT_PRICES for node in running}
    costs = {node: float_and_int8_ns(target, node, sizes, form) for node, form in formats.items()}
    total = sum(there for _, there in costs.values()) or 1.0

    def share(nodes: list[ir.Node]) -> float:
        return sum(costs[node][1] for node in nodes) / total

    untaken = [node for node, form in formats.items() if not is_taken(node, form, target.profile)]
    for form, nodes in grouped(untaken, formats.__getitem__).items():
        plain = kernel_spec(nodes[0].op_type).computes in target.profile.plain_weights
        cause = "is quick on them only if their weights are plain float constants" if plain else "has no quick kernel"
        cause = f"They are in the format '{form}', and {target.runtime} {cause}{'' if plain else ' for that'}."
        title = f"{_tally(nodes)} would run slowly on {target.name}"
        yield Finding("target-format", "warning", title, cause, _again(target), names(nodes), share(nodes))

    static = [node for node, form in formats.items() if form == STATIC.name]
    if nodes := [node for node in static if target.profile.untransposed_weights and attribute(node, "transB", 0)]:
        title = f"{_tally(nodes)} would run slowly on {target.name}"
        cause = f"With transB, {target.runtime} transposes their int8 weights on every call."
        yield Finding("target-format", "warning", title, cause, _again(target), names(nodes), share(nodes))
    layouts = {node: weight_layout(node, sizes) for node in static if target.profile.pairs_within_taps}
    if nodes := [node for node, layout in layouts.items() if layout and layout.has_pairs_across_taps]:
        title = f"{_tally(nodes)} could saturate on {target.name} without VNNI"
        cause = "With an odd number of input channels it pairs other weights than onnxruntime does. 7 bits are safe."
        yield Finding("target-saturation", "warning", title, cause, _again(target), names(nodes), share(nodes))

    dearer = (node for node in running if costs[node][1] > _SLOWER * costs[node][0] and node not in untaken)
    for form, nodes in grouped(dearer, formats.__getitem__).items():
        in_float, there = (sum(costs[node][side] for node in nodes) for side in (0, 1))
        if there - in_float >= _NOTABLE_SHARE * total:
            title = f"{_tally(nodes)} would be slower than float on {target.name}"
            what = "With stored weights" if form == STORED.name else f"In the format '{form}'"
            cause = f"{what} they take an estimated {there / in_float:.1f} times as long, by its prices."
            yield Finding("target-slower", "warning", title, cause, _again(target), names(nodes), share(nodes))

    # Without layers, some operator must take most of the time.
    priced = (node for node in running if op_of(node) in target.operators and inspection.work.total)
    for op, nodes in grouped(priced, op_of).items():
        per_element, usual = target.operators[op][0], target.other_operators[0]
        if share(nodes) >= _LARGE_SHARE and per_element > 2 * usual:
            title = f"{_tally(nodes)} would take an estimated {percent(share(nodes))} of the time on {target.name}"
            cause = f"By its prices, {op} takes {per_element:.2g} ns an element, where an Add takes {usual:.2g}."
            remedy = (
                f"If a rewrite for another runtime made them, quantize the float model with --target {target.name}."
            )
            yield Finding("target-operator", "note", title, cause, remedy, names(nodes), share(nodes))


def _tally(nodes: list[ir.Node]) -> str:
    return tally((node.op_type for node in nodes), 2)


def _again(target: Target) -> str:
    return f"Quantize the float model with the same --target, {target.name}."
