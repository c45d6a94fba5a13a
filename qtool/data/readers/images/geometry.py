"""How an image reaches the size that a model takes: a resize, then a centre crop, then padding."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL import Image, ImageOps

from qtool.data.shapes import check_size

Size = tuple[int, int]  # height, width

_LETTERBOX_GREY = 114  # what YOLO-style detectors are trained with
_EPSILON = 1e-6  # keeps a size that is whole on paper from being rounded down


def _floor(size: float) -> int:
    return int(size + _EPSILON)


def _half_up(size: float) -> int:
    return int(size + 0.5)


def _scaled(scale: float, size: Size, rounded: Callable[[float], float] = _floor) -> tuple[float, float]:
    return rounded(size[0] * scale), rounded(size[1] * scale)


def _ratios(size: Size, target: Size) -> tuple[float, float]:
    return target[0] / size[0], target[1] / size[1]


def _within_edges(size: Size, edges: Size) -> tuple[float, float]:
    """Resize as torchvision's detectors do: the shorter edge is rounded, and the longer one rounded down."""
    short, long = sorted(size)
    wanted = edges[1] * short / long if long / short * edges[0] > edges[1] else edges[0]
    if round(wanted) == short:
        return size
    resized = round(wanted), int(wanted * long / short)
    return resized if size[0] <= size[1] else resized[::-1]


class _Rule(NamedTuple):
    size: Callable[[Size, Size], tuple[float, float]]  # of the image's size and the rule's target
    description: str


_RULES = {
    "keep": _Rule(lambda size, _: size, "at their own size"),
    "stretch": _Rule(lambda _, target: target, "stretched to {0}x{1}"),
    "cover": _Rule(lambda size, target: _scaled(max(_ratios(size, target)), size), "resized to cover {0}x{1}"),
    "fit": _Rule(lambda size, target: _scaled(min(_ratios(size, target)), size, _half_up), "resized to fit {0}x{1}"),
    "within": _Rule(lambda size, target: _scaled(min(_ratios(size, target)), size, int), "resized to fit {0}x{1}"),
    "height": _Rule(lambda size, target: _scaled(target[0] / size[0], size, round), "resized to height {0}"),
    "width": _Rule(lambda size, target: _scaled(target[1] / size[1], size, round), "resized to width {1}"),
    "edges": _Rule(_within_edges, "shorter edge resized to {0}, longer at most {1}"),
    "least": _Rule(
        lambda size, target: _scaled(min(_ratios(size, target), key=lambda ratio: abs(1 - ratio)), size, float),
        "resized in proportion to height {0} or width {1}, whichever is nearer",
    ),
}
_ROUNDINGS: dict[str, Callable[[float], int]] = {"down": math.floor, "nearest": round, "up": math.ceil}


@dataclass(frozen=True)
class Geometry:
    rule: str = "keep"
    target: Size = (1, 1)
    multiple: int = 1  # the resized sides are rounded to a multiple of this
    rounding: str = "down"
    crop: Size | None = None
    canvas: Size | None = None  # the size after padding
    canvas_multiple: int = 1  # without a canvas, the sides are padded to a multiple of this
    padding: str = "corner"  # zeros after scaling ("corner", "centre"), "mirror", or "letterbox"

    @classmethod
    def for_size(cls, height: int | None, width: int | None, mode: str = "crop", fraction: float = 1) -> Geometry:
        """Return the geometry for --resize and --crop-fraction. A side of None follows the image's proportions."""
        if not (height and width):
            return cls("height" if height else "width" if width else "keep", (height or 1, width or 1))
        size, larger = (height, width), (_floor(height / fraction), _floor(width / fraction))
        if mode == "pad":
            return cls("fit", size, canvas=size, padding="letterbox")
        if mode == "stretch":
            return cls("stretch", larger, crop=None if larger == size else size)
        return cls("cover", larger, crop=size)

    @property
    def mode(self) -> str:
        """The nearest choice of --resize."""
        return "pad" if self.canvas else "stretch" if self.rule in ("stretch", "least") else "crop"

    @property
    def size(self) -> Size | None:
        """The size of the result, if it is the same for every image."""
        return (
            self.canvas or self.crop or (self._padded(self._resized(self.target)) if self.rule == "stretch" else None)
        )

    @property
    def keeps_size(self) -> bool:
        return self.rule == "keep" and not self.size

    def at_size(self, height: int | None, width: int | None) -> Geometry:
        """Return a geometry that resizes in the same manner, to another size."""
        if not (height and width) or self.rule == "keep" or not (self.crop or self.canvas):
            return Geometry.for_size(height, width, self.mode)
        size = (height, width)
        if self.crop and not self.canvas:
            down, across = _ratios(self.crop, size)
            return replace(self, target=(_floor(self.target[0] * down), _floor(self.target[1] * across)), crop=size)
        return Geometry("fit", size, canvas=size, padding=self.padding)

    def describe(self) -> str:
        steps = [_RULES[self.rule].description.format(*self.target)]
        if self.multiple > 1:
            steps.append(f"sides a multiple of {self.multiple}")
        if self.crop:
            steps.append("centre crop {}x{}".format(*self.crop))
        if self.padding == "letterbox":
            steps.append("padded with grey")
        elif self.canvas:
            steps.append("padded to {}x{}".format(*self.canvas))
        elif self.canvas_multiple > 1:
            steps.append(f"padded to a multiple of {self.canvas_multiple}")
        return ", ".join(steps)

    def apply(self, image: Image.Image, method: Image.Resampling, where: object) -> Image.Image:
        """Resize, crop and letterbox an image. Other padding follows the scaling of the pixels: see `margins`."""
        full_height, full_width = self._resized((image.height, image.width))
        height, width = self.crop or (full_height, full_width)
        check_size((*map(max, self._padded((height, width)), (height, width)), len(image.getbands())), 4, where)
        left, top = (full_width - width) // 2, (full_height - height) // 2
        if self.rule == "keep" or full_height * full_width <= 16 * height * width or min(left, top) < 0:
            check_size((full_height, full_width), 4, where)
            image = image.resize((full_width, full_height), method).crop((left, top, left + width, top + height))
        else:
            # A long strip: resizing all of it could take gigabytes, so only the part that is kept is resized.
            across, down = image.width / full_width, image.height / full_height
            right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
            image = image.resize((width, height), method, (left * across, top * down, right, bottom))
        if self.padding != "letterbox" or not self.canvas:
            return image
        (above, below), (left, right) = self.margins((height, width))
        return ImageOps.expand(image, (left, above, right, below), (_LETTERBOX_GREY,) * len(image.getbands()))

    def margins(self, size: Size) -> list[tuple[int, int]]:
        """Return the padding of an image of this size: rows above and below, then columns to the left and right."""
        gaps = (padded - own for padded, own in zip(self._padded(size), size, strict=True))
        return [(gap // 2, gap - gap // 2) if self.padding in ("centre", "letterbox") else (0, gap) for gap in gaps]

    def _resized(self, size: Size) -> Size:
        sides = _RULES[self.rule].size(size, self.target)
        height, width = (max(1, _ROUNDINGS[self.rounding](side / self.multiple)) * self.multiple for side in sides)
        return height, width

    def _padded(self, size: Size) -> Size:
        # Mirrored padding always adds something, even to a side that is a multiple already.
        step, least = self.canvas_multiple, int(self.padding == "mirror")
        height, width = (math.ceil((side + least) / step) * step for side in size)
        return self.canvas or (height, width)
