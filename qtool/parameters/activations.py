"""All that is known of a model's activations: the statistics, and what is measured on the kept feeds when needed."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.calibration.statistics import ChannelStatistics, TensorStatistics
from qtool.feeds import Feed
from qtool.graph.query import constant_at, name_of
from qtool.numerics.histogram import Histogram
from qtool.numerics.moments import MAX_BLOCK, Moments
from qtool.numerics.smoothing import Channels
from qtool.ops.layer import Layer, channel_vectors
from qtool.ops.layers import LAYER_KINDS
from qtool.ops.patterns.plateaus import WHOLE_LINE, useful_range
from qtool.plan.node_info import NodeInfo
from qtool.plan.sharing import ValueRange
from qtool.plan.smoothing import scalable_inputs
from qtool.plan.types import EqualizationGroup
from qtool.progress import track
from qtool.runtime.trace import Tracer

_VECTORS_PER_LAYER = 3072
_VALUES_PER_TENSOR = 1 << 17
_SAMPLED_ROWS, _SIGNED_ROWS = 256, 32
# GPTQ holds blocks of moments for every layer at once. They may take this much, or this share of the
# weights' size if that is more, and are made smaller to fit.
_MOMENT_BYTES, _MOMENT_SHARE = 320 << 20, 0.15


class Scaling(NamedTuple):
    """One gain per channel for all of these tensors, and then a rotation if there is a `block`."""

    tensors: tuple[str, ...]
    strength: float
    block: int = 0


@dataclass
class _Samples:
    moments: dict[str, Moments]  # by weight
    vectors: dict[str, list[np.ndarray]]  # by tensor, each [count, channel]


class ActivationData:
    def __init__(
        self,
        model: ir.Model,
        info: Mapping[str, NodeInfo],
        tensors: Mapping[str, TensorStatistics],
        feeds: Sequence[Feed],
        threads: int,
    ) -> None:
        self.info, self.tensors = info, tensors
        self._model, self._feeds, self.threads = model, feeds, threads
        self.readers = scalable_inputs(info)
        self._channels: dict[tuple[str, ...], Channels] = {}
        self._best: dict[tuple[str, ...], tuple[float, float]] = {}

    @functools.cached_property
    def spans(self) -> dict[str, ValueRange]:
        return {name: ValueRange(s.low, s.high, s.masked, s.count > 0) for name, s in self.tensors.items()}

    @functools.cached_property
    def _useful(self) -> dict[str, tuple[float, float]]:
        return {name_of(value): useful_range(value) for info in self.info.values() for value in info.node.outputs}

    def mean(self, tensor: str, axis: int) -> np.ndarray | None:
        found = self.tensors[tensor].channels.get(axis)
        return None if found is None or self.spans[tensor].masked else found.mean

    def smoothing(self, tensor: str, strength: float, block: int = 0) -> Scaling:
        return Scaling(self._sharing_gains.get(tensor, (tensor,)), strength, block)

    @functools.cached_property
    def _sharing_gains(self) -> dict[str, tuple[str, ...]]:
        """Group the tensors that meet the same weights, as in a merged decoder's branches: they take the same gains."""
        by_weights = defaultdict(list)
        for tensor, names in self.readers.items():
            if tensor in self.tensors and self.spans[tensor].reached and not self.spans[tensor].masked:
                layers = (self.info[name].layer for name in names)
                by_weights[
                    frozenset((layer.weights[0].name, layer.weights[0].layout) for layer in layers if layer)
                ].append(tensor)
        return {tensor: tuple(peers) for peers in by_weights.values() for tensor in peers}

    def best_smoothing(self, *tensors: str) -> tuple[float, float]:
        """Return the strength that should give the least noise, and the share of the noise that is left with it."""
        if tensors not in self._best:
            usable = all(t in self.tensors and self.spans[t].reached and not self.spans[t].masked for t in tensors)
            self._best[tensors] = self._channels_of(tensors).best_strength() if usable else (0.0, 1.0)
        return self._best[tensors]

    def noise_left_per_row(self, tensor: str, strength: float, strength_per_row: float) -> float:
        """Return the share of a product's noise that is left if each row has a range of its own."""
        peers = self.smoothing(tensor, 0).tensors
        if not (rows := [vectors for peer in peers for vectors in self._samples.vectors.get(peer, ())]):
            return 1.0
        channels = self._channels_of(peers)
        whole = channels.noise(strength)
        return channels.noise_per_row(strength_per_row, np.concatenate(rows)) / whole if 0 < whole < np.inf else 1.0

    def sampled_product(self, tensor: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return some rows of a tensor, and some rows of the weights that its products multiply it with."""
        peers = self.smoothing(tensor, 0).tensors
        if not (inputs := [vectors for peer in peers for vectors in self._samples.vectors.get(peer, ())]):
            return None
        weights = self._channels_of(peers).signed_weights
        return None if weights is None else (np.concatenate(inputs), weights)

    def equalization(self, group: EqualizationGroup) -> Scaling | None:
        tensors = tuple(name for name in group.tensors if name in self.tensors)
        if not all(self.tensors[name].channels for name in tensors) or not any(map(self.readers.get, tensors)):
            return None
        strength = self.best_smoothing(*tensors)[0]
        return Scaling(tensors, strength) if strength else None

    def gains(self, scaling: Scaling) -> np.ndarray:
        return self._channels_of(scaling.tensors).gains(scaling.strength)

    def distribution(self, tensor: str, scaling: Scaling | None) -> tuple[Histogram, float, float]:
        """Return the histogram and extremes of a tensor after scaling."""
        statistics = self.tensors[tensor]
        if scaling is None:
            least, greatest = self._useful.get(tensor, WHOLE_LINE)
            return statistics.histogram, max(statistics.low, least), min(statistics.high, greatest)
        gains, channels = self.gains(scaling), self._statistics(tensor)
        extremes = np.concatenate([channels.low * gains, channels.high * gains])
        histogram = Histogram()
        if sampled := self._samples.vectors.get(tensor):
            weight = max(round(statistics.count / sum(vectors.size for vectors in sampled)), 1)
            for vectors in sampled:
                histogram.add(vectors * gains, weight)
        histogram.add(extremes, weight=4)  # the sample misses rare values; each channel's extremes stand for its tail
        return histogram, float(extremes.min()), float(extremes.max())

    def moments(self, weight: str) -> Moments | None:
        found = self._samples.moments.get(weight)
        return found if found is not None and found.count > 1 else None

    def _statistics(self, tensor: str) -> ChannelStatistics:
        return self.tensors[tensor].channels[self._axis(tensor)]

    def _axis(self, tensor: str) -> int:
        layers = (self.info[name].layer for name in self.readers.get(tensor, ()))
        return next((layer.channel_axis for layer in layers if layer), 1)

    def _channels_of(self, tensors: tuple[str, ...]) -> Channels:
        if tensors not in self._channels:
            parts = [self._statistics(tensor) for tensor in tensors]
            count = len(parts[0].low)
            signed = [np.zeros((0, count), np.float32)]
            power, sampled, rows_and_taps = np.zeros(count), [np.zeros((0, count), np.float32)], 0
            # A layer that reads pooled values has little say in the noise of the others.
            most = max(self._statistics(tensor).count for tensor in tensors if tensor in self.readers)
            counted = [tensor for tensor in tensors if self._statistics(tensor).count * 16 >= most]
            readers = [self.info[name] for tensor in counted for name in self.readers.get(tensor, ())]
            for node, layer in ((info.node, info.layer) for info in readers if info.layer):
                layout = layer.weights[0].layout
                rows = layout.rows(constant_at(node, 1))
                blocks = rows.reshape(layout.groups, layout.channels // layout.groups, -1, count // layout.groups)
                power += np.einsum("gntc,gntc->gc", blocks, blocks).ravel()
                # A grouped layer's rows see few channels each, so their scales follow the gains at little loss.
                if layout.groups == 1:
                    sampled.append(np.abs(blocks[0, :: math.ceil(layout.channels / _SAMPLED_ROWS)]).max(axis=1))
                    signed.append(blocks[0, :: math.ceil(layout.channels / _SIGNED_ROWS), 0].copy())
                    rows_and_taps += blocks.shape[1] * blocks.shape[2]
            weights = np.concatenate(sampled)
            self._channels[tensors] = Channels(
                low=np.min([part.low for part in parts], axis=0),
                high=np.max([part.high for part in parts], axis=0),
                runner_up=np.max([part.runner_up for part in parts], axis=0),
                variance=np.mean([np.maximum(part.power - part.mean**2, 0) for part in parts], axis=0),
                count=most,
                weights=weights,
                signed_weights=np.concatenate(signed),
                weight_power=power,
                rows_each=rows_and_taps / max(len(weights), 1),
            )
        return self._channels[tensors]

    @functools.cached_property
    def _samples(self) -> _Samples:
        readers = defaultdict(list)
        for info in self.info.values():
            if info.layer and info.layer.input in self.tensors and not self.spans[info.layer.input].masked:
                readers[info.layer.input].append((info.node, info.layer))
        samples, rng = _Samples({}, defaultdict(list)), np.random.default_rng(0)
        per_feed = math.ceil(_VECTORS_PER_LAYER / max(len(self._feeds), 1))
        gathered = _assign_moments(readers, samples.moments)

        def visit(tensor: str, array: np.ndarray) -> None:
            if not array.size or not np.isfinite(array.max() - array.min()):
                return
            for node, layer, moments in gathered[tensor]:
                moments.add(LAYER_KINDS[layer.kind].input_vectors(node, layer, array, per_feed, rng))
            kept = samples.vectors[tensor]
            if (
                self._axis(tensor) in self.tensors[tensor].channels
                and sum(part.size for part in kept) < 2 * _VALUES_PER_TENSOR
            ):
                axis = self._axis(tensor)
                count = math.ceil(_VALUES_PER_TENSOR / len(self._feeds) / array.shape[axis])
                kept.append(channel_vectors(array, axis, count, rng))

        if readers and self._feeds:
            with_channels = [name for name, statistics in self.tensors.items() if statistics.channels]
            tracer = Tracer(self._model, {*readers, *with_channels}, self.threads)
            for feed in track(self._feeds, "sampling layers", len(self._feeds)):
                tracer.run(feed, visit)
        for moments in samples.moments.values():
            moments.flush()
        return samples


def _assign_moments(
    readers: Mapping[str, list[tuple[ir.Node, Layer]]], by_weight: dict[str, Moments]
) -> dict[str, list[tuple[ir.Node, Layer, Moments]]]:
    """Fill `by_weight`, and return the moments that each tensor adds to.

    Layers that share a weight pool their moments, and so do products that read the same tensor.
    """
    gathered: dict[str, list[tuple[ir.Node, Layer, Moments]]] = defaultdict(list)
    depths = {layers[0][1].weights[0].name: layers[0][1].weights[0].layout.depth for layers in readers.values()}
    room = max(_MOMENT_BYTES, _MOMENT_SHARE * 4 * sum(layer.size for layers in readers.values() for _, layer in layers))
    block = MAX_BLOCK
    while block > 2 and sum(Moments.bytes_for(depth, block) for depth in depths.values()) > room:
        block = block * 2 // 3
    for tensor, layers in readers.items():
        for node, layer in layers:
            weight = layer.weights[0]
            peers = [
                moments for _, other, moments in gathered[tensor] if other.channel_axis == layer.channel_axis == -1
            ]
            if weight.layout.groups > 1 or (peers and weight.name in by_weight):
                continue
            if peers:
                by_weight[weight.name] = peers[0]
                continue
            if weight.name not in by_weight:
                by_weight[weight.name] = Moments(weight.layout.depth, block)
            if by_weight[weight.name].depth == weight.layout.depth:
                gathered[tensor].append((node, layer, by_weight[weight.name]))
    return gathered
