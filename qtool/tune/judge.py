"""Scoring candidates against the float model's outputs, with the parts of a joined output scored apart."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed, Outputs
from qtool.graph.query import attribute, constant, is_float, name_of, operand, producer
from qtool.graph.session import Session, run_stream
from qtool.graph.trace import Tracer
from qtool.numerics.fidelity import ErrorMeter

# The noise power over the signal power of each output, and of each part of a joined one.
Noise = dict[str, float]

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast")
_LIKE_MAGNITUDE = 4  # parts within this factor of each other are judged as one


class Judge:
    def __init__(self, model: ir.Model, feeds: Sequence[Feed], state: Mapping[str, str], threads: int) -> None:
        self.feeds, self.state, self.threads = feeds, state, threads
        joined = {name_of(value): found for value in model.graph.outputs if (found := _joins(value))}
        tracer = Tracer(model, {name_of(value) for found in joined.values() for value in found}, threads)
        self._wanted: list[Outputs] = []
        self._labels: list[dict[str, np.ndarray]] = []
        shapes: dict[str, tuple[int, ...]] = {}

        def run(feed: Feed) -> Outputs:
            return tracer.run(feed, lambda name, array: shapes.update({name: array.shape}))

        for _, outputs in run_stream(run, feeds, state):
            self._wanted.append(outputs)
            self._labels.append({name: _label(found[0], found, shapes) for name, found in joined.items()})
        self._parts = {name: self._group_parts(name, found) for name, found in joined.items()}

    def noise(self, model: ir.Model | Session, count: int | None = None) -> Noise:
        """On the first `count` feeds, or on all."""
        session = model if isinstance(model, Session) else Session(model, self.threads)
        meters: dict[str, ErrorMeter] = defaultdict(ErrorMeter)
        results = run_stream(session.run, self.feeds[:count], self.state)
        for (_, got), wanted, labels in zip(results, self._wanted, self._labels, strict=False):
            for name, output in wanted.items():
                meters[name].add(output, got[name])
                for part, members in self._parts.get(name, {}).items():
                    if np.shape(got[name]) == output.shape:
                        chosen = np.isin(labels[name], members)
                        meters[part].add(output[chosen], got[name][chosen])
        return {name: meter.ratio for name, meter in meters.items()}

    def _group_parts(self, output: str, values: list[ir.Value]) -> dict[str, list[int]]:
        power, count = np.zeros(len(values)), np.zeros(len(values))
        for wanted, labels in zip(self._wanted, self._labels, strict=True):
            squares = np.square(np.nan_to_num(wanted[output], posinf=0, neginf=0), dtype=np.float64)
            power += np.bincount(labels[output].ravel(), squares.ravel(), len(values))
            count += np.bincount(labels[output].ravel(), minlength=len(values))
        groups: dict[str, list[int]] = {}
        least = math.inf
        for magnitude, index in sorted(
            ((math.sqrt(power[i] / count[i]), i) for i in np.flatnonzero(power)), reverse=True
        ):
            if magnitude < least:
                least, members = magnitude / _LIKE_MAGNITUDE, groups.setdefault(f"{output} ({values[index].name})", [])
            members.append(int(index))
        return groups if len(groups) > 1 else {}


def _sources(value: ir.Value) -> list[ir.Value]:
    if node := producer(value, "Concat"):
        return [source for source in node.inputs if source is not None]
    node = producer(value, "Transpose", *_RESHAPES)
    return [operand(node, 0)] if node else []


def _joins(output: ir.Value) -> list[ir.Value]:
    """The output and the tensors that are only rearranged to make it, if a Concat is among the steps."""
    found = {output: None}
    pending = [(output, 0)]
    while pending:
        value, depth = pending.pop()
        for source in _sources(value) if depth < 12 else ():
            if source not in found:
                found[source] = None
                pending.append((source, depth + 1))
    numeric = is_float(output) or output.dtype == ir.DataType.FLOAT16
    return list(found) if numeric and any(producer(value, "Concat") for value in found) else []


def _label(value: ir.Value, known: list[ir.Value], shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
    """For each element of the value, the index of the tensor that it came from."""
    shape = shapes[name_of(value)] if (array := constant(value)) is None else array.shape
    sources, node = _sources(value), value.producer()
    if node is None or not sources or not all(source in known for source in sources):
        return np.full(shape, known.index(value), np.uint16)
    parts = [_label(source, known, shapes) for source in sources]
    if node.op_type == "Concat":
        return np.concatenate([part for part in parts if part.size] or parts[:1], attribute(node, "axis")).reshape(
            shape
        )
    return parts[0].transpose(attribute(node, "perm")) if node.op_type == "Transpose" else parts[0].reshape(shape)
