"""Reports what running the model showed. These are symptoms, so they come after the checks that name causes."""

from collections.abc import Iterator

from qtool.analysis.fidelity.comparison import Comparison, OutputError
from qtool.analysis.inspection import Inspection
from qtool.analysis.report import Finding, Severity
from qtool.analysis.wording import in_decibels, milliseconds, shorten
from qtool.errors import counted
from qtool.metrics.goals import SQNR
from qtool.metrics.kinds import RECOGNIZERS

_UNUSABLE_DB = 10.0
_POOR_DB = {metric.kind: metric.default_goals.get(SQNR.key, _UNUSABLE_DB) for metric, _ in reversed(RECOGNIZERS)}


def find(inspection: Inspection) -> Iterator[Finding]:
    if inspection.work.refusal:
        given = inspection.work.shapes == "declared" and inspection.comparison is None
        yield Finding(
            "shapes-unknown",
            "note",
            "Multiply-adds come from declared shapes, with each dynamic axis as 1",
            f"The model could not be traced: {inspection.work.refusal}.",
            "Pass --data, so that it runs on real input." if given else "Declare fixed shapes to get exact counts.",
        )
    if not (comparison := inspection.comparison):
        return
    if empty := [output.name for output in comparison.read_outputs if not output.compared]:
        more = f" and {counted(len(empty) - 1, 'other')}" * (len(empty) > 1)
        yield Finding(
            "nothing-to-compare",
            "warning",
            f"Nothing was compared in output {shorten(empty[0], 24)}{more}",
            "On all this data, the reference's output is empty or not finite.",
            "Check the data's preprocessing, or give data on which the model has something to say.",
        )
    if poor := [o for o in comparison.read_outputs if o.sqnr_db < _POOR_DB.get(o.kind, _UNUSABLE_DB)]:
        yield _low_fidelity(min(poor, key=lambda output: output.sqnr_db), comparison)
    if comparison.speedup < 1 and comparison.kernel_times and not inspection.is_foreign:
        grown = max(comparison.kernel_times, key=lambda time: time.ms - time.reference_ms)
        yield Finding(
            "slower",
            "warning",
            f"Slower than the reference: {comparison.speedup:.2f}x its speed",
            f"{grown.kernel} grew most, from {milliseconds(grown.reference_ms)} to {milliseconds(grown.ms)} a feed.",
            "Deal with the findings above; if there are none, this model is too small or narrow to gain from int8.",
        )


def _low_fidelity(worst: OutputError, comparison: Comparison) -> Finding:
    cause = "No inner tensor has the same name in both models, so the error cannot be traced to a layer."
    remedy = "Check that the reference is the model that was quantized, and that the data is preprocessed for it."
    if comparison.worst_layers:
        layer = comparison.worst_layers[0]
        cause = (
            f"Most error enters at or before {shorten(layer.node, 38)}: from {in_decibels(layer.input_sqnr_db)} "
            f"to {in_decibels(layer.sqnr_db)}."
        )
        remedy = "Leave the worst layers in float (qtool quantize --exclude), or calibrate on data more like this."
    severity: Severity = "error" if worst.sqnr_db < _UNUSABLE_DB else "warning"
    title = f"Output {shorten(worst.name, 24)} is far from the reference: {in_decibels(worst.sqnr_db)}"
    return Finding("low-fidelity", severity, title, cause, remedy, tuple(w.node for w in comparison.worst_layers[:3]))
