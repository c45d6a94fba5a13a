"""WAV files, read a stretch at a time and at any sample rate."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qtool.data.discover import opened
from qtool.data.shapes import check_size
from qtool.errors import InputError

_PCM, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_WIDTHS = {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8), _A_LAW: (1,), _MU_LAW: (1,)}
_UNKNOWN_LENGTHS = (0, 0x7FFFFFFF, 0x7FFFF000, 0xFFFFFFFF)  # as written by programs that record to a pipe
_RATES = range(100, 1_000_001)
_ZERO_CROSSINGS = 16
_CONVERT = "convert it to 16-bit PCM WAV"


@dataclass(frozen=True)
class Wav:
    path: Path
    encoding: int
    channels: int
    rate: int
    width: int  # bytes in one sample of one channel
    offset: int
    frames: int

    def length_at(self, rate: int) -> int:
        return math.ceil(self.frames * rate / self.rate)

    def read(self, file: BinaryIO, start: int, length: int, rate: int) -> np.ndarray:
        """`length` x channels in -1..1, from `start`, both counted at `rate`. Outside the recording is silence."""
        check_size((length, max(1, self.rate // rate), self.channels), 8, self.path)
        if rate == self.rate:
            return self._frames(file, start, length)
        # A windowed sinc, cut off below the lower Nyquist frequency, evaluated at each new sample's time.
        cutoff = 0.95 * min(1, rate / self.rate)
        reach = math.ceil(_ZERO_CROSSINGS / cutoff)
        taps = np.arange(-reach, reach + 1)
        block = max(1, (1 << 19) // (len(taps) * self.channels))
        result = np.zeros((length, self.channels), np.float32)
        for first in range(0, min(length, self.length_at(rate) - start), block):
            whole, rest = np.divmod((start + np.arange(first, min(first + block, length))) * self.rate, rate)
            phases, phase_of = np.unique(rest, return_inverse=True)
            distance = taps - phases[:, np.newaxis] / rate
            kernels = cutoff * np.sinc(cutoff * distance) * np.cos(np.pi / 2 * distance / (reach + 1)) ** 2
            source = self._frames(file, int(whole[0]) - reach, int(whole[-1] - whole[0]) + len(taps))
            nearby = source[(whole - whole[0] + reach)[:, np.newaxis] + taps]
            result[first : first + block] = np.einsum("nt,ntc->nc", kernels[phase_of], nearby)
        return result

    def _frames(self, file: BinaryIO, start: int, length: int) -> np.ndarray:
        frames = np.zeros((length, self.channels), np.float32)
        first, frame_bytes = max(start, 0), self.channels * self.width
        file.seek(self.offset + first * frame_bytes)
        raw = file.read(max(0, min(start + length, self.frames) - first) * frame_bytes)
        with np.errstate(all="ignore"):
            found = self._decode(raw[: len(raw) - len(raw) % frame_bytes]).reshape(-1, self.channels)
            frames[first - start :][: len(found)] = found
        return frames

    def _decode(self, raw: bytes) -> np.ndarray:
        if self.encoding == _FLOAT:
            return np.frombuffer(raw, f"<f{self.width}")
        octets = np.frombuffer(raw, np.uint8)
        if self.encoding in (_A_LAW, _MU_LAW):
            return _expand(octets, self.encoding) / 32768
        if self.width == 1:
            return octets / 128 - 1
        widened = np.zeros((len(octets) // self.width, 4), np.uint8)
        widened[:, 4 - self.width :] = octets.reshape(-1, self.width)
        return widened.view("<i4") / 2**31


def _expand(octets: np.ndarray, encoding: int) -> np.ndarray:
    """Telephone (G.711) codes as 16-bit levels."""
    codes = octets.astype(np.int32) ^ (0x55 if encoding == _A_LAW else 0xFF)
    exponent, mantissa = (codes >> 4) & 7, codes & 15
    if encoding == _MU_LAW:
        return np.where(codes & 128, -1, 1) * ((((mantissa << 3) + 132) << exponent) - 132)
    magnitude = np.where(exponent, ((mantissa << 3) + 132) << exponent, (mantissa << 4) + 8)
    return np.where(codes & 128, 1, -1) * magnitude


def open_wav(path: Path) -> Wav:
    with opened(path) as file:
        head = file.read(12)
        if head[:4] not in (b"RIFF", b"RF64") or head[8:] != b"WAVE":
            raise InputError(path, "is not a WAV file", _CONVERT)
        layout = b""
        while len(chunk := file.read(8)) == 8 and any(chunk):
            name, size = struct.unpack("<4sI", chunk)
            offset = file.tell()
            if name == b"fmt ":
                layout = file.read(min(size, 40))
            elif name == b"data" and len(layout) >= 16:
                left = path.stat().st_size - offset
                if size > left and size not in _UNKNOWN_LENGTHS:
                    raise InputError(path, f"is cut short: it has {left:,} of {size:,} bytes", "copy it again")
                return _described(path, layout, offset, left if size in _UNKNOWN_LENGTHS else size)
            file.seek(offset + size + size % 2)
    raise InputError(path, "is a broken WAV file, with no format or no sound", "remove or replace it")


def _described(path: Path, layout: bytes, offset: int, size: int) -> Wav:
    encoding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", layout)
    if encoding == _EXTENSIBLE:
        encoding = int.from_bytes(layout[24:26], "little")
    width = math.ceil(bits / 8)
    if width not in _WIDTHS.get(encoding, ()):
        raise InputError(path, f"has an encoding that qtool does not read (code {encoding}, {bits} bits)", _CONVERT)
    if not 1 <= channels <= 256 or rate not in _RATES:
        raise InputError(path, f"is a broken WAV file, with {channels} channels at {rate} Hz", "remove or replace it")
    if size < channels * width:
        raise InputError(path, "holds no sound", "remove or replace it")
    return Wav(path, encoding, channels, rate, width, offset, size // (channels * width))
