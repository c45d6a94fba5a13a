"""Holds what `inspect` finds, as plain data. Field names are its documented JSON keys."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeVar

from qtool.analysis.fidelity.comparison import Comparison, OutputError
from qtool.programs.criteria import ProgramResult

T = TypeVar("T")
Key = TypeVar("Key")
Severity = Literal["error", "warning", "note"]
# The rules of a node without a decision: one that qtool added, and one that another tool wrote.
ADDED, NO_RULE = UNDECIDED = ("added", "none")


def grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclass(frozen=True)
class Finding:
    """A fault. `impact`, from 0 to 1, is the rough share of the model affected, and orders those of one severity."""

    code: str
    severity: Severity
    title: str
    cause: str
    remedy: str
    nodes: tuple[str, ...] = ()
    impact: float = 0.0


@dataclass(frozen=True)
class Gate:
    """A limit and its measured value. `bounds` are the value's confidence interval."""

    name: str
    limit: float
    value: float
    unit: str
    passed: bool
    output: str | None = None
    bounds: tuple[float, float] | None = None
    scope: str = ""  # the reading, the answers and the batching that the value is of, unless they are the usual ones

    @property
    def is_floor(self) -> bool:
        return self.name.startswith("min")


@dataclass(frozen=True)
class NodeRow:
    """One node. `kernel` and `int8` are what runs now, and the planned ones what qtool chose, or would choose."""

    name: str
    op: str
    int8: bool
    kernel: str
    rule: str
    reason: str
    planned_int8: bool | None = None
    planned_kernel: str | None = None
    family: str = ""
    subgraph: str = ""
    multiply_adds: int = 0
    weight_bytes: int = 0
    ms: float | None = None
    findings: tuple[str, ...] = ()

    def state(self, *, planned: bool) -> Literal["int8", "float", "absent"]:
        """Return how the node runs, or with `planned` how it would."""
        if self.planned_int8 if planned else self.int8:
            return "int8"
        return "absent" if self.kernel in ("folded", "removed") else "float"


@dataclass(frozen=True)
class NodeGroup:
    """The nodes of one operator and rule, or of one module family. `reason` is that of the heaviest."""

    name: str
    rules: tuple[str, ...]
    reason: str
    nodes: int
    int8_nodes: int
    multiply_adds: int
    weight_bytes: int


@dataclass(frozen=True)
class FloatHolder:
    """The nodes of one operator that compute in float or have float weights. `reason` is that of most of them."""

    op: str
    nodes: int
    work_percent: float
    weight_percent: float
    weight_bytes: int
    reason: str
    nodes_with_reason: int = 0


@dataclass(frozen=True)
class KernelCount:
    kernel: str
    int8: bool
    count: int


@dataclass(frozen=True)
class FallbackGroup:
    """Nodes that the search moved together: the share of the noise that this removed, and what it cost."""

    nodes: tuple[str, ...]
    reason: str
    noise_percent: float
    cost_percent: float
    cost_of: Literal["time", "weights"]


@dataclass(frozen=True)
class TensorRange:
    """A tensor's ranges: `seen` of all values, `bulk` of all but the rarest, and `chosen` of least squared error."""

    name: str
    seen: tuple[float, float]
    bulk: tuple[float, float]
    chosen: tuple[float, float]
    outliers: bool
    masked: bool


@dataclass(frozen=True)
class CalibrationSummary:
    model: str
    fingerprint: str
    feeds: int
    tensors: tuple[TensorRange, ...]


@dataclass(frozen=True)
class Report:
    path: str
    kind: Literal["float", "quantized", "calibration"]
    size_bytes: int
    config: str | None = None
    shapes: Literal["data", "synthetic", "declared"] | None = None
    multiply_adds: int = 0
    int8_percent: float = 0.0
    planned_int8_percent: float | None = None
    left_in_float: tuple[FloatHolder, ...] = ()
    fallbacks: tuple[FallbackGroup, ...] = ()
    findings: tuple[Finding, ...] = ()
    gates: tuple[Gate, ...] = ()
    kernels: tuple[KernelCount, ...] = ()
    operators: tuple[NodeGroup, ...] = ()
    families: tuple[NodeGroup, ...] = ()
    nodes: tuple[NodeRow, ...] = ()
    comparison: Comparison | None = None
    calibration: CalibrationSummary | None = None
    program: ProgramResult | None = None
    last_logits: str | None = None  # the output that has only its last position

    @property
    def passed(self) -> bool:
        """Return whether every gate was met."""
        return all(gate.passed for gate in self.gates) and (self.program is None or self.program.passed)

    @property
    def is_preview(self) -> bool:
        """Return whether the nodes are those of a float model, shown with what a config would do to them."""
        return self.planned_int8_percent is not None

    @property
    def speedup(self) -> float | None:
        return self.comparison.speedup if self.comparison else None

    @property
    def outputs(self) -> tuple[OutputError, ...]:
        return self.comparison.outputs if self.comparison else ()

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document, in which a comparison's fields are at the top level."""
        document = asdict(self)
        comparison, calibration, nodes = (document.pop(key) for key in ("comparison", "calibration", "nodes"))
        extra = {"calibration": calibration} if calibration else comparison or {}
        return document | {"passed": self.passed} | extra | {"nodes": nodes}
