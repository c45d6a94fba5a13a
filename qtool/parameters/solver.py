"""Working out the numbers that a plan needs."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from qtool.config.schema import METHODS
from qtool.formats.format import NodePlan
from qtool.formats.parameters import LayerParameters, Parameters, QuantizedWeight
from qtool.graph.query import constant_at, input_at, operand, rank_of
from qtool.numerics.moments import Moments
from qtool.numerics.ranges import DEFAULT_PERCENTILE, QuantParams, choose_range
from qtool.numerics.rotation import rotate_in_place, rotated, rotated_moment
from qtool.numerics.weights import row_chunks, scales_for_bias
from qtool.ops.layer import BIAS, TABLE, Layer, Weight
from qtool.ops.patterns.gains import gain_positions
from qtool.parameters.activations import ActivationData, Scaling
from qtool.parameters.trained import TrainedRanges, covering
from qtool.plan.node_info import NodeInfo, weight_count
from qtool.plan.types import Observer, Plan
from qtool.runtime.scratch import kept_on_disk
from qtool.runtime.workers import for_each

_CACHE_BYTES = 320 << 20  # for other roundings of the weights, which the search may come back to
_LEAST_VARIANTS = 2  # of each weight; where memory has no room for them, they stay on disk
_FOR_A_THREAD = 1 << 18  # weights; on fewer, numpy hardly lets go of Python's lock
GPTQ_COST = 4  # GPTQ takes this many times as long as rounding to nearest


class ParameterSolver:
    """Works out the parameters of plans. It remembers ranges and rounded weights, which most plans have in common."""

    def __init__(self, activations: ActivationData) -> None:
        self._activations = activations
        self._ranges: dict[object, tuple[float, float]] = {}
        self._rounded: dict[str, dict[object, QuantizedWeight]] = defaultdict(dict)  # the latest use last
        weights = weight_count(activations.info)
        self._variants = int(np.clip(_CACHE_BYTES // max(weights, 1), _LEAST_VARIANTS, 16))
        self._on_disk = self._variants * weights > _CACHE_BYTES
        self._efforts: list[int] = []  # of each rounding, since threads can append and cannot add
        self._corrections: dict[object, np.ndarray] = {}
        self._trained = TrainedRanges(activations.info)

    @property
    def rounded(self) -> int:
        """How many weights it has rounded, for a budget to count."""
        return sum(self._efforts)

    def resolve(self, plan: Plan) -> Parameters:
        scalings, input_scalings, output_gains = self._scalings(plan)
        distinct = {id(observer): observer for observer in plan.observers.values()}
        by_observer = {
            key: self._params(observer, scalings).as_type(plan.activation_type) for key, observer in distinct.items()
        }
        quant_params = {tensor: by_observer[id(observer)] for tensor, observer in plan.observers.items()}

        layers = plan.layers()
        biases = {name: self._bias(layer) for name, layer in layers.items()}
        least_scales: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1, np.float32))
        for name, layer in layers.items():
            if plan.nodes[name].reads and (bias := biases[name]) is not None:
                needed = scales_for_bias(bias, quant_params[layer.input].scale)
                least_scales[layer.weights[0].name] = np.maximum(least_scales[layer.weights[0].name], needed)
        # Where the kernel is float, the gains are undone after the rounding, which they would only make coarser.
        in_codes = {
            name: scaling
            for name, scaling in input_scalings.items()
            if name in layers and (plan.nodes[name].int8 or layers[name].weights[0].layout.groups > 1)
        }
        resolved, owners = {}, _code_owners(plan, self._activations.info, in_codes)
        self._round_ahead(plan, owners.values(), in_codes)
        for name, layer in layers.items():
            weights, bias = [], biases[name]
            for weight in layer.weights:
                owner, its_weight = owners[name, weight.name]
                scaling = in_codes.get(owner)
                key, rounded = self._weight(owner, plan.nodes[owner], its_weight, scaling, least_scales[weight.name])
                if (layer.bias or layer.takes_bias) and layer.input in self._activations.tensors:
                    correction = self._bias_correction(name, plan.nodes[name], scaling, key, rounded)
                    bias = correction if bias is None else bias + correction
                weights.append(self._with_input_scales(rounded, weight, scaling, input_scalings.get(name)))
            if (gain := output_gains.get(name)) is not None:
                weights = [dataclasses.replace(weights[0], scales=(weights[0].scales.T * gain).T)]
                bias = None if bias is None else bias * gain
            resolved[name] = LayerParameters(tuple(weights), bias)
        in_float = [name for name in {**input_scalings, **output_gains} if name not in layers]
        rescaled = {name: self._rescaled(name, input_scalings.get(name), output_gains.get(name)) for name in in_float}
        gains = {
            layer.input: self._activations.gains(scalings[layer.input]).reshape(-1, *[1] * _spatial_axes(layer))
            for layer in layers.values()
            if (own := plan.gains.get(layer.input)) and own.strength and not own.folded_into
        }
        turned = {tensor: scaling for tensor, scaling in scalings.items() if scaling.block}
        rotations = {tensor: (len(self._activations.gains(own)), own.block) for tensor, own in turned.items()}
        return Parameters(quant_params, gains, resolved, rescaled, plan.activation_type, rotations)

    def _round_ahead(self, plan: Plan, owners: Iterable[tuple[str, Weight]], scalings: Mapping[str, Scaling]) -> None:
        """Round the large weights on all threads, for `_weight` to find."""
        large = {
            weight.name: (name, weight) for name, weight in owners if math.prod(weight.layout.shape) > _FOR_A_THREAD
        }
        if self._activations.threads == 1 or len(large) < 2:
            return
        for name, weight in large.values():  # what is worked out on first use must not be raced for
            self._moments(plan.nodes[name], weight)
            if name in scalings:
                self._activations.gains(scalings[name])

        def round_one(job: tuple[str, Weight]) -> None:
            self._weight(job[0], plan.nodes[job[0]], job[1], scalings.get(job[0]), np.zeros(1, np.float32))

        for_each(round_one, list(large.values()), self._activations.threads)

    def _moments(self, planned: NodePlan, weight: Weight) -> Moments | None:
        """Return what GPTQ needs, if the layer is to be rounded that way."""
        assert planned.layer
        # On an output layer it adds to the error of the table that shares its codes, which pays only below 8 bits.
        spares_table = planned.layer.tied and planned.format.bits >= 8
        if planned.choice.rounding != "compensated" or not planned.layer.input or spares_table:
            return None
        moments = self._activations.moments(weight.name)
        return moments if moments and moments.depth == weight.layout.depth else None  # a shared weight has two depths

    def _with_input_scales(
        self, rounded: QuantizedWeight, weight: Weight, in_codes: Scaling | None, of_input: Scaling | None
    ) -> QuantizedWeight:
        """Add the scales that a weight needs if its input has other gains than its codes were rounded for."""
        if in_codes == of_input:
            return rounded
        gains = [self._activations.gains(scaling) if scaling else 1 for scaling in (in_codes, of_input)]
        axes_after = len(weight.layout.shape) - 1 - weight.layout.order[-1]
        scales = np.reshape(gains[0] / gains[1], (-1, *[1] * axes_after))
        return dataclasses.replace(rounded, input_scales=scales, rotation=in_codes.block if in_codes else 0)

    def _scalings(self, plan: Plan) -> tuple[dict[str, Scaling], dict[str, Scaling], dict[str, np.ndarray]]:
        """Return the scaling of each tensor, the one that each layer undoes, and the gains of each node's output."""
        of_tensors = {
            tensor: self._activations.smoothing(tensor, gain.strength, gain.block)
            for tensor, gain in plan.gains.items()
        }
        of_inputs = {
            name: of_tensors[planned.layer.input]
            for name, planned in plan.nodes.items()
            if planned.int8 and planned.layer and planned.layer.input in of_tensors
        }
        of_outputs = {gain.folded_into: of_tensors[tensor] for tensor, gain in plan.gains.items() if gain.folded_into}
        for group in plan.equalized():
            if scaling := self._activations.equalization(group):
                of_tensors |= dict.fromkeys(group.tensors, scaling)
                of_inputs |= dict.fromkeys(group.readers, scaling)
                of_outputs |= dict.fromkeys(group.producers, scaling)
        return of_tensors, of_inputs, {name: self._activations.gains(scaling) for name, scaling in of_outputs.items()}

    def _rescaled(self, name: str, undone: Scaling | None, gains: np.ndarray | None) -> dict[int, np.ndarray]:
        """Return the new constants of a float layer or a normalization that applies or undoes gains."""
        info, factors = self._activations.info[name], np.float32(1) if gains is None else gains
        if info.layer is None:
            return {position: constant_at(info.node, position) * factors for position in gain_positions(info.node)}
        weight = info.layer.weights[0]
        bias = {BIAS: constant_at(info.node, BIAS) * factors} if input_at(info.node, BIAS) else {}
        return bias | {
            weight.position: weight.layout.weight(self._rows(name, weight, undone)[0] * np.reshape(factors, (-1, 1)))
        }

    def _params(self, observer: Observer, scalings: Mapping[str, Scaling]) -> QuantParams:
        trained = [] if any(map(scalings.get, observer.tensors)) else self._trained.among(observer.tensors)
        method = observer.choice.method if observer.choice.method in METHODS else METHODS[0]
        percentile = observer.choice.percentile or DEFAULT_PERCENTILE
        ends = list(observer.fills)
        for tensor in (name for name in observer.tensors if not trained or name not in self._trained.clipped):
            key = tensor, scalings.get(tensor), method, percentile
            if key not in self._ranges:
                self._ranges[key] = choose_range(*self._activations.distribution(*key[:2]), str(method), percentile)
            ends += self._ranges[key]
        return covering(trained, min(ends), max(ends))

    def _bias(self, layer: Layer) -> np.ndarray | None:
        return constant_at(self._activations.info[layer.bias[0]].node, layer.bias[1]) if layer.bias else None

    def _rows(self, name: str, weight: Weight, scaling: Scaling | None) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the rows with the input's gains and rotation undone, and those gains along a row, per group."""
        info = self._activations.info[name]
        rows = weight.layout.rows(constant_at(info.node, weight.position))
        if scaling is None:
            return rows, None
        along = weight.layout.spread(self._activations.gains(scaling))
        divisors = along if len(along) == 1 else np.repeat(along, len(rows) // len(along), axis=0)
        is_copy = isinstance(operand(info.node, weight.position).const_value, ir.ExternalTensor)  # read for this call
        rows = np.divide(rows, divisors, out=rows if is_copy else None)
        return rotate_in_place(rows, scaling.block), along

    def _weight(
        self, name: str, planned: NodePlan, weight: Weight, scaling: Scaling | None, least_scales: np.ndarray
    ) -> tuple[object, QuantizedWeight]:
        form = planned.weight_format
        assert form
        moments = self._moments(planned, weight)

        def rounded(floor: np.ndarray | float) -> QuantizedWeight:
            rows, along = self._rows(name, weight, scaling)
            self._efforts.append(rows.size * (GPTQ_COST if moments else 1))
            centred = planned.layer is not None and bool(planned.layer.bias or planned.layer.takes_bias)
            blocks = moments.blocks(None if along is None else along[0], centred=centred) if moments else None
            blocks = blocks and [rotated_moment(block, scaling.block if scaling else 0) for block in blocks]
            found = form.quantize(rows, weight.layout, blocks, floor)
            is_large = self._on_disk and found.codes.size > _FOR_A_THREAD
            return dataclasses.replace(found, codes=kept_on_disk(found.codes)) if is_large else found

        def remembered(key: tuple[object, ...], floor: np.ndarray | float) -> QuantizedWeight:
            known = self._rounded[weight.name]
            known[key] = known.pop(key) if key in known else rounded(floor)
            if len(known) > self._variants:
                del known[next(iter(known))]
            return known[key]

        key: tuple[object, ...] = weight.name, weight.layout, form.rounding(weight.layout), scaling, moments is not None
        found = remembered(key, 0.0)
        if least_scales.any() and found.scales.ndim == 1 and (found.scales < least_scales).any():
            key = (*key, least_scales.tobytes())
            found = remembered(key, least_scales)
        return key, found

    def _bias_correction(
        self, name: str, planned: NodePlan, scaling: Scaling | None, key: object, rounded: QuantizedWeight
    ) -> np.ndarray:
        """Return what the rounding of the weights takes from each output on average."""
        if (name, key) not in self._corrections:
            layer, form = planned.layer, planned.weight_format
            assert layer and form
            weight = layer.weights[0]
            layout, mean = weight.layout, self._activations.mean(layer.input, layer.channel_axis)
            correction = np.zeros(layout.channels, np.float32)
            if mean is not None:
                rows, along = self._rows(name, weight, scaling)
                inputs = (layout.spread(mean) * (1 if along is None else along)).astype(np.float32)
                inputs = rotated(inputs, scaling.block if scaling else 0)
                for part in row_chunks(*rows.shape) if layout.groups == 1 else [slice(None)]:
                    errors = (rows[part] - form.restore(rounded, layout, part)).reshape(layout.groups, -1, layout.depth)
                    correction[part] = np.einsum("gnk,gk->gn", errors, inputs).ravel()
            self._corrections[name, key] = correction
        return self._corrections[name, key]


def _spatial_axes(layer: Layer) -> int:
    return len(layer.weights[0].layout.shape) - 2


def _code_owners(
    plan: Plan, info: Mapping[str, NodeInfo], scalings: Mapping[str, Scaling]
) -> dict[tuple[str, str], tuple[str, Weight]]:
    """Return for each layer and weight the layer whose codes it takes, so that a shared weight is stored once.

    An integer kernel needs codes of its own kind, for its own input. A table or a float layer takes any of its sort.
    """
    layers = sorted(
        plan.layers().items(),
        key=lambda item: (not plan.nodes[item[0]].format.own_kernel, not plan.nodes[item[0]].reads),
    )
    first: dict[object, tuple[str, Weight]] = {}
    owners = {}
    for name, layer in layers:
        form = plan.nodes[name].weight_format
        assert form
        for weight in layer.weights:
            rounding = form.rounding(weight.layout)
            sort = weight.name, weight.layout.order, rounding if isinstance(rounding, str) else None
            found = first.get(sort) if not form.own_kernel and name not in scalings else None
            if found and (own := scalings.get(found[0])) and own.block and not _can_rotate_back(info[name]):
                found = None
            owners[name, weight.name] = found or first.setdefault((*sort, rounding, scalings.get(name)), (name, weight))
            first.setdefault(sort, (name, weight))
    return owners


def _can_rotate_back(info: NodeInfo) -> bool:
    """A float layer undoes the rotation of shared codes as the model loads, and a look-up on the rows that it takes."""
    return info.layer is not None and (info.layer.kind != TABLE or rank_of(info.node.inputs[1]) is not None)
