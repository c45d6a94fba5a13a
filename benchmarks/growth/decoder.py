"""The memory that quantizing a large language model takes, against its size."""

import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from benchmarks.case import Case, Workload
from benchmarks.growth.weights import HEADER, measured_rows
from benchmarks.markdown import table
from benchmarks.process import HERE

TEXTS, TOKENS = 16, 32


def measure_decoder(work: Path, gigabytes: float, presets: Sequence[str]) -> str:
    with tempfile.TemporaryDirectory(dir=work) as folder:
        case = Case(Path(folder))
        write_decoder(case, gigabytes)
        return table(HEADER, list(measured_rows(case, presets, work / "decoder")))


def write_decoder(case: Case, gigabytes: float) -> None:
    """A Llama with random weights, a vocabulary of 128,000 and a tied table, as optimum exports one with its cache."""
    sys.path.insert(0, str(HERE.parent / "tests"))
    from decoders import Sizes, feed_for, llama

    sizes = Sizes(vocabulary=128_000, heads=16, kv_heads=4, head_size=64, hidden=4096)
    block = sizes.width * (3 * sizes.hidden + 2 * sizes.width + 2 * sizes.kv_heads * sizes.head_size)
    sizes = replace(sizes, layers=max(math.ceil((gigabytes * 1e9 / 4 - sizes.vocabulary * sizes.width) / block), 1))
    model = llama(sizes, tied="transpose")
    case.store(Workload("tokens", [feed_for(model, TOKENS, seed=seed, sizes=sizes) for seed in range(TEXTS)], ()))
    onnx.save(model, case.model, save_as_external_data=True, location=f"{case.model.name}.data")
