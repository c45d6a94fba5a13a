"""Image preprocessing as Hugging Face's preprocessor_config.json, or timm's config.json, describes it."""

from __future__ import annotations

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtool.data.export import read_settings
from qtool.data.items import log
from qtool.data.options import INTERPOLATIONS
from qtool.data.readers.images.geometry import Geometry, Size
from qtool.data.readers.images.pixels import Preprocessing
from qtool.data.readers.images.processors import (
    IDENTIFYING_KEYS,
    IGNORED_KEYS,
    PROCESSORS,
    UNSUPPORTED,
    USUAL_KEYS,
    Settings,
)
from qtool.data.request import CUSTOM_READER
from qtool.errors import InputError, listed
from qtool.limits import MAX_IMAGE_PIXELS

_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_RESIZE_RULES = {
    ("height", "width"): "stretch",
    ("shortest_edge",): "cover",
    ("longest_edge",): "fit",
    ("shortest_edge", "longest_edge"): "edges",
    ("max_height", "max_width"): "within",
}
_USE_FLAGS = f"describe the steps with --mean, --std and --image-size instead, or {CUSTOM_READER}"


class _BadSetting(Exception):
    """A setting has an impossible value. The arguments are its key and that value."""


def read_preprocessor(location: str | os.PathLike[str]) -> Preprocessing:
    path, config = read_settings(location, "preprocessor_config.json", ("image_processor", "pretrained_cfg"))
    config = {key: value for key, value in config.items() if value is not None and not key.startswith("_")}
    if not config.keys() & {"size", "crop_size", "image_mean", "do_rescale", "input_size", "size_divisor"}:
        raise InputError(path, "describes no image preprocessing", "give the model's preprocessor_config.json")
    try:
        if "input_size" in config and "size" not in config:
            return _from_timm(config)
        return _from_transformers(_defaults(config, path) | config)
    except _BadSetting as error:
        fact = f"'{error.args[0]}' cannot be {str(error.args[1])[:60]}"
        raise InputError(path, fact, "correct it, or use --mean, --std and --image-size instead") from None


def _defaults(config: Settings, path: Path) -> Settings:
    """Return the defaults of the file's processor. Refuse a file that asks for something that qtool cannot do."""
    type_key = next((key for key in _TYPE_KEYS if key in config), None)
    if type_key:
        name = re.sub("(imageprocessor|featureextractor)(fast|pil)?$", "", str(config[type_key]).lower())
        defaults = PROCESSORS.get(name, {})
    else:
        name = next((name for key, name in IDENTIFYING_KEYS.items() if key in config), "")
        defaults = {key: value for key, value in PROCESSORS.get(name, {}).items() if key not in USUAL_KEYS}
    known = {*USUAL_KEYS, *IGNORED_KEYS, *defaults}
    if unknown := [key for key, value in config.items() if key not in known and value is not False]:
        raise InputError(path, f"has {listed(unknown)}, which qtool does not know how to apply", _USE_FLAGS)
    if type_key and name in UNSUPPORTED:
        raise InputError(path, f"has the '{type_key}' {config[type_key]}, whose steps qtool does not know", _USE_FLAGS)
    if type_key and name not in PROCESSORS:
        log.warning("%s: qtool does not know %s, and gives its keys their usual meaning", path, config[type_key])
    if defaults and type_key:
        return defaults
    # A bare number is a square, unless a crop or a bound shows it to be the shorter edge.
    is_edge = _crop(config) or "crop_pct" in config or "max_size" in config
    return defaults | {"default_to_square": not is_edge}


def _from_timm(config: Settings) -> Preprocessing:
    height, width = _size("input_size", _numbers("input_size", config["input_size"])[-2:])
    if (mode := config.get("crop_mode", "center")) not in ("center", "squash"):
        raise _BadSetting("crop_mode", mode)
    return Preprocessing(
        Geometry.for_size(height, width, "stretch" if mode == "squash" else "crop", _fraction(config)),
        interpolation=_interpolation("interpolation", config),
        mean=_numbers("mean", config.get("mean", 0)),
        std=_numbers("std", config.get("std", 1)),
    )


