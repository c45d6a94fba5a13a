"""Measure the prices of `wasm` or `openvino` on this CPU, and write a price file with that target's profile."""

import argparse
import itertools
import math
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import onnx_ir as ir
import tomli_w

from benchmarks.counted_prices import UNBLOCKED
from benchmarks.runtimes import engines
from benchmarks.runtimes.standard_kernels import StandardModel, stored_product
from qtool.ops.layers.product import PRODUCT
from qtool.ops.layers.recurrent import RECURRENT
from qtool.runtime.cpu import cpu_name, int8_features
from qtool.targets.benchmarks import WRITERS, BenchmarkModel
from qtool.targets.kernels import LayerShape
from qtool.targets.measure import Benchmark, benchmarks, fit_target
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, STORED_PRICES, Target, load_target

_NETS: dict[str, Callable[[], BenchmarkModel]] = {"wasm": BenchmarkModel, "openvino": StandardModel}
_PER_MODEL, _RUNS, _CHAIN = 36, 6, 200
_MOST_WORK = 45e6  # multiply-adds; on a busy machine, a longer kernel never runs without a pause
_LEAST_NS = 300
_LARGE = LayerShape(PRODUCT, 192, 512, 256, 192 * 512)


def wanted(name: str) -> dict[tuple, Benchmark]:
    found = {}
    for key, benchmark in benchmarks({kind: list(formats) for kind, formats in WRITERS.items()}):
        shape = key[0] if isinstance(key[0], LayerShape) else None
        if shape and shape.rows * shape.groups * shape.inputs * shape.outputs * shape.taps > _MOST_WORK:
            continue
        found[key] = benchmark
        # onnxruntime turns stored weights into floats as it loads them, so there they have no price of their own.
        if shape and (shape.kind, key[1]) == (PRODUCT, FLOAT_PRICES) and _NETS[name] is StandardModel:
            found[shape, STORED_PRICES] = stored_product, shape
    return found


def profile(name: str, writers: dict[tuple, Benchmark], rounds: int) -> dict[tuple, float]:
    """Return each kernel's best nanoseconds. One that took no time, such as a Concat in place, is missing."""
    keys, groups = list(writers), defaultdict(list)
    for index, key in enumerate(keys):
        # OpenVINO drops the names of the nodes that it spells out, so those that might be get a model each.
        keeps_name = isinstance(key[0], LayerShape) and key[0].kind != RECURRENT
        groups[None if keeps_name or _NETS[name] is BenchmarkModel else index].append(index)
    batches = [group[at : at + _PER_MODEL] for group in groups.values() for at in range(0, len(group), _PER_MODEL)]
    best: dict[tuple, float] = defaultdict(lambda: math.inf)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for batch in batches:
            net = _NETS[name]()
            for index in batch:
                net.label, (write, shape) = str(index), writers[keys[index]]
                net.keep(write(net, shape))
            jobs.append(_saved(net, Path(scratch, f"{batch[0]}.onnx")))
        for _ in range(rounds):
            for batch, outcome in zip(batches, engines.run(name, jobs, profiled=_RUNS), strict=True):
                if outcome.error:
                    sys.exit(f"error: {name} refuses a kernel, at or after {keys[batch[0]]}: {outcome.error}")
                for index, time in _by_label(outcome.kernels, batch).items():
                    best[keys[index]] = min(best[keys[index]], time)
    return dict(best)


def _by_label(kernels: Sequence[dict], batch: Sequence[int]) -> dict[int, float]:
    # A Size does next to nothing, so its time is what the profiler adds to each node.
    overhead, times = min((kernel["ns"] for kernel in kernels if kernel["op"] == "Size"), default=0), defaultdict(float)
    for kernel in kernels:
        labels = [node.partition("/")[0] for node in kernel["node"].split(",")]
        labels += [str(batch[0])] * (len(batch) == 1 and not kernel["node"].startswith("/"))
        # Changes of layout around a layer are priced apart from it.
        if kernel["op"] not in ("Reorder", "Input", "Output") and (label := next(filter(str.isdigit, labels), None)):
            times[int(label)] += max(kernel["ns"] - overhead, _LEAST_NS)
    return times


