"""Masks that tell a model which places of a sequence are padding. The input's name shows which way round."""

import re

import numpy as np

from qtool.data.items import log
from qtool.feeds import InputSpec


def marks_padding(name: str) -> bool:
    """Return whether a mask is true at the padding, as PyTorch's key_padding_mask is, and not at the content."""
    return bool(re.search("key_?pad", name, re.IGNORECASE))


def mask_at_padding(spec: InputSpec) -> float:
    if not marks_padding(spec.name):
        return 0
    return -np.inf if spec.dtype.kind == "f" else 1  # as floats, it is added to the attention scores


def mask_row(spec: InputSpec, content: int, length: int) -> np.ndarray:
    """Return the mask of a sequence that has `content` steps and is padded to `length`."""
    return np.where(np.arange(length) < content, int(not marks_padding(spec.name)), mask_at_padding(spec))


def warn_if_ambiguous(spec: InputSpec) -> None:
    if "pad" in spec.name.lower() and not marks_padding(spec.name):
        wording = (
            "'%s' is fed 1 at the content and 0 at padding, as Keras has it; for the reverse, give arrays as --data"
        )
        log.warning(wording, spec.name)
