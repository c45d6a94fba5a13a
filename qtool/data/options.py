"""How data is to be read. Each field is the command-line flag of the same name; docs/data.md explains them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from qtool.errors import InputError, nearest

FILE_HOLDS = ("samples", "sample", "feeds", "feed")
RESIZE_MODES = ("crop", "stretch", "pad")
INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in the order of Pillow's codes
LAYOUTS = ("nchw", "nhwc")
DECIMAL_MARKS = ("point", "comma")
YES_OR_NO = ("yes", "no")

_CHOICES = {
    "file_holds": FILE_HOLDS,
    "resize": RESIZE_MODES,
    "interpolation": INTERPOLATIONS,
    "layout": LAYOUTS,
    "decimal": DECIMAL_MARKS,
    "header": YES_OR_NO,
}
_COUNTS = ("max_feeds", "batch_size", "max_length", "sample_rate", "window", "hop")


@dataclass(frozen=True)
class DataOptions:
    # Any data
    max_feeds: int | None = None
    batch_size: int | None = None
    state: Mapping[str, str] = field(default_factory=dict)  # output name to input name
    fill: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    shape: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Arrays
    file_holds: str | None = None
    # Images
    preprocessor: str | os.PathLike[str] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pixel_max: float | None = None
    image_size: tuple[int, int] | None = None  # height, width
    resize: str | None = None
    crop_fraction: float | None = None
    interpolation: str | None = None
    layout: str | None = None
    bgr: bool = False
    # Text and tables
    tokenizer: str | os.PathLike[str] | None = None
    max_length: int | None = None
    columns: tuple[str, ...] = ()
    decimal: str | None = None
    # Audio
    sample_rate: int | None = None
    window: int | None = None
    hop: int | None = None
    # Text and tables; last, so that the fields above keep their positions
    header: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(flag_of(name), f"has no choice '{value}'", nearest(str(value), choices))
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(flag_of(name), f"is {value}", "give 1 or more")
        if self.crop_fraction is not None and not 0.1 <= self.crop_fraction <= 1:
            raise InputError("--crop-fraction", f"is {self.crop_fraction}", "give a number from 0.1 to 1")
        if self.pixel_max is not None and self.pixel_max <= 0:
            raise InputError("--pixel-max", f"is {self.pixel_max}", "give a positive number, such as 255")

    def given(self) -> list[str]:
        """Return the names of the fields that differ from their defaults."""
        return [name for name, value in vars(self).items() if value]

    def refuse_without_data(self) -> None:
        if given := self.given():
            fact = "says how to read data, but there is no --data"
            raise InputError(flag_of(given[0]), fact, "add --data or drop the flag")


def flag_of(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")
