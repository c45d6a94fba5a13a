"""Says that a model is made for another CPU, and what that means for the report."""

from collections.abc import Iterator

from qtool.analysis.inspection import Inspection
from qtool.analysis.report import Finding


def find(inspection: Inspection) -> Iterator[Finding]:
    if inspection.is_foreign:
        decisions = inspection.decisions
        yield Finding(
            "other-cpu",
            "note",
            f"Made for {decisions.target or 'another CPU'}, and not for this one",
            f"On x86, {decisions.codes.on_x86}. The outputs and kernels in this report are those that its target has, "
            "from an equal copy on unsigned codes. Times are this CPU's, and say nothing about the target.",
            "To run it on x86, quantize it again with a --target for that.",
        )
