"""Wrapping onnxruntime's methods, so that the recorders see each feed and the program sees no difference."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np

from .recorder import Recorder
from .staging import StagedModel, leave_note, note_opened, read_limits, read_swaps, source_of
from .tensors import Pointer, Unrecordable, tensors_of

_OPENED, _BOUND = "_qtool_opened", "_qtool_bound"
# The calling thread works for as long as a run lasts, and a busy machine does not add to its CPU time.
_clock = getattr(time, "thread_time", time.perf_counter)


class _OpenedModel:
    """What a session was made from. It is noted at once, as the program may change folder or delete the file."""

    def __init__(self, session: Any, model: Any) -> None:
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self.declared = {value.name: value.type for value in inputs}
        self.content = model if isinstance(model, bytes) else None
        self.source = source_of(model)


class _Hook:
    def __init__(self, staging: Path) -> None:
        self._staging, self._limits = staging, read_limits(staging)
        self._recorders: dict[str, Recorder] = {}
        self._noted: set[tuple[Path, str]] = set()

    def after_fork(self) -> None:
        """Give a forked child its own recorders, since a thread of the parent may have held their locks."""
        self._recorders = {}

    def write_counts(self) -> None:
        for recorder in list(self._recorders.values()):
            self.guarded(recorder, recorder.write_count)

    def guarded(self, recorder: Recorder | None, action: Callable[..., Any], *arguments: Any) -> Any:
        """Return the action's result, or None if it fails. A failure becomes a note, and never reaches the program."""
        try:
            return action(*arguments)
        except Unrecordable as error:
            text = f"feeds were left out, as {error}"
        except OSError as error:
            text = f"recording stopped early ({(error.strerror or str(error)).lower()})"
            if recorder:
                recorder.stopped = True
        except Exception as error:
            text = f"feeds were left out after a fault in recording ({type(error).__name__})"
        note = recorder.staged.folder if recorder else self._staging, text
        if note not in self._noted:
            self._noted.add(note)
            leave_note(*note)
        return None

    def opened(self, session: Any, path_or_bytes: Any, *_: Any, **__: Any) -> None:
        setattr(session, _OPENED, _OpenedModel(session, path_or_bytes))
        note_opened(self._staging, getattr(session, _OPENED).source)

    def _recorder(self, session: Any) -> Recorder:
        model = getattr(session, _OPENED, None)
        if model is None:
            raise Unrecordable("a session was not made from a file or from bytes")
        key = model.source.key
        if key not in self._recorders:
            recorder = Recorder(StagedModel(self._staging / key), self._limits)
            self.guarded(recorder, recorder.staged.create, model.source)
            if self._recorders.setdefault(key, recorder) is recorder and model.content and not recorder.stopped:
                self.guarded(recorder, recorder.staged.add_copy, model.content)
        return self._recorders[key]

    def recording(self, method: Callable[..., Any], feed_of: Callable[..., Mapping[str, Any]]) -> Callable[..., Any]:
        def consider(recorder: Recorder, session: Any, args: Any, kwargs: Any) -> Any:
            tensors = tensors_of(feed_of(*args, **kwargs), getattr(session, _OPENED).declared)
            return recorder.consider(tensors, copy=feed_of in _MAY_OVERWRITE)

        @functools.wraps(method)
        def run(session: Any, *args: Any, **kwargs: Any) -> Any:
            recorder = self.guarded(None, self._recorder, session)
            active = recorder is not None and not recorder.stopped
            pending = self.guarded(recorder, consider, recorder, session, args, kwargs) if active else None
            began = _clock()
            result = method(session, *args, **kwargs)  # a feed that the model refuses is not recorded
            seconds = _clock() - began
            if pending:
                self.guarded(recorder, recorder.keep, pending)
            if recorder:
                self.guarded(recorder, recorder.count_run, seconds)
            return result

        return run

    def followed_by(self, method: Callable[..., Any], observer: Callable[..., None]) -> Callable[..., Any]:
        @functools.wraps(method)
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self.guarded(None, lambda: observer(*args, **kwargs))
            return result

        return observed


def _swapping(method: Callable[..., None], swaps: Mapping[str, str]) -> Callable[..., None]:
    @functools.wraps(method)
    def open_session(session: Any, path_or_bytes: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(OSError, TypeError, ValueError):  # onnxruntime says what is wrong with it
            path_or_bytes = swaps.get(source_of(path_or_bytes).key, path_or_bytes)
        method(session, path_or_bytes, *args, **kwargs)

    return open_session


# These take the arguments of the methods that they watch, under the same names.
def _plain_feed(output_names: Any, input_feed: Any, *_: Any, **__: Any) -> Any:
    return input_feed


def _ort_values_feed(output_names: Any, input_dict_ort_values: Any, *_: Any, **__: Any) -> Any:
    return input_dict_ort_values


def _vector_feed(run_options: Any, feed_names: Any, feeds: Any, *_: Any, **__: Any) -> Any:
    return {name: feeds[index] for index, name in enumerate(feed_names)}


def _bound_feed(iobinding: Any, *_: Any, **__: Any) -> Any:
    return _bound(iobinding)


def _bound(binding: Any) -> dict[str, Any]:
    """Return a binding's inputs. They are read at each run, as a program may bind a buffer once and refill it."""
    return vars(binding).setdefault(_BOUND, {})


def _bind_array(binding: Any, name: str, arr_on_cpu: Any) -> None:
    # onnxruntime uses a contiguous array in place, and copies any other now.
    _bound(binding)[name] = np.asarray(arr_on_cpu, order="C")


def _bind_ort_value(binding: Any, name: str, ortvalue: Any) -> None:
    _bound(binding)[name] = ortvalue


def _bind_pointer(
    binding: Any, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
) -> None:
    _bound(binding)[name] = Pointer(device_type, tuple(map(int, shape)), int(buffer_ptr))


_MAY_OVERWRITE = (_bound_feed, _vector_feed)  # an output can be given the memory of an input
_RUNS: dict[str, Callable[..., Any]] = {
    "run": _plain_feed,
    "run_async": _plain_feed,
    "run_with_ort_values": _ort_values_feed,
    "run_with_ortvaluevector": _vector_feed,
    "run_with_iobinding": _bound_feed,
}
_BINDINGS: dict[str, Callable[..., None]] = {
    "bind_cpu_input": _bind_array,
    "bind_ortvalue_input": _bind_ort_value,
    "bind_input": _bind_pointer,
    "clear_binding_inputs": lambda binding: _bound(binding).clear(),
}


def attach(sessions: Any, staging: str) -> None:
    """Wrap the methods in `sessions`, the module that defines onnxruntime's classes. Old releases lack some."""
    hook = _Hook(Path(staging))
    sessions.InferenceSession.__init__ = hook.followed_by(sessions.InferenceSession.__init__, hook.opened)
    swaps = read_swaps(Path(staging))
    if swaps is not None:
        # As on a terminal, each line is written whole and at once. So processes neither mix nor lose their lines.
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    if swaps:
        sessions.InferenceSession.__init__ = _swapping(sessions.InferenceSession.__init__, swaps)
    for name, feed_of in _RUNS.items():
        with suppress(AttributeError):
            setattr(sessions.Session, name, hook.recording(getattr(sessions.Session, name), feed_of))
    for name, observer in _BINDINGS.items():
        with suppress(AttributeError):
            setattr(sessions.IOBinding, name, hook.followed_by(getattr(sessions.IOBinding, name), observer))
    atexit.register(hook.write_counts)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook.after_fork)
