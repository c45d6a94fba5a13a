"""The verb `quantize`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

from qtool.api.goals import GoalOptions, as_settings, goal_files
from qtool.api.model_run import ModelRun, Request
from qtool.api.quantize_folder import quantize_folder, quantize_for_program
from qtool.api.quantize_result import FolderResult, QuantizeResult
from qtool.api.resources import check_resources
from qtool.api.settings import load_config, with_profile
from qtool.api.stages import load_float_model, open_feeds
from qtool.api.with_program import command_words
from qtool.data.options import DataOptions
from qtool.data.source import Data
from qtool.errors import InputError
from qtool.files import check_page, write_text
from qtool.programs.destination import refuse_if_taken
from qtool.programs.folder import ModelFolder, is_model_name
from qtool.progress import stage
from qtool.recording.command import Command
from qtool.render.page.render import render_overview
from qtool.search.budget import Deadline
from qtool.targets.choose import choose_target

PathLike = str | os.PathLike[str]


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    data: Data | None = None,
    calibration: PathLike | Iterable[PathLike] = (),
    command: Command | None = None,
    config: str | Path = "default",
    exclude: str | Iterable[str] = (),
    min_sqnr: float | None = None,
    effort: str | None = None,
    time_limit: float | None = None,
    target: PathLike | None = None,
    tune: bool = False,
    skip_padding: bool = False,
    batch_invariant: bool = False,
    last_logits: bool = False,
    save_config: PathLike | None = None,
    html: PathLike | None = None,
    data_options: DataOptions | None = None,
    threads: int = 0,
    **goals: Unpack[GoalOptions],
) -> QuantizeResult | FolderResult:
    """Write an int8 version of a model or a folder, from `data`, from `calibration` files, or from a `command`.

    `target` is "auto", a CPU class, or a file that `measure` wrote.
    A missed goal is not an error: the best result found is written, and `passed` is false.
    Raises InputError for anything wrong with the models, the data, the program, the config or the output paths.
    """
    path, deadline = Path(model), Deadline.after(time_limit)
    files = [Path(file) for file in ([calibration] if isinstance(calibration, str | os.PathLike) else calibration)]
    excluded = [exclude] if isinstance(exclude, str) else exclude
    settings = load_config(
        config,
        excluded,
        min_sqnr,
        skip_padding=skip_padding or None,
        batch_invariant=batch_invariant or None,
        last_logits=last_logits or None,
        effort=effort,
        target=None if target is None else os.fspath(target),
        **as_settings(goals),
    )
    cpu = choose_target(settings, timed=tune)
    settings = with_profile(settings, cpu.prices.profile, cpu.source)
    if data is not None and files:
        raise InputError("--data and --calibration", "both were given", "give one of them")
    words = command_words(command, settings, data, data_options, calibrated=bool(files))
    saved, page = (None if file is None else Path(file) for file in (save_config, html))
    request = Request(settings, cpu, goals, tune, threads, deadline, saved, data_options, page)
    inputs = (*settings.files, *cpu.files, *goal_files(settings), *files)
    result: QuantizeResult | FolderResult
    if page:
        check_page(page)
    if _writes_folder(path, output, data, has_command=bool(words)):
        result = quantize_folder(ModelFolder(path), Path(output), request, data, files, words, inputs)
    else:
        destination = Path(output, path.name) if _is_folder(output) else Path(output)
        request.check_outputs([destination], (path, *inputs))  # at once, and again when all inputs are known
        if _is_folder(output):
            refuse_if_taken(destination, path)
        with stage("loading", 0.03):
            source = load_float_model(path)
            feeds = None if data is None else open_feeds(source, data, data_options)
        check_resources(source, destination)
        request.check_outputs([destination], (*source.files, *(feeds.files if feeds else ())))
        if words:
            path = source.path
            del source  # it need not take memory while the program runs
            result = quantize_for_program(path, destination, request, words)
        else:
            run = ModelRun(source, request, feeds, files)
            result = run.write(outcome := run.search(), destination)
            run.save_config(outcome, settings)
    if page:
        write_text(page, render_overview(result.overview))
    return result


def _writes_folder(path: Path, output: PathLike, data: Data | None, *, has_command: bool) -> bool:
    if not os.path.isdir(path) or _is_folder(output):  # noqa: PTH112 (never raises)
        return os.path.isdir(path)  # noqa: PTH112
    if is_model_name(Path(output)) or os.path.lexists(output):
        return False
    # Data that suits only one model stands for the model.onnx among several, which then gives a file.
    folder = ModelFolder(path)
    is_for_all = has_command or data is None or (isinstance(data, str | Path) and folder.recorded_feeds(Path(data)))
    return bool(is_for_all) or len(folder.models) == 1 or not any(model.name == "model.onnx" for model in folder.models)


def _is_folder(output: PathLike) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112 (never raises)
