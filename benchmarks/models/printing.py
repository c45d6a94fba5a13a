"""Pictures of printed text, as a scanner might deliver them."""

import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

FACES = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSansMono")
MARGIN = 8


class Printer:
    """Varies the font, paper, ink, blur and grain, repeatably for one seed."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def line(self, text: str, height: int) -> Image.Image:
        font = self._font(int(0.62 * height))
        sheet = self._paper(int(font.getlength(text)) + 2 * MARGIN, height)
        ImageDraw.Draw(sheet).text((MARGIN, height // 2), text, fill=self._colour(0, 90), font=font, anchor="lm")
        return self._scan(sheet)

    def page(self, paragraphs: Sequence[str], side: int) -> Image.Image:
        sheet, top = self._paper(side, side), MARGIN
        for paragraph in paragraphs:
            size, left = int(self._random.integers(13, 25)), int(self._random.integers(MARGIN, side // 5))
            font, ink = self._font(size), self._colour(0, 90)
            for row in textwrap.wrap(paragraph, int((side - left - MARGIN) / font.getlength("n"))):
                if top + size + MARGIN > side:
                    break
                ImageDraw.Draw(sheet).text((left, top), row, fill=ink, font=font)
                top += size * 3 // 2
            top += size
        return self._scan(sheet)

    def _font(self, size: int) -> ImageFont.FreeTypeFont:
        name = f"{self._random.choice(FACES)}.ttf"
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            raise FileNotFoundError(f"the font {name} is not installed; Debian has it in fonts-dejavu-core") from None

    def _colour(self, low: int, high: int) -> tuple[int, ...]:
        return tuple(self._random.integers(low, high, size=3).tolist())

    def _paper(self, width: int, height: int) -> Image.Image:
        return Image.new("RGB", (width, height), self._colour(170, 256))

    def _scan(self, sheet: Image.Image) -> Image.Image:
        blurred = np.array(sheet.filter(ImageFilter.GaussianBlur(self._random.random())))
        grainy = self._random.normal(blurred, scale=5)
        return Image.fromarray(np.clip(grainy, 0, 255).astype(np.uint8))
