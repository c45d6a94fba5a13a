"""Searching for several models at once: each by its own goals, or all by what their program prints."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qtool.api.model_run import ModelRun, Request
from qtool.api.quantize_result import QuantizeResult
from qtool.api.resources import check_resources
from qtool.api.stages import load_float_model, open_feeds
from qtool.api.with_program import SharedSettings
from qtool.data.source import Data
from qtool.errors import counted
from qtool.graph.save import save_model
from qtool.programs.criteria import Asked, ProgramResult, Shortfall, Timing
from qtool.programs.program import Answer, Program
from qtool.progress import stage
from qtool.render.program import run_line
from qtool.rewrite.emulation import emulated
from qtool.runtime.scratch import move_weights_to_disk
from qtool.search.allocation import RUNS, Allocation, Share, allocate
from qtool.search.budget import EFFORTS
from qtool.search.frontier import ModelFrontier
from qtool.search.recipes import Recipe
from qtool.search.run import SearchResult

logger = logging.getLogger(__name__)

_FIRST_SEARCHES = 0.5  # of a time limit, where the program judges


class SeveralModels:
    """Making one searches all the `sources`. `program` and `timings` are then what the program did on the results."""

    def __init__(
        self,
        sources: Mapping[Path, Data | None],
        request: Request,
        program: Program | None,
        work: Path,
        output: Path,
        calibrations: Sequence[Path] = (),
    ) -> None:
        self._asked, self._work = request.settings, work
        self._runs: dict[Path, ModelRun] = {}
        self._outcomes: dict[Path, SearchResult] = {}
        self._sizes: dict[Path, int] = {}
        self.program: ProgramResult | None = None
        self.timings: Mapping[Path, Timing] = {}
        self.notes: list[str] = []
        judge = program if program and program.criteria.judges else None
        if program:
            request = replace(request, settings=program.criteria.for_models(request.settings), data_options=None)
        if judge and judge.criteria.min_agreement is not None:
            self._asked = replace(self._asked, compare=judge.criteria.compare)
        shared, frontiers = SharedSettings(len(sources)), dict[Path, ModelFrontier]()
        deadline = request.deadline.part(_FIRST_SEARCHES) if program else request.deadline
        for done, (path, data) in enumerate(sources.items()):
            logger.info("model: %s", path)
            with stage(path.name, (0.5 if judge else 0.8) / len(sources)):
                own, source = (
                    replace(request, deadline=deadline.part(1 / (len(sources) - done))),
                    load_float_model(path),
                )
                check_resources(source, output)
                feeds = None if data is None else open_feeds(source, data, request.data_options)
                run = self._runs[path] = ModelRun(source, own, feeds, calibrations, shared.unused_in(path))
                self._sizes[path] = source.size
                if judge:
                    frontiers[path] = run.frontier(request.deadline)
                else:
                    self._outcomes[path] = run.search()
                    move_weights_to_disk(self._outcomes[path].model)
        if judge:
            with stage("asking the program", 0.35):
                self._let_judge(judge, frontiers, request)
        elif program:
            with stage("running the program on the result", 0.05):
                files = {path: self._saved(path, outcome.model) for path, outcome in self._outcomes.items()}
                self.program, self.timings = program.ask(files)

    def write(self, model: Path, destination: Path) -> QuantizeResult:
        run, outcome = self._runs.pop(model), self._outcomes.pop(model)
        with stage(model.name, 0.05):
            result = run.write(outcome, destination)
        run.save_config(outcome, self._asked)
        return result

    def _let_judge(self, program: Program, frontiers: Mapping[Path, ModelFrontier], request: Request) -> None:
        seconds = sum(program.uses[path].seconds for path in frontiers) or 1.0
        size = sum(self._sizes.values())
        shares = [
            Share(f, program.uses[path].seconds / seconds, self._sizes[path] / size) for path, f in frontiers.items()
        ]
        built: dict[Path, Recipe] = {}
        files: dict[Path, Path] = {}
        answers: dict[tuple[Recipe, ...], Answer] = {}
        asked: list[Asked] = []

        def ask(allocation: Allocation) -> tuple[bool, Shortfall]:
            for (path, frontier), point in zip(frontiers.items(), allocation, strict=True):
                if built.get(path) != point.candidate:
                    built[path], files[path] = point.candidate, self._saved(path, frontier.build(point.candidate))
            result = answers.setdefault(tuple(built.values()), program.ask(files)).result
            parts = list(zip(shares, (point.figures for point in allocation), strict=True))
            time, size = sum(s.time * own.time for s, own in parts), sum(s.size * own.size for s, own in parts)
            score = result.score.model if result.score else None
            asked.append(Asked(time, size, result.agreement, score, result.passed, result.failure))
            logger.info("run %d: %s", program.runs, run_line(asked[-1], result.compare))
            return result.passed, program.shortfall(result)

        def has_time() -> bool:
            return request.deadline.left > 2 * program.seconds

        chosen = allocate(shares, ask, round(RUNS * EFFORTS[request.settings.effort]), has_time)
        result, self.timings = answers[tuple(point.candidate for point in chosen)]
        self.program = replace(result, runs=program.runs, asked=tuple(asked))
        if not has_time():
            self.notes.append(f"the time limit left room for {counted(len(asked), 'run')} of the program on candidates")
        for (path, frontier), point in zip(frontiers.items(), chosen, strict=True):
            self._outcomes[path] = frontier.result(point.candidate)
            move_weights_to_disk(self._outcomes[path].model)

    def _saved(self, path: Path, model: ir.Model) -> Path:
        """Write a candidate for the program to open, in the place of the one before."""
        folder = self._work / f"model-{list(self._sizes).index(path)}"
        shutil.rmtree(folder, ignore_errors=True)
        save_model(emulated(self._runs[path].finished(model), self._asked.profile.codes), folder / "model.onnx")
        return folder / "model.onnx"
