"""Image files as data. Size, layout and channels come from the model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qtool.data.decoding.pixels import Preprocessing
from qtool.data.decoding.preprocessor import read_preprocessor
from qtool.data.items import Item, Items, Reader, counted, log
from qtool.data.options import DataOptions, flag_of
from qtool.data.request import CUSTOM_READER, Request
from qtool.data.shapes import show
from qtool.errors import InputError
from qtool.feeds import InputSpec
from qtool.files import opened
from qtool.limits import MAX_IMAGE_PIXELS

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Not all that Pillow knows: some of its other decoders start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".jp2")
_SCALING_OPTIONS = ("mean", "std", "pixel_max")
_STEP_OPTIONS = ("resize", "interpolation", "bgr")
_LARGEST_UNRESIZED = 2_100_000  # pixels; a camera's photo at full size would exhaust memory in most models


def read_images(root: Path, files: Sequence[Path], request: Request) -> Items:
    spec = _image_input(root, request)
    masks = [other for other in request.wanted if other.name == "pixel_mask" and len(other.shape or ()) == 3]
    request.refuse_unfilled([spec.name, *(mask.name for mask in masks)], root, "images")
    axes = _axes(spec, request.options)
    declared = {axis: size for axis, size in zip(axes, spec.shape or (), strict=False) if isinstance(size, int)}
    channels = declared.get("c", 3 if "c" in axes else 1)
    if channels not in _MODES:
        fact = f"images have 1, 3 or 4 channels, and the input '{spec.name}' is {show(spec.shape)}"
        raise InputError(root, fact, f"check --layout, or {CUSTOM_READER}")
    steps = _preprocessing(spec, declared, channels, request.options)
    keeps_size = not (steps.height or steps.width or steps.edges)
    if keeps_size:
        log.warning("the model leaves the image size open, so images keep their own; --image-size sets one")

    def check(positions: Sequence[int]) -> None:
        for position in positions:
            with _open_image(files[position]) as image:
                if keeps_size and image.width * image.height > _LARGEST_UNRESIZED:
                    fact = f"is {image.height}x{image.width}, and the model's {show(spec.shape)} gives no size"
                    raise InputError(files[position], fact, "pass --image-size or --preprocessor")

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for position in positions:
            pixels = steps.apply(_decode(files[position], _MODES[channels]), files[position])
            arrays = {spec.name: _arranged(pixels, axes)}
            for mask in masks:
                sizes = zip((mask.shape or ())[1:], pixels.shape, strict=False)
                arrays[mask.name] = np.ones([1, *(size if isinstance(size, int) else own for size, own in sizes)])
            yield Item(str(files[position]), arrays)

    colours = "grey" if channels == 1 else ("BGR" if steps.bgr else "RGB") + "A" * (channels == 4)
    description = f"{counted(len(files), 'image')}: {steps.describe()}, {colours}, {axes.upper()} {spec.dtype.name}"
    sizes = () if "n" in axes else [1] * len(files)
    return Items(len(files), read, description, "n" in axes, sizes=sizes, sample_files=files, check=check)


def _image_input(root: Path, request: Request) -> InputSpec:
    for ranks in ((4,), (3, 0)):
        for spec in request.wanted:
            if len(spec.shape or ()) in ranks and spec.shape != () and spec.dtype.kind in "fiu":
                return spec
    inputs = ", ".join(f"'{spec.name}' {show(spec.shape)}" for spec in request.wanted)
    raise InputError(root, f"holds images, and the model takes {inputs}", f"give other data, or {CUSTOM_READER}")


def _axes(spec: InputSpec, options: DataOptions) -> str:
    """The input's axes as letters: n for the batch, c, h and w."""
    shape = spec.shape or (None,) * 4
    layout = options.layout
    if not layout:
        first, last = (size in _MODES or "chan" in str(size).lower() for size in (shape[-3], shape[-1]))
        if len(shape) == 3 and not last and shape[0] not in (3, 4):
            return "nhw"
        if first and last and 4 in (shape[-3], shape[-1]):
            first, last = shape[-1] == 4, shape[-3] == 4  # a side of 4 is likelier than an alpha channel
        if first and last and not (shape[-3] == 1 and len(shape) == 3):
            fact = f"the channels of {show(shape)} could come first or last"
            raise InputError(spec.name, fact, "pass --layout nchw or --layout nhwc")
        layout = "nhwc" if last else "nchw"
    return layout[-len(shape) :]


