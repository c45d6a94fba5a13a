"""Models that take photos."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.case import Feed, Workload
from benchmarks.models.obtain import export

Normalization = tuple[Sequence[float], Sequence[float]]
IMAGENET: Normalization = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALVES: Normalization = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def resnet50(data: Path, model: Path) -> Workload:
    workload = _photo_workload("classify", data, IMAGENET, calibrate_every=10, evaluate_every=2)
    export("AutoModelForImageClassification", "microsoft/resnet-50", _example(), model)
    return workload


def vit(data: Path, model: Path) -> Workload:
    workload = _photo_workload("classify", data, HALVES, calibrate_every=10, evaluate_every=6)
    export("AutoModelForImageClassification", "google/vit-base-patch16-224", _example(), model, open_axes=None)
    return workload


def dinov2(data: Path, model: Path) -> Workload:
    workload = _photo_workload("vector", data, IMAGENET, calibrate_every=20, evaluate_every=16)
    export("AutoModel", "facebook/dinov2-small", _example(), model, output="pooler_output")
    return workload


def _example() -> Feed:
    return {"pixel_values": np.zeros((1, 3, 224, 224), np.float32)}


def _photo_workload(
    task: str, data: Path, normalization: Normalization, *, calibrate_every: int, evaluate_every: int
) -> Workload:
    """Even strides from an odd and an even start, so that no photo is in both parts."""
    photos = sorted((data / "imagenet").glob("*.jpg"))
    if not photos:
        raise FileNotFoundError(f"{data / 'imagenet'} holds no .jpg file")
    parts = photos[5::calibrate_every], photos[::evaluate_every]
    return Workload(task, *(_feeds(part, normalization) for part in parts))


def _feeds(photos: Sequence[Path], normalization: Normalization) -> Iterator[Feed]:
    mean, std = normalization
    for path in photos:
        with Image.open(path) as photo:
            normalized = (np.array(photo.convert("RGB")) / 255 - mean) / std
        yield {"pixel_values": np.moveaxis(normalized, -1, 0)[np.newaxis].astype(np.float32, order="C")}
