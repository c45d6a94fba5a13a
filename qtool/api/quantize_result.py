"""What `quantize` gives back. Field names are JSON keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from qtool.analysis.fidelity.comparison import Rate
from qtool.analysis.verification import Verification
from qtool.config.schema import Config
from qtool.graph.load import ModelFile
from qtool.metrics.assessment import Assessment, BatchFidelity, OutputFidelity, Scores
from qtool.metrics.goals import SQNR, GoalResult
from qtool.programs.criteria import ProgramResult, Timing
from qtool.render.fidelity import miss_of
from qtool.render.overview import ModelRow, Overview
from qtool.render.program import program_misses
from qtool.search.objective import Figures
from qtool.search.run import SearchResult


@dataclass(frozen=True)
class QuantizeResult:
    """What was written, as measured on default onnxruntime sessions. A figure that needs data is None without it."""

    output: Path
    config: str
    size: int
    float_size: int
    layers: int
    int8_layers: int
    int8_percent: float
    speedup: float | None
    outputs: tuple[OutputFidelity, ...]
    judged_on: int
    min_sqnr: float | None
    passed: bool
    at_fault: tuple[str, ...]
    notes: tuple[str, ...]
    goals: tuple[GoalResult, ...] = ()
    accuracy: Scores | None = None
    metric: Scores | None = None
    rates: tuple[Rate, ...] = ()
    target: str | None = None
    unjudged: tuple[str, ...] = ()
    verdict: str | None = None
    frontier: tuple[Figures, ...] = ()
    batch_dependent: bool = False
    batches: tuple[BatchFidelity, ...] = ()
    program: ProgramResult | None = None
    target_is_at_hand: bool = True
    estimated_speedup: float | None = None

    @property
    def assessment(self) -> Assessment:
        scores = self.accuracy, self.metric
        batches = self.batch_dependent, self.batches
        return Assessment(self.outputs, *scores, self.goals, self.judged_on, self.unjudged, self.verdict, *batches)

    @property
    def overview(self) -> Overview:
        row = self.row(self.output.name, Timing.of(self.program))
        return Overview(str(self.output), (row,), self.program, notes=self.notes, misses=tuple(self.misses()))

    def row(self, name: str, timing: Timing | None) -> ModelRow:
        row = ModelRow(name, self.float_size, self.size, self.int8_percent, self.speedup, self.outputs, timing)
        return row if self.target_is_at_hand else replace(row, estimate=self.estimated_speedup)

    def misses(self) -> Iterator[str]:
        yield from (miss_of(goal) for goal in self.goals if not goal.passed)
        yield from program_misses(self.program)


@dataclass(frozen=True)
class FolderModel:
    """`name` is the path inside the folder. `timing` is that of the program's runs of this model."""

    name: str
    result: QuantizeResult
    timing: Timing | None = None


@dataclass(frozen=True)
class FolderResult:
    """The sizes are those of the `models`. Others were `copied` as they are, or `left_out`."""

    output: Path
    size: int
    float_size: int
    passed: bool
    models: tuple[FolderModel, ...]
    copied: tuple[str, ...]
    left_out: tuple[str, ...]
    notes: tuple[str, ...]
    program: ProgramResult | None = None

    @property
    def overview(self) -> Overview:
        rows = tuple(model.result.row(model.name, model.timing) for model in self.models)
        return Overview(str(self.output), rows, self.program, self.copied, self.left_out, self.notes, (*self.misses(),))

    def misses(self) -> Iterator[str]:
        yield from (f"{model.name}: {miss}" for model in self.models for miss in model.result.misses())
        yield from program_misses(self.program)


def result_of(
    destination: Path, size: int, source: ModelFile, settings: Config, outcome: SearchResult, checked: Verification
) -> QuantizeResult:
    layers = [planned for planned in outcome.plan.nodes.values() if planned.layer]
    found = outcome.assessment
    return QuantizeResult(
        output=destination,
        config=settings.preset,
        size=size,
        float_size=source.size,
        layers=len(layers),
        int8_layers=sum(planned.int8 for planned in layers),
        int8_percent=checked.int8_percent,
        speedup=checked.speedup,
        outputs=found.outputs,
        judged_on=found.feeds,
        min_sqnr=next((goal.limit for goal in found.goals if goal.unit == SQNR.unit), settings.min_sqnr),
        passed=found.passed,
        at_fault=outcome.at_fault,
        notes=checked.notes,
        goals=found.goals,
        accuracy=found.accuracy,
        metric=found.metric,
        rates=checked.rates,
        unjudged=found.unjudged,
        verdict=found.verdict,
        frontier=outcome.frontier,
        batch_dependent=found.batch_dependent,
        batches=found.batches,
    )
