"""Measure how qtool's time and memory grow with the feeds, the weights and the nodes; print Markdown tables."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks.environment import describe, detect
from benchmarks.growth.decoder import measure_decoder
from benchmarks.growth.feeds import measure_feeds
from benchmarks.growth.nodes import measure_nodes
from benchmarks.growth.weights import measure_weights

PARTS = ("feeds", "weights", "nodes", "decoder")
# A quarter of it is still past protobuf's 2 GB.
HUGE_GIGABYTES = 8.5


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="for logs, and for the models while they are used")
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="[all; feeds only with --image-model]")
    feeds, weights, nodes = (parser.add_argument_group(part) for part in PARTS[:3])
    feeds.add_argument("--image-model", type=Path, metavar="MODEL")
    feeds.add_argument("--photos", type=Path, metavar="DIR")
    feeds.add_argument("--feeds", type=positive(int), nargs="+", default=[100, 1000], metavar="N", help="%(default)s")
    feeds.add_argument("--mean", default="0.485,0.456,0.406", help="[%(default)s]")
    feeds.add_argument("--std", default="0.229,0.224,0.225", help="[%(default)s]")
    weights.add_argument("--gigabytes", type=positive(float), default=2.4, help="the model's size [%(default)s]")
    weights.add_argument("--huge", action="store_true", help=f"add a model of {HUGE_GIGABYTES} GB")
    weights.add_argument("--width", type=positive(int), default=4096, help="of each square weight [%(default)s]")
    weights.add_argument("--presets", nargs="+", default=["full", "default"], metavar="NAME", help="%(default)s")
    nodes.add_argument("--nodes", type=positive(int), default=1000, help="in the shorter chain [%(default)s]")
    arguments = parser.parse_args()
    if arguments.parts is None:
        arguments.parts = PARTS if arguments.image_model or arguments.photos else PARTS[1:]
    if "feeds" in arguments.parts and not (arguments.image_model and arguments.photos):
        parser.error("the part 'feeds' needs both --image-model and --photos")
    return arguments


def main() -> None:
    given = parse_arguments()
    work = given.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    sizes = [given.gigabytes, HUGE_GIGABYTES] if given.huge else [given.gigabytes]
    parts = {
        "feeds": lambda: measure_feeds(work, given.image_model, given.photos, given.feeds, given.mean, given.std),
        "weights": lambda: measure_weights(work, sizes, given.width, given.presets),
        "decoder": lambda: measure_decoder(work, given.gigabytes, ("default", "int4")),
        "nodes": lambda: measure_nodes(work, given.nodes),
    }
    print(f"Measured on {describe(detect(['onnxruntime', 'onnx']))}.", flush=True)
    for part in given.parts:
        print(f"\n{parts[part]()}", flush=True)


if __name__ == "__main__":
    main()
