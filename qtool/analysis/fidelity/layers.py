"""Measures the error along the graph, by comparing on a few feeds the tensors that have one name in both models.

Only tensors that exist at run time are shown, so that looking at them undoes no fusion: the codes that an int8
kernel writes, and the float results of the other kernels.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qtool.analysis.execution.inspected import InspectedModel
from qtool.analysis.fidelity.comparison import Distribution, LayerError
from qtool.analysis.quantized import is_quantizer, output_scale
from qtool.feeds import Feeds
from qtool.graph.query import bodies, defined_in, input_at, name_of, read_by, sole_reader
from qtool.metrics.padding import Padding, real_key
from qtool.numerics.fidelity import EXACT_DB, ErrorMeter, noise_ratio
from qtool.numerics.ranges import QuantParams
from qtool.ops.kernels import CLAMPS, DEQUANTIZE
from qtool.ops.patterns.plateaus import WHOLE_LINE, useful_range
from qtool.ops.table import spec_of
from qtool.passes.padding.packing import BORROWED, PACKED
from qtool.passes.padding.tokens import KEPT_TOKENS
from qtool.runtime.trace import Tracer

_FEEDS = 8
_WORST = 8
_BINS = 64
_MASK = np.float32(-1e8)  # a lower value only stands for "never", and its size would hide every error beside it
_UNSCALED = np.float32(1)
_HARMLESS_NOISE = 0.003  # ranks layers by loss in SQNR, discounting what is lost while it is still above 25 dB

Trace = Mapping[str, list[np.ndarray]]


@dataclass(eq=False)
class _Probe:
    """`value` in the model is compared with `tensor` in the reference. The difference is put down to `node`."""

    node: ir.Node
    value: ir.Value
    tensor: str
    params: QuantParams | None
    error: ErrorMeter = field(default_factory=ErrorMeter)
    low: float = math.inf
    high: float = -math.inf
    useful: tuple[float, float] = WHOLE_LINE  # beyond this, what reads the tensor cannot tell values apart
    gains: np.ndarray | np.float32 = _UNSCALED  # what the model multiplies the tensor's channels by, on purpose
    packed: bool = False  # the model skips the tensor's padded positions

    def pairs(self, wanted: Trace, got: Trace) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the expected and the actual values of the tensor, both in float."""
        for reference, found in zip(wanted[self.tensor], got[name_of(self.value)], strict=False):
            if self.packed:
                reference = reference.reshape(-1, reference.shape[-1])[got[KEPT_TOKENS][0]]
            if reference.dtype.kind == "f" and reference.shape == found.shape:
                if not self.packed:
                    reference, found = (_without_padding(side, wanted, self.tensor) for side in (reference, found))
                if self.params:
                    with np.errstate(all="ignore"):
                        found = (found.astype(np.float32) - self.params.zero_point) * np.float32(self.params.scale)
                yield self.expected(reference), found.clip(*self.useful)

    def expected(self, reference: np.ndarray) -> np.ndarray:
        """Return the reference's tensor with the model's intended changes: its channel gains and harmless clipping."""
        return (reference * self.gains).clip(*self.useful)

    def add(self, wanted: np.ndarray, got: np.ndarray) -> None:
        real = _unmasked(wanted)
        if not real.all():
            wanted, got = wanted[real], got[real]
        if wanted.size:
            self.error.add(wanted, got)
            self.low, self.high = min(self.low, float(wanted.min())), max(self.high, float(wanted.max()))


