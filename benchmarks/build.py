"""Build public float models and their feeds, without comparing anything."""

import argparse
import importlib
from pathlib import Path

from benchmarks.case import Case

# Each name is a function in that module of benchmarks.models, imported late because some need PyTorch.
MODELS = {
    "resnet50": "vision",
    "mobilenetv3": "ocr",
    "ppocr_rec": "ocr",
    "crnn": "ocr",
    "silero": "speech",
    "minilm": "language",
    "distilbert": "language",
    "vit": "vision",
    "dinov2": "vision",
    "distilgpt2": "language",
    "ppocr_det": "ocr",
}


def build(name: str, data: Path, case: Case) -> None:
    case.folder.mkdir(parents=True, exist_ok=True)
    builder = getattr(importlib.import_module(f"benchmarks.models.{MODELS[name]}"), name)
    case.store(builder(data, case.model))


def model_name(text: str) -> str:
    """In place of argparse's `choices`, which refuses an empty list before Python 3.12."""
    if text not in MODELS:
        raise argparse.ArgumentTypeError(f"'{text}' is not one of {', '.join(MODELS)}")
    return text


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA_DIR", help="laid out as benchmarks/README.md says")
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="gets a folder for each model")
    parser.add_argument("names", type=model_name, nargs="*", metavar="NAME", help=f"{', '.join(MODELS)} [all]")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.build", description=__doc__)
    add_model_arguments(parser)
    arguments = parser.parse_args()
    for name in arguments.names or MODELS:
        case = Case(arguments.work / name)
        if not case.task_file.exists():
            build(name, arguments.data, case)


if __name__ == "__main__":
    main()
