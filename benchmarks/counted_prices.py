"""Price a CPU class by the instructions that its kernels execute under an emulator.

    python -m benchmarks.counted_prices configs/targets/arm64.toml -- RUNNER...

The prices in the file are replaced. Its opening comment, its profile and its other keys stay, and say what to count.
benchmarks/README.md says what the runner must do.
"""

import argparse
import itertools
import re
import statistics
import subprocess
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir
import tomli_w

from qtool.ops.layers.product import PRODUCT
from qtool.targets.benchmarks import WRITERS, BenchmarkModel
from qtool.targets.kernels import Kernel, LayerShape
from qtool.targets.measure import benchmarks, fit_target
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, Target, load_target

# Prices are nanoseconds. One factor for all changes no ratio, and this one gives a search about the budget of x86.
NANOSECONDS_EACH = 0.1
_MOST_WORK = 13e6  # multiply-adds of one layer; counts grow in proportion, so larger ones only take longer
_LARGE = LayerShape(PRODUCT, 512, 1024, 1024, 512 * 1024)
_CHAIN = 200
# No count shows that a product of few rows waits for its weights. This is about what a byte of them costs on avx2.
_PER_BYTE, _WEIGHT_BYTES = 0.025, {FLOAT_PRICES: 4.0, "blocks4": 0.5}
# Without blocks of channels no float layer reaches these kernels, so they get the prices of those that run instead.
UNBLOCKED: dict[Kernel, Kernel] = {
    "dense": "unfolded",
    "pointwise": "unfolded",
    "stem": "unfolded",
    "depthwise": "odd-depthwise",
}


class LoneKernel(BenchmarkModel):
    """A count covers the whole run and no cache matters to it, so the kernel reads the model's inputs."""

    def fresh(self, *shape: int, codes: bool = False) -> ir.Value:
        return self.input(*shape, codes=codes)


def count(runner: Sequence[str], jobs: Iterable[tuple[BenchmarkModel, int]]) -> list[int]:
    """Return the instructions of running each model so many times."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = []
        for index, (net, runs) in enumerate(jobs):
            (feeds := Path(scratch, str(index), "feeds")).mkdir(parents=True)
            ir.save(net.model(), model := feeds.with_name("model.onnx"))
            for run in range(runs):
                np.savez(feeds / f"{run}.npz", **net.feed)
            arguments += [model, feeds, feeds.with_name("out")]
        done = subprocess.run([*runner, *arguments], capture_output=True, text=True, check=False)
    counts = re.findall(r"^instructions (\d+)", done.stderr, re.MULTILINE)[1::2]
    if done.returncode or 3 * len(counts) != len(arguments):
        failures = [line for line in (done.stdout + done.stderr).splitlines() if not re.match(r"instructions|\d", line)]
        raise SystemExit("\n".join([f"the runner counted {len(counts)} of {len(arguments) // 3} models", *failures]))
    return list(map(int, counts))


def chain(length: int) -> BenchmarkModel:
    net = LoneKernel()
    value = net.input(1)
    for _ in range(length):
        value = net.op("Abs", value)
    net.keep(value)
    return net


def survey(runner: Sequence[str], target: Target) -> tuple[dict[tuple, int], float]:
    """Return the instructions of each kernel that is small enough, and those of calling a node."""
    writers = {
        key: (write, shape)
        for key, (write, shape) in benchmarks({kind: list(formats) for kind, formats in WRITERS.items()})
        if not isinstance(shape, LayerShape) or _multiply_adds(shape) <= _MOST_WORK
    }

    def alone(key: tuple) -> tuple[BenchmarkModel, int]:
        net, (write, shape) = LoneKernel(target.profile.activation_type), writers[key]
        net.keep(write(net, shape))
        return net, 1

    # The first model pays for what is set up once in a process. A second run shows what a node costs from then on.
    chains = [(chain(1), 1), *((chain(length), runs) for length in (1, 1 + _CHAIN) for runs in (1, 2))]
    _, short, short_twice, long, long_twice, *counts = count(runner, itertools.chain(chains, map(alone, writers)))
    node = (long_twice - long - (short_twice - short)) / _CHAIN
    return {key: max(found - short, round(node)) for key, found in zip(writers, counts, strict=True)}, node


def _multiply_adds(shape: LayerShape) -> float:
    return shape.rows * shape.groups * shape.inputs * shape.outputs * shape.taps


def priced(target: Target, counts: Mapping[tuple, int], node: float) -> Target:
    base = msgspec.structs.replace(target, node=round(node * NANOSECONDS_EACH))
    fitted = fit_target({key: found * NANOSECONDS_EACH for key, found in counts.items()}, base)
    if target.channel_block == 1:
        fitted = msgspec.structs.replace(fitted, passes=msgspec.structs.replace(fitted.passes, reorder=0.0))
        for kernel, instead in UNBLOCKED.items():
            fitted.kernels[kernel][FLOAT_PRICES] = fitted.kernels[instead][FLOAT_PRICES]
    speedup = fitted.layer_time(_LARGE, FLOAT_PRICES) / fitted.layer_time(_LARGE, INT8_PRICES)
    return msgspec.structs.replace(fitted, int8_speedup=round(speedup, 2))


def with_memory(target: Target) -> Target:
    products = {
        name: prices | {"weight": round(prices.get("weight", 0.0) + _PER_BYTE * _WEIGHT_BYTES.get(name, 1.0), 4)}
        for name, prices in target.kernels["product"].items()
    }
    return msgspec.structs.replace(target, kernels=target.kernels | {"product": products})


def print_errors(target: Target, counts: Mapping[tuple, int]) -> None:
    errors = defaultdict(list)
    for (shape, format_name, *_), found in counts.items():
        if isinstance(shape, LayerShape):
            price = target.layer_time(shape, format_name) - target.node
            errors[target.kernel_terms(shape, format_name)[0], format_name].append(price / NANOSECONDS_EACH / found - 1)
    for (kernel, format_name), found in sorted(errors.items()):
        typical, worst = statistics.median(map(abs, found)), max(found, key=abs)
        print(f"{kernel:14} {format_name:8} {len(found):3} shapes, off by {typical:4.0%}, at worst by {worst:+.0%}")


def rewritten(text: str, target: Target) -> str:
    """Return the file's opening comment and the target, with each layer's prices on one line."""
    comment = "".join(itertools.takewhile(lambda line: line.startswith("#"), text.splitlines(keepends=True)))
    document = tomllib.loads(target.to_toml())
    del document["name"]
    tables = "".join(
        f"\n[kernels.{kernel}]\n" + "".join(f"{name} = {_inline(prices)}\n" for name, prices in formats.items())
        for kernel, formats in document.pop("kernels").items()
    )
    rest = re.sub(
        r"\[\n(.*?),\n\]", lambda found: f"[{' '.join(found[1].split())}]", tomli_w.dumps(document), flags=re.S
    )
    return comment + rest + tables


def _inline(prices: Mapping[str, float]) -> str:
    return "{ " + ", ".join(f"{term} = {price:g}" for term, price in prices.items()) + " }"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the price file to bring up to date")
    parser.add_argument("runner", nargs="+", help="the command that runs models and counts their instructions")
    arguments = parser.parse_args()
    target = load_target(str(arguments.file))
    counts, node = survey(arguments.runner, target)
    target = priced(target, counts, node)
    print_errors(target, counts)
    arguments.file.write_text(rewritten(arguments.file.read_text(), with_memory(target)))


if __name__ == "__main__":
    main()