def node_time(name: str) -> tuple[float, str]:
    """Return what a node takes that has next to nothing to do, and the runtime's version."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for length in (1, 1 + _CHAIN):
            net = _NETS[name]()
            value = net.input(2, 2)
            for axis in itertools.islice(itertools.cycle((0, 1)), length):  # no runtime fuses these
                value = net.op("CumSum", value, net.constant(axis))
            net.keep(value)
            jobs.append(_saved(net, Path(scratch, f"{length}.onnx")))
        short, long = engines.run(name, jobs, rounds=5)
    return (min(long.costs) - min(short.costs)) / _CHAIN, long.version


def _saved(net: BenchmarkModel, path: Path) -> tuple[Path, list[dict]]:
    ir.save(net.model(), path)
    return path, [net.feed]


def fitted(base: Target, times: dict[tuple, float], keys: Sequence[tuple], node: float) -> Target:
    missing = {key[0] for key in keys if key not in times and not isinstance(key[0], LayerShape)}
    filled = {key: 1.0 for key in keys if key[0] in missing} | times
    target = fit_target(filled, base)
    speedup = target.layer_time(_LARGE, FLOAT_PRICES) / target.layer_time(_LARGE, INT8_PRICES)
    kernels = dict(target.kernels)
    if base.channel_block == 1:  # no float layer reaches the blocked kernels, so they get the prices of those that run
        kernels |= {key: kernels[key] | {FLOAT_PRICES: kernels[run][FLOAT_PRICES]} for key, run in UNBLOCKED.items()}
    return msgspec.structs.replace(
        target,
        kernels=kernels,
        node=round(node),
        int8_speedup=round(speedup, 2),
        passes=msgspec.structs.replace(target.passes, reorder=target.passes.transpose * (base.channel_block > 1)),
        operators={op: prices for op, prices in target.operators.items() if op not in missing},
        attention={op: price for op, price in target.attention.items() if op not in missing},
    )


def price_tables(target: Target, base: Target) -> str:
    """Return the prices as TOML that extends `base`, with a line for each format of a kernel."""
    document = msgspec.to_builtins(target)
    # A term that is left out would be inherited, so one that came to nothing is written as 0.
    for kernel, formats in msgspec.to_builtins(base)["kernels"].items():
        for name, terms in formats.items():
            own = document["kernels"][kernel].setdefault(name, terms)
            own |= dict.fromkeys(sorted(terms.keys() - own.keys()), 0)
    lines = [f"{key} = {_inline(document[key])}" for key in ("int8_speedup", "node", "other_operators")]
    tables = {key: document[key] for key in ("passes", "operators", "attention")}
    for title, table in (tables | {f"kernels.{key}": table for key, table in document["kernels"].items()}).items():
        keys = {key: f'"{key}"' if "." in key else key for key in table}
        lines += ["", f"[{title}]", *(f"{keys[key]} = {_inline(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_inline(part)}" for key, part in value.items()) + " }"
    return f"[{', '.join(map(_inline, value))}]" if isinstance(value, tuple | list) else f"{value:g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes.prices", description=__doc__)
    parser.add_argument("target", choices=_NETS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="[3]")
    arguments = parser.parse_args()
    name, writers = arguments.target, wanted(arguments.target)
    times, (node, version) = profile(name, writers, arguments.rounds), node_time(name)
    target = fitted(load_target(name), times, list(writers), node)
    layers = {key: time for key, time in times.items() if isinstance(key[0], LayerShape)}
    error = statistics.median(abs(target.layer_time(*key) / (time + node) - 1) for key, time in layers.items())
    cpu = f"{cpu_name()} ({', '.join(int8_features())})"
    head = f"# Measured with {version} on {cpu}. The median error of a layer's price is {error:.0%}.\n"
    head += tomli_w.dumps({"version": target.version, "extends": name})
    arguments.output.write_text(head + price_tables(target, load_target(name)), encoding="utf-8")
    print(head.splitlines()[0][2:])


if __name__ == "__main__":
    main()
