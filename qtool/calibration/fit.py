"""Whether what a calibration file holds suits the model, so that a wrong file never passes for a fault later."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from qtool.calibration.collect import Wanted
from qtool.calibration.statistics import Calibration
from qtool.errors import InputError
from qtool.graph.load import ModelFile
from qtool.graph.query import input_specs, output_names
from qtool.runtime.session import RuntimeRefusal
from qtool.runtime.streamed import open_session
from qtool.runtime.trace import Tracer


def check_origin(calibration: Calibration, path: Path, source: ModelFile, fingerprint: str) -> None:
    if calibration.fingerprint != fingerprint:
        fact = f"was made for another model ('{calibration.model_name}' as it was then), not for {source.path}"
        raise InputError(path, fact, "run `qtool calibrate` on this model")
    types = {spec.name: spec.dtype for spec in input_specs(source.model, defaults_too=True)}
    required = {spec.name for spec in input_specs(source.model) if not spec.is_optional}
    state = calibration.workload.state
    if not (set(state) <= set(output_names(source.model)) and set(state.values()) <= set(types)):
        raise _damaged(path, "its state names no output or input of the model")
    whole, continuing = [*calibration.samples, *calibration.held_out[:1]], calibration.held_out[1:]
    for feeds, needed in ((whole, required), (continuing, required - set(state.values()))):
        if not all(needed <= set(feed) and all(a.dtype == types.get(n) for n, a in feed.items()) for feed in feeds):
            raise _damaged(path, "a feed in it does not suit the model's inputs")


def check_channels(calibration: Calibration, path: Path, model: ir.Model, wanted: Wanted, threads: int) -> None:
    def compare(name: str, array: np.ndarray) -> None:
        known = calibration.tensors[name].channels if name in calibration.tensors and array.size and array.ndim else {}
        if any(len(known[axis].low) != array.shape[axis % array.ndim] for axis in wanted[name] if axis in known):
            raise _damaged(path, f"'{name}' has other channels than in the model")

    try:
        Tracer(model, [name for name, axes in wanted.items() if axes], threads).run(calibration.samples[0], compare)
    except RuntimeRefusal as error:
        raise _damaged(path, f"the model fails on a feed in it: {error}") from error


def check_feeds(calibration: Calibration, path: Path, model: ir.Model, threads: int) -> None:
    """Runs every kept feed, so it is for finding the cause once a run has failed."""
    session = open_session(model, threads)
    try:
        for _ in calibration.workload.calls(session.run, (*calibration.samples, *calibration.held_out)):
            pass
    except RuntimeRefusal as error:
        raise _damaged(path, f"the model fails on a feed in it: {error}") from error


def _damaged(path: Path, fact: str) -> InputError:
    return InputError(path, f"is damaged ({fact})", "run `qtool calibrate` again")
