"""Sound files, read a block at a time and at any sample rate."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.readers.audio.wav_repair import is_placeholder, repaired_wav, rf64_lengths
from qtool.data.shapes import check_size
from qtool.errors import InputError
from qtool.files import opened

RATES = range(100, 1_000_001)

_BLOCK_FRAMES = 1 << 16
_MOST_FRAMES_IN_A_BYTE = 10_000  # above what any format makes of silence
_REPLACE = "remove or replace it"


@dataclass(frozen=True)
class Recording:
    path: Path
    channels: int
    rate: int
    frames: int

    def length_at(self, rate: int) -> int:
        return max(1, int(self.frames * rate / self.rate + 0.5))

    def windows(self, starts: Sequence[int], length: int, rate: int) -> Iterator[np.ndarray]:
        """Yield up to `length` frames from each of the ascending starts, at `rate`, as [frames, channels]."""
        check_size((length, self.channels), 4, self.path)
        blocks = self._blocks(rate)
        held: list[np.ndarray] = []
        end = 0
        for start in starts:
            while end < start + length and (block := next(blocks, None)) is not None:
                end += len(block)
                held = [*held, block] if end > start else []
            if end > start:
                held = [(np.concatenate(held) if len(held) > 1 else held[0])[start - end :]]
                yield held[0][:length]
            else:  # the length of a compressed file can be an estimate
                yield np.zeros((1, self.channels), np.float32)

    def _blocks(self, rate: int) -> Iterator[np.ndarray]:
        """Yield the whole file in blocks. It never seeks, which is not exact in compressed formats."""
        import soxr

        resampler = soxr.ResampleStream(self.rate, rate, self.channels) if rate != self.rate else None
        with _sound_file(self.path) as file:
            is_last = False
            while not is_last:
                block = file.read(_BLOCK_FRAMES, "float32", always_2d=True)
                is_last = len(block) < _BLOCK_FRAMES
                yield resampler.resample_chunk(block, last=is_last) if resampler else block


def open_recording(path: Path) -> Recording:
    with _sound_file(path) as file, opened(path) as stored:
        sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
        declared, held = rf64_lengths(stored) or (map(int, sizes.groups()) if sizes else (0, 0))
        if held < declared and not is_placeholder(declared):
            raise InputError(path, f"is cut short: it has {held:,} of {declared:,} bytes", "copy it again")
        if file.samplerate not in RATES:
            raise InputError(path, f"is a broken sound file, at {file.samplerate} Hz", _REPLACE)
        if not file.frames:
            raise InputError(path, "holds no sound", _REPLACE)
        if file.frames > _MOST_FRAMES_IN_A_BYTE * path.stat().st_size:
            raise InputError(path, "is cut short, or does not give its length", "copy it again, or convert it to WAV")
        return Recording(path, file.channels, file.samplerate, file.frames)


@contextmanager
def _sound_file(path: Path) -> Iterator[Any]:
    import soundfile

    class Sequential(soundfile.SoundFile):
        def seekable(self) -> bool:
            return False  # or soundfile seeks after each block, which upsets the MP3 decoder

    with opened(path) as stored:
        try:
            with Sequential(repaired_wav(stored) or (path if os.name == "nt" else os.fsencode(path))) as file:
                yield file
        except soundfile.LibsndfileError as error:
            fact = f"is broken, or in an encoding that qtool does not read ({error.error_string.rstrip('.')})"
            raise InputError(path, fact, "convert it to 16-bit PCM WAV") from error
