"""WAV files as data, whole or in windows, for models that take a waveform."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.data.decoding.settings_file import read_settings
from qtool.data.decoding.sound import RATES, Recording, open_recording
from qtool.data.items import Item, Items, Reader, counted, log
from qtool.data.options import DataOptions
from qtool.data.request import CUSTOM_READER, Request
from qtool.data.shapes import show
from qtool.errors import InputError
from qtool.feeds import Feed, InputSpec

RATE_NAME = re.compile(r"sr|fs|(sample|sampling)_?rate", re.IGNORECASE)

_LENGTH_NAME = re.compile(r".*len(gth)?s?", re.IGNORECASE)
_LONG_SECONDS = 60


def read_audio(root: Path, files: Sequence[Path], request: Request) -> Items:
    options = request.options
    spec, axes = _waveform_input(root, request)
    others = [other for other in request.wanted if other is not spec and _companion(other, 1, 1) is not None]
    request.refuse_unfilled([spec.name, *(other.name for other in others)], root, "audio")
    declared = {axis: size for axis, size in zip(axes, spec.shape or (), strict=False) if isinstance(size, int)}
    recordings = [open_recording(path) for path in files]
    rate, normalizes = _rate_and_normalizing(recordings, options)
    window = _window(spec, declared.get("t"), options)
    hop = options.hop or window or 1
    lengths = [recording.length_at(rate) for recording in recordings]
    counts = [1 + math.ceil(max(0, length - window) / hop) if window else 1 for length in lengths]
    offsets = [0, *itertools.accumulate(counts)]
    channels = declared.get("c", 1)
    if not window and max(lengths) > _LONG_SECONDS * rate:
        log.warning(
            "a recording of %d s is one feed, which can take much memory; --window cuts it", max(lengths) / rate
        )

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for number, own in itertools.groupby(positions, lambda position: bisect.bisect(offsets, position) - 1):
            starts = [(position - offsets[number]) * hop for position in own]
            sounds = recordings[number].stretches(starts, window or lengths[number], rate)
            for start, sound in zip(starts, sounds, strict=True):
                arrays: Feed = {spec.name: _arranged(_levels(sound, channels, normalizes, spec), axes)}
                for other in others:
                    arrays[other.name] = np.asarray(_companion(other, len(sound), rate))
                yield Item(f"{files[number]}, at {start / rate:.2f} s" if window else str(files[number]), arrays)

    steps = [f"{rate} Hz", "mono" if channels == 1 else "stereo"]
    steps.append(f"windows of {window} every {hop} samples" if window else "each file whole")
    steps.append("zero mean and unit variance" if normalizes else "in -1..1" if spec.dtype.kind == "f" else "16-bit")
    return Items(
        offsets[-1],
        read,
        f"{counted(len(files), 'recording')}: {', '.join(steps)}",
        are_samples="n" in axes,
        unbatched=frozenset(other.name for other in others if RATE_NAME.fullmatch(other.name)),
        padding={other.name: 0 for other in (spec, *others)},
        streams=counts,
        sizes=() if "n" in axes else [1] * offsets[-1],
        sample_files=[path for path, count in zip(files, counts, strict=True) for _ in range(count)],
    )


def _waveform_input(root: Path, request: Request) -> tuple[InputSpec, str]:
    """The input, and its axes as letters: n for the batch, c for channels, t for time."""
    for spec in request.wanted:
        shape = (None, None) if spec.shape is None else spec.shape
        if (spec.dtype.kind != "f" and spec.dtype != np.int16) or RATE_NAME.fullmatch(spec.name):
            continue
        if len(shape) in (1, 2):
            return spec, "nt"[-len(shape) :]
        if len(shape) == 3 and shape[2] in (1, 2):
            return spec, "ntc"
        if len(shape) == 3 and (shape[1] in (1, 2) or "chan" in str(shape[1])):
            return spec, "nct"
    inputs = ", ".join(f"'{spec.name}' {show(spec.shape)}" for spec in request.wanted)
    fact = f"holds waveforms, and the model takes {inputs}"
    raise InputError(root, fact, f"for features such as a spectrogram, {CUSTOM_READER}")


def _companion(spec: InputSpec, length: int, rate: int) -> np.ndarray | None:
    """The value of an input that follows from the waveform."""
    if RATE_NAME.fullmatch(spec.name):
        return np.full([1] * len(spec.shape or ()), rate)
    if _LENGTH_NAME.fullmatch(spec.name):
        return np.full([1] * len(spec.shape or ()), length)
    return np.ones((1, length), np.int8) if spec.name == "attention_mask" else None


def _rate_and_normalizing(recordings: Sequence[Recording], options: DataOptions) -> tuple[int, bool]:
    rate, normalizes = options.sample_rate, False
    if options.preprocessor:
        path, config = read_settings(options.preprocessor, "preprocessor_config.json")
        if not isinstance(config.get("sampling_rate"), int) or config["sampling_rate"] < 1:
            raise InputError(path, "gives no sampling_rate", "give an audio model's file, or use --sample-rate")
        rate, normalizes = rate or config["sampling_rate"], bool(config.get("do_normalize"))
    if rate and rate not in RATES:
        subject = "--sample-rate" if options.sample_rate else options.preprocessor
        raise InputError(subject, f"{rate} Hz is not a rate for sound", "give it in Hz, such as 16000")
    if not rate and (
        odd := next((recording for recording in recordings if recording.rate != recordings[0].rate), None)
    ):
        fact = f"is at {odd.rate} Hz, and {recordings[0].path.name} at {recordings[0].rate} Hz"
        raise InputError(odd.path, fact, "pass the model's rate as --sample-rate")
    return rate or recordings[0].rate, normalizes


def _window(spec: InputSpec, fixed: int | None, options: DataOptions) -> int | None:
    if fixed and options.window not in (None, fixed):
        raise InputError("--window", f"the input '{spec.name}' takes exactly {fixed} samples", "drop the flag")
    window = fixed or options.window
    if not window and (options.state or options.hop):
        fact = f"needs windows, and the input '{spec.name}' {show(spec.shape)} gives no length"
        raise InputError("--state" if options.state else "--hop", fact, "pass --window, such as --window 512")
    return window


def _levels(sound: np.ndarray, channels: int, normalizes: bool, spec: InputSpec) -> np.ndarray:
    with np.errstate(all="ignore"):
        if sound.shape[1] != channels:
            sound = sound.mean(axis=1, keepdims=True).repeat(channels, axis=1)
        if spec.dtype.kind != "f":
            return np.clip(np.rint(sound * 32768), -32768, 32767)
        return (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7) if normalizes else sound


def _arranged(sound: np.ndarray, axes: str) -> np.ndarray:
    return {"t": sound[:, 0], "nt": sound.T[:1], "nct": sound.T[np.newaxis], "ntc": sound[np.newaxis]}[axes]


AUDIO = Reader("audio", read_audio, (".wav", ".wave"), ("preprocessor", "sample_rate", "window", "hop"))
