"""Estimating what a rotation of a product's input does to its noise, on a sample of its inputs and its weights."""

import numpy as np

from qtool.formats.format import LayerFormat
from qtool.numerics.layouts import Layout
from qtool.numerics.ranges import LEVELS
from qtool.numerics.rotation import block_for, rotated
from qtool.parameters.activations import ActivationData

_STRENGTHS = (0.0, 0.3, 0.5)  # of the smoothing that comes before it


def best_rotation(activations: ActivationData, tensor: str, form: LayerFormat, strength: float) -> tuple[float, float]:
    """Return the best strength of smoothing beside a rotation, and the share of the noise that this leaves.

    That noise is the one which the readers have now, in this format and with smoothing of this strength.
    """
    if not (found := activations.sampled_product(tensor)):
        return strength, 1.0
    inputs, weights = found
    layout = Layout(weights.shape, (0, 1))

    def noise(strength: float, block: int) -> float:
        gains = activations.gains(activations.smoothing(tensor, strength))
        x, w = rotated(inputs * gains, block), rotated(weights / gains, block)
        errors = w - form.restore(form.quantize(w, layout, None, 0.0), layout, slice(None))
        spans = np.maximum(x.max(axis=1), 0) - np.minimum(x.min(axis=1), 0)
        step = (spans if form.ranges_by_row else spans.max()) / LEVELS
        # A few outlier rows would have all the say in a mean.
        return float(np.median(np.square(x @ errors.T).sum(axis=1) + step**2 / 12 * np.square(w).sum()))

    now = noise(strength, 0)
    least, best = min((noise(option, block_for(layout.depth, form.rotation[0])), option) for option in _STRENGTHS)
    return best, least / now if 0 < now < np.inf else 1.0
