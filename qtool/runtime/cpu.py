"""The CPU's name, and the instruction sets that decide how int8 kernels behave on it."""

import functools
import platform
from pathlib import Path

import numpy as np

# As Linux names them, then as NumPy does on the other systems.
_FEATURES = {
    "AVX2": {"avx2", "AVX2", "X86_V3"},
    "AVX-512": {"avx512bw", "AVX512_SKX", "X86_V4"},
    "VNNI": {"avx512_vnni", "avx_vnni", "AVX512_CLX", "AVX512_ICL"},
    "AMX": {"amx_int8"},
    "NEON": {"asimd", "ASIMD"},
    "DotProd": {"asimddp", "ASIMDDP"},
    "I8MM": {"i8mm"},
}


@functools.cache
def _cpuinfo() -> dict[str, str]:
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def cpu_name() -> str:
    return _cpuinfo().get("model name") or platform.processor() or platform.machine()


def int8_features() -> tuple[str, ...]:
    flags = set((_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split())
    if not flags:
        found = np.show_config(mode="dicts").get("SIMD Extensions", {})
        flags = {*found.get("baseline", ()), *found.get("found", ())}
    return tuple(name for name, spellings in _FEATURES.items() if flags & spellings)
