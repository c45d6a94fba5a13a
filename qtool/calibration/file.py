"""The calibration file: a zip of one JSON manifest and raw little-endian arrays. docs/formats.md describes it."""

from __future__ import annotations

import functools
import json
import math
import zipfile
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from qtool.calibration.labels import Provenance
from qtool.calibration.statistics import Calibration, ChannelStatistics, TensorStatistics
from qtool.data.workloads import workload_of
from qtool.errors import InputError
from qtool.feeds import Feed
from qtool.files import atomic_write, read_head, refusing
from qtool.limits import MAX_CALIBRATION_BYTES
from qtool.numerics.histogram import Histogram
from qtool.version import __version__

FORMAT_VERSION = 1
_MANIFEST, _ARRAYS = "qtool-calibration.json", "arrays.bin"
_CALIBRATE_AGAIN = "run `qtool calibrate` again"
_GIVE_CALIBRATION = "give a file that `qtool calibrate` wrote"

Count = Annotated[int, Meta(ge=0)]
Float32 = Annotated[float, Meta(gt=-3.5e38, lt=3.5e38)]


class _ArrayEntry(Struct, kw_only=True, omit_defaults=True):
    """What stands for any array in the manifest: text, given in full, or numbers at a byte offset into the arrays."""

    strings: list[str] | None = None
    dtype: Annotated[str, Meta(pattern=r"\A[<|][fiubU][0-9]+\Z")] | None = None
    shape: tuple[Count, ...]
    offset: Count | None = None


class _Tensor(Struct):
    count: Count
    extremes: tuple[Float32, Float32] | None
    non_finite: bool
    bins: np.ndarray
    counts: np.ndarray
    channels: dict[int, ChannelStatistics]  # the names of its fields are part of the format

    @classmethod
    def of(cls, tensor: TensorStatistics) -> _Tensor:
        extremes = (tensor.least, tensor.greatest) if tensor.least <= tensor.greatest else None
        histogram = tensor.histogram
        return cls(tensor.count, extremes, tensor.non_finite, histogram.bins, histogram.counts, tensor.channels)

    def checked(self) -> TensorStatistics:
        bins, counts = self.bins, self.counts
        least, greatest = self.extremes or (math.inf, -math.inf)
        if self.extremes and least > greatest:
            raise ValueError("a range is malformed")
        if (bins.dtype, counts.dtype) != (np.uint16, np.int64) or bins.shape != (counts.size,) or (counts <= 0).any():
            raise ValueError("a histogram is malformed")
        if bool(self.count) != bool(bins.size) or (np.diff(bins.astype(int)) <= 0).any():
            raise ValueError("a histogram is malformed")
        for part in self.channels.values():
            low, high, runner_up, _, squares = arrays = part.low, part.high, part.runner_up, part.total, part.squares
            if part.count < 1 or any(array.shape != (low.size,) or array.dtype.kind != "f" for array in arrays):
                raise ValueError("a tensor's channels are malformed")
            sound = np.isfinite([low, high, runner_up]).all() and (low <= high).all() and (squares >= 0).all()
            if not (sound or self.non_finite):
                raise ValueError("a tensor's channels are malformed")
        histogram = Histogram(bins, counts.ravel())
        return TensorStatistics(self.count, least, greatest, self.non_finite, histogram, self.channels)


class _Header(Struct):
    """What every format has, so that a newer file is told from a damaged one."""

    format: int
    qtool: str


class _Manifest(_Header):
    """Fields are written in this order. A new one needs a default."""

    model: str
    fingerprint: str
    feeds: Annotated[int, Meta(ge=1)]
    state: dict[str, str]
    skipped_rewrites: tuple[str, ...]
    tensors: dict[str, _Tensor]
    held_out: tuple[Feed, ...]
    samples: Annotated[tuple[Feed, ...], Meta(min_length=1)]
    provenance: Provenance = msgspec.field(default_factory=Provenance)


