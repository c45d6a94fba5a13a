"""The calibration file: a zip of one JSON manifest and raw little-endian arrays. docs/formats.md describes it."""

from __future__ import annotations

import json
import math
import zipfile
from pathlib import Path

import msgspec
import numpy as np

from qtool.calibration.manifest import ArrayEntry, Manifest, ManifestHeader, StoredChannels, StoredTensor
from qtool.calibration.statistics import Calibration, ChannelStatistics, TensorStatistics
from qtool.data.workloads import workload_of
from qtool.errors import InputError
from qtool.feeds import Feed
from qtool.files import atomic_write, read_head
from qtool.limits import MAX_CALIBRATION_BYTES
from qtool.numerics.histogram import Histogram
from qtool.version import __version__

FORMAT_VERSION = 1
_MANIFEST, _ARRAYS = "qtool-calibration.json", "arrays.bin"
_CHANNEL_FIELDS = ("low", "high", "runner_up", "total", "squares")
_CALIBRATE_AGAIN = "run `qtool calibrate` again"
_GIVE_CALIBRATION = "give a file that `qtool calibrate` wrote"


def is_calibration(path: Path) -> bool:
    """Whether the file starts as a calibration file does; the rest of it may still be damaged."""
    try:
        head = read_head(path, 128, _GIVE_CALIBRATION)
    except InputError:
        return False
    return head.startswith(b"PK") and _MANIFEST.encode() in head


def write_calibration(calibration: Calibration, path: Path) -> None:
    blob = bytearray()

    def put(array: np.ndarray) -> ArrayEntry:
        if array.dtype == object:
            return ArrayEntry(strings=[str(item) for item in array.ravel()], shape=array.shape)
        dtype, offset = array.dtype.newbyteorder("<"), len(blob)
        blob.extend(array.astype(dtype).tobytes())
        return ArrayEntry(dtype=dtype.str, shape=array.shape, offset=offset)

    def tensor(statistics: TensorStatistics) -> StoredTensor:
        return StoredTensor(
            count=statistics.count,
            extremes=(statistics.least, statistics.greatest) if statistics.least <= statistics.greatest else None,
            non_finite=statistics.non_finite,
            bins=put(statistics.histogram.bins),
            counts=put(statistics.histogram.counts),
            channels={
                axis: StoredChannels(channels.count, *(put(getattr(channels, name)) for name in _CHANNEL_FIELDS))
                for axis, channels in statistics.channels.items()
            },
        )

    manifest = Manifest(
        format=FORMAT_VERSION,
        qtool=__version__,
        model=calibration.model_name,
        fingerprint=calibration.fingerprint,
        feeds=calibration.feed_count,
        state=dict(calibration.workload.state) if calibration.workload.ordered else {},
        provenance=calibration.provenance,
        skipped_rewrites=calibration.skipped_rewrites,
        tensors={name: tensor(statistics) for name, statistics in calibration.tensors.items()},
        held_out=[{name: put(array) for name, array in feed.items()} for feed in calibration.held_out],
        samples=[{name: put(array) for name, array in feed.items()} for feed in calibration.samples],
    )
    # Through `json`, both ways: unlike msgspec's own coder, it takes a file name that is not valid UTF-8.
    text = json.dumps(msgspec.to_builtins(manifest))
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in ((_MANIFEST, text.encode()), (_ARRAYS, blob)):
            # A ZipInfo of our own has a fixed date, so equal calibrations are equal files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def read_calibration(path: Path) -> Calibration:
    read_head(path, 128, _GIVE_CALIBRATION)
    if not is_calibration(path):
        raise InputError(path, "is not a calibration file", _GIVE_CALIBRATION)
    try:
        with zipfile.ZipFile(path) as archive:
            document = json.loads(_unpack(archive, _MANIFEST, MAX_CALIBRATION_BYTES // 16, path))
            if (header := msgspec.convert(document, ManifestHeader)).format > FORMAT_VERSION:
                fact = f"was written by qtool {header.qtool} in format {header.format}, which is newer"
                raise InputError(path, fact, "upgrade qtool, or calibrate again with this version")
            manifest = msgspec.convert(document, Manifest, str_keys=True)
            return _Reader(_unpack(archive, _ARRAYS, MAX_CALIBRATION_BYTES, path)).calibration(manifest)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, json, msgspec and numpy each have their own
        raise InputError(path, f"is damaged ({str(error)[:100]})", _CALIBRATE_AGAIN) from error


def _unpack(archive: zipfile.ZipFile, name: str, limit: int, path: Path) -> bytes:
    size = archive.getinfo(name).file_size
    if size > limit:
        raise InputError(path, f"'{name}' in it unpacks to more than the limit of {limit >> 20} MB", _CALIBRATE_AGAIN)
    with archive.open(name) as member:
        return member.read(size + 1)


class _Reader:
    def __init__(self, blob: bytes) -> None:
        self._blob = blob

    def calibration(self, manifest: Manifest) -> Calibration:
        return Calibration(
            manifest.model,
            manifest.fingerprint,
            manifest.feeds,
            {name: self._tensor(entry) for name, entry in manifest.tensors.items()},
            tuple(map(self._feed, manifest.held_out)),
            tuple(map(self._feed, manifest.samples)),
            workload_of(manifest.state),
            manifest.skipped_rewrites,
            manifest.provenance,
        )

    def _feed(self, entry: dict[str, ArrayEntry]) -> Feed:
        return {name: self._array(array) for name, array in entry.items()}

    def _array(self, entry: ArrayEntry) -> np.ndarray:
        if entry.strings is not None:
            return np.array(entry.strings, object).reshape(entry.shape)
        if entry.dtype is None or entry.offset is None:
            raise ValueError("an array has no type or no place")
        return np.frombuffer(self._blob, entry.dtype, math.prod(entry.shape), entry.offset).reshape(entry.shape).copy()

    def _tensor(self, entry: StoredTensor) -> TensorStatistics:
        statistics = TensorStatistics(entry.count, non_finite=entry.non_finite, histogram=self._histogram(entry))
        if entry.extremes is not None:
            statistics.least, statistics.greatest = entry.extremes
            if statistics.least > statistics.greatest:
                raise ValueError("a range is malformed")
        statistics.channels = {axis: self._channels(part, entry.non_finite) for axis, part in entry.channels.items()}
        return statistics

    def _histogram(self, entry: StoredTensor) -> Histogram:
        bins, counts = self._array(entry.bins), self._array(entry.counts)
        if (bins.dtype, counts.dtype) != (np.uint16, np.int64) or bins.shape != (counts.size,) or (counts <= 0).any():
            raise ValueError("a histogram is malformed")
        if bool(entry.count) != bool(bins.size) or (np.diff(bins.astype(int)) <= 0).any():
            raise ValueError("a histogram is malformed")
        return Histogram(bins, counts.ravel())

    def _channels(self, entry: StoredChannels, non_finite: bool) -> ChannelStatistics:
        low, high, runner_up, total, squares = arrays = [self._array(getattr(entry, name)) for name in _CHANNEL_FIELDS]
        if any(array.shape != (low.size,) or array.dtype.kind != "f" for array in arrays):
            raise ValueError("a tensor's channels are malformed")
        sound = np.isfinite([low, high, runner_up]).all() and (low <= high).all() and (squares >= 0).all()
        if not (sound or non_finite):
            raise ValueError("a tensor's channels are malformed")
        return ChannelStatistics(low, high, runner_up, total, squares, entry.count)
