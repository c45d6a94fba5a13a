"""`quantize` for a folder, or for a model with a command."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from qtool.api.model_run import Request
from qtool.api.quantize_result import FolderModel, FolderResult, QuantizeResult
from qtool.api.several_models import SeveralModels
from qtool.api.with_program import data_of_models, refuse_for_several, sample_limits
from qtool.data.source import Data
from qtool.errors import InputError, listed
from qtool.programs.criteria import Criteria
from qtool.programs.destination import Destination
from qtool.programs.folder import ModelFolder
from qtool.programs.program import Program
from qtool.runtime.scratch import scratch_folder
from qtool.search.allocation import RUNS
from qtool.search.budget import EFFORTS

logger = logging.getLogger(__name__)

_FIRST_RUNS = 3
_GRACE_SECONDS = 60  # beyond a time limit, for a float run, which nothing can do without


def quantize_for_program(model: Path, destination: Path, request: Request, command: Sequence[str]) -> QuantizeResult:
    with scratch_folder() as work:
        program = _open_program(command, [model], request, work)
        models = SeveralModels(program.feeds, request, program, work, destination)
        result = models.write(model, destination)
    passed = result.passed and bool(models.program and models.program.passed)
    return replace(result, program=models.program, passed=passed, notes=(*program.notes, *models.notes, *result.notes))


def quantize_folder(
    source: ModelFolder,
    output: Path,
    request: Request,
    data: Data | None,
    calibrations: Sequence[Path],
    command: Sequence[str],
    inputs: Sequence[Path],
) -> FolderResult:
    root, destination = source.root, Destination(output, source)
    request.check_outputs([], [*inputs, *(folder / file for folder in (root, output) for file in source.files)])
    destination.check(source.other_files(()))
    with ExitStack() as stack:
        work, program, twins = stack.enter_context(scratch_folder()), None, dict[Path, Path]()
        sources: Mapping[Path, Data | None]
        if command:
            program = _open_program(command, [root / model for model in source.models], request, work)
            sources, notes = program.feeds, program.notes
            kept = [model for model in source.models if root / model in program.uses]
            twins = {model: program.twin_of(root / model).relative_to(root) for model in kept}
        else:
            given, notes = data_of_models(source, data)
            sources, kept = {root / model: own for model, own in given.items()}, source.models
        new = [model for model in kept if root / twins.get(model, model) in sources]
        copied = [model for model in kept if model not in new]
        settings = request.settings
        single = {"--calibration": calibrations, "--labels": settings.labels, "--save-config": request.save_config}
        refuse_for_several(sources, single | {"--metric": settings.metric or request.goals.get("metric")})
        destination.check([*new, *source.other_files(copied)])

        models, written = SeveralModels(sources, request, program, work, output, calibrations), list[FolderModel]()
        if program:
            copied += [model for model in source.models if model not in kept and program.may_need(root / model)]
        with destination.writing(source.other_files(copied)) as folder:
            for model in new:
                if (twin := twins.get(model, model)) != model:
                    (folder / model).parent.mkdir(parents=True, exist_ok=True)
                    for file in ModelFolder(folder).files_of(twin):
                        shutil.copyfile(folder / file, folder / (model if file == twin else model.with_name(file.name)))
                    continue
                result = replace(models.write(root / model, folder / model), output=output / model)
                written.append(FolderModel(model.as_posix(), result, models.timings.get(root / model)))
    notes = [*notes, *models.notes, *(f"{model.name}: {note}" for model in written for note in model.result.notes)]
    if copied and not command:
        notes.append(f"there are no feeds for {listed(map(str, copied), quote='')}, so the folder has that in float")
    return FolderResult(
        output=output,
        size=sum(model.result.size for model in written),
        float_size=sum(model.result.float_size for model in written),
        passed=all(model.result.passed for model in written) and (not models.program or models.program.passed),
        models=tuple(written),
        copied=tuple(model.as_posix() for model in copied),
        left_out=tuple(model.as_posix() for model in source.models if model not in (*new, *copied)),
        notes=tuple(notes),
        program=models.program,
    )


def _open_program(command: Sequence[str], models: Sequence[Path], request: Request, work: Path) -> Program:
    criteria = Criteria.of(request.settings)
    if criteria.judges:
        runs = _FIRST_RUNS + round(RUNS * EFFORTS[request.settings.effort])
        logger.info("the program will run up to about %d times, once on scrambled weights", runs)
    else:
        logger.info("the program will run three times: twice on the float models, and once on the result")
    timeout = request.deadline.seconds + _GRACE_SECONDS
    program = Program(command, criteria, models, work, sample_limits(request.data_options), timeout=timeout)
    if not program.feeds:
        fact = f"none of its feeds could be recorded ({'; '.join(program.notes)})"
        raise InputError("the program", fact, "give --data in place of the command")
    if criteria.judges and request.deadline.left > 2 * program.seconds:
        program.warn_if_blind()
    return program
