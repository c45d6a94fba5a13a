"""The image processors of transformers: the settings that each assumes where its file is silent.

A key that starts with an underscore is not a setting of theirs. It stands for something that the class does in code.
"""

from typing import Any

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "resample": "bicubic",
    "do_convert_rgb": True,
}
_BICUBIC = {"resample": "bicubic"}
_SHORTER_EDGE = {"default_to_square": False}  # the meaning of a size that is one number
_CROP_224 = {"do_center_crop": True, "crop_size": 224}
_DETECTOR = {**_IMAGENET, **_SHORTER_EDGE, "size": 800, "max_size": 1333, "do_pad": True}

_BY_NAMES: dict[str, dict[str, Any]] = {
    "ViT LayoutLMv3": {**_HALVES, "size": 224},
    "Beit": {**_HALVES, **_BICUBIC, "size": 224, "crop_size": 224, "do_center_crop": False},
    "DeiT": {**_HALVES, **_BICUBIC, **_CROP_224, "size": 256},
    "Pvt": {**_IMAGENET, **_BICUBIC, "size": 224},
    "DINOv3ViT": {**_IMAGENET, "size": 224},
    "Segformer": {**_IMAGENET, "size": 512},
    "Siglip": {**_HALVES, **_SHORTER_EDGE, **_BICUBIC, "size": 224, "do_convert_rgb": True},
    "Blip": {**_OPENAI, "size": 384},
    "OwlViT": {**_OPENAI, "size": 768, "crop_size": 768, "do_center_crop": False},
    "CLIP ChineseCLIP Bit": {**_OPENAI, **_SHORTER_EDGE, **_CROP_224, "size": 224},
    "MobileNetV1 MobileNetV2": {**_HALVES, **_SHORTER_EDGE, **_CROP_224, "size": 256},
    "ConvNext": {**_HALVES, **_BICUBIC, **_SHORTER_EDGE, "size": 384, "crop_pct": 0.875, "_stretches_from": 384},
    "PoolFormer": {
        **_IMAGENET,
        **_BICUBIC,
        **_SHORTER_EDGE,
        **_CROP_224,
        "size": 224,
        "crop_pct": 0.9,
        "_covers": True,
    },
    "Levit": {**_IMAGENET, **_BICUBIC, **_SHORTER_EDGE, **_CROP_224, "size": 224, "crop_pct": 0.875},
    "EfficientNet": {
        **_HALVES,
        **_BICUBIC,
        **{"size": 346, "crop_size": 289, "do_center_crop": False, "include_top": True, "rescale_offset": False},
    },
    "MobileViT": {
        **_BICUBIC,
        **_SHORTER_EDGE,
        **{"size": 224, "crop_size": 256, "do_flip_channel_order": True, "_normalizes": False},
    },
    "DPT": {
        **_HALVES,
        **_BICUBIC,
        **{"size": 384, "keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": 1, "_padding": "centre"},
    },
    "GLPN": {"size_divisor": 32, "_rounding": "down", "do_normalize": False},
    "Swin2SR": {"do_pad": True, "size_divisor": 8, "_padding": "mirror", "_normalizes": False},
    "Sam": {**_IMAGENET, "size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024, "do_convert_rgb": True},
    "Detr ConditionalDetr DeformableDetr GroundingDino": _DETECTOR,
    "Yolos": {**_DETECTOR, "_edges_multiple": 16},
    "MaskFormer Mask2Former": {**_DETECTOR, "size_divisor": 32, "_rounding": "up"},
    "RTDetr": {**_IMAGENET, "size": 640, "do_normalize": False},
    "TextNet": {
        **_IMAGENET,
        **_SHORTER_EDGE,
        "size": 640,
        "size_divisor": 32,
        "_rounding": "up",
        "do_convert_rgb": True,
    },
}
PROCESSORS = {name.lower(): settings for names, settings in _BY_NAMES.items() for name in names.split()}

# These processors' files have only the usual keys, yet they do something else with them.
UNSUPPORTED = frozenset({"idefics2", "layoutlmv2", "owlv2", "perceiver"})

# For a file that does not name its processor: keys that only one has.
IDENTIFYING_KEYS = {
    "crop_pct": "convnext",
    "include_top": "efficientnet",
    "rescale_offset": "efficientnet",
    "keep_aspect_ratio": "dpt",
    "ensure_multiple_of": "dpt",
}

USUAL_KEYS = frozenset(
    {"do_resize", "size", "max_size", "default_to_square", "resample", "do_center_crop", "crop_size", "do_convert_rgb"}
    | {"do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "do_flip_channel_order"}
    | {"do_pad", "pad_size"}
)

# These concern labels, text or the form of the result, and leave the pixels alone.
IGNORED_KEYS = frozenset(
    {"image_processor_type", "feature_extractor_type", "processor_class", "transformers_version", "image_seq_length"}
    | {"data_format", "input_data_format", "device", "disable_grouping", "return_tensors", "do_flip_channels"}
    | {"format", "do_convert_annotations", "do_reduce_labels", "reduce_labels", "ignore_index", "num_labels"}
    | {"mask_size", "mask_pad_size", "pad_and_return_pixel_mask", "apply_ocr", "ocr_lang", "tesseract_config"}
    | {"image_size", "image_num_channels", "class_info_file", "metadata", "class_names", "thing_ids", "num_text"}
    | {"repo_path"}
)