def compare_layers(
    inspected: InspectedModel, reference: ir.Model, feeds: Feeds, rescaled: Mapping[str, int]
) -> tuple[tuple[LayerError, ...], tuple[LayerError, ...]]:
    """Return every compared tensor in graph order, and those where most error enters, with histograms."""
    tensors = {name_of(value): value for graph in reference.graphs() for value in defined_in(graph)}
    probes = list(_probes(inspected, _as_named_in(inspected.model, tensors)))
    if not probes:
        return (), ()
    before = Tracer(reference, {probe.tensor for probe in probes}, inspected.threads, may_saturate=False)
    after = Tracer(inspected.model, {KEPT_TOKENS, *(name_of(probe.value) for probe in probes)}, inspected.threads)
    padding = Padding(reference.graph, tensors=[tensors[probe.tensor] for probe in probes])

    def both() -> Iterator[tuple[Trace, Trace]]:
        return zip(_traces(before, feeds, padding), _traces(after, feeds), strict=True)

    names = {probe: probe.tensor + PACKED * probe.packed for probe in probes}  # as the stored decisions have them
    if axes := {probe: rescaled[name] for probe, name in names.items() if name in rescaled}:
        _fit_gains(axes, both())
    for traces in both():
        for probe in probes:
            for pair in probe.pairs(*traces):
                probe.add(*pair)
    compared = {probe.value: probe for probe in probes if probe.error.signal}
    layers = _along_the_graph(inspected.model, compared)
    lossy = (value for value in layers if _loss(layers[value]) > 1.001)
    worst = sorted(lossy, key=lambda value: -_loss(layers[value]))[:_WORST]
    histograms = _histograms([compared[value] for value in worst], _traces(before, feeds, padding))
    described = zip(worst, histograms, strict=True)
    return tuple(layers.values()), tuple(dataclasses.replace(layers[v], histogram=h) for v, h in described)


def _fit_gains(axes: Mapping[_Probe, int], traces: Iterator[tuple[Trace, Trace]]) -> None:
    """Estimate the channel gains from the tensors by least squares, since they are folded into the weights."""
    sums: dict[_Probe, np.ndarray] = {}
    for pair in traces:
        for probe, channels in axes.items():
            for wanted, got in probe.pairs(*pair):
                others = tuple(axis for axis in range(wanted.ndim) if channels not in (axis, axis - got.ndim))
                found = [(wanted * factor).sum(others, np.float64, keepdims=True) for factor in (got, wanted)]
                sums[probe] = sums.get(probe, 0) + np.stack(found)
    for probe, (products, squares) in sums.items():
        probe.gains = np.divide(products, squares, out=np.ones_like(squares), where=products > 0).astype(np.float32)


def _without_padding(array: np.ndarray, trace: Trace, tensor: str) -> np.ndarray:
    """Return the real tokens as one row, so that the channels keep their axis."""
    return array[real[0]][None] if (real := trace.get(real_key(tensor))) else array


def _unmasked(array: np.ndarray) -> np.ndarray:
    return (array > _MASK) & np.isfinite(array)


def _as_named_in(model: ir.Model, tensors: Mapping[str, ir.Value]) -> Mapping[str, ir.Value]:
    """Return the reference's tensors by the names that they have in a model that may skip padding."""
    own = {name_of(value) for value in defined_in(model.graph)}
    if KEPT_TOKENS not in own or KEPT_TOKENS in tensors:
        return tensors
    # An output that keeps its name beside a renamed tensor has been zeroed at padded positions.
    same = {name: value for name, value in tensors.items() if own.isdisjoint([name + PACKED, name + BORROWED])}
    return {name + PACKED: value for name, value in tensors.items()} | same


def _probes(inspected: InspectedModel, in_reference: Mapping[str, ir.Value]) -> Iterator[_Probe]:
    execution = inspected.execution
    surviving = {name for kernel_node in execution.nodes for name in kernel_node.node.output}
    for node in inspected.model.graph.all_nodes():
        if node in execution.constants or not node.outputs or node not in execution.optimized_of:
            continue
        value, owner = node.outputs[0], execution.optimized_of[node].origin or node
        if params := output_scale(node):
            source = input_at(node, 0) if is_quantizer(node) else None
            restored = [r.outputs[0] for r in value.consumers() if r.op_type == DEQUANTIZE]
            # A graph output's name goes to the DQ; onnxruntime's QLinear form adds a suffix to the float name.
            names = [name_of(v) for v in (source, *restored) if v] + [name_of(value).removesuffix("_quantized")]
            if owner is node and source is not None:
                owner = source.producer() or node
            if tensor := next((name for name in names if name in in_reference), None):
                # A range that starts at zero may stand in for the Relu that the reference has next.
                clamp = sole_reader(in_reference[tensor], *CLAMPS) if params.bounds()[0] >= 0 else None
                compared = clamp.outputs[0] if clamp else in_reference[tensor]
                packed = tensor != in_reference[tensor].name
                yield _Probe(owner, value, name_of(compared), params, useful=useful_range(compared), packed=packed)
        elif value.name in in_reference and _computes(node):
            exists = value.name in surviving or value.is_graph_output()
            if exists and not (value.consumers() and all(map(is_quantizer, value.consumers()))):
                tensor = name_of(in_reference[name_of(value)])
                yield _Probe(owner, value, tensor, None, packed=tensor != value.name)


