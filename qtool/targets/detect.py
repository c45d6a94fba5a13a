"""Telling which shipped class the running CPU is nearest to. Its flags cannot: only a measurement does."""

import functools
import math
import platform
import statistics
import time

from qtool.config.read import target_names
from qtool.ops.layers.product import PRODUCT
from qtool.runtime.session import Session, open_optimized
from qtool.targets.benchmarks import WRITERS, BenchmarkModel
from qtool.targets.kernels import LayerShape
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, Target, shipped_target

_ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}
# Rows, inputs and outputs: large enough that arithmetic is all their time, and small enough to stay in the cache.
_PRODUCTS = ((192, 512, 256), (128, 1024, 256))
_TURNS = 40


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
    # Windows counts a thread's time in ticks of 16 ms.
    clock = time.perf_counter if platform.system() == "Windows" else time.thread_time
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


def possible_classes() -> list[Target]:
    """Return the classes with this CPU's architecture and channel block, if there are any. Nothing is timed."""
    classes = [shipped_target(name) for name in target_names()]
    classes = [target for target in classes if target.architecture == architecture()] or classes
    return [target for target in classes if target.channel_block == channel_block()] or classes


def nearest_class() -> Target:
    classes = possible_classes()
    if len(classes) == 1:
        return classes[0]
    return min(classes, key=lambda target: abs(math.log(target.int8_speedup / int8_speedup())))
