"""Telling which shipped class the running CPU is nearest to. Its flags narrow them down, and a measurement decides."""

import functools
import math
import platform
import statistics

from qtool.config.read import target_names
from qtool.ops.layers.product import PRODUCT
from qtool.runtime.cpu import int8_features
from qtool.runtime.saturation import can_saturate
from qtool.runtime.session import Session, clock, open_optimized
from qtool.targets.benchmarks import WRITERS, BenchmarkModel
from qtool.targets.kernels import LayerShape
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, ONNXRUNTIME, Target, shipped_target

_ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}
# Rows, inputs and outputs: large enough that arithmetic is all their time, and small enough to stay in the cache.
_PRODUCTS = ((192, 512, 256), (128, 1024, 256))
_TURNS = 40
_FAR = 1.45  # times the speed-up of a class; between two classes, no CPU is that far from both


def architecture() -> str:
    machine = platform.machine().lower()
    return _ARCHITECTURES.get(machine, machine)


@functools.cache
def channel_block() -> int:
    """Return the channel block of this CPU's float kernels, read off how the runtime pads a convolution."""
    net = BenchmarkModel()
    net.keep(net.op("Conv", net.input(1, 1, 4, 4), net.weights(1, 1, 3, 3)))
    optimized = open_optimized(net.model(), threads=1)[1]
    return max((tensor.dims[0] for tensor in optimized.initializer if len(tensor.dims) == 4), default=1)


@functools.cache
def int8_speedup() -> float:
    """Measure how much quicker large products are in int8.

    Time on the thread's own clock leaves out other processes. The two formats take turns, and the median ratio of
    neighbouring turns leaves out what a change of clock speed or a busy neighbour does to some of them.
    """
    runs = []
    for format_name in (FLOAT_PRICES, INT8_PRICES):
        net = BenchmarkModel()
        for rows, inputs, outputs in _PRODUCTS:
            net.keep(WRITERS[PRODUCT][format_name](net, LayerShape(PRODUCT, rows, inputs, outputs, rows * inputs)))
        runs.append(functools.partial(Session(net.model(), threads=1).run, net.feed))
    ratios = []
    for _ in range(_TURNS):
        seconds = []
        for run in runs:
            run()  # brings its weights back into the cache
            start = clock()
            run()
            seconds.append(clock() - start)
        ratios.append(seconds[0] / max(seconds[1], 1e-9))
    return statistics.median(ratios)


def features() -> set[str]:
    """Return the instruction sets that onnxruntime's kernels use here. A flag alone does not show that for VNNI."""
    return {*int8_features()} - ({"VNNI", "AMX"} if can_saturate() else set())


def possible_classes() -> list[Target]:
    """Return the classes with this CPU's architecture, channel block and most of its features. Nothing is timed."""
    classes = [target for target in map(shipped_target, target_names()) if target.runtime == ONNXRUNTIME]
    classes = [target for target in classes if target.architecture == architecture()] or classes
    classes = [target for target in classes if target.channel_block == channel_block()] or classes
    classes = [target for target in classes if features().issuperset(target.features)] or classes
    return [target for target in classes if len(target.features) == max(len(other.features) for other in classes)]


def is_near(target: Target) -> bool:
    """Return whether these prices can stand for this CPU's."""
    is_alike = (target.runtime, target.architecture, target.channel_block) == (
        ONNXRUNTIME,
        architecture(),
        channel_block(),
    )
    return is_alike and abs(math.log(target.int8_speedup / int8_speedup())) <= math.log(_FAR)


def nearest_class() -> Target:
    classes = possible_classes()
    if len(classes) == 1:
        return classes[0]
    return min(classes, key=lambda target: abs(math.log(target.int8_speedup / int8_speedup())))
