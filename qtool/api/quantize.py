"""The verb `quantize`."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from qtool.analysis.suspect_data import data_warnings
from qtool.api.calibration_files import from_calibrations, read_calibrations
from qtool.api.goals import GoalOptions, as_settings, check_labels_arrived, goal_files, own_metric, stored_with_labels
from qtool.api.quantize_result import QuantizeResult, result_of
from qtool.api.reference import open_reference
from qtool.api.settings import load_config, with_profile
from qtool.api.stages import (
    PreparedModel,
    calibrate_model,
    heeding_training,
    load_float_model,
    open_feeds,
    prepare_model,
    wanted_by,
)
from qtool.api.verify import verify
from qtool.calibration.collect import complete, fails_on
from qtool.calibration.fit import check_feeds
from qtool.calibration.statistics import Calibration
from qtool.config.schema import Config
from qtool.config.write import config_text
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.decisions import METADATA_KEY
from qtool.errors import InputError
from qtool.feeds import Feed
from qtool.files import check_output, write_text
from qtool.graph.query import output_names
from qtool.graph.save import save_model
from qtool.metrics.own import OwnMetric
from qtool.metrics.scorecard import Scorecard, stated_goals
from qtool.plan.planner import make_plan
from qtool.progress import stage
from qtool.render.fidelity import nothing_judged, too_little_data
from qtool.runtime.saturation import open_without_saturation
from qtool.runtime.scratch import move_weights_to_disk
from qtool.runtime.session import RuntimeRefusal
from qtool.search.budget import Deadline
from qtool.search.judge import Judge
from qtool.search.run import SearchResult, search_model, without_data
from qtool.search.setup import set_up
from qtool.targets.choose import choose_target
from qtool.targets.target import Target

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    data: Data | None = None,
    calibration: PathLike | Iterable[PathLike] = (),
    config: str | Path = "default",
    exclude: str | Iterable[str] = (),
    min_sqnr: float | None = None,
    effort: str | None = None,
    time_limit: float | None = None,
    target: PathLike | None = None,
    tune: bool = False,
    skip_padding: bool = False,
    batch_invariant: bool = False,
    save_config: PathLike | None = None,
    data_options: DataOptions | None = None,
    threads: int = 0,
    **goals: Unpack[GoalOptions],
) -> QuantizeResult:
    """Write an int8 version of the model to `output`, from `data` or from `calibration` files.

    `target` is "auto", a CPU class, or a file that `measure` wrote.
    A missed goal is not an error: the best model found is written, and `passed` is false.
    Raises InputError for anything wrong with the model, the data, the config or the output paths.
    """
    destination, deadline = Path(output), Deadline.after(time_limit)
    files = [Path(file) for file in ([calibration] if isinstance(calibration, str | os.PathLike) else calibration)]
    excluded = [exclude] if isinstance(exclude, str) else exclude
    settings = load_config(
        config,
        excluded,
        min_sqnr,
        skip_padding=skip_padding or None,
        batch_invariant=batch_invariant or None,
        effort=effort,
        target=None if target is None else os.fspath(target),
        **as_settings(goals),
    )
    cpu = choose_target(settings, timed=tune)
    settings = with_profile(settings, cpu.prices.profile, cpu.source)
    if data is not None and files:
        raise InputError("--data and --calibration", "both were given", "give one of them")
    if data is None and data_options:
        data_options.refuse_without_data()
    # At once, and again when all inputs are known.
    _check_outputs(destination, save_config, (Path(model), *settings.files, *cpu.files, *goal_files(settings), *files))
    with stage("loading", 0.03):
        source = load_float_model(Path(model))
        feeds = None if data is None else open_feeds(source, data, data_options)
    _check_outputs(destination, save_config, (*source.files, *(feeds.files if feeds else ())))

    own, parts = own_metric(settings, goals, output_names(source.model)), read_calibrations(files, source)
    if feeds is not None:
        with stage("rewriting in float", 0.07):
            prepared = prepare_model(source, settings, feeds, threads, deadline=deadline)
        with stage("calibrating", 0.2):
            found = calibrate_model(source, prepared, settings, feeds, threads, deadline)
            found = complete(found, prepared.model, wanted_by(prepared.info, prepared.choices), threads)
    elif parts:
        with stage("rewriting in float", 0.15):
            prepared, found = from_calibrations(parts, source, settings, threads)
        found = stored_with_labels(found, settings, ", ".join(map(str, parts)))
    else:
        with stage("rewriting in float", 0.3):
            prepared, found = prepare_model(source, settings, None, threads), Calibration(source.path.name, "", 0, {})
        _check_needs_no_data(prepared, settings, tune)
    settings, prepared = heeding_training(settings, prepared)
    if found.feed_count:
        check_labels_arrived(found, settings)
        try:
            with stage("searching", 0.6):
                origin = feeds.source if feeds else None
                outcome = _search(prepared, settings, found, own, origin, deadline, cpu.prices, tune, threads)
        except RuntimeRefusal:
            for file, part in parts.items():
                check_feeds(part, file, prepared.model, threads)
            raise
    else:
        with stage("quantizing", 0.4):
            outcome = without_data(prepared.model, prepared.info, prepared.choices, [*prepared.floats.feeds], threads)
    if found.feed_count == 1:
        logger.warning("with one feed, fidelity is measured on the data that set the ranges, which flatters it")

    with stage("checking and writing", 0.1):
        move_weights_to_disk(outcome.model)
        checked = verify(prepared.floats, outcome, found, threads)
        decisions = replace(outcome.plan.decisions(settings.preset), target=cpu.name, nodes=checked.decisions)
        outcome.model.metadata_props[METADATA_KEY] = decisions.to_json()
        size = save_model(outcome.model, destination)
    if save_config is not None:
        saved = replace(settings, target=cpu.as_setting(Path(save_config).parent))
        saved = saved if saved.metric else replace(saved, max_metric_drop=None)
        write_text(Path(save_config), config_text(saved, outcome.choices))
    notes = data_warnings(found, prepared.info) if found.feed_count else []
    if feeds and feeds.count and found.feed_count < feeds.count:
        notes.append(f"the time limit left room for {found.feed_count:,} of the {feeds.count:,} feeds")
    if outcome.costly_guess:
        notes.append(outcome.costly_guess)
    if outcome.assessment.unjudged:
        notes.append(nothing_judged(outcome.assessment.unjudged))
    if doubt := too_little_data(outcome.assessment.goals, outcome.assessment.feeds):
        notes.append(f"{doubt}, and only a part of the data gives the verdict: give more, or gate with `qtool inspect`")
    checked = replace(checked, notes=(*notes, *checked.notes))
    return replace(result_of(destination, size, source, settings, outcome, checked), target=cpu.name)


def _search(
    prepared: PreparedModel,
    settings: Config,
    found: Calibration,
    own: OwnMetric | None,
    data: str | None,
    deadline: Deadline,
    target: Target,
    tune: bool,
    threads: int,
) -> SearchResult:
    def judge(feeds: Sequence[Feed]) -> Judge:
        reference, workload = (
            open_reference(prepared.floats, threads, skip_padding=settings.skip_padding),
            found.workload,
        )
        labels = [found.provenance.labels_of(feed, workload) for feed in feeds]
        try:
            return Judge(
                reference,
                feeds,
                labels,
                workload,
                lambda calls: Scorecard(reference, calls, workload.carried(feeds), settings, own),
                lambda: open_without_saturation(prepared.floats.reference, threads).run,
            )
        except RuntimeRefusal as error:
            raise (fails_on(data, error) if data else error) from None

    model, info, choices = prepared.model, prepared.info, prepared.choices
    with stage("running the float model", 0.2):
        setup = set_up(model, info, choices, settings, found, judge, deadline, target, timed=tune, threads=threads)
    return search_model(setup, settings)


def _check_outputs(destination: Path, save_config: PathLike | None, inputs: Sequence[Path]) -> None:
    check_output(destination, inputs)
    if save_config is not None:
        check_output(Path(save_config), (*inputs, destination))


def _check_needs_no_data(prepared: PreparedModel, settings: Config, tune: bool) -> None:
    searches = (
        tune
        or settings.search_speed
        or settings.search_fidelity
        or bool(stated_goals(settings))
        or settings.default_goals
    )
    if searches or make_plan(prepared.info, prepared.choices).observers:
        remedy = "give --data or --calibration, or use --config dynamic without a goal"
        raise InputError("no data", f"this run of the config '{settings.preset}' needs some", remedy)
