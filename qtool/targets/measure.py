"""Measuring this CPU's prices: made-up kernels run under onnxruntime's profiler, and prices are fitted to them."""

import itertools
import logging
import math
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from qtool.progress import track
from qtool.runtime.profiler import profile_calls
from qtool.runtime.session import RuntimeRefusal, Session
from qtool.targets import survey
from qtool.targets.benchmarks import WRITERS, BenchmarkModel
from qtool.targets.detect import architecture, channel_block, int8_speedup, nearest_class
from qtool.targets.kernels import TERMS, Kernel, LayerShape, Terms, kernel_terms
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, Target

logger = logging.getLogger(__name__)

Benchmark = tuple[Callable[..., ir.Value], object]  # what writes a kernel, and its shape

TIMING = "timing kernels"

# Kernels share a model so that, as in a real one, their weights have left the nearest caches when their turn comes.
_PER_MODEL = 36
_RUNS = 6
_CHAIN = 200
_REORDERS = ("ReorderInput", "ReorderOutput")


def measure_target(name: str, rounds: int = 5) -> Target:
    """Measure this CPU's prices, from each kernel's best time. Those that cannot be run are the nearest class's."""
    times, reorders = _best_times(dict(benchmarks({kind: _runnable(kind) for kind in WRITERS})), rounds)
    base = nearest_class()
    return fit_target(
        times,
        replace(
            base,
            name=name,
            architecture=architecture(),
            channel_block=channel_block(),
            int8_speedup=_rounded(int8_speedup()),
            node=_rounded(_node_time()),
            passes=replace(base.passes, reorder=_rounded(statistics.median(reorders)) if reorders else 0.0),
        ),
    )


def fit_target(times: Mapping[tuple, float], base: Target) -> Target:
    """Return `base` with the prices that fit these times, which go by the keys of `benchmarks`."""

    def per_element(key: tuple[str, str], shapes: Sequence[tuple[int, ...]], *, attends: bool = False) -> float:
        counts = {shape: math.prod(shape) * (2 * shape[1] if attends else 1) for shape in shapes}
        return _rounded(statistics.median(times[*key, shape] / count for shape, count in counts.items()))

    samples = defaultdict(list)
    for (shape, format_name, *_), time in times.items():
        if isinstance(shape, LayerShape):
            kernel, terms = kernel_terms(shape, base.channel_block, int8=format_name != FLOAT_PRICES)
            samples[kernel, format_name].append((terms, time))
    kernels: dict[Kernel, dict[str, Terms]] = {kernel: dict(formats) for kernel, formats in base.kernels.items()}
    for (kernel, format_name), measured in samples.items():
        kernels.setdefault(kernel, {})[format_name] = fit_prices(measured)
    operators = {
        op: (per_element((op, FLOAT_PRICES), shapes), per_element((op, INT8_PRICES if int8 else FLOAT_PRICES), shapes))
        for table, shapes in ((survey.MAP_OPERATORS, survey.MAPS), (survey.SEQUENCE_OPERATORS, survey.SEQUENCES))
        for op, (_, int8) in table.items()
    }
    passes = {key: per_element((key, ""), survey.MAPS) for key in survey.PASSES}
    return replace(
        base,
        other_operators=operators["Add"],
        passes=replace(base.passes, **passes),
        operators=operators,
        attention={op: per_element((op, ""), survey.SEQUENCES, attends=True) for op in survey.ATTENTION},
        kernels=kernels,
    )


def fit_prices(samples: Sequence[tuple[Terms, float]]) -> Terms:
    """Return the non-negative prices that give the times with the least relative error."""
    present = [term for term in TERMS if any(terms.get(term) for terms, _ in samples)]
    shares = np.array([[terms.get(term, 0.0) / time for term in present] for terms, time in samples])
    scales, fits = shares.max(axis=0), []
    # There are few terms, so every subset is tried.
    for count in range(1, len(present) + 1):
        for chosen in map(list, itertools.combinations(range(len(present)), count)):
            prices = np.linalg.lstsq(shares[:, chosen] / scales[chosen], np.ones(len(samples)))[0] / scales[chosen]
            if (prices > 0).all():
                fits.append((round(float(np.square(shares[:, chosen] @ prices - 1).mean()), 5), count, chosen, prices))
    _, _, chosen, prices = min(fits, key=lambda fit: fit[:2])
    return {present[index]: _rounded(price) for index, price in zip(chosen, prices, strict=True)}


