"""Image preprocessing as Hugging Face's preprocessor_config.json, or timm's config.json, describes it."""

import math
import os
import re
from dataclasses import replace
from typing import Any

from qtool.data.export import Settings, read_settings
from qtool.data.items import log
from qtool.data.options import INTERPOLATIONS
from qtool.data.readers.images.geometry import Geometry, Size
from qtool.data.readers.images.pixels import Preprocessing
from qtool.data.readers.images.processors import IDENTIFYING_KEYS, IGNORED_KEYS, PROCESSORS, UNSUPPORTED, USUAL_KEYS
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


def read_preprocessor(location: str | os.PathLike[str]) -> Preprocessing:
    file = read_settings(location, "preprocessor_config.json", ("image_processor", "pretrained_cfg"))
    config = Settings(file.path, {key: value for key, value in file.items() if value is not None and key[:1] != "_"})
    if not config.keys() & {"size", "crop_size", "image_mean", "do_rescale", "input_size", "size_divisor"}:
        raise InputError(config.path, "describes no image preprocessing", "give the model's preprocessor_config.json")
    if "input_size" in config and "size" not in config:
        return _from_timm(config)
    return _from_transformers(Settings(config.path, _defaults(config) | config))


def _defaults(config: Settings) -> dict[str, Any]:
    """Return the defaults of the file's processor. Refuse a file that asks for something that qtool cannot do."""
    path, type_key = config.path, next((key for key in _TYPE_KEYS if key in config), None)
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
    height, width = _size(config, "input_size", ())
    if (mode := config.get("crop_mode", "center")) not in ("center", "squash"):
        raise config.impossible("crop_mode")
    return Preprocessing(
        Geometry.for_size(height, width, "stretch" if mode == "squash" else "crop", _fraction(config)),
        interpolation=_interpolation("interpolation", config),
        mean=config.numbers("mean", 0),
        std=config.numbers("std", 1),
    )


def _from_transformers(config: Settings) -> Preprocessing:
    factor = config.numbers("rescale_factor", 1 / 255, 1e-6, 1e6)[0]
    rescales = config.get("do_rescale", True)
    normalizes = config.get("do_normalize", True) and config.get("_normalizes", True)
    offset = 1 if rescales and config.get("rescale_offset") else 0
    divisions = bool(normalizes) + bool(config.get("include_top"))  # EfficientNet divides by the std a second time
    return Preprocessing(
        _with_padding(_resize_and_crop(config), config),
        interpolation=_interpolation("resample", config),
        pixel_max=round(255 * factor, 6) if rescales else 255,
        mean=tuple(mean + offset for mean in (config.numbers("image_mean", 0) if normalizes else (0,))),
        std=tuple(math.prod([std] * divisions) for std in config.numbers("image_std", 1)),
        bgr=bool(config.get("do_flip_channel_order")),
        on_white=bool(config.get("do_convert_rgb")),
        pads_batches=bool(config.get("do_pad")),
    )


def _crop(config: Settings) -> Size | None:
    crops = "crop_size" in config and config.get("do_center_crop", True)
    return _size(config, "crop_size") if crops else None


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
        multiple = int(config.numbers("ensure_multiple_of", 1, 1, MAX_IMAGE_PIXELS)[0])
        rule = "least" if config["keep_aspect_ratio"] else geometry.rule
        return replace(geometry, rule=rule, multiple=multiple, rounding="nearest")
    if "_rounding" in config and config["size_divisor"]:
        return replace(geometry, multiple=_divisor(config), rounding=config["_rounding"])
    return replace(geometry, multiple=config.get("_edges_multiple", 1)) if geometry.rule == "edges" else geometry


def _resize_rule(config: Settings) -> tuple[str, Size]:
    if "size" not in config:
        return "keep", (1, 1)
    if isinstance(size := config["size"], dict):
        for keys, rule in _RESIZE_RULES.items():
            if set(keys) == {key for key, value in size.items() if value is not None}:
                return rule, _size(config, "size", keys)
        raise config.impossible("size")
    target = _size(config, "size")
    if isinstance(size, list) or config.get("default_to_square", True):
        return "stretch", target
    return ("edges", (target[0], _size(config, "max_size")[0])) if "max_size" in config else ("cover", target)


def _with_padding(geometry: Geometry, config: Settings) -> Geometry:
    if not config.get("do_pad"):
        return geometry
    if "_padding" in config:
        return replace(geometry, canvas_multiple=_divisor(config), padding=config["_padding"])
    return replace(geometry, canvas=_size(config, "pad_size")) if "pad_size" in config else geometry


def _divisor(config: Settings) -> int:
    # Older files of Swin2SR call it pad_size.
    key = "pad_size" if config.get("_padding") == "mirror" and "pad_size" in config else "size_divisor"
    return _size(config, key)[0]


def _size(config: Settings, key: str, parts: tuple[str, ...] = ("height", "width")) -> Size:
    """Return a height and a width. One number is a square, and timm gives the channels before them."""
    sides = config.numbers(key, None, 1, MAX_IMAGE_PIXELS, parts)[-2 if key == "input_size" else 0 :]
    if len(sides) > 2:
        raise config.impossible(key)
    return int(sides[0]), int(sides[-1])


def _fraction(config: Settings) -> float:
    return config.numbers("crop_pct", 1, 0.1, 1)[0]


def _interpolation(key: str, config: Settings) -> str:
    value = config.get(key, "bilinear")
    if value in range(len(INTERPOLATIONS)) or value in map(str, range(len(INTERPOLATIONS))):
        return INTERPOLATIONS[int(value)]
    if str(value).lower() not in INTERPOLATIONS:
        raise config.impossible(key)
    return str(value).lower()