def _computes(node: ir.Node) -> bool:
    spec = spec_of(node)
    return not (spec.converts or spec.moves_data or spec.reads_shape)


def _traces(tracer: Tracer, feeds: Feeds, padding: Padding | None = None) -> Iterator[Trace]:
    """Yield the traced tensors for each feed, and their real positions. Each result is valid only until the next."""
    seen: dict[str, list[np.ndarray]] = defaultdict(list)
    first = itertools.islice(feeds, _FEEDS)
    run = functools.partial(tracer.run, visit=lambda name, array: seen[name].append(array))
    for feed, _ in feeds.workload.calls(run, first):
        once = {name: arrays[0] for name, arrays in seen.items() if len(arrays) == 1}
        seen |= {
            real_key(name): [real] for name, real in (padding.real_positions(feed, once) if padding else {}).items()
        }
        yield seen
        seen.clear()


def _along_the_graph(model: ir.Model, compared: Mapping[ir.Value, _Probe]) -> dict[ir.Value, LayerError]:
    sqnr: dict[ir.Value | None, float] = {}
    layers = {}

    def walk(graph: ir.Graph) -> None:
        for node in graph:
            inputs = read_by(node)
            for body in bodies(node):
                walk(body)
                inputs.extend(body.outputs)
            shape_only = spec_of(node).reads_shape
            incoming = EXACT_DB if shape_only else min((sqnr.get(v, EXACT_DB) for v in inputs), default=EXACT_DB)
            for value in node.outputs:
                sqnr[value] = incoming
                if probe := compared.get(value):
                    sqnr[value] = probe.error.sqnr_db
                    ends = probe.params.bounds() if probe.params and math.isfinite(probe.params.scale) else None
                    owner = probe.node
                    layers[value] = LayerError(name_of(owner), owner.op_type, probe.tensor, sqnr[value], incoming, ends)

    walk(model.graph)
    return layers


def _loss(layer: LayerError) -> float:
    after, before = (min(noise_ratio(db), 1.0) + _HARMLESS_NOISE for db in (layer.sqnr_db, layer.input_sqnr_db))
    return after / before


def _histograms(probes: list[_Probe], traces: Iterator[Trace]) -> list[Distribution]:
    ends = [(p.low, p.high) if p.high > p.low else (p.low - abs(p.low) - 1, p.high + abs(p.high) + 1) for p in probes]
    counts, clipped = np.zeros((len(probes), _BINS), np.int64), [0] * len(probes)
    for seen in traces if probes else ():
        for index, probe in enumerate(probes):
            for array in seen[probe.tensor]:
                real = _without_padding(array, seen, probe.tensor)
                values = probe.expected(real)[_unmasked(real)].astype(np.float64)
                counts[index] += np.histogram(values, _BINS, ends[index])[0]
                if probe.params:
                    low, high = probe.params.bounds()
                    margin = min(probe.params.scale / 2, (probe.high - probe.low) / _BINS)
                    clipped[index] += int(np.count_nonzero((values < low - margin) | (values > high + margin)))
    return [
        Distribution(*pair, tuple(row.tolist()), 100 * outside / max(int(row.sum()), 1) if probe.params else None)
        for probe, pair, row, outside in zip(probes, ends, counts, clipped, strict=True)
    ]
