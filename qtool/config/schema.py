"""A config as plain data. A field's annotation says what a file may put there, so a new key is one new field."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from qtool.config.validation import between, one_of
from qtool.decisions import Codes
from qtool.numerics.ranges import CodeType
from qtool.ops.layers import LAYER_KINDS

FORMAT_VERSION = 1

OBSERVE, PROPAGATE, SHARE, FILL, NO_OBSERVER, FLOAT = PATHS = (
    "observe", "propagate", "share", "fill", "no-observer", "float",
)  # fmt: skip
LSTM_FAMILY, WRAPPER_FAMILY = FAMILIES = ("LSTM", "FloatFunctional")
METHODS = ("mse", "cautious", "minmax", "percentile", "entropy")
AUTO = "auto"
EFFORTS = ("quick", "normal", "thorough")
LINES, WORDS = COMPARED_UNITS = ("lines", "words")

Auto = Annotated[str, one_of(AUTO)]
Decibels = Annotated[float, between(-1000, 1000)]
Percent = Annotated[float, between(0, 100)]
Amount = Annotated[float, between(0, 1e30)]
Positions = tuple[Annotated[int, Meta(ge=0, description="an input's position, from 0")], ...]
Table = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    """A row of the rule table."""

    path: Annotated[str, one_of(*PATHS)] = FLOAT
    inputs: Positions | Annotated[str, one_of("all")] = (0,)
    weights: Positions = ()
    layout: Annotated[str, one_of(*LAYER_KINDS)] = ""
    kernels: tuple[str, ...] = ()
    float_output: bool = False
    with_scalar: Annotated[str, one_of(SHARE, PROPAGATE)] = PROPAGATE
    joins: bool = False
    clamps: bool = False
    discards: Annotated[str, one_of("low", "high")] = ""
    direct: bool | Table = False
    unless: tuple[Table, ...] = ()
    max_narrowing: Annotated[float, between(0, 1e9)] = 0


@dataclass(frozen=True)
class Choice:
    """The settings for one node, where its rule leaves room. A field that is None is inherited: see `over`."""

    path: Annotated[str, one_of(*PATHS)] | None = None
    reason: str | None = None
    method: Annotated[str, one_of(*METHODS, AUTO)] | None = None
    percentile: Annotated[float, between(50, 100)] | None = None
    ranges: Annotated[str, one_of("static", "dynamic", AUTO)] | None = None
    per_row: bool | Auto | None = None
    smoothing: Annotated[float, between(0, 1)] | Auto | None = None
    rotation: bool | Auto | None = None
    equalize: bool | Auto | None = None
    rounding: Annotated[str, one_of("nearest", "compensated", AUTO)] | None = None
    store: bool | Auto | None = None
    attention: bool | Auto | None = None
    format: str | None = None
    # For reports: the share of the noise that the node made before it got more bits, and what that move cost.
    noise_percent: float | None = None
    cost_percent: float | None = None

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, other: Choice) -> Choice:
        # The search does this for each node of each trial, and a frozen class's constructor is slow.
        merged = object.__new__(Choice)
        vars(merged).update(vars(other) | self.stated())
        return merged


@dataclass(frozen=True)
class Choices:
    """A choice for all nodes, and the exceptions for some. `nodes` must not change, as lookups are cached."""

    common: Choice
    nodes: Mapping[str, Choice] = field(default_factory=dict)
    _merged: dict[str, Choice] = field(default_factory=dict, init=False, repr=False, compare=False)

    def of(self, node: str) -> Choice:
        if node not in self.nodes:
            return self.common
        if node not in self._merged:
            self._merged[node] = self.nodes[node].over(self.common)
        return self._merged[node]

    def with_common(self, choice: Choice) -> Choices:
        return Choices(choice.over(self.common), self.nodes)

    def with_nodes(self, changes: Mapping[str, Choice]) -> Choices:
        changed = {name: new.over(self.nodes[name]) if name in self.nodes else new for name, new in changes.items()}
        result = Choices(self.common, {**self.nodes, **changed})
        result._merged.update(self._merged)
        for name in changed:
            result._merged.pop(name, None)
        return result


@dataclass(frozen=True)
class Override:
    """A choice for the nodes that match every pattern given. `origin` says where the user wrote it."""

    patterns: Mapping[str, str]
    choice: Choice
    origin: str


class Profile(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a runtime takes, where it differs from onnxruntime on x86. A target and a config can each have one."""

    float_operators: tuple[str, ...] = ()  # those that it cannot run in 8 bits
    skip_formats: tuple[str, ...] = ()
    skip_rewrites: tuple[str, ...] = ()
    plain_weights: tuple[str, ...] = ()  # operators that are quick only if their weights are plain float constants
    missing_operators: tuple[str, ...] = ()  # globs of those that it does not have; "!" before one excepts it
    stated_attributes: dict[str, dict[str, int | float | str]] = {}  # by operator, the defaults that it does not know
    standard_rewrites_only: bool = False  # also skip each rewrite that writes an operator of onnxruntime's own
    untransposed_weights: bool = False  # an int8 product with `transB` would transpose its weights on every call
    pairs_within_taps: bool = False  # a convolution's kernel never pairs the weights of two positions of its window
    float_at_one_position: bool = False  # converting a map of one position for an int8 convolution is very slow
    signed_activations: bool = False
    full_range_weights: bool = False  # no kernel saturates, so any two weights may both be 127

    @property
    def activation_type(self) -> CodeType:
        return np.int8 if self.signed_activations else np.uint8

    @property
    def codes(self) -> Codes:
        return Codes(self.signed_activations, self.full_range_weights)


