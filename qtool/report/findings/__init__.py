"""What is wrong with a quantized model, each with its cause and a remedy. One check a file."""

from __future__ import annotations

from qtool.report.data import Finding
from qtool.report.findings import channels, conversions, float_layers, measured, saturation, scales, unfused, weights
from qtool.report.findings.evidence import Evidence

_CHECKS = (scales, saturation, channels, unfused, weights, conversions, float_layers, measured)
_SEVERITIES = ("error", "warning", "note")


def find_all(evidence: Evidence) -> tuple[Finding, ...]:
    """Every finding, the gravest first."""
    found = [finding for check in _CHECKS for finding in check.find(evidence)]
    return tuple(sorted(found, key=lambda finding: (_SEVERITIES.index(finding.severity), -finding.impact)))
