"""Sound files as data, whole or in windows, for models that take a waveform or Whisper's log-mel features."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qtool.data.export import find_preprocessor
from qtool.data.items import Item, Items, Reader, log, positions_by_file
from qtool.data.options import DataOptions
from qtool.data.readers.audio.features import Extractor, LogMel, read_extractor
from qtool.data.readers.audio.recordings import RATES, Recording, open_recording
from qtool.data.readers.masks import marks_padding, mask_at_padding, mask_row
from qtool.data.request import CUSTOM_READER, Request
from qtool.data.shapes import check_size, fixed_size, show, show_inputs
from qtool.errors import InputError, counted
from qtool.feeds import Feed, InputSpec

RATE_NAME = re.compile(r"sr|fs|(sample|sampling)_?rate", re.IGNORECASE)

_LENGTH_NAME = re.compile(r".*len(gth)?s?", re.IGNORECASE)
_LONG_SECONDS = 60


@dataclass(frozen=True)
class _SoundInput:
    """The input that takes the sound. `axes` are letters: n for the batch, c channels, m mel bands and t time."""

    spec: InputSpec
    axes: str
    extractor: Extractor
    log_mel: LogMel | None = None

    def fixed(self, axis: str) -> int | None:
        return fixed_size(self.spec, self.axes.index(axis)) if axis in self.axes else None

    @property
    def step(self) -> int:
        """The number of samples in one step along the time axis."""
        return self.log_mel.hop_length if self.log_mel else 1

    def encode(self, sound: np.ndarray, length: int) -> np.ndarray:
        """Return [frames, channels] of sound as the input takes it, padded to `length`.

        The padding comes after the normalization, so that it takes no part in the mean and the variance.
        """
        channels, padding = self.fixed("c") or 1, self.extractor.padding_value
        with np.errstate(all="ignore"):
            if sound.shape[1] != channels:
                sound = sound.mean(axis=1, keepdims=True).repeat(channels, axis=1)
            if self.spec.dtype.kind != "f":
                sound = np.clip(np.rint(sound * 32768), -32768, 32767)
            elif self.extractor.normalizes:
                sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
            sound = np.pad(sound, [(0, length - len(sound)), (0, 0)], constant_values=padding)
            if self.log_mel:
                check_size((length // self.step, self.log_mel.frame_length), 8, self.spec.name)
                return self.log_mel.of(sound[:, 0])[np.newaxis]
        return np.einsum(f"ntc->{self.axes}", sound[np.newaxis])

    def describe(self) -> str:
        if self.log_mel:
            return f"log-mel features in {self.log_mel.bands} bands"
        if self.spec.dtype.kind != "f":
            return "16-bit"
        return "zero mean and unit variance" if self.extractor.normalizes else "in -1..1"


def read_audio(root: Path, files: Sequence[Path], request: Request) -> Items:
    options = request.options
    found = None if options.preprocessor else find_preprocessor(request.models, "audio")
    settings = options.preprocessor or found
    main = _sound_input(root, request, read_extractor(settings) if settings else Extractor())
    others = [spec for spec in request.usable if spec is not main.spec and _side_input(spec, 1, 1, 1) is not None]
    request.refuse_unfilled([spec.name for spec in (main.spec, *others)], root, "audio")
    recordings = [open_recording(path) for path in files]
    rate = _rate(recordings, main, options)
    window = _window(main, options)
    hop = options.hop or window or 1
    lengths = [recording.length_at(rate) for recording in recordings]
    counts = [1 + math.ceil(max(0, length - window) / hop) if window else 1 for length in lengths]
    if not window and (seconds := max(lengths) / rate) > _LONG_SECONDS:
        log.warning("a recording of %d s is one feed, which can take much memory; --window cuts it", seconds)

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for number, indexes in positions_by_file(positions, counts):
            starts = [index * hop for index in indexes]
            sounds = recordings[number].windows(starts, window or lengths[number], rate)
            for start, sound in zip(starts, sounds, strict=True):
                length = window or len(sound)
                arrays: Feed = {main.spec.name: main.encode(sound, length)}
                steps = length // main.step
                content = min(math.ceil(len(sound) / main.step), steps)
                arrays |= {spec.name: np.asarray(_side_input(spec, content, steps, rate)) for spec in others}
                yield Item(f"{files[number]}, at {start / rate:.2f} s" if window else str(files[number]), arrays)

    channels = "stereo" if main.fixed("c") == 2 else "mono"
    cut = f"windows of {window} every {hop} samples" if window else "each file whole"
    return Items(
        sum(counts),
        read,
        f"{counted(len(files), 'recording')}: {rate} Hz, {channels}, {cut}, {main.describe()}",
        are_samples="n" in main.axes,
        unbatched=frozenset(spec.name for spec in others if RATE_NAME.fullmatch(spec.name)),
        padding={main.spec.name: main.extractor.padding_value, **{spec.name: mask_at_padding(spec) for spec in others}},
        streams=counts,
        sample_files=[path for path, count in zip(files, counts, strict=True) for _ in range(count)],
        found=[found] if found else (),
    )


def _sound_input(root: Path, request: Request, extractor: Extractor) -> _SoundInput:
    log_mel = extractor.log_mel
    for spec in request.usable:
        shape = ((None,) * (3 if log_mel else 2)) if spec.shape is None else spec.shape
        is_mask = spec.name == "attention_mask" or marks_padding(spec.name)
        if (spec.dtype.kind != "f" and spec.dtype != np.int16) or RATE_NAME.fullmatch(spec.name) or is_mask:
            continue
        if len(shape) == 3 and log_mel and fixed_size(spec, 1) in (None, log_mel.bands) and shape[2] not in (1, 2):
            return _SoundInput(spec, "nmt", extractor, log_mel)
        if len(shape) in (1, 2):
            return _SoundInput(spec, "nt"[-len(shape) :], extractor)
        if len(shape) == 3 and shape[2] in (1, 2):
            return _SoundInput(spec, "ntc", extractor)
        if len(shape) == 3 and (shape[1] in (1, 2) or "chan" in str(shape[1])):
            return _SoundInput(spec, "nct", extractor)
    held = f"gives {log_mel.bands} mel bands" if log_mel else "holds waveforms"
    remedy = f"for Whisper's features, pass its file as --preprocessor; for another spectrogram, {CUSTOM_READER}"
    raise InputError(root, f"{held}, and the model takes {show_inputs(request.usable)}", remedy)


def _side_input(spec: InputSpec, content: int, length: int, rate: int) -> np.ndarray | None:
    """Return a rate, a length or a mask for sound of `content` steps padded to `length`. None for other inputs."""
    if RATE_NAME.fullmatch(spec.name):
        return np.full([1] * len(spec.shape or ()), rate)
    if _LENGTH_NAME.fullmatch(spec.name):
        return np.full([1] * len(spec.shape or ()), content)
    if spec.name == "attention_mask" or marks_padding(spec.name):
        return mask_row(spec, content, length)[np.newaxis]
    return None


def _rate(recordings: Sequence[Recording], main: _SoundInput, options: DataOptions) -> int:
    first, rate = recordings[0], options.sample_rate or main.extractor.rate
    if rate and rate not in RATES:
        raise InputError("--sample-rate", f"{rate} Hz is not a rate for sound", "give it in Hz, such as 16000")
    if main.log_mel and rate != main.log_mel.rate:
        raise InputError("--sample-rate", f"the log-mel features are made at {main.log_mel.rate} Hz", "drop the flag")
    if not rate and (other := next((recording for recording in recordings if recording.rate != first.rate), None)):
        fact = f"is at {other.rate} Hz, and {first.path.name} at {first.rate} Hz"
        raise InputError(other.path, fact, "pass the model's rate as --sample-rate")
    return rate or first.rate


def _window(main: _SoundInput, options: DataOptions) -> int | None:
    """Return the number of samples in a window, or None to take each file whole."""
    spec, fixed = main.spec, (main.fixed("t") or 0) * main.step
    if fixed and options.window not in (None, fixed):
        raise InputError("--window", f"the input '{spec.name}' takes exactly {fixed} samples", "drop the flag")
    window = fixed or options.window or (main.log_mel.seconds * main.log_mel.rate if main.log_mel else None)
    if not window and (options.state or options.hop):
        fact = f"needs windows, and the input '{spec.name}' {show(spec.shape)} gives no length"
        raise InputError("--state" if options.state else "--hop", fact, "pass --window, such as --window 512")
    return window


AUDIO = Reader(
    "audio",
    read_audio,
    (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif"),
    ("preprocessor", "sample_rate", "window", "hop"),
    signatures=(b"fLaC", b"OggS", b"ID3"),
)
