"""The manifest of a calibration file, as types. Fields are written in this order; a new one needs a default."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct, field

from qtool.calibration.labels import Provenance

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Float32 = Annotated[float, Meta(gt=-3.5e38, lt=3.5e38)]


class ArrayEntry(Struct, kw_only=True, omit_defaults=True):
    """Either text, given in full, or numbers at a byte offset into the file's arrays."""

    strings: list[str] | None = None
    dtype: Annotated[str, Meta(pattern=r"\A[<|][fiubU][0-9]+\Z")] | None = None
    shape: tuple[Count, ...]
    offset: Count | None = None


class StoredChannels(Struct):
    count: Positive
    low: ArrayEntry
    high: ArrayEntry
    runner_up: ArrayEntry
    total: ArrayEntry
    squares: ArrayEntry


class StoredTensor(Struct):
    count: Count
    extremes: tuple[Float32, Float32] | None
    non_finite: bool
    bins: ArrayEntry
    counts: ArrayEntry
    channels: dict[int, StoredChannels]


class ManifestHeader(Struct):
    """What every format has, so that a newer file is told from a damaged one."""

    format: int
    qtool: str


class Manifest(ManifestHeader):
    model: str
    fingerprint: str
    feeds: Positive
    state: dict[str, str]
    skipped_rewrites: tuple[str, ...]
    tensors: dict[str, StoredTensor]
    held_out: list[dict[str, ArrayEntry]]
    samples: Annotated[list[dict[str, ArrayEntry]], Meta(min_length=1)]
    provenance: Provenance = field(default_factory=Provenance)
