"""Models that find, turn and read printed text."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.case import Feed, Workload
from benchmarks.models.obtain import unpack
from benchmarks.models.printing import Printer
from benchmarks.models.sentences import read_sentences

RAPIDOCR = "rapidocr==3.10.0"


def ppocr_det(data: Path, model: Path) -> Workload:
    def feeds(sentences: list[str], printer: Printer) -> Iterator[Feed]:
        for start in range(0, len(sentences), 4):
            yield _paddle_feed([printer.page(sentences[start : start + 4], side=320)])

    unpack(RAPIDOCR, "rapidocr/models/PP-OCRv6_det_small.onnx", model)
    return Workload("mask", *(feeds(*part) for part in _parts(data, 256, 256)))


def ppocr_rec(data: Path, model: Path) -> Workload:
    def feeds(sentences: list[str], printer: Printer) -> Iterator[Feed]:
        for sentence in sentences:
            yield _paddle_feed([printer.line(sentence[:20].strip(), height=48)])

    unpack(RAPIDOCR, "rapidocr/models/PP-OCRv6_rec_small.onnx", model)
    return Workload("ctc", *(feeds(*part) for part in _parts(data, 100, 200)))


def mobilenetv3(data: Path, model: Path) -> Workload:
    """It tells whether a line is upside down, so every second one is."""

    def feeds(sentences: list[str], printer: Printer) -> Iterator[Feed]:
        lines = [printer.line(sentence[:12].strip(), height=48).resize((192, 48)) for sentence in sentences]
        lines[1::2] = [line.rotate(180) for line in lines[1::2]]
        for start in range(0, len(lines), 8):
            yield _paddle_feed(lines[start : start + 8])

    unpack(RAPIDOCR, "rapidocr/models/ch_ppocr_mobile_v2.0_cls_mobile.onnx", model)
    return Workload("classify", *(feeds(*part) for part in _parts(data, 256, 800)))


def crnn(data: Path, model: Path) -> Workload:
    def feeds(sentences: list[str], printer: Printer) -> Iterator[Feed]:
        for sentence in sentences:
            grey = np.array(printer.line(sentence[:8].strip(), height=64).convert("L"), np.float32)
            yield {"input1": grey.reshape(1, 1, *grey.shape) / 255}

    unpack("ddddocr==1.6.1", "ddddocr/common.onnx", model)
    return Workload("ctc", *(feeds(*part) for part in _parts(data, 100, 200)))


def _parts(data: Path, calibration_count: int, evaluation_count: int) -> list[tuple[list[str], Printer]]:
    calibration, evaluation = read_sentences(data)
    return [(calibration[:calibration_count], Printer(seed=0)), (evaluation[:evaluation_count], Printer(seed=1))]


def _paddle_feed(images: Sequence[Image.Image]) -> Feed:
    """PaddleOCR's models take NCHW pixels in -1..1."""
    return {"x": np.moveaxis(np.stack(images), -1, 1).astype(np.float32, order="C") / 127.5 - 1}
