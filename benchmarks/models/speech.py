"""A model that takes audio."""

import itertools
import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.case import Feed, Workload
from benchmarks.models.obtain import unpack

FRAME, CONTEXT = 512, 64
FRAMES_PER_FEED, FEED_STEP = 128, 16
CALIBRATION_FRAMES, ALL_FRAMES = 900, 1870
# One recording has one loudness, and real microphones do not.
GAINS = (1.0, 0.5, 0.25)


def silero(data: Path, model: Path) -> Workload:
    with wave.open(str(data / "speech" / "talk.wav")) as recording:
        pcm = np.frombuffer(recording.readframes(recording.getnframes()), "<i2")
    positions = FRAME * np.arange(ALL_FRAMES)[:, np.newaxis] + np.arange(CONTEXT + FRAME)
    frames = (pcm[positions] / 2**15).astype(np.float32)
    unpack("silero-vad==6.3", "silero_vad/data/silero_vad_16k_sequence.onnx", model)
    return Workload("threshold", _feeds(frames[:CALIBRATION_FRAMES]), _feeds(frames[CALIBRATION_FRAMES:]))


def _feeds(frames: np.ndarray) -> Iterator[Feed]:
    at_rest = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
    for start, gain in zip(range(0, len(frames) - FRAMES_PER_FEED, FEED_STEP), itertools.cycle(GAINS)):
        yield {"input": gain * frames[start : start + FRAMES_PER_FEED], **at_rest}
