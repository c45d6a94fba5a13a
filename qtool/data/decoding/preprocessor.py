"""Image preprocessing as Hugging Face's preprocessor_config.json, or timm's config.json, describes it."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

from qtool.data.decoding.pixels import Preprocessing
from qtool.data.decoding.settings_file import read_settings
from qtool.data.options import INTERPOLATIONS
from qtool.errors import InputError

_CONVNEXT_WARPS_FROM = 384


class _BadSetting(Exception):
    """Holds the key and its value."""


def read_preprocessor(location: str | os.PathLike[str]) -> Preprocessing:
    path, config = read_settings(location, "preprocessor_config.json")
    for section in ("image_processor", "pretrained_cfg"):
        if isinstance(config.get(section), dict):
            config = config[section]
    config = {key: value for key, value in config.items() if value is not None}
    if not config.keys() & {"size", "crop_size", "image_mean", "do_rescale", "input_size"}:
        raise InputError(path, "describes no image preprocessing", "give the model's preprocessor_config.json")
    try:
        return _from_timm(config) if "input_size" in config and "size" not in config else _from_transformers(config)
    except _BadSetting as error:
        fact = f"'{error.args[0]}' cannot be {str(error.args[1])[:60]}"
        raise InputError(path, fact, "correct it, or use --mean, --std and --image-size instead") from None


def _from_timm(config: dict[str, Any]) -> Preprocessing:
    height, width = _size("input_size", _numbers("input_size", config["input_size"])[-2:])
    fraction = _fraction(config)
    return Preprocessing(
        height,
        width,
        resize="stretch" if config.get("crop_mode") == "squash" else "crop",
        kept=(fraction, fraction),
        interpolation=_interpolation("interpolation", config),
        mean=_numbers("mean", config.get("mean", 0)),
        std=_numbers("std", config.get("std", 1)),
    )


def _from_transformers(config: dict[str, Any]) -> Preprocessing:
    factor = _numbers("rescale_factor", config.get("rescale_factor", 1 / 255))[0]
    if not 1e-6 < factor < 1e6:
        raise _BadSetting("rescale_factor", factor)
    normalizes = config.get("do_normalize", True)
    mean = _numbers("image_mean", config.get("image_mean", 0) if normalizes else 0)
    return replace(
        _geometry(config),
        interpolation=_interpolation("resample", config),
        pixel_max=round(255 * factor, 6) if config.get("do_rescale", True) else 255,
        mean=mean,
        std=_numbers("image_std", config.get("image_std", 1) if normalizes else 1),
        bgr=bool(config.get("do_flip_channel_order")),
    )


def _geometry(config: dict[str, Any]) -> Preprocessing:
    crops = "crop_size" in config and config.get("do_center_crop", True)
    crop = _size("crop_size", config["crop_size"]) if crops else None
    size = config.get("size") if config.get("do_resize", True) else None
    if size is None:
        return Preprocessing(*crop) if crop else Preprocessing()
    # In older files a bare number is a square, unless a crop or a bound shows it to be the shorter edge.
    if not isinstance(size, dict | list) and (crop or "crop_pct" in config or "max_size" in config):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if isinstance(size, dict) and size.get("shortest_edge"):
        edge = _size("size", size["shortest_edge"])[0]
        if "crop_pct" in config:
            if edge >= _CONVNEXT_WARPS_FROM:
                return Preprocessing(edge, edge, "stretch")
            return Preprocessing(edge, edge, kept=(_fraction(config), _fraction(config)))
        if crop:
            return Preprocessing(*crop, kept=(_share(min(crop), edge),) * 2)
        return Preprocessing(edges=(edge, _size("size", size["longest_edge"])[0] if size.get("longest_edge") else None))
    if isinstance(size, dict) and size.get("longest_edge"):
        return Preprocessing(*_size("size", size["longest_edge"]), "pad")
    height, width = _size("size", size)
    if crop:
        return Preprocessing(*crop, "stretch", kept=(_share(crop[0], height), _share(crop[1], width)))
    return Preprocessing(height, width, "stretch")


def _share(kept: int, whole: int) -> float:
    if kept < whole / 10:
        raise _BadSetting("crop_size", kept)
    return min(kept / whole, 1)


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
    if len(sizes) > 2 or min(sizes) < 1:
        raise _BadSetting(key, value)
    return int(sizes[0]), int(sizes[-1])


def _fraction(config: dict[str, Any]) -> float:
    fraction = _numbers("crop_pct", config.get("crop_pct", 1))[0]
    if not 0.1 <= fraction <= 1:
        raise _BadSetting("crop_pct", fraction)
    return fraction


def _interpolation(key: str, config: dict[str, Any]) -> str:
    value = config.get(key, "bilinear")
    if str(value) in map(str, range(len(INTERPOLATIONS))):
        return INTERPOLATIONS[int(value)]
    if str(value).lower() not in INTERPOLATIONS:
        raise _BadSetting(key, value)
    return str(value).lower()
