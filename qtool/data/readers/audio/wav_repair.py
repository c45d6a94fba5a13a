"""Repairing two kinds of WAV file that recorders write and libsndfile misreads."""

import io
import struct
from typing import BinaryIO

import numpy as np

_HEADER_BYTES = 1 << 16


def repaired_wav(file: BinaryIO) -> io.BytesIO | None:
    """Return a corrected copy of a file whose length was left at 0, or that has 24 bits in each 32, or else None."""
    head = file.read(_HEADER_BYTES)
    starts = _chunk_starts(head)
    if not starts.keys() >= {b"fmt ", b"data"} or starts[b"fmt "] + 16 > len(head):
        return None
    layout, sound = starts[b"fmt "], starts[b"data"]
    _, channels, _, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", head, layout)
    (length,) = struct.unpack_from("<I", head, sound - 4)
    is_24_in_32 = bits == 24 and frame_bytes == 4 * channels
    if length and not is_24_in_32:
        return None
    content = bytearray(head + file.read())
    if not length:
        struct.pack_into("<I", content, sound - 4, length := 0xFFFFFFFF)
    if is_24_in_32:
        levels = np.frombuffer(content, "<i4", min(length, len(content) - sound) // 4, sound)
        if (levels & 0xFF).any():
            if not np.isin(levels >> 24, (0, -1)).all():
                return None  # floats under the wrong name, which libsndfile does tell
            levels <<= 8  # ALSA's S24_LE keeps them in the low three bytes
        struct.pack_into("<H", content, layout + 14, 32)
    return io.BytesIO(content)


def _chunk_starts(head: bytes) -> dict[bytes, int]:
    starts: dict[bytes, int] = {}
    position = 12
    while head[:4] + head[8:12] == b"RIFFWAVE" and b"data" not in starts and position + 8 <= len(head):
        name, size = struct.unpack_from("<4sI", head, position)
        starts[name] = position + 8
        position += 8 + size + size % 2
    return starts
