"""Puts a report's headline figures into words, for the terminal, Markdown and HTML alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

from qtool.analysis.execution.remainder import remainder_sentences
from qtool.analysis.fidelity.comparison import Comparison, Latency, OutputError
from qtool.analysis.report import Report
from qtool.analysis.wording import amount, milliseconds, percent, shorten
from qtool.errors import counted
from qtool.metrics.assessment import Scores
from qtool.metrics.classes import Tokens
from qtool.render import fidelity
from qtool.render.quantize_summary import rate_lines

_SHOWN_OUTPUTS = 2
_SHAPES = {"data": "on the data", "synthetic": "on made-up input", "declared": "by declared shapes"}


def title_of(report: Report) -> str:
    return Path(report.path).name


def subtitle_of(report: Report) -> str:
    size = amount(report.size_bytes, "B")
    if report.calibration:
        return f"calibration file, {size}"
    if report.comparison:
        size += f" ({report.size_bytes / report.comparison.reference_size_bytes:.0%} of the reference)"
    by_qtool = f' by qtool "{Path(report.config).name}"' if report.kind == "quantized" and report.config else ""
    return f"{'float model' if report.kind == 'float' else 'quantized'}{by_qtool}, {size}"


def facts_of(report: Report) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each figure that is not a table's row."""
    if found := report.calibration:
        yield "Model", f"{found.model} (fingerprint {found.fingerprint[:12]})"
        yield "Feeds", f"{found.feeds:,}"
        return
    work = f"{amount(report.multiply_adds)} multiply-adds {_SHAPES[report.shapes or 'declared']}"
    if report.planned_int8_percent is not None:
        yield "Work", f"{work}, {counted(len(report.nodes), 'node')} once prepared"
        share = percent(report.planned_int8_percent, 100)
        yield "Preview", f'config "{Path(report.config or "").name}" would put {share} of them on int8 kernels'
    else:
        yield "int8", f"{percent(report.int8_percent, 100)} of {work}"
        yield from (("Float", sentence) for sentence in remainder_sentences(report.left_in_float, most=2))
    if report.comparison:
        yield from _measured(report.comparison)


def _measured(comparison: Comparison) -> Iterator[tuple[str, str]]:
    latency = comparison.latency
    times = f"{milliseconds(latency.reference_ms.median)} -> {milliseconds(latency.model_ms.median)}"
    spread = f"{latency.speedup.low:.2f}-{latency.speedup.high:.2f}"
    yield "Speed", f"{comparison.speedup:.2f}x ({spread}), {times}; {machine_of(latency)}"
    yield from ((phase.capitalize(), text) for phase, text in rate_lines(comparison.rates))


def machine_of(latency: Latency) -> str:
    threads = counted(latency.threads, "thread") if latency.threads else "all cores"
    return f"{threads}, {' '.join(latency.int8_features) or 'no int8 features'}"


def answer_facts(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Yield what a report leads with: answers, accuracy, then SQNR. State and caches are left to the tables."""
    outputs = comparison.read_outputs
    for output in [output for output in outputs if output.agreement is not None][:_SHOWN_OUTPUTS]:
        yield "Answers", fidelity.answers_of(output) + f" in {shorten(output.name, 20)}" * (len(outputs) > 1)
    if found := comparison.accuracy:
        yield "Accuracy", fidelity.accuracy_of(Scores(*astuple(found)))
    if comparison.metric:
        yield "Metric", fidelity.metric_of(comparison.metric)
    if outputs[0].kind == Tokens.kind and outputs[0].kl is not None:
        yield "KL", fidelity.divergence_of(outputs[0])
    for output in [outputs[0], *sorted(outputs[1:], key=lambda output: output.sqnr_db)][:_SHOWN_OUTPUTS]:
        yield "SQNR", f"{sqnr_of(output)} in {shorten(output.name, 24)}, read as {output.kind}"
    if warning := fidelity.too_little_data(comparison.goals, comparison.feeds):
        yield "Data", warning


def sqnr_of(output: OutputError) -> str:
    return fidelity.sqnr_of(output) if output.compared else "nothing to compare"
