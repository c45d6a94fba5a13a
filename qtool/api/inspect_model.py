"""The report on one model, measured against its reference if it has one."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from qtool.analysis.execution.inspected import open_inspected
from qtool.analysis.execution.work import measure_work
from qtool.analysis.fidelity.compare import check_interface, compare, first_feeds
from qtool.analysis.fidelity.outputs import Criteria
from qtool.analysis.findings import find_all
from qtool.analysis.gates import check_can_be_timed, comparison_gates, int8_gate
from qtool.analysis.inspection import Inspection
from qtool.analysis.nodes import fallbacks, kernel_counts, left_in_float, node_rows, with_totals
from qtool.analysis.quantized import is_quantized
from qtool.analysis.report import Report
from qtool.api.goals import GoalOptions, goal_files, own_metric
from qtool.api.settings import load_config, with_profile
from qtool.api.stages import open_feeds, prepare_model
from qtool.config.schema import Config
from qtool.data.labels import read_labels
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.decisions import Decisions, stored_decisions
from qtool.errors import InputError, Refuse, refuse
from qtool.feeds import Feed, Feeds
from qtool.files import check_output
from qtool.graph.load import ModelFile, load_model
from qtool.graph.query import output_names
from qtool.metrics.scorecard import stated_goals
from qtool.passes.decoder.last_logits import with_last_row
from qtool.passes.standard.standard_form import check_constants
from qtool.plan.planner import make_plan
from qtool.rewrite.emulation import emulated
from qtool.targets.target import Target

logger = logging.getLogger(__name__)

PREVIEWED_BY_DEFAULT = "full"


@dataclass(frozen=True)
class InspectRequest:
    """What the user asked for. `config` is the name that they gave, if any."""

    config: str | None
    settings: Config
    goals: GoalOptions
    data_options: DataOptions | None
    min_int8: float | None
    min_speedup: float | None
    page: Path | None
    threads: int
    target: Target | None = None


def inspect_model(
    path: Path, reference: Path | None, data: Data | None, request: InspectRequest, unused: Refuse = refuse
) -> Report:
    config, settings, page, threads = request.config, request.settings, request.page, request.threads
    min_int8, min_speedup = request.min_int8, request.min_speedup
    source = load_model(path)
    stored = stored_decisions(source.model.metadata_props, path)
    decisions, quantized = stored or Decisions(""), stored is not None or is_quantized(source.model)
    if quantized and config is not None:
        _check_config_has_a_use(config, path, has_reference=reference is not None)
    original = None if reference is None else load_model(reference)
    if original:
        check_interface(source.model, original)
    feeds = None if data is None else open_feeds(source, data, request.data_options, (original or source).path)
    criteria = _criteria(settings, request.goals, original, feeds, unused) if original and feeds else None
    if page:
        read = [file for part in (settings, source, original, feeds) if part for file in part.files]
        check_output(page, [*read, *goal_files(settings)])
    check_constants(source)
    if original:
        check_constants(original)

    check_can_be_timed(path, decisions, min_speedup)
    model = emulated(source.model, decisions.codes)
    inspected = open_inspected(model, path, threads, as_in_file=model is source.model)
    few = first_feeds(inspected, feeds) if feeds else []
    work = measure_work(inspected, few)
    int8_percent = inspected.execution.int8_percent(work.by_node)
    gates = [] if min_int8 is None else [int8_gate(min_int8, work, int8_percent)]
    inspection = Inspection(inspected, work, quantized, decisions, target=request.target)
    if original and feeds and criteria:
        if decisions.last_logits in output_names(original.model):
            original = replace(original, model=with_last_row(original.model, decisions.last_logits or "", None)[0])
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
        last_logits=decisions.last_logits,
    )
    del source, model, original, inspected, inspection, work  # a preview loads the model again
    if not quantized:
        report = _with_preview(report, config, request.target, few, threads)
    return with_totals(report)


def _check_config_has_a_use(name: str, path: Path, *, has_reference: bool) -> None:
    """Refuse a config that gates nothing on a quantized model, since the run would look as if it had passed."""
    config = load_config(name)
    if not (stated_goals(config) or config.output_kinds or config.labels or config.metric):
        fact = f"states no goal, and has no rules to preview since {path} is quantized"
        raise InputError("--config", fact, "drop it, or give it a goal such as min_agreement")
    if not has_reference:
        fact = f"has goals that need the float model, and no rules to preview since {path} is quantized"
        raise InputError("--config", fact, "add --reference FLOAT_MODEL and --data")


def _criteria(settings: Config, goals: GoalOptions, original: ModelFile, feeds: Feeds, unused: Refuse) -> Criteria:
    if settings.max_accuracy_drop is not None and settings.labels is None:
        raise InputError("--max-accuracy-drop", "needs the data's labels", "add --labels FILE")
    own = own_metric(settings, goals, output_names(original.model))
    labels = None if settings.labels is None else read_labels(settings.labels, feeds)
    return Criteria(replace(settings, default_goals=False), own, labels, unused)


def _with_preview(report: Report, config: str | None, target: Target | None, feeds: list[Feed], threads: int) -> Report:
    """Return the report with the nodes of the rewritten float model, which are those that rules and overrides see."""
    path = Path(report.path)
    try:
        settings = load_config(config or PREVIEWED_BY_DEFAULT)
        settings = with_profile(settings, target.profile, target.name) if target else settings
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
