"""Image files as data. Size, layout and channels come from the model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qtool.data.export import find_preprocessor
from qtool.data.items import Item, Items, Reader, log
from qtool.data.options import DataOptions, flag_of
from qtool.data.readers.images.geometry import Geometry
from qtool.data.readers.images.pixels import Preprocessing, open_image
from qtool.data.readers.images.preprocessor import read_preprocessor
from qtool.data.request import CUSTOM_READER, Request
from qtool.data.shapes import show, show_inputs
from qtool.errors import InputError, counted
from qtool.feeds import InputSpec

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".jp2")
_SCALING_OPTIONS = ("mean", "std", "pixel_max")
_STEP_OPTIONS = ("interpolation", "bgr")
_LARGEST_UNRESIZED = 2_100_000  # pixels; a camera's photo at full size would exhaust memory in most models


def read_images(root: Path, files: Sequence[Path], request: Request) -> Items:
    spec, options = _image_input(root, request), request.options
    masks = [other for other in request.usable if other.name == "pixel_mask" and len(other.shape or ()) == 3]
    request.refuse_unfilled([spec.name, *(mask.name for mask in masks)], root, "images")
    axes = _axes(spec, options)
    declared = {axis: size for axis, size in zip(axes, spec.shape or (), strict=False) if isinstance(size, int)}
    channels = declared.get("c", 3 if "c" in axes else 1)
    if channels not in _MODES:
        fact = f"images have 1, 3 or 4 channels, and the input '{spec.name}' is {show(spec.shape)}"
        raise InputError(root, fact, f"check --layout, or {CUSTOM_READER}")
    # Flags for the scaling show that the user describes the preprocessing, so no file is looked for.
    is_described = any(getattr(options, name) for name in _SCALING_OPTIONS)
    found = None if options.preprocessor or is_described else find_preprocessor(request.models, "images")
    settings = options.preprocessor or found
    steps = read_preprocessor(settings) if settings else Preprocessing()
    steps = replace(steps, geometry=_geometry(steps.geometry, spec, declared, options, settings))
    steps = _with_flags(steps, spec, channels, options, settings)
    keeps_size = steps.geometry.keeps_size
    if keeps_size and not settings:
        log.warning("the model leaves the image size open, so images keep their own; --image-size sets one")

    def check(positions: Sequence[int]) -> None:
        for position in positions:
            with open_image(files[position]) as image:
                if keeps_size and image.width * image.height > _LARGEST_UNRESIZED:
                    fact = f"is {image.height}x{image.width}, and the model's {show(spec.shape)} gives no size"
                    raise InputError(files[position], fact, "pass --image-size or --preprocessor")

    def read(positions: Sequence[int]) -> Iterator[Item]:
        for position in positions:
            pixels, covered = steps.apply(files[position], _MODES[channels])
            arrays = {mask.name: _pixel_mask(covered, mask) for mask in masks}
            arrays[spec.name] = np.einsum(f"nhwc->{axes}", pixels[np.newaxis])
            yield Item(str(files[position]), arrays)

    colours = "grey" if channels == 1 else ("BGR" if steps.bgr else "RGB") + "A" * (channels == 4)
    return Items(
        len(files),
        read,
        f"{counted(len(files), 'image')}: {steps.describe()}, {colours}, {axes.upper()} {spec.dtype.name}",
        are_samples="n" in axes,
        padding={other.name: 0 for other in (spec, *masks) if steps.pads_batches},
        sample_files=files,
        check=check,
        found=[found] if found else (),
    )


def _pixel_mask(covered: np.ndarray, spec: InputSpec) -> np.ndarray:
    """Return the mask with a batch axis, resampled if the export fixes it at a size of its own."""
    for axis, size in enumerate((spec.shape or ())[1:]):
        if isinstance(size, int):
            covered = covered.take(np.arange(size) * covered.shape[axis] // size, axis)
    return covered[np.newaxis]


def _image_input(root: Path, request: Request) -> InputSpec:
    for specs, ranks in itertools.product((request.wanted, request.optional), ((4,), (3, 0))):
        for spec in specs:
            if len(spec.shape or ()) in ranks and spec.shape != () and spec.dtype.kind in "fiu":
                return spec
    fact = f"holds images, and the model takes {show_inputs(request.usable)}"
    raise InputError(root, fact, f"give other data, or {CUSTOM_READER}")


def _axes(spec: InputSpec, options: DataOptions) -> str:
    """Return the input's axes as letters: n for the batch, c, h and w."""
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


def _geometry(
    from_file: Geometry, spec: InputSpec, declared: dict[str, int], options: DataOptions, settings: object
) -> Geometry:
    """Return the preprocessor file's geometry, overridden by the flags and adapted to the model's size."""
    asked = options.image_size or from_file.size or (None, None)
    height, width = declared.get("h", asked[0]), declared.get("w", asked[1])
    if options.image_size and (height, width) != tuple(asked):
        fact = f"{asked[0]}x{asked[1]} does not fit the input '{spec.name}' {show(spec.shape)}"
        raise InputError("--image-size", fact, "give the height first, and keep the model's fixed sizes")
    keeps_size_of_file = (height, width) == (from_file.size or (None, None))
    if not (keeps_size_of_file or options.image_size or from_file == Geometry()):
        wording = "%s: images %s do not fit the input '%s' %s; using the model's size"
        log.warning(wording, settings, from_file.describe(), spec.name, show(spec.shape))
    if (options.resize or options.crop_fraction) and (height or width):
        return Geometry.for_size(height, width, options.resize or from_file.mode, options.crop_fraction or 1)
    return from_file if keeps_size_of_file else from_file.at_size(height, width)


def _with_flags(
    steps: Preprocessing, spec: InputSpec, channels: int, options: DataOptions, settings: object
) -> Preprocessing:
    """Return the steps with the flags for scaling and colours applied, after checking them against the input."""
    scaling = [name for name in options.given() if name in _SCALING_OPTIONS]
    flags = [name for name in options.given() if name in _STEP_OPTIONS]
    steps = replace(steps, **{name: getattr(options, name) for name in (*scaling, *flags)})
    if spec.dtype.kind != "f":
        if scaling:
            fact = f"the input '{spec.name}' takes {spec.dtype.name} pixels as they are"
            raise InputError(flag_of(scaling[0]), fact, "drop the flag")
        return replace(steps, pixel_max=255, mean=(0,), std=(1,))
    for name, values in (("mean", steps.mean), ("std", steps.std)):
        subject = flag_of(name) if name in scaling else f"{settings}, {name}"
        if len(values) not in (1, channels):
            fact = f"has {len(values)} numbers, and the model takes {counted(channels, 'channel')}"
            raise InputError(subject, fact, "give one number, or one for each channel")
        if max(values) > 2 * steps.pixel_max:
            fact = f"{max(values):g} is too large for pixels in 0..{steps.pixel_max:g}"
            raise InputError(subject, fact, "divide the numbers by 255, or pass --pixel-max 255")
        if name == "std" and min(values) <= 0:
            raise InputError(subject, f"holds {min(values):g}", "give positive numbers")
    return steps


IMAGES = Reader(
    "images",
    read_images,
    (*_PHOTO_SUFFIXES, ".png", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
    ("preprocessor", "image_size", "resize", "crop_fraction", "layout", *_SCALING_OPTIONS, *_STEP_OPTIONS),
    signatures=(b"\x89PNG", b"\xff\xd8\xff"),
)
