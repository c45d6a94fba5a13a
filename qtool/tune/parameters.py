"""The numbers that a plan needs: a grid per tensor, codes and scales per weight, a bias per layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qtool.config.schema import METHODS
from qtool.graph.query import constant_at
from qtool.numerics.ranges import DEFAULT_PERCENTILE, Grid, choose_range
from qtool.numerics.weights import round_compensated, round_nearest, row_scales, scales_for_bias
from qtool.rules.plan import Form, Layer, Observer, Plan, Step, Weight
from qtool.tune.evidence import Evidence


@dataclass(frozen=True)
class QuantizedWeight:
    """`codes` has the weight's own shape, and `scales` one entry per row."""

    codes: np.ndarray
    scales: np.ndarray


@dataclass(frozen=True)
class LayerParameters:
    weights: tuple[QuantizedWeight, ...]
    bias: np.ndarray | None  # float, and corrected for the rounding of the weights


@dataclass(frozen=True)
class Parameters:
    grids: Mapping[str, Grid]
    gains: Mapping[str, np.ndarray]
    layers: Mapping[str, LayerParameters]


class Resolver:
    """Works out the parameters of plans. It remembers ranges and rounded weights, which most plans have in common."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._ranges: dict[object, tuple[float, float]] = {}
        self._rounded: dict[object, QuantizedWeight] = {}
        self._drifts: dict[object, np.ndarray] = {}

    def resolve(self, plan: Plan) -> Parameters:
        strengths = {tensor: self._evidence.strength(tensor, gain.strength) for tensor, gain in plan.gains.items()}
        gains = {tensor: self._evidence.gains(tensor, strength) for tensor, strength in strengths.items()}
        stand_ins = {before: tensor for tensor, gain in plan.gains.items() for before in gain.upstream}
        distinct = {id(observer): observer for observer in plan.observers.values()}
        by_observer = {key: self._grid(observer, strengths, stand_ins) for key, observer in distinct.items()}
        grids = {tensor: by_observer[id(observer)] for tensor, observer in plan.observers.items()}
        output_gains = {gain.folded_into: gains[tensor] for tensor, gain in plan.gains.items()}

        layers = plan.layers()
        biases = {name: self._bias(layer) for name, layer in layers.items()}
        least_scales: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1, np.float32))
        for name, layer in layers.items():
            if plan.steps[name].reads and (bias := biases[name]) is not None:
                needed = scales_for_bias(bias, grids[layer.input].scale)
                least_scales[layer.weights[0].name] = np.maximum(least_scales[layer.weights[0].name], needed)
        resolved = {}
        for name, layer in layers.items():
            step = plan.steps[name]
            strength = strengths.get(layer.input, 0.0) if step.int8 else 0.0
            weights, bias = [], biases[name]
            for weight in layer.weights:
                key, rounded = self._weight(name, step, weight, strength, least_scales[weight.name])
                weights.append(rounded)
                if (layer.bias or layer.takes_bias) and layer.input in self._evidence.tensors:
                    drift = self._drift(name, layer, strength, key, rounded)
                    bias = drift if bias is None else bias + drift
            if (gain := output_gains.get(name)) is not None:
                weights = [QuantizedWeight(weights[0].codes, weights[0].scales * gain)]
                bias = None if bias is None else bias * gain
            resolved[name] = LayerParameters(tuple(weights), bias)
        return Parameters(grids, gains, resolved)

    def _grid(self, observer: Observer, strengths: Mapping[str, float], stand_ins: Mapping[str, str]) -> Grid:
        method = observer.choice.method if observer.choice.method in METHODS else METHODS[0]
        percentile = observer.choice.percentile or DEFAULT_PERCENTILE
        ends = list(observer.fills)
        for tensor in (stand_ins.get(name, name) for name in observer.tensors):
            key = tensor, strengths.get(tensor, 0.0), method, percentile
            if key not in self._ranges:
                self._ranges[key] = choose_range(*self._evidence.distribution(*key[:2]), str(method), percentile)
            ends += self._ranges[key]
        return Grid.covering(min(ends), max(ends))

    def _bias(self, layer: Layer) -> np.ndarray | None:
        return constant_at(self._evidence.facts[layer.bias[0]].node, layer.bias[1]) if layer.bias else None

    def _rows(self, name: str, weight: Weight, strength: float) -> tuple[np.ndarray, np.ndarray | None]:
        """The weight's rows with the input's gains undone, and those gains along a row, per group."""
        facts = self._evidence.facts[name]
        rows = weight.layout.rows(constant_at(facts.node, weight.position))
        if not strength or facts.layer is None:
            return rows, None
        along = weight.layout.spread(self._evidence.gains(facts.layer.input, strength))
        return rows / (along if len(along) == 1 else np.repeat(along, len(rows) // len(along), axis=0)), along

    def _weight(
        self, name: str, step: Step, weight: Weight, strength: float, least_scales: np.ndarray
    ) -> tuple[object, QuantizedWeight]:
        paired = weight.layout.paired and step.form != Form.STORED
        compensated = step.choice.rounding == "compensated" and step.layer is not None and step.layer.input
        moments = self._evidence.moments(weight.name) if compensated else None
        if moments and moments.depth != weight.layout.depth:  # a tied weight, read along its other axis
            moments = None

        def rounded(floor: np.ndarray | float) -> QuantizedWeight:
            rows, along = self._rows(name, weight, strength)
            scales = np.maximum(row_scales(rows, paired=paired), floor)
            if moments is None:
                return QuantizedWeight(weight.layout.weight(round_nearest(rows, scales)), scales)
            centred = step.layer is not None and bool(step.layer.bias or step.layer.takes_bias)
            blocks = moments.blocks(None if along is None else along[0], centred=centred)
            return QuantizedWeight(weight.layout.weight(round_compensated(rows, scales, blocks, paired=paired)), scales)

        key: tuple[object, ...] = weight.name, weight.layout, paired, strength, moments is not None
        if key not in self._rounded:
            self._rounded[key] = rounded(0.0)
        if (self._rounded[key].scales < least_scales).any():
            key = (*key, least_scales.tobytes())
            if key not in self._rounded:
                self._rounded[key] = rounded(least_scales)
        return key, self._rounded[key]

    def _drift(self, name: str, layer: Layer, strength: float, key: object, rounded: QuantizedWeight) -> np.ndarray:
        """What the rounding takes from each output on average."""
        if (name, key) not in self._drifts:
            weight = layer.weights[0]
            layout, mean = weight.layout, self._evidence.mean(layer.input, layer.channel_axis)
            drift = np.zeros(layout.channels, np.float32)
            if mean is not None:
                rows, along = self._rows(name, weight, strength)
                errors = rows - layout.rows(rounded.codes) * rounded.scales[:, None]
                inputs = (layout.spread(mean) * (1 if along is None else along)).astype(np.float32)
                drift = np.einsum("gnk,gk->gn", errors.reshape(layout.groups, -1, layout.depth), inputs).ravel()
            self._drifts[name, key] = drift
        return self._drifts[name, key]
