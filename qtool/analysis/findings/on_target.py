"""Finds what would not run on a named target, or would run slowly there, from its profile and prices alone."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from qtool.analysis.execution.elsewhere import is_taken, written_format
from qtool.analysis.execution.estimates import float_and_int8_ns, weight_layout
from qtool.analysis.inspection import Inspection, names
from qtool.analysis.report import Finding, Severity, grouped
from qtool.analysis.wording import tally
from qtool.config.schema import Profile
from qtool.errors import listed
from qtool.formats.static import STATIC
from qtool.graph.query import attribute, op_of
from qtool.ops.kernels import kernel_spec
from qtool.ops.layers.convolution import has_one_position
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of
from qtool.passes.pipeline import HARD_SWISH
from qtool.targets.support import missing_nodes, unstated_attributes
from qtool.targets.target import FLOAT_PRICES

_SLOWER = 1.15  # prices are off by about this much
_NOTABLE_SHARE = 0.02
_AGAIN = "Quantize the float model with this --target."


def find(inspection: Inspection) -> Iterator[Finding]:
    if (target := inspection.target) is None:
        return
    model, constants, sizes = inspection.inspected.model, inspection.execution.constants, inspection.work.sizes
    running = [node for node in model.graph.all_nodes() if node not in constants]
    formats = {node: written_format(node, constants) if spec_of(node).layer else FLOAT_PRICES for node in running}
    costs = {node: float_and_int8_ns(target, node, sizes, form) for node, form in formats.items()}
    total = sum(there for _, there in costs.values()) or 1.0

    def finding(code: str, nodes: list[ir.Node], fact: str, cause: str, remedy: str = _AGAIN) -> Finding:
        severity: Severity = "error" if code == "refuses" else "warning"
        title = f"{tally((node.op_type for node in nodes), 2)} {fact} on {target.name}"
        share = sum(costs[node][1] for node in nodes if node in costs) / total
        return Finding(f"target-{code}", severity, title, cause, remedy, names(nodes), share)

    profile, runtime = target.profile, target.runtime
    if nodes := list(missing_nodes(model, profile)):
        cause = f"{runtime} lacks {listed(sorted({op_of(node) for node in nodes}), quote='')}."
        remedy = "Export the model in operators that it has, and without another runtime's optimizer."
        yield finding("refuses", nodes, "would not load", cause, remedy)
    if nodes := [node for node in running if unstated_attributes(node, profile)]:
        unstated = sorted({name for node in nodes for name in unstated_attributes(node, profile)})
        yield finding("refuses", nodes, "would not load", f"{runtime} needs {listed(unstated)} written out.")

    static = (node for node, form in formats.items() if form == STATIC.name and profile.pairs_within_taps)
    if nodes := [node for node in static if (layout := weight_layout(node, sizes)) and layout.has_pairs_across_taps]:
        cause = f"With an odd number of input channels and no VNNI, {runtime} pairs other weights than onnxruntime."
        yield finding("saturation", nodes, "could saturate", cause, f"{_AGAIN} Or give these weights 7 bits.")

    slow = {node: why for node, form in formats.items() if (why := _why_slow(node, form, profile, sizes))}
    for why, nodes in grouped(slow, slow.__getitem__).items():
        yield finding("format", nodes, "would run slowly", f"{runtime} {why}.")
    others = {node: pair for node, pair in costs.items() if node not in slow}
    for nodes, cause in _dearer_than_float(others, formats, total):
        yield finding("slower", nodes, "would be slower than float", cause)


def _why_slow(node: ir.Node, form: str, profile: Profile, sizes: Sizes) -> str:
    gated = spec_of(node).is_ramp and any(node.inputs[0] in reader.inputs for reader in node.successors())
    if gated and HARD_SWISH in profile.skip_rewrites:
        return "does not fuse hard-swish in the form x * HardSigmoid(x)"
    if not is_taken(node, form, profile):
        is_plain = kernel_spec(node.op_type).computes in profile.plain_weights
        return (
            "wants their weights as plain float constants" if is_plain else f"has no quick kernel for them as '{form}'"
        )
    if form == STATIC.name and profile.untransposed_weights and attribute(node, "transB", 0):
        return "transposes int8 weights with transB on every call"
    if form == STATIC.name and profile.float_at_one_position and has_one_position(node, sizes.shape(node.inputs[0])):
        return "is slow to convert a map of one position for an int8 convolution"
    return ""


def _dearer_than_float(
    costs: Mapping[ir.Node, tuple[float, float]], formats: Mapping[ir.Node, str], total: float
) -> Iterator[tuple[list[ir.Node], str]]:
    dearer = (node for node, (in_float, there) in costs.items() if there > _SLOWER * in_float)
    for form, nodes in grouped(dearer, formats.__getitem__).items():
        in_float, there = (sum(costs[node][side] for node in nodes) for side in (0, 1))
        if there - in_float >= _NOTABLE_SHARE * total:
            yield nodes, f"By its prices, they take about {there / in_float:.1f} times as long in the format '{form}'."
