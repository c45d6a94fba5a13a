"""Repairing the kinds of WAV file that recorders write and libsndfile misreads."""

import io
import re
import struct
from typing import BinaryIO

import numpy as np

_HEADER_BYTES = 1 << 16
_NEAR_LIMIT = 1 << 20
_IN_DS64 = 0xFFFFFFFF  # an RF64 file gives its length in that chunk


def is_placeholder(length: int) -> bool:
    """Return whether a header's length stands for "unknown".

    A program that writes to a pipe cannot go back to fill it in. It leaves 0, or the most that 31 or 32 bits hold,
    less some room for the header and perhaps rounded to whole frames.
    """
    return not length or any(abs(length - limit) <= _NEAR_LIMIT for limit in (1 << 31, 1 << 32))


def rf64_lengths(file: BinaryIO) -> tuple[int, int] | None:
    """Return the bytes of sound that an RF64 file declares, and those that it holds. libsndfile does not tell."""
    starts = _chunk_starts(head := file.read(_HEADER_BYTES))
    if not starts.keys() >= {b"ds64", b"data"}:
        return None
    return _length(head, starts), file.seek(0, io.SEEK_END) - starts[b"data"]


def repaired_wav(file: BinaryIO) -> io.BytesIO | None:
    """Return a corrected copy of a file that needs one, or else None.

    It does if its length was left at 0, if tags follow sound of unknown length, or if it has 24 bits in each 32.
    """
    head = file.read(_HEADER_BYTES)
    starts = _chunk_starts(head)
    if not starts.keys() >= {b"fmt ", b"data"} or starts[b"fmt "] + 16 > len(head):
        return None
    layout, sound = starts[b"fmt "], starts[b"data"]
    _, channels, _, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", head, layout)
    length, held = _length(head, starts), file.seek(0, io.SEEK_END) - sound
    trailer = 0
    if is_placeholder(length):
        file.seek(max(sound, sound + held - _HEADER_BYTES))
        trailer = _trailer_bytes(file.read())
    is_24_in_32 = bits == 24 and frame_bytes == 4 * channels
    if length and not trailer and not is_24_in_32:
        return None
    file.seek(0)
    content = bytearray(file.read(sound + held - trailer))
    if trailer or not length:
        length = held - trailer
        struct.pack_into("<I", content, sound - 4, min(length, _IN_DS64))
        if b"ds64" in starts:
            struct.pack_into("<QQ", content, starts[b"ds64"], len(content) - 8, length)
    if is_24_in_32:
        levels = np.frombuffer(content, "<i4", min(length, len(content) - sound) // 4, sound)
        if (levels & 0xFF).any():
            if not np.isin(levels >> 24, (0, -1)).all():
                return None  # floats under the wrong name, which libsndfile does tell
            levels <<= 8  # ALSA's S24_LE keeps them in the low three bytes
        struct.pack_into("<H", content, layout + 14, 32)
    return io.BytesIO(content)


def _length(head: bytes, starts: dict[bytes, int]) -> int:
    length = int.from_bytes(head[starts[b"data"] - 4 :][:4], "little")
    if length == _IN_DS64 and b"ds64" in starts:
        return int.from_bytes(head[starts[b"ds64"] + 8 :][:8], "little")
    return length


def _trailer_bytes(tail: bytes) -> int:
    """Return the size of the tags and the second header that GStreamer puts after the sound. They would be a click."""
    found = re.search(rb"LIST..\0\0(INFO|adtl)|RIFF....WAVEfmt ", tail, re.DOTALL)
    return len(tail) - found.start() if found else 0


def _chunk_starts(head: bytes) -> dict[bytes, int]:
    starts: dict[bytes, int] = {}
    position, is_wav = 12, head[:4] in (b"RIFF", b"RF64") and head[8:12] == b"WAVE"
    while is_wav and b"data" not in starts and position + 8 <= len(head):
        name, size = struct.unpack_from("<4sI", head, position)
        if name != b"ds64" or size >= 16:
            starts[name] = position + 8
        position += 8 + size + size % 2
    return starts
