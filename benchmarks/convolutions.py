"""Quantize seeded, generated convolutional networks for this CPU, and print how each compares with float in CPU time.

The networks mix groups, strides, dilations, windows and odd channel counts, to reach every choice of kernel. The exit
code is 1 if any is slower than `--floor` times float.
"""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import qtool

CHANNELS = (8, 10, 16, 18, 24, 30, 32, 40, 48, 58, 64, 66, 72, 96, 116, 128, 144, 198, 256)
ACTIVATIONS = ("Relu", "Relu", "Relu", "LeakyRelu", "HardSwish", "SiLU", None)
LAYERS = ("dense", "pointwise", "pointwise", "depthwise", "multiplied", "grouped", "narrow")
MOST_WORK, FEEDS, ROUNDS, TURN_SECONDS = 25e6, 12, 15, 0.02


class Network:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.axes = 1 if self.rng.random() < 0.15 else 2
        self.channels = self.pick(3, 3, 1, *CHANNELS[:8])
        self.side = self.pick(14, 20, 28, 40, 56) * (8 if self.axes == 1 else 1)
        self.shape = (self.pick(1, 1, 1, 4), self.channels, *[self.side] * self.axes)
        self.last = "x"
        for _ in range(self.rng.integers(3, 9)):
            self.add_layer()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def op(self, kind: str, *inputs: str, **attributes) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [name := f"{kind}{len(self.nodes)}"], name, **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array.astype(np.float32), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def draw_layer(self) -> tuple[int, int, int, int]:
        """Return the groups, the outputs, the window and the stride of a layer that is not too much work."""
        while True:
            kind, inputs = self.pick(*LAYERS), self.channels
            divisors = [count for count in range(2, inputs) if inputs % count == 0] or [1]
            groups = {"grouped": self.pick(*divisors[:3]), "narrow": self.pick(*divisors[-3:])}.get(kind, 1)
            groups = inputs if kind in ("depthwise", "multiplied") else groups
            each = {"depthwise": 1, "multiplied": self.pick(2, 3, 4, 8)}.get(kind) or -(-self.pick(*CHANNELS) // groups)
            window = 1 if kind == "pointwise" else self.pick(3, 3, 3, 5, 7, 1)
            stride = self.pick(1, 1, 1, 2) if self.side > 7 else 1
            work = each * inputs * (window * self.side / stride) ** self.axes
            if work <= MOST_WORK and groups * each <= 800:
                return groups, groups * each, window, stride

    def add_layer(self) -> None:
        groups, outputs, window, stride = self.draw_layer()
        dilation, shape = self.pick(1, 1, 1, 2, 3), (outputs, self.channels // groups, *[window] * self.axes)
        weight = self.constant(self.rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:])))
        geometry = {"strides": [stride], "dilations": [dilation], "pads": [dilation * (window // 2)] * 2}
        attributes = {name: values * self.axes for name, values in geometry.items()}
        y = self.op(
            "Conv", self.last, weight, self.constant(self.rng.normal(0, 0.1, outputs)), group=groups, **attributes
        )
        if outputs == self.channels and stride == 1 and self.rng.random() < 0.5:
            y = self.op("Add", y, self.last)
        if activation := self.pick(*ACTIVATIONS):
            y = self.op("Mul", y, self.op("Sigmoid", y)) if activation == "SiLU" else self.op(activation, y)
        self.last, self.channels, self.side = y, outputs, -(-self.side // stride)

    def model(self) -> onnx.ModelProto:
        ends = ("x", self.shape), (self.last, (self.shape[0], self.channels, *[self.side] * self.axes))
        inputs, outputs = ([helper.make_tensor_value_info(name, 1, shape)] for name, shape in ends)
        graph = helper.make_graph(self.nodes, "generated", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def feed(self) -> dict[str, np.ndarray]:
        return {"x": self.rng.normal(size=self.shape).astype(np.float32)}


def speedup(paths: list[Path], feed: dict[str, np.ndarray]) -> float:
    """Return the median ratio of CPU times, over rounds in which the two models take turns on one thread."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [ort.InferenceSession(path, options) for path in paths]

    def turn(session: ort.InferenceSession) -> float:
        session.run(None, feed)
        start, runs = time.thread_time(), 0
        while not runs or time.thread_time() - start < TURN_SECONDS:
            runs += bool(session.run(None, feed))
        return (time.thread_time() - start) / runs

    return float(np.median([turn(sessions[0]) / turn(sessions[1]) for _ in range(ROUNDS)]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convolutions", description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", default=range(100), help="[0 to 99]")
    parser.add_argument("--target", default="auto", help="[%(default)s]")
    parser.add_argument("--floor", type=float, default=0.95, help="[%(default)s]")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the models there")
    given, found, again = parser.parse_args(), [], 0
    logging.getLogger("qtool").setLevel(logging.ERROR)
    for seed in given.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(given.keep or scratch, f"{seed}.{side}.onnx") for side in ("float", "int8")]
            network = Network(seed)
            onnx.save(network.model(), paths[0])
            feeds = [network.feed() for _ in range(FEEDS)]
            result = qtool.quantize(*paths, data=feeds, target=given.target, threads=1)
            found.append(speedup(paths, network.feed()))
        again += (corrected := any("searched again" in note for note in result.notes))
        layers = f"{result.int8_layers} of {result.layers} layers in int8{', searched again' * corrected}"
        print(f"{seed}: {found[-1]:.2f}x, estimated {result.estimated_speedup:.2f}x; {layers}", flush=True)
    low, middle, high = np.quantile(found, [0, 0.5, 1])
    print(f"{result.target}: {low:.2f}x to {high:.2f}x, median {middle:.2f}x; {again} of {len(found)} searched again")
    sys.exit(int(low < given.floor))


if __name__ == "__main__":
    main()
