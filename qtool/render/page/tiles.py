"""Gives the large figures at the top of the page, the answers first."""

from __future__ import annotations

from collections.abc import Iterator

from qtool.analysis.fidelity.comparison import Comparison
from qtool.analysis.report import Report
from qtool.analysis.wording import amount, milliseconds, percent, shorten
from qtool.errors import counted
from qtool.metrics.classes import Tokens
from qtool.render import fidelity
from qtool.render.headlines import sqnr_of

Tile = tuple[str, str, str]  # the figure, its label, and a detail


def tiles_of(report: Report) -> Iterator[Tile]:
    if found := report.calibration:
        yield f"{found.feeds:,}", "Feeds", f"for {found.model}"
        yield f"{len(found.tensors):,}", "Tensors", f"{sum(t.outliers for t in found.tensors):,} with outliers"
        return
    size = counted(len(report.nodes), "node")
    if report.comparison:
        yield from _fidelity(report.comparison)
        yield from _speed(report.comparison)
        size = f"reference {amount(report.comparison.reference_size_bytes, 'B')}"
    work = f"of {amount(report.multiply_adds)} multiply-adds"
    if report.planned_int8_percent is None:
        yield percent(report.int8_percent, 100), "On int8 kernels", work
    else:
        yield percent(report.planned_int8_percent, 100), "Would run in int8", work
    yield amount(report.size_bytes, "B"), "Size", size


def _fidelity(comparison: Comparison) -> Iterator[Tile]:
    outputs = comparison.read_outputs
    if answer := next((output for output in outputs if output.agreement is not None), None):
        words = fidelity.answers_of(answer).split(" ")
        cut = 1 + (not words[0][0].isdigit())  # a cosine follows its name
        yield " ".join(words[:cut]), "Answers", " ".join(words[cut:])
    if found := comparison.accuracy:
        drop = f"{found.reference - found.model:z.1f}{fidelity.between(found.drop_interval, 'z.1f')}"
        yield f"{found.model:.1f}%", "Accuracy", f"reference {found.reference:.1f}%, a drop of {drop}"
    if scores := comparison.metric:
        drop = f"{scores.reference - scores.model:z.2g}{fidelity.between(scores.drop_interval, 'z.2g')}"
        yield f"{scores.model:.4g}", shorten(scores.name, 22), f"reference {scores.reference:.4g}, a drop of {drop}"
    if outputs[0].kind == Tokens.kind and outputs[0].kl is not None:
        yield f"{outputs[0].kl:.2g}", "KL divergence", f"nats{fidelity.between(outputs[0].kl_interval, '.2g')}"
    worst = min(outputs, key=lambda output: output.sqnr_db)
    figure = sqnr_of(worst).partition(" (")[0]
    yield figure, "SQNR", f"of {shorten(worst.name, 22)}{fidelity.between(worst.sqnr_interval, 'z.1f')}"


def _speed(comparison: Comparison) -> Iterator[Tile]:
    latency = comparison.latency
    for rate in comparison.rates:
        speeds = f"{rate.reference:,.0f} → {rate.model:,.0f} tokens/s"
        yield f"{rate.model / rate.reference:.2f}x", f"Speed-up of a {rate.phase}", speeds
    if not comparison.rates:
        times = f"{milliseconds(latency.reference_ms.median)} → {milliseconds(latency.model_ms.median)}"
        yield f"{comparison.speedup:.2f}x", "Speed-up", times + fidelity.between(latency.speedup_bounds, ".2f")
