"""The positions of an output that only pad a batch, which nobody reads."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.feeds import Feed, Outputs, Run
from qtool.graph.query import name_of
from qtool.numerics.ranges import MASK_MAGNITUDE
from qtool.ops.patterns.attention import masks_attention
from qtool.ops.patterns.heads import scores_tokens
from qtool.ops.patterns.tokens.bounds import ZERO, Bounds
from qtool.ops.patterns.tokens.outputs import MaskedAxis, masked_outputs
from qtool.ops.patterns.tokens.walk import ONE_AT_PADDING, ZERO_AT_PADDING, Coding
from qtool.runtime.session import RuntimeRefusal

_ADDITIVE = Coding(Bounds(-math.inf, -MASK_MAGNITUDE), ZERO)
_NAMED = re.compile(r"(.*_)?(attention|attn|input|padding|src)_mask", re.IGNORECASE)

Found = Iterator[tuple[str, np.ndarray, str]]  # an output, its real positions, and the evidence


class Padding:
    """Finds the padded positions of outputs: those that the graph proves, and with `skip_padding` the likely ones too.

    `evidence` says, for each output from which positions have been left out so far, on what grounds. `tensors` can
    take the outputs' place.
    """

    def __init__(
        self, graph: ir.Graph, run: Run | None = None, *, skip_padding: bool = False, tensors: Sequence[ir.Value] = ()
    ) -> None:
        self.evidence: dict[str, str] = {}
        self._inputs = list(graph.inputs)
        self._masked = functools.cache(functools.partial(masked_outputs, graph, tensors or graph.outputs))
        self._finders: list[Callable[[Feed, Outputs], Found]] = [self._proved]
        if skip_padding and run:
            self._finders.append(_LikelyPadding(graph, run))

    def real_positions(self, feed: Feed, outputs: Outputs) -> dict[str, np.ndarray]:
        """Return, for each output with padding, a [batch, position] array that is true at real tokens."""
        arrays = {name: out for name, out in outputs.items() if isinstance(out, np.ndarray) and out.ndim >= 2}
        found: dict[str, np.ndarray] = {}
        for find in self._finders:
            for name, real, evidence in find(feed, {name: out for name, out in arrays.items() if name not in found}):
                found[name] = real | found.get(name, False)
                if not found[name].all():
                    self.evidence.setdefault(name, evidence)
        return {name: real for name, real in found.items() if not real.all()}

    def _proved(self, feed: Feed, outputs: Outputs) -> Found:
        unfed = frozenset(value for value in self._inputs if value.name not in feed)
        for value in self._inputs if outputs else ():
            for coding, given in _codings(feed.get(name_of(value))):
                for name, axis in self._masked(value, coding, unfed).items():
                    if name in outputs and (real := _aligned(given, axis, outputs[name].shape)) is not None:
                        yield name, real, axis.evidence


def _codings(given: Any) -> list[tuple[Coding | None, np.ndarray]]:
    """Return each way in which an array could mark some padding, with its real positions or its rows' lengths."""
    if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "iu":
        return [(None, given)]
    if (flags := _flags(given)) is None:
        return []
    return [(_ADDITIVE, flags)] if given.min() < 0 else [(ZERO_AT_PADDING, flags), (ONE_AT_PADDING, ~flags)]


