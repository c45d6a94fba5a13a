"""Tiny transformer encoders, with attention and its mask in the forms that exporters write."""

import numpy as np
from nets import WIDTH, Net

HEADS, VOCABULARY = 2, 30
LOWEST = float(np.finfo(np.float32).min)
FLOAT, BOOL = 1, 9


class Encoder(Net):
    """`masking` names one of the methods that start with `_mask_`. Feeds are padded on the right."""

    open_sizes = (-1, -1)  # the number of heads and their joint width, as Reshape gets them

    def __init__(self, masking="additive", shape=("batch", "token"), *, ids_shape=None, dtype=np.int64, opset=17):
        super().__init__(opset=opset)
        self.masking, self.dtype = masking, dtype
        self.size = size = [axis if isinstance(axis, int) else free for axis, free in zip(shape, (3, 9), strict=True)]
        self.input(ids_shape or shape, "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, VOCABULARY, size))
        self.input(shape, "mask", dtype=dtype, draw=lambda rng, _: self._flags(self._right_padded(rng)))

    def _right_padded(self, rng):
        return np.arange(self.size[1]) < rng.integers(2, self.size[1] + 1, (self.size[0], 1))

    def _flags(self, real):
        return real == 0 if self.masking == "inverted" else real

    def feed(self, real):
        real = np.asarray(real)
        return {"ids": self.rng.integers(0, VOCABULARY, real.shape), "mask": self._flags(real).astype(self.dtype)}

    def hidden(self, layers=2, *, pre_norm=False, between=lambda x: x):
        x = self.Gather(self.random(VOCABULARY, WIDTH), "ids")
        for layer in range(layers):
            for part in (self.attention, self.feed_forward):
                inner = part(self.norm(x) if pre_norm else x, f"{part.__name__}{layer}")
                x = self.Add(inner, x) if pre_norm else self.norm(self.Add(inner, x))
            x = between(x)
        return x

    def norm(self, x):
        return self.LayerNormalization(x, 1 + self.random(WIDTH, spread=0.1), self.random(WIDTH, spread=0.1))

    def feed_forward(self, x, name):
        return self.linear(self.Relu(self.linear(x, f"{name}_up", fan_out=2 * WIDTH)), f"{name}_down", 2 * WIDTH)

    def project(self, x, name):
        return [self.linear(x, f"{name}_{part}") for part in "qkv"]

    def attention(self, x, name):
        size = self.Slice(self.Shape(x), [0], [2])
        split = self.Concat(size, [self.open_sizes[0], WIDTH // HEADS], axis=0)
        q, k, v = (
            self.Transpose(self.Reshape(part, split), perm=order)
            for part, order in zip(self.project(x, name), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        weights = getattr(self, f"_mask_{self.masking}")(self.Mul(self.MatMul(q, k, name=f"{name}_scores"), 0.35))
        heads = self.Transpose(self.MatMul(weights, v, name=f"{name}_mix"), perm=[0, 2, 1, 3])
        return self.linear(self.Reshape(heads, self.Concat(size, [self.open_sizes[1]], axis=0)), f"{name}_out")

    def _keys(self, to, axes=(1, 2)):
        return self.Unsqueeze(self.Cast("mask", to=to), list(axes))

    def _mask_additive(self, scores, fill=LOWEST):
        return self.Softmax(self.Add(scores, self.Mul(self.Sub(1.0, self._keys(FLOAT)), fill)))

    def _mask_finite(self, scores):
        return self._mask_additive(scores, -1e4)

    def _mask_leaky(self, scores):
        return self._mask_additive(scores, -10.0)

    def _mask_infinite(self, scores):
        return self.Softmax(self.Add(scores, self.Where(self._keys(BOOL), 0.0, -np.inf)))

    def _mask_guarded(self, scores):
        weights = self._mask_infinite(scores)
        return self.Where(self.IsNaN(weights), 0.0, weights)

    def _mask_inverted(self, scores):
        return self.Softmax(self.Where(self._keys(BOOL), LOWEST, scores))

    def _mask_square(self, scores):
        """A padded query is masked too, and so attends to everything."""
        return self.Softmax(self.Where(self.And(self._keys(BOOL), self._keys(BOOL, (1, 3))), scores, LOWEST))

    def _mask_none(self, scores):
        return self.Softmax(scores)

    def classify(self, x, token=0):
        return self.linear(self.Gather(x, np.int64(token), axis=1), "head", fan_out=4)

    def _real(self):
        real = self.Unsqueeze(self.Cast("mask", to=FLOAT), [2])
        return self.Sub(1.0, real) if self.masking == "inverted" else real

    def mean_pool(self, x):
        count = self.Max(self.ReduceSum(real := self._real(), [1], keepdims=0), 1e-9)
        return self.Div(self.ReduceSum(self.Mul(x, real), [1], keepdims=0), count)

    def max_pool(self, x):
        return self.ReduceMax(self.Add(x, self.Mul(self.Sub(1.0, self._real()), -1e9)), axes=[1], keepdims=0)
