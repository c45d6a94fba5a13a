"""Turning one decoded image into numbers: geometry, then scaling."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from PIL import Image

from qtool.data.options import INTERPOLATIONS
from qtool.data.shapes import check_size

_LETTERBOX_GREY = 114  # what YOLO-style detectors are trained with


@dataclass(frozen=True)
class Preprocessing:
    """An open `height` or `width` follows the image's proportions."""

    height: int | None = None
    width: int | None = None
    resize: str = "crop"
    kept: tuple[float, float] = (1.0, 1.0)  # the share of the resized height and width that the centre crop keeps
    edges: tuple[int, int | None] | None = None  # for an open size: the shorter edge, and a bound on the longer
    interpolation: str = "bilinear"
    pixel_max: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False

    def describe(self) -> str:
        if self.height and self.width:
            size = f"{self.height}x{self.width}"
            full_height, full_width = self._before_crop(self.height, self.width)
            steps = {
                "crop": f"resized to cover {full_height}x{full_width}, centre crop {size}",
                "stretch": f"stretched to {full_height}x{full_width}" + f", centre crop {size}" * (self.kept != (1, 1)),
                "pad": f"resized to fit {size}, padded with grey",
            }[self.resize]
        elif self.height or self.width:
            steps = f"resized to height {self.height}" if self.height else f"resized to width {self.width}"
        elif self.edges:
            steps = f"shorter edge resized to {self.edges[0]}" + f", longer at most {self.edges[1]}" * bool(
                self.edges[1]
            )
        else:
            steps = "at their own size"
        if self.height or self.width or self.edges:
            steps += f" ({self.interpolation})"
        mean, std = (",".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"{steps}, pixels in 0..{self.pixel_max:g}, mean {mean}, std {std}"

    def apply(self, image: Image.Image, where: object) -> np.ndarray:
        """Height x width x channels, float32."""
        height, width = self._size_for(image)
        check_size((height, width, len(image.getbands())), 4, where)
        pixels = np.atleast_3d(np.asarray(self._fit(image, height, width), np.float32))
        with np.errstate(all="ignore"):
            mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
            pixels = np.asarray((pixels / np.float32(255 / self.pixel_max) - mean) / std)
        return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if self.bgr and pixels.shape[2] >= 3 else pixels

    def _before_crop(self, height: int, width: int) -> tuple[int, int]:
        return int(height / self.kept[0] + 1e-6), int(width / self.kept[1] + 1e-6)

    def _size_for(self, image: Image.Image) -> tuple[int, int]:
        scale = 1.0
        if self.height or self.width:
            scale = self.height / image.height if self.height else (self.width or 1) / image.width
        elif self.edges:
            scale = min(self.edges[0] / min(image.size), (self.edges[1] or np.inf) / max(image.size))
        return self.height or max(1, round(image.height * scale)), self.width or max(1, round(image.width * scale))

    def _fit(self, image: Image.Image, height: int, width: int) -> Image.Image:
        method = Image.Resampling(INTERPOLATIONS.index(self.interpolation))
        if not (self.height and self.width):
            return image.resize((width, height), method)
        if self.resize == "pad":
            scale = min(height / image.height, width / image.width)
            inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method)
            canvas = Image.new(image.mode, (width, height), (_LETTERBOX_GREY,) * len(image.getbands()))
            canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
            return canvas
        full_height, full_width = self._before_crop(height, width)
        if self.resize == "crop":
            scale = max(full_height / image.height, full_width / image.width)
            full_height, full_width = int(image.height * scale + 1e-6), int(image.width * scale + 1e-6)
        left, top = (full_width - width) // 2, (full_height - height) // 2
        if full_height * full_width <= 16 * height * width:
            return image.resize((full_width, full_height), method).crop((left, top, left + width, top + height))
        # A long strip: resizing all of it could take gigabytes, so only the part that is kept is resized.
        across, down = image.width / full_width, image.height / full_height
        right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
        return image.resize((width, height), method, (left * across, top * down, right, bottom))