def is_calibration(path: Path) -> bool:
    """Return whether the file starts as a calibration file does; the rest of it may still be damaged."""
    try:
        return _starts_as_calibration(path)
    except InputError:
        return False


def _starts_as_calibration(path: Path) -> bool:
    head = read_head(path, 128, _GIVE_CALIBRATION)
    return head.startswith(b"PK") and _MANIFEST.encode() in head


def write_calibration(calibration: Calibration, path: Path) -> None:
    manifest = _Manifest(
        format=FORMAT_VERSION,
        qtool=__version__,
        model=calibration.model_name,
        fingerprint=calibration.fingerprint,
        feeds=calibration.feed_count,
        state=dict(calibration.workload.state) if calibration.workload.ordered else {},
        provenance=calibration.provenance,
        skipped_rewrites=calibration.skipped_rewrites,
        tensors={name: _Tensor.of(statistics) for name, statistics in calibration.tensors.items()},
        held_out=calibration.held_out,
        samples=calibration.samples,
    )
    blob = bytearray()
    # Through `json`, both ways: unlike msgspec's own coder, it takes a file name that is not valid UTF-8.
    text = json.dumps(msgspec.to_builtins(manifest, enc_hook=functools.partial(_put_array, blob)))
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in ((_MANIFEST, text.encode()), (_ARRAYS, blob)):
            # A ZipInfo of our own has a fixed date, so equal calibrations are equal files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def read_calibration(path: Path) -> Calibration:
    if not _starts_as_calibration(path):
        raise InputError(path, "is not a calibration file", _GIVE_CALIBRATION)
    with refusing(path, "is damaged", _CALIBRATE_AGAIN), zipfile.ZipFile(path) as archive:
        document = json.loads(_unpack(archive, _MANIFEST, MAX_CALIBRATION_BYTES // 16, path))
        if (header := msgspec.convert(document, _Header)).format > FORMAT_VERSION:
            fact = f"was written by qtool {header.qtool} in format {header.format}, which is newer"
            raise InputError(path, fact, "upgrade qtool, or calibrate again with this version")
        blob = _unpack(archive, _ARRAYS, MAX_CALIBRATION_BYTES, path)
        manifest = msgspec.convert(document, _Manifest, str_keys=True, dec_hook=functools.partial(_get_array, blob))
        return Calibration(
            manifest.model,
            manifest.fingerprint,
            manifest.feeds,
            {name: tensor.checked() for name, tensor in manifest.tensors.items()},
            manifest.held_out,
            manifest.samples,
            workload_of(manifest.state),
            manifest.skipped_rewrites,
            manifest.provenance,
        )


def _unpack(archive: zipfile.ZipFile, name: str, limit: int, path: Path) -> bytes:
    size = archive.getinfo(name).file_size
    if size > limit:
        raise InputError(path, f"'{name}' in it unpacks to more than the limit of {limit >> 20} MB", _CALIBRATE_AGAIN)
    with archive.open(name) as member:
        return member.read(size + 1)


def _put_array(blob: bytearray, array: np.ndarray) -> _ArrayEntry:
    if array.dtype == object:
        return _ArrayEntry(strings=[str(item) for item in array.ravel()], shape=array.shape)
    dtype, offset = array.dtype.newbyteorder("<"), len(blob)
    blob.extend(array.astype(dtype).tobytes())
    return _ArrayEntry(dtype=dtype.str, shape=array.shape, offset=offset)


def _get_array(blob: bytes, _: type, stored: Any) -> np.ndarray:
    entry = msgspec.convert(stored, _ArrayEntry)
    if entry.strings is not None:
        return np.array(entry.strings, object).reshape(entry.shape)
    if entry.dtype is None or entry.offset is None:
        raise ValueError("an array has no type or no place")
    return np.frombuffer(blob, entry.dtype, math.prod(entry.shape), entry.offset).reshape(entry.shape).copy()
