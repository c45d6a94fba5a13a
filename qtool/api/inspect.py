"""`qtool.inspect`: explain a model or a calibration file, and measure a model against its reference."""

import os
from collections.abc import Mapping
from pathlib import Path

from qtool.analysis.folder_report import FolderReport
from qtool.analysis.gates import check_limits
from qtool.analysis.ranges import calibration_report
from qtool.analysis.report import Report
from qtool.api.goals import GoalOptions, as_settings
from qtool.api.inspect_folder import are_folders, inspect_folder, inspect_with_program
from qtool.api.inspect_model import PREVIEWED_BY_DEFAULT, InspectRequest, inspect_model
from qtool.api.settings import load_config, with_profile
from qtool.api.with_program import command_words
from qtool.calibration.file import is_calibration
from qtool.data.export import find_model
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.errors import InputError
from qtool.files import check_output, write_text
from qtool.metrics.own import MetricFunction
from qtool.programs.folder import ModelFolder
from qtool.recording.command import Command
from qtool.render.overview import overview_of
from qtool.render.page.render import render_html, render_overview
from qtool.targets.choose import choose_target

StrPath = str | os.PathLike[str]


def inspect(
    model: StrPath,
    *,
    reference: StrPath | None = None,
    data: Data | None = None,
    command: Command | None = None,
    data_options: DataOptions | None = None,
    labels: StrPath | None = None,
    config: StrPath | None = None,
    target: StrPath | None = None,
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
    compare: str | None = None,
    tolerance: float | None = None,
    score: str | None = None,
    skip_padding: bool = False,
    html: StrPath | None = None,
    threads: int = 0,
) -> Report | FolderReport:
    """Report on a float model, a quantized model from any tool, a folder of those, or a calibration file.

    `reference` is the float model or folder to measure against, on `data` or by what a `command` prints. The goals
    are those of `quantize`, and are gates here. `config` can state goals too, and chooses the rules that are previewed
    on a float model. `target` adds findings on what would not run there, or would run slowly.
    `html` is where to write the report as a page. A missed gate raises nothing: see `Report.passed`.
    Bad input raises `InputError`.
    """
    goals = GoalOptions(
        min_agreement=min_agreement,
        min_neighbours=min_neighbours,
        max_kl=max_kl,
        labels=labels,
        max_accuracy_drop=max_accuracy_drop,
        metric=metric,
        max_metric_drop=max_metric_drop,
        output_kinds=output_kinds or None,
        compare=compare,
        tolerance=tolerance,
        score=score,
    )
    page = None if html is None else Path(html)
    if page:
        check_output(page, [Path(file) for file in (model, reference) if file is not None])
    name = None if config is None else os.fspath(config)
    flags = as_settings(goals) | {"skip_padding": skip_padding or None, "target": target and os.fspath(target)}
    settings = load_config(name or PREVIEWED_BY_DEFAULT, (), min_sqnr, **flags)
    words = command_words(command, settings, data, data_options)
    check_limits(min_int8, min_speedup)
    prices = None if target is None else choose_target(settings, timed=True).prices
    if prices:
        with_profile(settings, prices.profile, target)  # checks its names
    request = InspectRequest(name, settings, goals, data_options, min_int8, min_speedup, page, threads, prices)
    path, original = Path(model), None if reference is None else Path(reference)
    if words and original is None:
        raise InputError("the command", "is run on two sets of models", "add --reference FLOAT_MODEL, or its folder")
    if original and are_folders(path, original, data, has_command=bool(words)):
        folder = inspect_folder(ModelFolder(path), ModelFolder(original), data, words, request)
        if page:
            write_text(page, render_overview(overview_of(folder)))
        return folder

    path, original = find_model(path), original and find_model(original)
    measured = _given(min_sqnr=min_sqnr, min_speedup=min_speedup, skip_padding=skip_padding or None, **goals)
    if is_calibration(path):
        if others := _given(reference=reference, data=data, config=config, target=target, min_int8=min_int8) + measured:
            fact = f"applies to models, and {path} is a calibration file"
            raise InputError(others[0], fact, "drop it, or give a model")
        report = calibration_report(path)
    elif original is None and measured:
        raise InputError(measured[0], "is measured against the float model", "add --reference FLOAT_MODEL and --data")
    elif original and words:
        report = inspect_with_program(path, original, words, request)
    elif original and data is None:
        raise InputError("--reference", "needs inputs to run both models on", "add --data, or `-- COMMAND`")
    else:
        report = inspect_model(path, original, data, request)
    if page:
        write_text(page, render_html(report))
    return report


def _given(**options: object) -> list[str]:
    """Return the command-line flags of the keywords that have a value."""
    given = [name for name, value in options.items() if value is not None]
    return ["--" + name.replace("_", "-").replace("kinds", "kind") for name in given]