def setting(default: Any = None, *, section: str = "", key: str = "") -> Any:
    """Return a field of Config that a file sets, at its top level or in `section`, by the field's name or by `key`."""
    return field(default_factory=lambda: default, metadata={"section": section, "key": key})


@dataclass(frozen=True)
class Config:
    preset: str
    rules: Mapping[str, Rule]
    classes: Mapping[str, str]
    layers: Choice = Choice()
    overrides: tuple[Override, ...] = ()
    profile: Profile = field(default_factory=Profile)
    skip: tuple[str, ...] = setting((), section="prepare")
    skip_padding: bool = setting(False, section="prepare")
    last_logits: bool | None = setting(section="prepare")
    search_speed: bool = setting(False, section="search", key="speed")
    search_fidelity: bool = setting(False, section="search", key="fidelity")
    effort: Annotated[str, one_of(*EFFORTS)] = setting("normal", section="search")
    min_sqnr: Decibels | None = setting()
    min_agreement: Percent | None = setting()
    min_neighbours: Percent | None = setting()
    max_kl: Amount | None = setting()
    max_accuracy_drop: Percent | None = setting()
    max_metric_drop: Amount | None = setting()
    labels: str | None = setting()
    metric: str | None = setting()
    compare: Annotated[str, one_of(*COMPARED_UNITS)] | None = setting()
    tolerance: Amount | None = setting()
    score: str | None = setting()
    output_kinds: Mapping[str, str] = setting({})
    batch_invariant: bool | None = setting()
    default_goals: bool = setting(False)
    kind_goals: Mapping[str, Mapping[str, float]] = setting({}, key="goals")
    target: Annotated[str, Meta(min_length=1, description='"auto", a CPU class or a file')] | None = setting()
    files: tuple[Path, ...] = ()

    @property
    def counts_answers(self) -> bool:
        """Whether a goal is judged by counting answers, which takes many feeds."""
        drops = self.max_accuracy_drop, self.max_metric_drop
        return any(given is not None for given in (self.min_agreement, self.min_neighbours, self.labels, *drops))


def setting_fields() -> dict[str, dict[str, str]]:
    """Return the field names of Config's settings, by section and key. The top level is the first section, ""."""
    sections: dict[str, dict[str, str]] = {"": {}}
    for entry in dataclasses.fields(Config):
        if entry.metadata:
            sections.setdefault(entry.metadata["section"], {})[entry.metadata["key"] or entry.name] = entry.name
    return sections
