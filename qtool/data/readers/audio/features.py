"""What a speech model's preprocessor_config.json asks for: a rate, normalization, or Whisper's log-mel features."""

import functools
import os
from dataclasses import dataclass

import numpy as np

from qtool.data.export import read_settings
from qtool.data.readers.audio.recordings import RATES
from qtool.errors import InputError

_WHISPER = {"feature_size": 80, "n_fft": 400, "hop_length": 160, "chunk_length": 30}
_LARGEST_SETTING = 8192
_HIGHEST_HERTZ = 8000
_DYNAMIC_RANGE = 8  # decades of power below the loudest bin
# Slaney's mel scale is linear up to 1 kHz, which is mel 15, and logarithmic above.
_KNEE_HERTZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27


@dataclass(frozen=True)
class LogMel:
    rate: int
    bands: int
    frame_length: int
    hop_length: int
    seconds: int

    def of(self, sound: np.ndarray) -> np.ndarray:
        """Return the features as [bands, frames], with one frame for each whole hop."""
        padded = np.pad(sound.astype(np.float64), self.frame_length // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.frame_length)[:: self.hop_length]
        window = np.hanning(self.frame_length + 1)[:-1]
        power = np.abs(np.fft.rfft(frames[: len(sound) // self.hop_length] * window)) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        return (np.maximum(levels, levels.max(initial=-10) - _DYNAMIC_RANGE) + 4) / 4

    @functools.cached_property
    def _filters(self) -> np.ndarray:
        """The mel filter bank: triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, _KNEE_MEL + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP, self.bands + 2)
        corners = _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
        hertz = np.linspace(0, self.rate // 2, self.frame_length // 2 + 1)
        triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
        return np.array([np.interp(hertz, at, (0, 2 / (at[2] - at[0]), 0)) for at in triangles])


@dataclass(frozen=True)
class Extractor:
    rate: int | None = None
    normalizes: bool = False
    padding_value: float = 0.0
    log_mel: LogMel | None = None


def read_extractor(location: str | os.PathLike[str]) -> Extractor:
    config = read_settings(location, "preprocessor_config.json", ("feature_extractor", "audio_processor"))
    if config.get("sampling_rate") is None:
        raise InputError(config.path, "gives no sampling_rate", "give an audio model's file, or use --sample-rate")
    rate = int(config.numbers("sampling_rate", 0, RATES[0], RATES[-1])[0])
    kind = str(config.get("feature_extractor_type", ""))
    if kind.startswith("Whisper") or (not kind and config.keys() >= _WHISPER.keys()):
        sizes = (int(config.numbers(key, default, 1, _LARGEST_SETTING)[0]) for key, default in _WHISPER.items())
        return Extractor(rate, log_mel=LogMel(rate, *sizes))
    if config.numbers("feature_size", 1, 1, _LARGEST_SETTING) != (1,) or "num_mel_bins" in config:
        return Extractor(rate)  # do_normalize is then about other features, and not about the waveform
    normalizes = bool(config.get("do_normalize", kind.startswith("Wav2Vec2")))
    return Extractor(rate, normalizes, config.numbers("padding_value", 0, -1e6, 1e6)[0])