def _from_transformers(config: Settings) -> Preprocessing:
    factor = _numbers("rescale_factor", config.get("rescale_factor", 1 / 255))[0]
    if not 1e-6 < factor < 1e6:
        raise _BadSetting("rescale_factor", factor)
    rescales = config.get("do_rescale", True)
    normalizes = config.get("do_normalize", True) and config.get("_normalizes", True)
    offset = 1 if rescales and config.get("rescale_offset") else 0
    divisions = bool(normalizes) + bool(config.get("include_top"))  # EfficientNet divides by the std a second time
    return Preprocessing(
        _with_padding(_resize_and_crop(config), config),
        interpolation=_interpolation("resample", config),
        pixel_max=round(255 * factor, 6) if rescales else 255,
        mean=tuple(mean + offset for mean in _numbers("image_mean", config.get("image_mean", 0) if normalizes else 0)),
        std=tuple(math.prod([std] * divisions) for std in _numbers("image_std", config.get("image_std", 1))),
        bgr=bool(config.get("do_flip_channel_order")),
        on_white=bool(config.get("do_convert_rgb")),
        pads_batches=bool(config.get("do_pad")),
    )


def _crop(config: Settings) -> Size | None:
    crops = "crop_size" in config and config.get("do_center_crop", True)
    return _size("crop_size", config["crop_size"]) if crops else None


def _resize_and_crop(config: Settings) -> Geometry:
    crop = _crop(config)
    if not config.get("do_resize", True):
        return Geometry(crop=crop)
    geometry = Geometry(*_resize_rule(config), crop=crop)
    if "crop_pct" in config and (geometry.rule == "cover" or ("_covers" in config and len({*geometry.target}) == 1)):
        edge = geometry.target[0]
        if edge >= config.get("_stretches_from", math.inf):
            return replace(geometry, rule="stretch")
        return replace(Geometry.for_size(edge, edge, "crop", _fraction(config)), crop=crop or (edge, edge))
    if "keep_aspect_ratio" in config:
        multiple = _size("ensure_multiple_of", config["ensure_multiple_of"])[0]
        rule = "least" if config["keep_aspect_ratio"] else geometry.rule
        return replace(geometry, rule=rule, multiple=multiple, rounding="nearest")
    if "_rounding" in config and config["size_divisor"]:
        return replace(geometry, multiple=_divisor(config), rounding=config["_rounding"])
    return replace(geometry, multiple=config.get("_edges_multiple", 1)) if geometry.rule == "edges" else geometry


def _resize_rule(config: Settings) -> tuple[str, Size]:
    size = config.get("size")
    if size is None:
        return "keep", (1, 1)
    if not isinstance(size, dict | list) and not config.get("default_to_square", True):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict):
        return "stretch", _size("size", size)
    for keys, rule in _RESIZE_RULES.items():
        if set(keys) == {key for key, value in size.items() if value is not None}:
            return rule, _size("size", [size[key] for key in keys])
    raise _BadSetting("size", size)


def _with_padding(geometry: Geometry, config: Settings) -> Geometry:
    if not config.get("do_pad"):
        return geometry
    if "_padding" in config:
        return replace(geometry, canvas_multiple=_divisor(config), padding=config["_padding"])
    return replace(geometry, canvas=_size("pad_size", config["pad_size"])) if "pad_size" in config else geometry


def _divisor(config: Settings) -> int:
    # Older files of Swin2SR call it pad_size.
    key = "pad_size" if config.get("_padding") == "mirror" and "pad_size" in config else "size_divisor"
    return _size(key, config[key])[0]


def _numbers(key: str, value: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, value if isinstance(value, list | tuple) else [value]))
    except (TypeError, ValueError, OverflowError):
        raise _BadSetting(key, value) from None
    if not numbers or not all(map(math.isfinite, numbers)):
        raise _BadSetting(key, value)
    return numbers


def _size(key: str, value: Any) -> tuple[int, int]:
    sizes = _numbers(key, [value.get("height"), value.get("width")] if isinstance(value, dict) else value)
    if len(sizes) > 2 or min(sizes) < 1 or max(sizes) > MAX_IMAGE_PIXELS:
        raise _BadSetting(key, value)
    return int(sizes[0]), int(sizes[-1])


def _fraction(config: Settings) -> float:
    fraction = _numbers("crop_pct", config.get("crop_pct", 1))[0]
    if not 0.1 <= fraction <= 1:
        raise _BadSetting("crop_pct", fraction)
    return fraction


def _interpolation(key: str, config: Settings) -> str:
    value = config.get(key, "bilinear")
    if value in range(len(INTERPOLATIONS)) or value in map(str, range(len(INTERPOLATIONS))):
        return INTERPOLATIONS[int(value)]
    if str(value).lower() not in INTERPOLATIONS:
        raise _BadSetting(key, value)
    return str(value).lower()
