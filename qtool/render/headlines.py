"""Puts a report's headline figures into words, for the terminal, Markdown and HTML alike."""

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

from qtool.analysis.execution.remainder import remainder_sentences
from qtool.analysis.fidelity.comparison import OutputError
from qtool.analysis.report import Report
from qtool.analysis.wording import amount, milliseconds, percent, shorten
from qtool.errors import counted
from qtool.metrics.assessment import Scores
from qtool.metrics.classes import Tokens
from qtool.render import fidelity
from qtool.render.program import program_caveats, program_facts
from qtool.render.quantize_summary import rate_lines

Fact = tuple[str, str]  # a label and a text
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


def fidelity_facts(report: Report) -> Iterator[Fact]:
    """Yield what a report leads with: answers, accuracy, then SQNR. State and caches are left to the tables."""
    yield from ((label.capitalize(), text) for label, text in program_facts(report.program))
    if not (comparison := report.comparison):
        return
    outputs = comparison.read_outputs
    for output in [output for output in outputs if output.agreement is not None][:_SHOWN_OUTPUTS]:
        where = f" in {shorten(output.name, 20)}" * (len(outputs) > 1)
        yield from (("Answers", text + where) for text in fidelity.answer_lines(output))
    if found := comparison.accuracy:
        yield "Accuracy", fidelity.accuracy_of(Scores(*astuple(found)))
    if comparison.metric:
        yield "Metric", fidelity.metric_of(comparison.metric)
    if outputs[0].kind == Tokens.kind and outputs[0].kl is not None:
        yield "KL", fidelity.divergence_of(outputs[0])
    for output in [outputs[0], *sorted(outputs[1:], key=lambda output: output.sqnr_db)][:_SHOWN_OUTPUTS]:
        yield "SQNR", f"{sqnr_of(output)} in {shorten(output.name, 24)}, read as {fidelity.readings_of(output)}"
    yield from (("Left out", text) for text in fidelity.left_out_lines(comparison.outputs))
    yield from (("Batches", text) for text in fidelity.batch_lines(comparison.batch_dependent, comparison.batches))


def other_facts(report: Report) -> Iterator[Fact]:
    """Yield the figures on work and speed, or those of a calibration file."""
    work = f"{amount(report.multiply_adds)} multiply-adds {_SHAPES[report.shapes or 'declared']}"
    if found := report.calibration:
        yield "Model", f"{found.model} (fingerprint {found.fingerprint[:12]})"
        yield "Feeds", f"{found.feeds:,}"
    elif report.planned_int8_percent is not None:
        yield "Work", f"{work}, {counted(len(report.nodes), 'node')} once prepared"
        share = percent(report.planned_int8_percent, 100)
        yield "Preview", f'{share} of them would be on int8 kernels with config "{Path(report.config or "").name}"'
    else:
        yield "int8", f"{percent(report.int8_percent, 100)} of {work}"
    if report.last_logits:
        yield "Logits", f"'{report.last_logits}' has only the last position, so batches must be padded on the left"
    if report.comparison:
        latency, speedup = report.comparison.latency, report.comparison.latency.speedup
        times = f"{milliseconds(latency.reference_ms.median)} -> {milliseconds(latency.model_ms.median)}"
        threads = counted(latency.threads, "thread") if latency.threads else "all cores"
        machine = f"{threads}, {' '.join(latency.int8_features) or 'no int8 features'}"
        yield "Speed", f"{speedup.median:.2f}x ({speedup.low:.2f}-{speedup.high:.2f}), {times}; {machine}"
        yield from ((phase.capitalize(), text) for phase, text in rate_lines(report.comparison.rates))


def caveats_of(report: Report) -> Iterator[Fact]:
    """Yield a sentence for what stays in float, and for a gate that the data is too little to settle."""
    yield from ((label.capitalize(), text) for label, text in program_caveats(report.program))
    yield from (("Float", sentence) for sentence in remainder_sentences(report.left_in_float)[:2])
    if report.comparison and (caveat := fidelity.too_little_data(report.comparison.goals, report.comparison.feeds)):
        yield "Data", caveat
    if report.comparison and report.comparison.advice:
        yield "Guess", f"settle it with {' '.join(report.comparison.advice[:_SHOWN_OUTPUTS])}"


def sqnr_of(output: OutputError) -> str:
    return fidelity.sqnr_of(output) if output.compared else "nothing to compare"
