"""`qtool.inspect`: explain a model or a calibration file, and measure a model against its reference."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from qtool.analysis.execution.inspected import open_inspected
from qtool.analysis.execution.work import measure_work
from qtool.analysis.fidelity.compare import check_interface, compare, first_feeds
from qtool.analysis.fidelity.outputs import Criteria
from qtool.analysis.findings import find_all
from qtool.analysis.gates import check_limits, comparison_gates, int8_gate
from qtool.analysis.inspection import Inspection
from qtool.analysis.nodes import fallbacks, kernel_counts, left_in_float, node_rows, with_totals
from qtool.analysis.quantized import is_quantized
from qtool.analysis.ranges import calibration_report
from qtool.analysis.report import Report
from qtool.api.goals import GoalOptions, as_settings, goal_files, own_metric
from qtool.api.settings import load_config
from qtool.api.stages import open_feeds, prepare_model
from qtool.calibration.file import is_calibration
from qtool.config.schema import Config
from qtool.data.export import find_model
from qtool.data.labels import read_labels
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.decisions import Decisions, stored_decisions
from qtool.errors import InputError
from qtool.feeds import Feed, Feeds
from qtool.files import check_output, write_text
from qtool.graph.load import ModelFile, load_model
from qtool.graph.query import output_names
from qtool.metrics.own import MetricFunction
from qtool.metrics.scorecard import stated_goals
from qtool.passes.standard.standard_form import check_constants
from qtool.plan.planner import make_plan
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
    min_neighbours: float | None = None,
    max_kl: float | None = None,
    max_accuracy_drop: float | None = None,
    metric: str | MetricFunction | None = None,
    max_metric_drop: float | None = None,
    output_kinds: Mapping[str, str] | None = None,
    skip_padding: bool = False,
    html: StrPath | None = None,
    threads: int = 0,
) -> Report:
    """Report on a float model, a quantized model from any tool, or a calibration file.

    `reference` is the float model to measure against on `data`. The goals are those of `quantize`, and gate the
    model. `config` can state goals too, and chooses the rules that are previewed on a float model. `html` is where
    to write the report as a page. A missed gate raises nothing: see `Report.passed`. Bad input raises `InputError`.
    """
    path = find_model(Path(model))
    goals = GoalOptions(
        min_agreement=min_agreement,
        min_neighbours=min_neighbours,
        max_kl=max_kl,
        labels=labels,
        max_accuracy_drop=max_accuracy_drop,
        metric=metric,
        max_metric_drop=max_metric_drop,
        output_kinds=output_kinds or None,
    )
    page = None if html is None else Path(html)
    if page:
        check_output(page, [Path(file) for file in (model, reference) if file is not None])
    if data is None and data_options:
        data_options.refuse_without_data()
    measured = _given(min_sqnr=min_sqnr, min_speedup=min_speedup, skip_padding=skip_padding or None, **goals)
    if is_calibration(path):
        if others := _given(reference=reference, data=data, config=config, min_int8=min_int8) + measured:
            fact = f"applies to models, and {path} is a calibration file"
            raise InputError(others[0], fact, "drop it, or give a model")
        return _written(calibration_report(path), page)
    check_limits(min_int8, min_speedup)
    if reference is None and measured:
        raise InputError(measured[0], "is measured against the float model", "add --reference FLOAT_MODEL and --data")
    if reference is not None and data is None:
        raise InputError("--reference", "needs inputs to run both models on", "add --data")

    settings = load_config(
        os.fspath(config or _PREVIEWED_BY_DEFAULT),
        (),
        min_sqnr,
        skip_padding=skip_padding or None,
        **as_settings(goals),
    )
    source = load_model(path)
    stored = stored_decisions(source.model.metadata_props, path)
    decisions, quantized = stored or Decisions(""), stored is not None or is_quantized(source.model)
    if quantized and config is not None:
        _check_config_has_a_use(os.fspath(config), path, has_reference=reference is not None)
    original = None if reference is None else load_model(find_model(Path(reference)))
    if original:
        check_interface(source.model, original)
    feeds = None if data is None else open_feeds(source, data, data_options, (original or source).path)
    criteria = _criteria(settings, goals, original, feeds) if original and feeds else None
    if page:
        read = [file for part in (settings, source, original, feeds) if part for file in part.files]
        check_output(page, [*read, *goal_files(settings)])
    check_constants(source)
    if original:
        check_constants(original)

    inspected = open_inspected(source.model, path, threads)
    few = first_feeds(inspected, feeds) if feeds else []
    work = measure_work(inspected, few)
    int8_percent = inspected.execution.int8_percent(work.by_node)
    gates = [] if min_int8 is None else [int8_gate(min_int8, work, int8_percent)]
    inspection = Inspection(inspected, work, quantized, decisions)
    if original and feeds and criteria:
        comparison, kernel_ms = compare(inspected, original, feeds, few, criteria, decisions.rescaled, min_speedup)
        inspection = replace(inspection, comparison=comparison, kernel_ms=kernel_ms)
        gates += comparison_gates(comparison, min_speedup)

    findings = find_all(inspection)
    rows = node_rows(inspection, findings)
    report = Report(
        str(path),
        "quantized" if quantized else "float",
        source.size,
        config=stored.config if stored else None,
        shapes=work.shapes,
        multiply_adds=round(work.total),
        int8_percent=int8_percent,
        left_in_float=left_in_float(inspection, rows) if quantized else (),
        fallbacks=fallbacks(decisions.nodes, rows),
        findings=findings,
        gates=tuple(gates),
        kernels=kernel_counts(inspected.execution),
        nodes=rows,
        comparison=inspection.comparison,
    )
    del source, original, inspected, inspection, work  # a preview loads the model again
    if not quantized:
        report = _with_preview(report, config, few, threads)
    return _written(with_totals(report), page)


def _given(**options: object) -> list[str]:
    """Return the command-line flags of the keywords that have a value."""
    given = [name for name, value in options.items() if value is not None]
    return ["--" + name.replace("_", "-").replace("kinds", "kind") for name in given]


def _check_config_has_a_use(name: str, path: Path, *, has_reference: bool) -> None:
    """Refuse a config that gates nothing on a quantized model, since the run would look as if it had passed."""
    config = load_config(name)
    if not (stated_goals(config) or config.output_kinds or config.labels or config.metric):
        fact = f"states no goal, and has no rules to preview since {path} is quantized"
        raise InputError("--config", fact, "drop it, or give it a goal such as min_agreement")
    if not has_reference:
        fact = f"has goals that need the float model, and no rules to preview since {path} is quantized"
        raise InputError("--config", fact, "add --reference FLOAT_MODEL and --data")


def _criteria(settings: Config, goals: GoalOptions, original: ModelFile, feeds: Feeds) -> Criteria:
    if settings.max_accuracy_drop is not None and settings.labels is None:
        raise InputError("--max-accuracy-drop", "needs the data's labels", "add --labels FILE")
    own = own_metric(settings, goals, output_names(original.model))
    labels = None if settings.labels is None else read_labels(settings.labels, feeds)
    return Criteria(replace(settings, default_goals=False), own, labels)


def _written(report: Report, page: Path | None) -> Report:
    if page:
        write_text(page, render_html(report))
    return report


def _with_preview(report: Report, config: StrPath | None, feeds: list[Feed], threads: int) -> Report:
    """Return the report with the nodes of the rewritten float model, which are those that rules and overrides see."""
    path = Path(report.path)
    try:
        settings = load_config(os.fspath(config or _PREVIEWED_BY_DEFAULT))
        prepared = prepare_model(load_model(path), settings, None, threads=1)
        decisions = make_plan(prepared.info, prepared.choices).decisions(settings.preset)
    except InputError as error:
        if config is not None:
            raise
        logger.warning("no rules are shown, as qtool cannot quantize this model: %s", error)
        return report
    model = prepared.model
    del prepared  # it holds other copies of the weights
    inspected = open_inspected(model, path, threads, as_in_file=False)
    rows = node_rows(Inspection(inspected, measure_work(inspected, feeds), False, decisions), ())
    total, planned = sum(row.multiply_adds for row in rows), sum(row.multiply_adds for row in rows if row.planned_int8)
    return replace(report, config=decisions.config, nodes=rows, planned_int8_percent=100 * planned / (total or 1))
