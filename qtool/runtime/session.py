"""Running a model on onnxruntime's CPU provider, with the options that a user gets by default."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort
from google.protobuf.message import DecodeError

from qtool.feeds import Feed, Outputs
from qtool.files import cause_of
from qtool.runtime.memory import make_room_for
from qtool.runtime.scratch import no_room, on_disk, scratch_folder

Configure = Callable[[ort.SessionOptions], None]

# The calling thread works or spins for as long as a run lasts, so its CPU time leaves out a busy machine. Windows
# counts that in ticks of 16 ms.
clock = time.perf_counter if platform.system() == "Windows" else time.thread_time
TURN_SECONDS = 0.02  # how long one session is timed before the next takes over

_FATAL_ONLY = 4
_PROBE_BYTES = 64 << 10
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S*/onnxruntime/\S+:\d+ (?:[^(]*\(.*?\)(?: const)? )?"
)


class RuntimeRefusal(Exception):
    """onnxruntime could not load or run a model. Whose fault that is depends on who made the model."""

    def __init__(self, error: Exception) -> None:
        super().__init__(" ".join(_BOILERPLATE.sub("", str(error)).split())[:400].rstrip(". "))


class Session:
    """A loaded model. `threads` of 0 leaves the count to onnxruntime."""

    def __init__(self, model: ir.Model | Path, threads: int = 0, configure: Configure | None = None) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        if configure:
            configure(options)
        if isinstance(model, ir.Model):
            make_room_for(model)
        with on_disk(model) as path:
            try:
                self.runtime = ort.InferenceSession(
                    str(path), options, providers=["CPUExecutionProvider"], enable_fallback=False
                )
            except Exception as error:  # onnxruntime's errors share no narrower base class
                raise RuntimeRefusal(error) from error
        inputs = (*self.runtime.get_inputs(), *self.runtime.get_overridable_initializers())
        self.input_names: list[str] = [value.name for value in inputs]
        self.output_names: list[str] = [output.name for output in self.runtime.get_outputs()]

    def run(self, feed: Feed) -> Outputs:
        try:
            return dict(zip(self.output_names, self.runtime.run(None, feed), strict=True))
        except Exception as error:
            raise RuntimeRefusal(error) from error

    def milliseconds(self, feeds: Sequence[Feed]) -> float:
        """Return the time of a feed, from one turn of runs."""
        self.run(feeds[0])  # brings its weights back into the cache, and outlasts another's spinning threads
        start, done = clock(), 0
        while not done or clock() - start < TURN_SECONDS:
            for feed in feeds:
                self.run(feed)
            done += len(feeds)
        return 1000 * (clock() - start) / done


def without_arena(options: ort.SessionOptions) -> None:
    """Configure a session that traces tensors, so that it holds no memory or CPU between runs."""
    # An arena keeps its peak size for every shape, and spinning threads would slow the code that reads the tensors.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")


def for_few_runs(options: ort.SessionOptions) -> None:
    """Turn off the packing of weights, which would take longer than it saves and hold them twice."""
    options.add_session_config_entry("session.disable_prepacking", "1")


def unoptimized(options: ort.SessionOptions) -> None:
    """Configure a session that runs once to take the graph as it is written."""
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for_few_runs(options)
    options.enable_cpu_mem_arena = False


def fusing_signed(options: ort.SessionOptions) -> None:
    """Configure a session to fuse signed activations as on Arm. On x86, the kernels that result are slow."""
    options.add_session_config_entry("session.qdqisint8allowed", "1")


def open_optimized(
    model: ir.Model | Path, threads: int = 0, configure: Configure | None = None
) -> tuple[Session, onnx.GraphProto]:
    """Return a default session, and the graph that it really runs, without the content of its large weights."""
    with scratch_folder() as folder:
        path = folder / "optimized.onnx"

        def keep_graph(options: ort.SessionOptions, *, apart: bool = True) -> None:
            options.optimized_model_filepath = str(path)
            if apart:
                options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            if configure:
                configure(options)

        try:
            try:
                session = Session(model, threads, keep_graph)
            except RuntimeRefusal as error:
                if "Unsupported type" not in str(error):
                    raise
                # Older releases cannot write the weights apart if one of them holds strings.
                session = Session(model, threads, lambda options: keep_graph(options, apart=False))
            optimized = onnx.load(path, load_external_data=False)
        except (RuntimeRefusal, DecodeError, OSError) as error:
            _check_disk_space(path)
            raise error if isinstance(error, RuntimeRefusal) else no_room(error) from None
        if not optimized.opset_import:  # it is written after the graph
            raise no_room("the disk is full")
        return session, optimized.graph


def _check_disk_space(path: Path) -> None:
    """Raise InputError if the files that onnxruntime wrote cannot grow. It does not say why a write failed."""
    try:
        for written in (path, path.with_name("weights")):
            with written.open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        raise no_room(cause_of(error)) from error
