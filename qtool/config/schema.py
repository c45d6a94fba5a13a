"""A config as plain data. Each field says what a file may put there, so that reading needs no code per key."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

OBSERVE, PROPAGATE, SHARE, FILL, NO_OBSERVER, FLOAT = PATHS = (
    "observe", "propagate", "share", "fill", "no-observer", "float",
)  # fmt: skip
LSTM_FAMILY, WRAPPER_FAMILY = FAMILIES = ("LSTM", "FloatFunctional")
METHODS = ("mse", "cautious", "minmax", "percentile", "entropy")
LAYOUTS = ("conv", "matrix", "recurrent", "transposed-conv", "table")
AUTO = "auto"


@dataclass(frozen=True)
class Kind:
    """The values that a key takes."""

    wording: str
    accepts: Callable[[Any], bool]
    words: tuple[str, ...] = ()

    def __or__(self, other: Kind) -> Kind:
        wording = f"{self.wording} or {other.wording}"
        return Kind(wording, lambda value: self.accepts(value) or other.accepts(value), self.words + other.words)


def one_of(*words: str) -> Kind:
    return Kind(" or ".join(f'"{word}"' for word in words), lambda value: value in words, words)


def between(low: float, high: float) -> Kind:
    return Kind(f"a number from {low:g} to {high:g}", lambda v: type(v) in (int, float) and low <= v <= high)


def list_of(kind: Kind) -> Kind:
    wording = f"a list in which each entry is {kind.wording}"
    return Kind(wording, lambda value: isinstance(value, list) and all(map(kind.accepts, value)), kind.words)


FLAG = Kind("true or false", lambda value: isinstance(value, bool))
TEXT = Kind("a string", lambda value: isinstance(value, str))
TABLE = Kind("a table", lambda value: isinstance(value, dict))
POSITIONS = list_of(Kind("an input's position, from 0", lambda value: type(value) is int and value >= 0))
DECIBELS = between(-1000, 1000)
_AUTO = one_of(AUTO)


def _key(kind: Kind, default: Any = None) -> Any:
    return field(default=default, metadata={"kind": kind})


def kinds_of(schema: type) -> dict[str, Kind]:
    return {entry.name: entry.metadata["kind"] for entry in dataclasses.fields(schema)}


@dataclass(frozen=True)
class Rule:
    """A row of the rule table."""

    path: str = _key(one_of(*PATHS), FLOAT)
    inputs: tuple[int, ...] | str = _key(POSITIONS | one_of("all"), (0,))
    weights: tuple[int, ...] = _key(POSITIONS, ())
    layout: str = _key(one_of(*LAYOUTS), "")
    kernels: tuple[str, ...] = _key(list_of(TEXT), ())
    float_output: bool = _key(FLAG, False)
    with_scalar: str = _key(one_of(SHARE, PROPAGATE), PROPAGATE)
    joins: bool = _key(FLAG, False)
    clamps: bool = _key(FLAG, False)
    discards: str = _key(one_of("low", "high"), "")
    direct: bool | Mapping[str, Any] = _key(FLAG | TABLE, False)
    unless: tuple[Mapping[str, Any], ...] = _key(list_of(TABLE), ())
    max_narrowing: float = _key(between(0, 1e9), 0)


@dataclass(frozen=True)
class Choice:
    """How to treat a node, where its row leaves room. None leaves a matter to whatever this choice is laid over."""

    path: str | None = _key(one_of(*PATHS))
    reason: str | None = _key(TEXT)
    method: str | None = _key(one_of(*METHODS) | _AUTO)
    percentile: float | None = _key(between(50, 100))
    ranges: str | None = _key(one_of("static", "dynamic") | _AUTO)
    per_row: bool | str | None = _key(FLAG | _AUTO)
    smoothing: float | str | None = _key(between(0, 1) | _AUTO)
    equalize: bool | str | None = _key(FLAG | _AUTO)
    rounding: str | None = _key(one_of("nearest", "compensated") | _AUTO)
    store: bool | str | None = _key(FLAG | _AUTO)

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, other: Choice) -> Choice:
        return Choice(**(other.stated() | self.stated()))


@dataclass(frozen=True)
class Choices:
    """A choice for all nodes, and what differs from it for some."""

    common: Choice
    nodes: Mapping[str, Choice] = field(default_factory=dict)

    def of(self, node: str) -> Choice:
        return self.nodes[node].over(self.common) if node in self.nodes else self.common

    def with_common(self, choice: Choice) -> Choices:
        return Choices(choice.over(self.common), self.nodes)

    def with_nodes(self, changes: Mapping[str, Choice]) -> Choices:
        changed = {name: choice.over(self.nodes.get(name, Choice())) for name, choice in changes.items()}
        return Choices(self.common, {**self.nodes, **changed})


@dataclass(frozen=True)
class Override:
    """A choice for the nodes that match every pattern given. `origin` says where the user wrote it."""

    patterns: Mapping[str, str]
    choice: Choice
    origin: str


@dataclass(frozen=True)
class Config:
    preset: str
    rules: Mapping[str, Rule]
    classes: Mapping[str, str]
    layers: Choice = Choice()
    overrides: tuple[Override, ...] = ()
    skip: tuple[str, ...] = ()
    search_speed: bool = False
    search_fidelity: bool = False
    min_sqnr: float | None = None
    files: tuple[Path, ...] = ()
