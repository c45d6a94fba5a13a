"""What onnxruntime's profiler saw of each kernel."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort

from qtool.feeds import Feed
from qtool.runtime.scratch import scratch_folder
from qtool.runtime.session import Session

_NAME = re.compile(r'(?<="name" :)"(.*)"(?=,"args")')


class KernelCall(NamedTuple):
    run: int  # the index of the feed
    node: str
    op: str
    microseconds: float
    written_bytes: int


def profile_calls(model: ir.Model | Path, feeds: Iterable[Feed], threads: int) -> list[KernelCall]:
    with scratch_folder() as folder:

        def enable(options: ort.SessionOptions) -> None:
            options.enable_profiling = True
            options.profile_file_prefix = str(folder / "profile")

        session = Session(model, threads, enable)
        for feed in feeds:
            session.run(feed)
        return list(_calls(Path(session.runtime.end_profiling())))


def _calls(path: Path) -> Iterator[KernelCall]:
    run = 0
    with path.open(errors="replace") as file:
        for line in file:
            if not (event := _event(line.strip().rstrip(","))):
                continue
            if event["name"] == "model_run":
                run += 1
            elif event["name"].endswith("_kernel_time"):
                node, details = event["name"].removesuffix("_kernel_time"), event["args"]
                yield KernelCall(run, node, details["op_name"], event["dur"], int(details.get("output_size", 0)))


def _event(line: str) -> dict[str, Any] | None:
    """Return None for the file's brackets. Older releases write a node's name unescaped."""
    with suppress(ValueError):
        return json.loads(line, strict=False)
    with suppress(ValueError):
        return json.loads(_NAME.sub(lambda name: json.dumps(name[1]), line), strict=False)
    return None
