"""`inspect` for two folders, or for two models with a command."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qtool.analysis.folder_report import FolderReport, InspectedFile
from qtool.analysis.gates import program_gates
from qtool.analysis.report import Report
from qtool.api.inspect_model import InspectRequest, inspect_model
from qtool.api.with_program import SharedSettings, data_of_models, refuse_for_several, sample_limits
from qtool.data.export import find_model
from qtool.data.source import Data
from qtool.errors import InputError
from qtool.files import check_output
from qtool.graph.load import load_model
from qtool.metrics.scorecard import stated_goals
from qtool.programs.criteria import Criteria
from qtool.programs.folder import ModelFolder
from qtool.programs.program import Program
from qtool.runtime.scratch import scratch_folder

logger = logging.getLogger(__name__)

_PATIENCE = 20.0  # another tool's model can be many times slower than float


def are_folders(model: Path, reference: Path, data: Data | None, *, has_command: bool) -> bool:
    """Return whether to compare whole folders. With data for its one model alone, a folder stands for that."""
    if not (os.path.isdir(model) and os.path.isdir(reference)):  # noqa: PTH112 (never raises)
        return False
    if has_command or not (isinstance(data, str | Path) and data):
        return has_command
    recorded = ModelFolder(reference).recorded_feeds(Path(data).expanduser())
    if len(recorded) == 1:
        with suppress(InputError):
            return find_model(model) == model or find_model(reference) != reference / next(iter(recorded))
    return bool(recorded)


def inspect_with_program(model: Path, reference: Path, command: Sequence[str], request: InspectRequest) -> Report:
    for path in (model, reference):
        load_model(path)  # a damaged file is bad input, and no missed gate
    with scratch_folder() as work:
        program = _open_program(command, [reference], {reference: model}, request, work)
        result = program.ask({reference: model}, _PATIENCE).result
        # A model on which the program fails may fail on its feeds too, and that is a miss.
        feeds = None if result.failure else program.feeds.get(reference)
        own = _for_models(request, program)
        if feeds is None and not result.failure and stated_goals(own.settings):
            raise _no_feeds(reference, program)
        report = inspect_model(model, feeds and reference, feeds, own)
    for note in program.notes:
        logger.warning("%s", note)
    return replace(report, program=result, gates=(*program_gates(result, request.min_speedup), *report.gates))


def inspect_folder(
    folder: ModelFolder, floats: ModelFolder, data: Data | None, command: Sequence[str], request: InspectRequest
) -> FolderReport:
    if request.page:
        check_output(request.page, [side.root / file for side in (folder, floats) for file in side.files])
    pairs = {floats.root / own: folder.root / other for own, other in floats.counterparts(folder).items()}
    with scratch_folder() as work:
        sources: Mapping[Path, Data | None]
        if command:
            program = _open_program(command, [floats.root / model for model in floats.models], pairs, request, work)
            sources = {model: program.feeds.get(model) for model in program.uses if program.twin_of(model) == model}
            notes, own = program.notes, _for_models(request, program)
        else:
            given, notes = data_of_models(floats, data)
            program, sources, own = None, {floats.root / model: feeds for model, feeds in given.items()}, request
        if lost := next((model for model in sources if model not in pairs), None):
            fact = f"has no model to take the place of {lost}"
            raise InputError(folder.root, fact, f"give it one named {lost.relative_to(floats.root)}")
        for model in sources:
            load_model(pairs[model])  # a damaged file is bad input, and no missed gate
        settings = own.settings
        refuse_for_several(
            sources, {"--labels": settings.labels, "--metric": settings.metric or own.goals.get("metric")}
        )
        result, timings = program.ask({model: pairs[model] for model in sources}, _PATIENCE) if program else (None, {})
        # With a command, the models' own outputs are compared only for a gate on them.
        compares = not result or (not result.failure and bool(stated_goals(settings)))
        if program and compares and (bare := [m for m, feeds in sources.items() if program.uses[m].runs and not feeds]):
            raise _no_feeds(bare[0], program)
        shared, files = SharedSettings(sum(feeds is not None for feeds in sources.values())), []
        for model, feeds in sources.items():
            logger.info("model: %s", pairs[model])
            reference = model if compares and feeds is not None else None
            report = inspect_model(pairs[model], reference, feeds if compares else None, own, shared.unused_in(model))
            name, original = pairs[model].relative_to(folder.root), model.relative_to(floats.root)
            size = floats.size_of(original)
            files.append(InspectedFile(name.as_posix(), original.as_posix(), size, report, timings.get(model)))
    gates = list(program_gates(result, request.min_speedup)) if result else []
    for file in files:
        gates += [
            replace(gate, output=" of ".join(filter(None, [gate.output, file.name]))) for gate in file.report.gates
        ]
    return FolderReport(str(folder.root), str(floats.root), tuple(files), tuple(gates), tuple(notes), result)


def _open_program(
    command: Sequence[str], models: Sequence[Path], pairs: Mapping[Path, Path], request: InspectRequest, work: Path
) -> Program:
    criteria = Criteria.of(request.settings)
    if criteria.judges:
        logger.info("the program will run four times, once on scrambled weights")
    else:
        logger.info("the program will run three times: twice on the float models, and once on the others")
    stand_ins = {other: model for model, other in pairs.items()}
    program = Program(command, criteria, models, work, sample_limits(request.data_options), stand_ins=stand_ins)
    if criteria.judges:
        program.warn_if_blind()
    return program


def _for_models(request: InspectRequest, program: Program) -> InspectRequest:
    """The config's goals are in the settings already, and its name would ask for a preview."""
    settings = program.criteria.for_models(request.settings)
    return replace(request, config=None, settings=settings, data_options=None, min_speedup=None)


def _no_feeds(model: Path, program: Program) -> InputError:
    fact = f"has gates on its outputs, and none of its feeds could be recorded ({'; '.join(program.notes)})"
    return InputError(model, fact, "gate on what the program prints, or give --data")
