"""The second moments of what a layer's rows are multiplied with, which GPTQ needs."""

import math

import numpy as np

from qtool.numerics.rotation import block_for

# Only blocks on the diagonal are kept: time and memory then grow with a layer's width, and not with its square.
MAX_BLOCK = 768


class Moments:
    def __init__(self, depth: int, block: int = MAX_BLOCK) -> None:
        unit = block_for(depth) or 2  # a rotation mixes the columns of its block, and rounding pairs two
        size = unit * math.ceil(depth / math.ceil(depth / block) / unit)
        self._columns = [slice(start, min(start + size, depth)) for start in range(0, depth, size)]
        self._products = [np.zeros((c.stop - c.start,) * 2, np.float32) for c in self._columns]
        self._total = np.zeros(depth)
        self._waiting: list[np.ndarray] = []
        self.depth, self.count = depth, 0

    @staticmethod
    def bytes_for(depth: int, block: int = MAX_BLOCK) -> int:
        return 4 * depth * min(depth, block)

    def add(self, vectors: np.ndarray) -> None:
        self._waiting.append(vectors)
        self.count += len(vectors)
        if sum(map(len, self._waiting)) >= 256:  # a product of a few vectors wastes its pass over the block
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            vectors, self._waiting = np.concatenate(self._waiting), []
            self._total += vectors.sum(axis=0)
            for columns, product in zip(self._columns, self._products, strict=True):
                block = np.ascontiguousarray(vectors[:, columns])
                product += block.T @ block

    def blocks(self, gains: np.ndarray | None, *, centred: bool) -> list[np.ndarray]:
        """Return the diagonal blocks. `centred` leaves out the mean, since bias correction removes that error."""
        self.flush()
        found = []
        for columns, product in zip(self._columns, self._products, strict=True):
            block, mean = product / self.count, (self._total[columns] / self.count).astype(np.float32)
            if centred:
                block -= 0.99 * np.outer(mean, mean)  # not all, or rounding could leave it indefinite
            found.append(block if gains is None else block * np.outer(gains[columns], gains[columns]))
        return found


def patches(
    x: np.ndarray, kernel: tuple[int, ...], dilations: tuple[int, ...], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample up to `count` zero-padded windows of [batch, channel, ...], as vectors with the channel last."""
    places = (len(x), *x.shape[2:])
    total = math.prod(places)
    item, *centres = np.unravel_index(rng.choice(total, min(count, total), replace=False), places)
    taps = np.indices(kernel).reshape(len(kernel), -1)
    inside, indices = np.ones((len(item), taps.shape[1]), bool), []
    for centre, tap, size, dilation, length in zip(centres, taps, kernel, dilations, places[1:], strict=True):
        index = centre[:, None] + (tap - size // 2) * dilation
        inside &= (index >= 0) & (index < length)
        indices.append(index.clip(0, length - 1))
    return (np.moveaxis(x, 1, -1)[(item[:, None], *indices)] * inside[..., None]).reshape(len(item), -1)
