"""This package finds the faults of a quantized model, each with its cause and a remedy. Each file is one check."""

from qtool.analysis.findings import (
    channels,
    conversions,
    float_layers,
    measured,
    on_target,
    other_cpu,
    saturation,
    scales,
    unfused,
    weights,
)
from qtool.analysis.inspection import Inspection
from qtool.analysis.report import Finding

_CHECKS = (on_target, other_cpu, scales, saturation, channels, unfused, weights, conversions, float_layers, measured)
_SEVERITIES = ("error", "warning", "note")


def find_all(inspection: Inspection) -> tuple[Finding, ...]:
    """Return every finding, the most severe first."""
    found = [finding for check in _CHECKS for finding in check.find(inspection)]
    return tuple(sorted(found, key=lambda finding: (_SEVERITIES.index(finding.severity), -finding.impact)))
