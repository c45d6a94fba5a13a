"""Turning an image file into numbers: decoding, geometry, then scaling."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qtool.data.options import INTERPOLATIONS
from qtool.data.readers.images.geometry import Geometry
from qtool.errors import InputError
from qtool.files import opened, refusing
from qtool.limits import MAX_IMAGE_PIXELS

# Not all that Pillow knows: some of its other decoders start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")


@dataclass(frozen=True)
class Preprocessing:
    geometry: Geometry = field(default_factory=Geometry)
    interpolation: str = "bilinear"
    pixel_max: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    on_white: bool = False  # whether transparent pixels show a white ground, or their own colour
    pads_batches: bool = False  # whether images of different sizes may share a batch

    def describe(self) -> str:
        method = f" ({self.interpolation})" * (self.geometry.rule != "keep")
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"{self.geometry.describe()}{method}, pixels in 0..{self.pixel_max:g}, mean {mean}, std {std}"

    def apply(self, path: Path, mode: str) -> tuple[np.ndarray, np.ndarray]:
        """Return an image as float32 [height, width, channels], and a mask that is 0 on its padding."""
        method = Image.Resampling(INTERPOLATIONS.index(self.interpolation))
        image = self.geometry.apply(_decode(path, mode, self.on_white), method, path)
        pixels = np.atleast_3d(np.asarray(image, np.float32))
        with np.errstate(all="ignore"):
            mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
            pixels = np.asarray((pixels / np.float32(255 / self.pixel_max) - mean) / std)
        if self.bgr and pixels.shape[2] >= 3:
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
        margins = self.geometry.margins((image.height, image.width))
        if min(map(min, margins)) < 0:
            fact = f"is {image.height}x{image.width} when resized, which is larger than the preprocessor's 'pad_size'"
            raise InputError(path, fact, "correct the preprocessor file, or pass --resize")
        pixels = np.pad(pixels, [*margins, (0, 0)], "symmetric" if self.geometry.padding == "mirror" else "constant")
        return pixels, np.pad(np.ones((image.height, image.width), np.int8), margins)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    Image.init()
    # Pillow's own limit is lower, and it warns at one size but refuses only at twice that.
    previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS // 2
    broken = refusing(path, "is a broken image", "remove or replace it")
    with opened(path) as file, broken, warnings.catch_warnings(action="ignore"):
        try:
            yield Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            fact = f"has more pixels than the limit of {MAX_IMAGE_PIXELS:,}"
            raise InputError(path, fact, "scale it down or remove it") from None
        except UnidentifiedImageError:
            raise ValueError("no known format") from None
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _decode(path: Path, mode: str, on_white: bool) -> Image.Image:
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode.startswith(("I", "F")):
            # Pillow would clip these deep modes at 255 instead of scaling them.
            levels = np.nan_to_num(np.asarray(image, np.float32))
            is_sixteen_bit = image.mode.startswith("I;16") or levels.max() > 255
            white = 65535 if is_sixteen_bit else 1 if image.mode == "F" and levels.max() <= 1 else 255
            image = Image.fromarray(np.clip(np.rint(levels * (255 / white)), 0, 255).astype(np.uint8))
        if on_white and image.has_transparency_data and mode != "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert(mode)
