"""Warns of data that cannot calibrate a model. Every fidelity check passes on such data, so the user must be told."""

from collections.abc import Iterator, Mapping

import numpy as np

from qtool.calibration.reservoir import content_rank
from qtool.calibration.statistics import Calibration
from qtool.graph.query import bodies, constant_at, name_of
from qtool.ops.layers.convolution import CONVOLUTION
from qtool.ops.patterns.heads import normalizes_itself
from qtool.plan.node_info import NodeInfo

# A normalized layer gives values of about 1. Pixels that are 255 times too large leave it this far above that.
_TOO_LARGE = 25


def data_warnings(calibration: Calibration, info: Mapping[str, NodeInfo]) -> list[str]:
    return [*_constant(calibration), *_unscaled_pixels(calibration, info), *_unreached(calibration, info)]


def _constant(calibration: Calibration) -> Iterator[str]:
    carried = calibration.workload.state.values()
    feeds = [
        {n: a for n, a in feed.items() if n not in carried} for feed in (*calibration.samples, *calibration.held_out)
    ]
    names = {name for feed in feeds for name in feed}
    arrays = [[feed[name] for feed in feeds if name in feed and feed[name].size] for name in names]
    uniform = all((array == same[0].flat[0]).all() for same in arrays for array in same)
    if uniform or (len(feeds) > 1 and len(set(map(content_rank, feeds))) == 1):
        what = "every input holds one value throughout" if uniform else "all feeds are the same"
        yield f"the data is constant: {what}, so ranges and figures say nothing of real inputs; give varied, real data"


def _unscaled_pixels(calibration: Calibration, info: Mapping[str, NodeInfo]) -> Iterator[str]:
    name = next((name for feed in calibration.samples[:8] for name, array in feed.items() if _are_pixels(array)), None)
    first = next((known for known in info.values() if known.layer), None)
    if not (name and first and first.layer and first.layer.kind == CONVOLUTION and first.layer.bias):
        return
    if normalizes_itself(first.node.outputs[0]):
        return
    # Its normalization is folded into its weights and its bias, which then has the size that its outputs should have.
    bias = constant_at(info[first.layer.bias[0]].node, first.layer.bias[1])
    written = name_of(first.clamp.outputs[0]) if first.clamp else first.layer.output
    if statistics := calibration.tensors.get(first.layer.output) or calibration.tensors.get(written):
        values, counts = statistics.histogram.points()
        size = float(np.sqrt(np.square(values) @ counts / max(counts.sum(), 1)))
        if (times := size / max(float(np.sqrt(np.mean(np.square(bias)))), 1.0)) > _TOO_LARGE:
            yield (
                f"input '{name}' holds pixels from 0 to 255, and the first layer's outputs are {times:.0f} times as "
                "large as its normalization expects; scale the pixels as in training, with --mean and --std for images"
            )


def _are_pixels(array: np.ndarray) -> bool:
    is_image = array.ndim == 4 and array.size > 0 and array.dtype.kind == "f"
    return is_image and bool(array.min() >= 0 and _TOO_LARGE < array.max() <= 255)


def _unreached(calibration: Calibration, info: Mapping[str, NodeInfo]) -> Iterator[str]:
    for holder in (known.node for known in info.values()):
        for body in bodies(holder):
            layers = [layer for node in body if (layer := info[name_of(node)].layer)]
            # A tensor from outside the body is seen whichever branch is taken.
            inside = (name_of(value) for node in body for value in node.outputs)
            counts = [calibration.tensors[name].count for name in inside if name in calibration.tensors]
            if layers and counts and not any(counts):
                branch = next(name for name, found in holder.attributes.items() if found.value is body)
                yield (
                    f"no feed takes the branch '{branch}' of node '{holder.name}', so its layers are "
                    "neither calibrated nor judged; add feeds that take it, as `qtool record` does"
                )