def _arranged(pixels: np.ndarray, axes: str) -> np.ndarray:
    if "c" not in axes:
        return pixels[np.newaxis, :, :, 0]
    pixels = pixels.transpose(2, 0, 1) if axes.endswith("chw") else pixels
    return pixels[np.newaxis] if "n" in axes else pixels


def _preprocessing(spec: InputSpec, declared: dict[str, int], channels: int, options: DataOptions) -> Preprocessing:
    """The preprocessor file, overridden by the flags, at the model's size."""
    steps = read_preprocessor(options.preprocessor) if options.preprocessor else Preprocessing()
    scaling = [name for name in options.given() if name in _SCALING_OPTIONS]
    flags = [name for name in options.given() if name in _STEP_OPTIONS]
    steps = replace(steps, **{name: getattr(options, name) for name in (*scaling, *flags)})
    if options.resize or options.crop_fraction:
        steps = replace(steps, kept=(options.crop_fraction or 1, options.crop_fraction or 1))
    height, width = options.image_size or (steps.height, steps.width)
    steps = replace(steps, height=declared.get("h", height), width=declared.get("w", width))
    if height and (steps.height, steps.width) != (height, width):
        fact = f"{height}x{width} does not fit the input '{spec.name}' {show(spec.shape)}"
        if options.image_size:
            raise InputError("--image-size", fact, "give the height first, and keep the model's fixed sizes")
        log.warning("%s: %s; using the model's size", options.preprocessor, fact)
    if spec.dtype.kind != "f":
        if scaling:
            fact = f"the input '{spec.name}' takes {spec.dtype.name} pixels as they are"
            raise InputError(flag_of(scaling[0]), fact, "drop the flag")
        return replace(steps, pixel_max=255, mean=(0,), std=(1,))
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        subject = flag_of(name) if name in scaling else f"{options.preprocessor}, {name}"
        if len(values) not in (1, channels):
            fact = f"has {len(values)} numbers, and the model takes {counted(channels, 'channel')}"
            raise InputError(subject, fact, "give one number, or one for each channel")
        if max(values) > 2 * steps.pixel_max:
            fact = f"{max(values):g} is too large for pixels in 0..{steps.pixel_max:g}"
            raise InputError(subject, fact, "divide the numbers by 255, or pass --pixel-max 255")
        if name == "std" and min(values) <= 0:
            raise InputError(subject, f"holds {min(values):g}", "give positive numbers")
    return steps


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    Image.init()
    too_large = InputError(
        path, f"has more pixels than the limit of {MAX_IMAGE_PIXELS:,}", "scale it down or remove it"
    )
    # Pillow's own limit is lower, and it warns at one size but refuses only at twice that.
    previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS // 2
    with opened(path) as file, warnings.catch_warnings(action="ignore"):
        try:
            yield Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except (InputError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise too_large from None
        except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
            cause = "no known format" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(path, f"is a broken image ({cause})", "remove or replace it") from error
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _decode(path: Path, mode: str) -> Image.Image:
    with _open_image(path) as stored:
        image = ImageOps.exif_transpose(stored) or stored
        if image.mode.startswith(("I", "F")):
            # Pillow would clip these deep modes at 255 instead of scaling them.
            levels = np.nan_to_num(np.asarray(image, np.float32))
            is_sixteen_bit = image.mode.startswith("I;16") or levels.max() > 255
            white = 65535 if is_sixteen_bit else 1 if image.mode == "F" and levels.max() <= 1 else 255
            image = Image.fromarray(np.clip(np.rint(levels * (255 / white)), 0, 255).astype(np.uint8))
        return image.convert(mode)


IMAGES = Reader(
    "images",
    read_images,
    (*_PHOTO_SUFFIXES, ".png", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
    ("preprocessor", "image_size", "crop_fraction", "layout", *_SCALING_OPTIONS, *_STEP_OPTIONS),
    signatures=(b"\x89PNG", b"\xff\xd8\xff"),
)
