"""Holds the comparison of a model with its reference, as plain data. Field names are the JSON keys of `inspect`."""

from dataclasses import dataclass

from qtool.metrics.assessment import BatchFidelity, Interval, OutputFidelity, Scores
from qtool.metrics.goals import GoalResult


@dataclass(frozen=True, kw_only=True)
class OutputError(OutputFidelity):
    """One output's figures. `compared` is false if the reference's output was empty or not finite throughout."""

    cosine: float | None
    max_error: float | None
    compared: bool


@dataclass(frozen=True)
class ChangedAnswer:
    """An answer that changed. `place` counts the answers of a feed and `sample` the data's samples, from 0."""

    output: str
    feed: int
    place: int
    sample: int | None
    reference: str
    model: str
    label: int | None
    file: str | None = None


@dataclass(frozen=True)
class Rate:
    """Tokens per second in one phase of a language model: "prompt" or "step"."""

    phase: str
    reference: float
    model: float


@dataclass(frozen=True)
class Accuracy:
    """`Scores` for labels, under the names that the JSON of `inspect` has for them."""

    output: str
    labels: int
    reference: float
    model: float
    drop_interval: Interval = None


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Latency:
    """Both models' times. `speedup_bounds` is the 99.5% confidence interval of the median, if the rounds give one."""

    model_ms: Spread
    reference_ms: Spread
    speedup: Spread
    rounds: int
    threads: int
    cpu: str
    int8_features: tuple[str, ...]
    speedup_bounds: tuple[float, float] | None = None


@dataclass(frozen=True)
class KernelTime:
    """Calls and milliseconds per feed. `computes` is the same for a float kernel and the int8 ones that replace it."""

    kernel: str
    calls: float
    ms: float
    reference_calls: float
    reference_ms: float
    computes: str


@dataclass(frozen=True)
class Distribution:
    """The reference's values of a tensor, in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: tuple[int, ...]
    clipped_percent: float | None


@dataclass(frozen=True)
class LayerError:
    """A tensor that both models compute. `input_sqnr_db` is the worst of the compared tensors just before it."""

    node: str
    op: str
    tensor: str
    sqnr_db: float
    input_sqnr_db: float
    range: tuple[float, float] | None
    histogram: Distribution | None = None


@dataclass(frozen=True)
class Comparison:
    reference: str
    reference_size_bytes: int
    feeds: int
    outputs: tuple[OutputError, ...]
    accuracy: Accuracy | None
    speedup: float
    latency: Latency
    kernel_times: tuple[KernelTime, ...]
    layers: tuple[LayerError, ...]
    worst_layers: tuple[LayerError, ...]
    metric: Scores | None = None
    goals: tuple[GoalResult, ...] = ()
    changes: tuple[ChangedAnswer, ...] = ()
    rates: tuple[Rate, ...] = ()
    batch_dependent: bool = False
    batches: tuple[BatchFidelity, ...] = ()
    advice: tuple[str, ...] = ()  # the flags that settle the guesses which missed goals rest on

    @property
    def read_outputs(self) -> list[OutputError]:
        """Return the outputs that a user reads. Carried state counts only through their effect on these."""
        return [output for output in self.outputs if not output.is_carried] or list(self.outputs)
