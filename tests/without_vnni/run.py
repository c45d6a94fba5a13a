"""Run a command in which onnxruntime sees neither VNNI nor AVX-512, and so takes the int8 kernels that can saturate.

The command gets a copy of onnxruntime in which each CPUID instruction is a breakpoint, and `cpuid.c` answers those.
Nothing is emulated, so it runs at full speed, on AMD as on Intel. It needs x86-64 Linux, gcc and objdump.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxruntime

from qtool.runtime.cpu import int8_features

HERE = Path(__file__).resolve().parent
MUST_SATURATE = "from qtool.runtime.saturation import can_saturate; raise SystemExit(not can_saturate())"
CPUID, BREAKPOINT_AND_NOP = b"\x0f\xa2", b"\xcc\x90"


def cpuid_offsets(library):
    """Return where the file has CPUID instructions. The same bytes also occur inside other instructions."""
    sections = subprocess.check_output(["objdump", "--section-headers", library], text=True)
    address, offset = (int(word, 16) for word in re.search(r" \.text +\w+ +(\w+) +\w+ +(\w+)", sections).groups())
    command = ["objdump", "--disassemble", "--section=.text", "--no-show-raw-insn", library]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as listing:
        found = subprocess.check_output(["grep", "-E", r":\s+cpuid\s*$"], stdin=listing.stdout, text=True)
    return [int(line.partition(":")[0], 16) - address + offset for line in found.splitlines()]


def environment_without_vnni(folder):
    package = shutil.copytree(Path(onnxruntime.__file__).parent, folder / "onnxruntime")
    (library,) = package.glob("capi/onnxruntime_pybind11_state*.so")
    code = bytearray(library.read_bytes())
    for offset in cpuid_offsets(library):
        assert code[offset : offset + len(CPUID)] == CPUID
        code[offset : offset + len(CPUID)] = BREAKPOINT_AND_NOP
    library.write_bytes(code)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "cpuid.so", HERE / "cpuid.c"], check=True)
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": search_path, "LD_PRELOAD": str(folder / "cpuid.so")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force", action="store_true", help="run the command on a CPU without VNNI too")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if "VNNI" not in int8_features() and not arguments.force:
        print("This CPU has no VNNI to hide.")
        return 0
    with tempfile.TemporaryDirectory() as folder:
        environment = environment_without_vnni(Path(folder))
        if subprocess.run([sys.executable, "-c", MUST_SATURATE], env=environment).returncode:
            return "error: VNNI could not be hidden from onnxruntime, whose int8 products are still exact"
        return subprocess.run(arguments.command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