def _aligned(given: np.ndarray, axis: MaskedAxis, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the real positions of an output of this shape, from those of the mask or from the lengths."""
    batch, length = shape[:2]
    if given.ndim == 1:
        real = np.arange(length) < given[:, None]
    elif axis.by_length:
        real = given | (np.arange(given.shape[1]) < given.sum(axis=1, keepdims=True))
    else:
        real = given
    if len(real) not in (1, batch) or real.shape[1] < length or (axis.appended and given.ndim == 1):
        return None
    return np.broadcast_to(real[:, real.shape[1] - length :] if axis.appended else real[:, :length], (batch, length))


class _LikelyPadding:
    """Finds padding by names and shapes, on the user's word. A run shows which value marks it."""

    def __init__(self, graph: ir.Graph, run: Run) -> None:
        inputs = (value for value in graph.inputs if value.shape is None or len(value.shape) == 2)
        self._masks = [name_of(v) for v in inputs if _NAMED.fullmatch(name_of(v)) or masks_attention(graph, v)]
        self._spans = {name_of(value) for value in graph.outputs if scores_tokens(value)}
        self._run, self._padded = run, dict[str, int]()

    def __call__(self, feed: Feed, outputs: Outputs) -> Found:
        for mask in self._masks:
            if (flags := _flags(feed.get(mask))) is None:
                continue
            covered = {name: out for name, out in outputs.items() if self._covers(mask, feed, name, out)}
            if covered and mask not in self._padded:
                self._padded[mask] = self._value_at_padding(mask, feed, flags, covered)
            for name, output in covered.items():
                yield name, _last(flags, output) != self._padded[mask], f"--skip-padding, with '{mask}' as the mask"

    def _covers(self, mask: str, feed: Feed, name: str, output: np.ndarray) -> bool:
        if output.ndim == 2 and output.dtype.kind == "f" and not (name in self._spans and output.shape[1] > 2):
            return False  # classes or features, even if there happen to be as many as tokens
        if _is_encoder_mask(mask, feed) and not name.startswith("encoder"):
            return False
        shape = feed[mask].shape
        # A decoder's mask covers its cache too. Then no other input is as long.
        is_longer = shape[0] == len(output) and shape[1] > output.shape[1] and not _masked_inputs(mask, feed)
        return shape == output.shape[:2] or (is_longer and is_per_token(feed, output.shape))

    def _value_at_padding(self, mask: str, feed: Feed, flags: np.ndarray, outputs: Outputs) -> int:
        """Return the mask value that marks padding: changing the inputs there affects the other positions least."""
        usual = int("padding" in mask.lower() and feed[mask].dtype == bool)  # PyTorch's is true at padding

        def difference(padded: int) -> float:
            altered = {name: feed[name].copy() for name in _masked_inputs(mask, feed) if name not in self._masks}
            for array in altered.values():
                others = array[flags != padded]
                array[flags == padded] = others[np.arange(np.count_nonzero(flags == padded)) % len(others)]
            got = self._run(feed | altered)
            pairs = ((wanted, got[name], _last(flags, wanted) != padded) for name, wanted in outputs.items())
            return sum(float(np.nan_to_num(np.abs(_numbers(a[at]) - _numbers(b[at]))).sum()) for a, b, at in pairs)

        try:
            return min((usual, 1 - usual), key=difference)
        except RuntimeRefusal:
            return usual


def real_key(output: str) -> str:
    """Return the key under which a reference call holds an output's real positions, if some are padding."""
    return f"{output}\0real"


def is_per_token(feed: Feed, shape: tuple[int, ...]) -> bool:
    """Return whether the shape starts with the two axes of some token ids in the feed."""
    return any(array.dtype.kind in "iu" and array.ndim == 2 and array.shape == shape[:2] for array in feed.values())


def _flags(mask: np.ndarray | None) -> np.ndarray | None:
    """Return where a mask is set, or None if it is uniform or no mask. An additive mask is set where it is 0."""
    if mask is None or mask.ndim != 2 or mask.dtype.kind not in "biuf":
        return None
    if mask.dtype.kind == "f" and ((mask == 0) | (mask <= -MASK_MAGNITUDE)).all():
        mask = mask == 0
    return mask != 0 if np.isin(mask, (0, 1)).all() and mask.any() and not mask.all() else None


def _masked_inputs(mask: str, feed: Feed) -> list[str]:
    return [name for name, a in feed.items() if name != mask and a.ndim < 4 and a.shape[:2] == feed[mask].shape]


def _is_encoder_mask(mask: str, feed: Feed) -> bool:
    """Return whether the mask is the encoder's. A decoder's sequence may happen to be equally long."""
    has_both = any(other.startswith("decoder") for other in feed)
    return mask.startswith("encoder") or (has_both and not mask.startswith("decoder"))


def _last(flags: np.ndarray, output: np.ndarray) -> np.ndarray:
    return flags[:, flags.shape[1] - output.shape[1] :]


def _numbers(array: np.ndarray) -> np.ndarray:
    return np.clip(array.astype(np.float32), -1e30, 1e30) if array.dtype.kind in "biuf" else np.zeros(0)
