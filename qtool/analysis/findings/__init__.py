"""What is wrong with a quantized model, each with its cause and a remedy. One check a file."""

from __future__ import annotations

from qtool.analysis.findings import channels, conversions, float_layers, measured, saturation, scales, unfused, weights
from qtool.analysis.inspection import Inspection
from qtool.analysis.report import Finding

_CHECKS = (scales, saturation, channels, unfused, weights, conversions, float_layers, measured)
_SEVERITIES = ("error", "warning", "note")


def find_all(inspection: Inspection) -> tuple[Finding, ...]:
    """Every finding, the gravest first."""
    found = [finding for check in _CHECKS for finding in check.find(inspection)]
    return tuple(sorted(found, key=lambda finding: (_SEVERITIES.index(finding.severity), -finding.impact)))
