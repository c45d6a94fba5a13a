"""The `inspect` verb: explain a model or a calibration file, and measure a model against its reference."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from qtool.analysis.compare import check_interface, compare, first_feeds
from qtool.analysis.findings import find_all
from qtool.analysis.gates import Limits
from qtool.analysis.inspected import open_inspected
from qtool.analysis.inspection import Inspection
from qtool.analysis.nodes import by_family, by_operator, kernel_counts, left_in_float, node_rows
from qtool.analysis.quantized import is_quantized
from qtool.analysis.ranges import calibration_report
from qtool.analysis.report import Report
from qtool.analysis.work import measure_work
from qtool.api.preview import preview
from qtool.api.settings import load_config
from qtool.api.stages import open_feeds
from qtool.calibration.file import is_calibration
from qtool.data.export import find_model
from qtool.data.labels import read_labels
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.decisions import stored_decisions
from qtool.errors import InputError
from qtool.feeds import Feed
from qtool.files import check_output, write_text
from qtool.graph.load import load_model
from qtool.passes.standard_form import check_constants
from qtool.render.page.render import render_html

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
_PREVIEWED_BY_DEFAULT = "full"


def inspect(
    model: StrPath,
    *,
    reference: StrPath | None = None,
    data: Data | None = None,
    data_options: DataOptions | None = None,
    labels: StrPath | None = None,
    config: StrPath | None = None,
    min_int8: float | None = None,
    min_sqnr: float | None = None,
    min_speedup: float | None = None,
    min_agreement: float | None = None,
    html: StrPath | None = None,
    threads: int = 0,
) -> Report:
    """Report on a float model, a quantized model from any tool, or a calibration file.

    `reference` is the float model to measure against on `data`. `config` chooses the rules that are previewed on
    a float model. `html` is where to write the report as a page. A missed gate raises nothing: see `Report.passed`.
    Bad input raises `InputError`.
    """
    path, limits = find_model(Path(model)), Limits(min_int8, min_sqnr, min_speedup, min_agreement)
    page = None if html is None else Path(html)
    if page:
        check_output(page, [Path(file) for file in (model, reference, labels) if file is not None])
    if data is None and data_options:
        data_options.refuse_without_data()
    if is_calibration(path):
        others = {"--reference": reference, "--data": data, "--labels": labels, "--config": config, **limits.given()}
        if flag := next((flag for flag, value in others.items() if value is not None), None):
            raise InputError(flag, f"applies to models, and {path} is a calibration file", "drop it, or give a model")
        return _written(calibration_report(path), page)
    limits.check(has_reference=reference is not None)
    if reference is not None and data is None:
        raise InputError("--reference", "needs inputs to run both models on", "add --data")
    if labels is not None and reference is None:
        raise InputError("--labels", "compares the accuracy of two models", "add --reference FLOAT_MODEL and --data")

    config_files = () if config is None else load_config(os.fspath(config)).files
    source = load_model(path)
    decisions = stored_decisions(source.model.metadata_props, path)
    quantized = decisions is not None or is_quantized(source.model)
    if quantized and config is not None:
        raise InputError("--config", f"previews rules on a float model, and {path} is quantized", "drop it")
    original = None if reference is None else load_model(find_model(Path(reference)))
    if original:
        check_interface(source.model, original)
    feeds = None if data is None else open_feeds(source, data, data_options, (original or source).path)
    classes = read_labels(labels, feeds) if labels is not None and feeds else None
    if page:
        check_output(page, [file for part in (source, original, feeds) if part for file in part.files])
        check_output(page, config_files)
    check_constants(source)
    if original:
        check_constants(original)

    inspected = open_inspected(source.model, path, threads)
    few = first_feeds(inspected, feeds) if feeds else []
    work = measure_work(inspected, few)
    limits.check_work(work)
    inspection = Inspection(inspected, work, quantized, decisions.nodes if decisions else {})
    if original and feeds:
        comparison, kernel_ms = compare(
            inspected, original, feeds, few, classes, decisions.rescaled if decisions else {}, min_speedup
        )
        inspection = replace(inspection, comparison=comparison, kernel_ms=kernel_ms)

    findings = find_all(inspection)
    rows = node_rows(inspection, findings)
    report = Report(
        str(path),
        "quantized" if quantized else "float",
        source.size,
        config=decisions.config if decisions else None,
        shapes=work.shapes,
        multiply_adds=round(work.total),
        int8_percent=inspection.int8_percent,
        left_in_float=left_in_float(inspection, rows) if quantized else (),
        findings=findings,
        gates=tuple(limits.judge(inspection.int8_percent, inspection.comparison)),
        kernels=kernel_counts(inspected.execution),
        nodes=rows,
        comparison=inspection.comparison,
    )
    del source, original, inspected, inspection, work  # a preview loads the model again
    if not quantized:
        report = _with_preview(report, config, few, threads)
    planned = report.is_preview
    operators, families = by_operator(report.nodes, planned=planned), by_family(report.nodes, planned=planned)
    return _written(replace(report, operators=operators, families=families), page)


def _written(report: Report, page: Path | None) -> Report:
    if page:
        write_text(page, render_html(report))
    return report


def _with_preview(report: Report, config: StrPath | None, feeds: list[Feed], threads: int) -> Report:
    """List the prepared model's nodes instead: those are the ones that rules and overrides see."""
    path = Path(report.path)
    try:
        prepared, decisions = preview(load_model(path), os.fspath(config or _PREVIEWED_BY_DEFAULT))
    except InputError as error:
        if config is not None:
            raise
        logger.warning("no rules are shown, as qtool cannot quantize this model: %s", error)
        return report
    inspected = open_inspected(prepared, path, threads, as_in_file=False)
    rows = node_rows(Inspection(inspected, measure_work(inspected, feeds), False, decisions.nodes), ())
    total, planned = sum(row.multiply_adds for row in rows), sum(row.multiply_adds for row in rows if row.planned_int8)
    return replace(report, config=decisions.config, nodes=rows, planned_int8_percent=100 * planned / (total or 1))