def benchmarks(formats: Mapping[str, Sequence[str]]) -> Iterator[tuple[tuple[Hashable, ...], Benchmark]]:
    """Yield each kernel to time, in the `formats` of each kind of layer.

    The formats of one shape are neighbours, so that a busy moment slows them alike.
    """
    for shape in survey.layer_shapes():
        for format_name in formats[shape.kind]:
            yield (shape, format_name), (WRITERS[shape.kind][format_name], shape)
    for table, shapes in ((survey.MAP_OPERATORS, survey.MAPS), (survey.SEQUENCE_OPERATORS, survey.SEQUENCES)):
        for size, (op, pair) in itertools.product(shapes, table.items()):
            for format_name, write in zip((FLOAT_PRICES, INT8_PRICES), pair, strict=True):
                if write:
                    yield (op, format_name, size), (write, size)
    for others, shapes in ((survey.PASSES, survey.MAPS), (survey.ATTENTION, survey.SEQUENCES)):
        for size, (key, write) in itertools.product(shapes, others.items()):
            yield (key, "", size), (write, size)


def _runnable(kind: str) -> list[str]:
    """Return the formats of this kind of layer that the installed onnxruntime runs. Older releases lack some."""
    names, shape = [], next(shape for shape in survey.layer_shapes() if shape.kind == kind)
    for format_name, write in WRITERS[kind].items():
        net = BenchmarkModel()
        net.keep(write(net, shape))
        try:
            Session(net.model(), threads=1).run(net.feed)
            names.append(format_name)
        except RuntimeRefusal:
            logger.warning("this onnxruntime cannot run '%s', so its prices are the nearest class's", format_name)
    return names


def _best_times(writers: dict[tuple, Benchmark], rounds: int) -> tuple[dict[tuple, float], list[float]]:
    """Return each kernel's nanoseconds, and those per element of each large reordering that the runtime added."""
    keys = list(writers)
    batches = [range(start, min(start + _PER_MODEL, len(keys))) for start in range(0, len(keys), _PER_MODEL)]
    best: dict[tuple[int, str], float] = defaultdict(lambda: math.inf)
    reordered: dict[tuple[int, str], float] = {}
    for batch in track(batches * rounds, TIMING, len(batches) * rounds):
        net = BenchmarkModel()
        for index in batch:
            net.label, (write, shape) = str(index), writers[keys[index]]
            net.keep(write(net, shape))
        for call in profile_calls(net.model(), [net.feed] * _RUNS, threads=1):
            best[batch.start, call.node] = min(best[batch.start, call.node], 1000 * call.microseconds)
            if call.op in _REORDERS and call.written_bytes > 100_000:
                reordered[batch.start, call.node] = call.written_bytes / 4
    # The quickest node does next to nothing, so its time is what the profiler adds to each.
    overhead = float(np.quantile(list(best.values()), 0.1))
    times: dict[tuple, float] = defaultdict(float)
    for (_, node), time in best.items():
        if (label := node.partition("/")[0]).isdigit():
            times[keys[int(label)]] += max(time - overhead, 300)
    return dict(times), [(best[key] - overhead) / elements for key, elements in reordered.items()]


def _node_time() -> float:
    net = BenchmarkModel()
    value = net.input(1)
    for _ in range(_CHAIN):
        value = net.op("Add", value, net.weights(1))
    net.keep(value)
    session = Session(net.model(), threads=1)
    return 1e9 * min(timeit.repeat(lambda: session.run(net.feed), number=1, repeat=200)) / _CHAIN


def _rounded(price: float) -> float:
    return float(f"{price:.3g}")
