"""Tiny decoders with a key-value cache, in the forms that exporters write, and feeds for them.

All take `input_ids` and `past_key_values.N.key` and `.value`, and give `logits` and `present.N.key` and `.value`.
"""

import math
from dataclasses import dataclass

import numpy as np
from nets import Net, declare, floats
from onnx import TensorProto, helper, numpy_helper

LOWEST = float(np.finfo(np.float32).min)
RUNTIME = {"domain": "com.microsoft"}
PARTS = ("key", "value")
_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Sizes:
    """`kv_heads` is for the Llama forms, and `positions` for those that hold a table of positions."""

    vocabulary: int = 96
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    hidden: int = 96
    positions: int = 256

    @property
    def width(self):
        return self.heads * self.head_size


TINY = Sizes()


def llama(sizes=TINY, seed=0, *, tied="copy", fill=-math.inf, window=None, biases=False, rotate=None):
    """As optimum exports it with a past.

    `tied` is "copy" (the head holds the table again, transposed), "transpose" (behind a node) or None.
    `fill` is what the mask adds. `window` limits how far back a token sees. `rotate(net, x)` replaces the half turn.
    """
    n = _Decoder(sizes, seed, sizes.kv_heads)
    table = n.table(sizes.vocabulary)
    stored = n.constant(table, "embed_tokens.weight")
    x = n.Gather(stored, "input_ids", name="embed_tokens")
    mask = n.causal_mask(x, window)
    angles = n.MatMul(n.frequencies()[None, :, None], n.Cast(n.Unsqueeze("position_ids", [1]), to=TensorProto.FLOAT))
    angles = n.Concat(*[n.Transpose(angles, perm=[0, 2, 1])] * 2, axis=-1)
    cos, sin = n.Cos(angles), n.Sin(angles)

    def rotary(y):
        turned = (rotate or _Decoder.half_turn)(n, y)
        return n.Add(n.Mul(y, n.Unsqueeze(cos, [1])), n.Mul(turned, n.Unsqueeze(sin, [1])))

    for layer in range(sizes.layers):
        y = n.rms_norm(x)
        q, k, v = (
            n.split_heads(n.project(y, f"layers.{layer}.{part}_proj", heads * sizes.head_size, bias=biases), y)
            for part, heads in zip("qkv", (sizes.heads, sizes.kv_heads, sizes.kv_heads), strict=True)
        )
        k, v = (n.repeat_heads(cached) for cached in n.extend_cache(layer, rotary(k), v))
        bias = n.Where(n.Slice(mask, [0], n.axis(k, 2), [3], [1]), floats([0]), floats([fill]))
        x = n.Add(x, n.project(n.attend(rotary(q), k, v, y, bias, guard=fill == -math.inf), f"layers.{layer}.o_proj"))
        x = n.Add(x, n.gated_mlp(n.rms_norm(x), layer))
    head = n.Transpose(stored) if tied == "transpose" else (table if tied else n.table(sizes.vocabulary)).T
    n.MatMul(n.rms_norm(x), head, name="lm_head", outputs=["logits"])
    return n.finish()


def gpt2(sizes=TINY, seed=0, *, viewed=False):
    """Learned positions, one Gemm for Q, K and V, layer normalizations and a tied table.

    With `viewed` it reshapes its ids first, as transformers does. onnxruntime then takes one row of positions.
    """
    n = _Decoder(sizes, seed, sizes.heads)
    table = n.constant(n.table(sizes.vocabulary), "wte.weight")
    ids = n.Reshape("input_ids", n.Concat([-1], n.axis("input_ids", 1), axis=0)) if viewed else "input_ids"
    x = n.Add(n.Gather(table, ids, name="wte"), n.Gather(n.table(sizes.positions), "position_ids", name="wpe"))
    bias = n.Where(n.causal_mask(x), 0.0, LOWEST)

    def dense(y, name, fan_in, fan_out):
        rows = n.Gemm(n.Reshape(y, [-1, fan_in]), n.matrix(fan_in, fan_out), n.random(fan_out, spread=0.1), name=name)
        return n.Reshape(rows, n.Concat(n.axis(y, 0), n.axis(y, 1), [fan_out], axis=0))

    for layer in range(sizes.layers):
        packed = dense(n.layer_norm(x), f"h.{layer}.c_attn", sizes.width, 3 * sizes.width)
        q, k, v = (n.split_heads(part, part) for part in n.Split(packed, [sizes.width] * 3, axis=2, outputs=3))
        mixed = n.attend(q, *n.extend_cache(layer, k, v), packed, bias)
        x = n.Add(dense(mixed, f"h.{layer}.c_proj", sizes.width, sizes.width), x)
        y = n.gelu(dense(n.layer_norm(x), f"h.{layer}.c_fc", sizes.width, sizes.hidden))
        x = n.Add(x, dense(y, f"h.{layer}.mlp_proj", sizes.hidden, sizes.width))
    n.MatMul(n.layer_norm(x), n.Transpose(table), name="lm_head", outputs=["logits"])
    return n.finish()


def merged(sizes=TINY, seed=0, *, cross=False):
    """Two decoders under an If on `use_cache_branch`, each with its own copy of the weights. It takes no mask.

    With `cross` it also attends to `encoder_hidden_states`, and the caches' names hold `.decoder` or `.encoder`.
    """
    n = _Decoder(sizes, seed, sizes.heads, masked=False, kinds=(".decoder", ".encoder") if cross else ("",))
    n.input((1,), "use_cache_branch", dtype=bool)
    if cross:
        n.input(("batch_size", "encoder_sequence_length", sizes.width), "encoder_hidden_states")

    empty = numpy_helper.from_array(np.zeros((0, sizes.heads, 1, sizes.head_size), np.float32))

    def block(x, name, cache, cached, bias=None, source=None):
        y = n.layer_norm(x)
        q = n.split_heads(n.project(y, f"{name}.q_proj", bias=True), y)
        rest, n.rng = n.rng, n.rng.spawn(1)[0]  # only one branch draws the next weights
        if cached and source:
            k, v = (f"past_key_values.{cache}.{part}" for part in PARTS)
            present = [n.Constant(value=empty) for _ in PARTS]
        else:
            k, v = (n.project(source or y, f"{name}.{part}_proj", bias=part == "v") for part in "kv")
            k, v = n.split_heads(k, y), n.split_heads(v, y)
            if cached:
                k, v = (n.Concat(f"past_key_values.{cache}.{p}", t, axis=2) for p, t in zip(PARTS, (k, v), strict=True))
            present = [k, v]
        n.rng = rest
        return n.Add(x, n.project(n.attend(q, k, v, y, bias), f"{name}.out_proj", bias=True)), present

    def branch(cached):
        n.rng, tag, presents = np.random.default_rng(seed), "with_past" if cached else "no_past", []
        table, places = n.table(sizes.vocabulary), n.table(sizes.positions)
        x = n.Gather(table, "input_ids", name=f"{tag}.embed_tokens")
        new, every = n.positions(x, cached)
        x = n.Add(x, n.Gather(places, new, name=f"{tag}.embed_positions"))
        bias = n.Unsqueeze(n.Where(n.LessOrEqual(every, n.Unsqueeze(new, [1])), 0.0, LOWEST), [0, 1])
        for layer in range(sizes.layers):
            for index, kind in enumerate(n.kinds):
                source = "encoder_hidden_states" if index else None
                x, present = block(x, f"{tag}.{layer}{kind}", f"{layer}{kind}", cached, None if index else bias, source)
                presents += present
            y = n.gelu(n.project(n.layer_norm(x), f"{tag}.{layer}.fc1", sizes.hidden, bias=True))
            x = n.Add(x, n.project(y, f"{tag}.{layer}.fc2", fan_in=sizes.hidden, bias=True))
        return n.MatMul(n.layer_norm(x), table.T, name=f"{tag}.proj_out"), *presents

    bodies = {"then_branch": n.body(lambda: branch(True)), "else_branch": n.body(lambda: branch(False))}
    n.If("use_cache_branch", outputs=[value.name for value in n.outputs], **bodies)
    return n.finish()


def genai(sizes=TINY, seed=0):
    """As onnxruntime-genai's builder writes a Llama: already fused, with no `position_ids`."""
    n = _Decoder(sizes, seed, sizes.kv_heads, positioned=False)
    table = n.constant(n.table(sizes.vocabulary), "embed_tokens.weight")
    x = n.Gather(table, "input_ids", name="embed_tokens")
    last = n.Cast(n.Sub(n.ReduceSum("attention_mask", [1], keepdims=0), [1]), to=TensorProto.INT32)
    total = n.Cast(n.Gather(n.Shape("attention_mask"), np.int64(1)), to=TensorProto.INT32)
    angles = np.arange(sizes.positions, dtype=np.float32)[:, None] * n.frequencies()
    tables = n.constant(np.cos(angles), "cos_cache"), n.constant(np.sin(angles), "sin_cache")
    heads = {"num_heads": sizes.heads, "kv_num_heads": sizes.kv_heads, "do_rotary": 1}

    def add_and_norm(x, y):
        name = f"norm{len(n.nodes)}"
        outputs = [name, "", "", f"{name}_sum"]
        n.SkipSimplifiedLayerNormalization(x, y, n.gain(), epsilon=1e-5, outputs=outputs, **RUNTIME)
        return outputs[3], name

    y = n.SimplifiedLayerNormalization(x, n.gain(), epsilon=1e-5, axis=-1, stash_type=1)
    for layer in range(sizes.layers):
        packed = n.project(y, f"layers.{layer}.qkv_proj", (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size)
        past = [f"past_key_values.{layer}.{part}" for part in PARTS]
        outputs = [f"mixed{layer}", *(f"present.{layer}.{part}" for part in PARTS)]
        n.GroupQueryAttention(packed, None, None, *past, last, total, *tables, outputs=outputs, **heads, **RUNTIME)
        x, y = add_and_norm(x, n.project(outputs[0], f"layers.{layer}.o_proj"))
        x, y = add_and_norm(x, n.gated_mlp(y, layer))
    n.MatMul(y, n.Transpose(table), name="lm_head", outputs=["logits"])
    return n.finish()


def feed_for(model, new=6, past=0, batch=1, seed=0, sizes=TINY, **given):
    """A feed of `new` tokens after `past` cached ones, with a plain mask and positions unless they are given."""
    rng, feed = np.random.default_rng(seed), {}
    plain = {
        "input_ids": rng.integers(0, sizes.vocabulary, (batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
        "use_cache_branch": np.array([past > 0]),
    } | given
    named = {"batch_size": batch, "past_sequence_length": past, "encoder_sequence_length": 7}
    for value in model.graph.input:
        shape = [named.get(axis.dim_param, axis.dim_value) for axis in value.type.tensor_type.shape.dim]
        feed[value.name] = plain[value.name] if value.name in plain else floats(rng.standard_normal(shape))
    return feed


class _Decoder(Net):
    def __init__(self, sizes, seed, cached_heads, *, masked=True, positioned=True, kinds=("",)):
        super().__init__(seed, opset=18)
        self.sizes, self.kinds = sizes, kinds
        tokens, total = ("batch_size", "sequence_length"), "past_sequence_length + sequence_length"
        self.input(tokens, "input_ids", dtype=np.int64)
        if masked:
            self.input(("batch_size", total), "attention_mask", dtype=np.int64)
        if masked and positioned:
            self.input(tokens, "position_ids", dtype=np.int64)
        self.outputs = [declare("logits", shape=(*tokens, sizes.vocabulary))]
        for cache in (f"{layer}{kind}.{part}" for layer in range(sizes.layers) for kind in kinds for part in PARTS):
            lengths = ("encoder_sequence_length",) * 2 if "encoder" in cache else ("past_sequence_length", total)
            before, after = (("batch_size", cached_heads, length, sizes.head_size) for length in lengths)
            self.input(before, f"past_key_values.{cache}")
            self.outputs.append(declare(f"present.{cache}", shape=after))

    def finish(self):
        """Nothing here serializes the model, so it may be of any size."""
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        while self.constants:
            model.graph.initializer.add().CopyFrom(self.constants.pop(0))
        return model

    def random(self, *shape, spread=1.0):
        return np.float32(spread) * self.rng.standard_normal(shape, np.float32)

    def table(self, rows):
        return self.random(rows, self.sizes.width, spread=2 / math.sqrt(self.sizes.width))

    def gain(self):
        return 1 + self.random(self.sizes.width, spread=0.2)

    def frequencies(self):
        return floats(1e4 ** -(np.arange(0, self.sizes.head_size, 2) / self.sizes.head_size))

    def axis(self, x, index):
        return self.Unsqueeze(self.Gather(self.Shape(x), np.int64(index)), [0])

    def positions(self, x, cached=True):
        """Those of the new tokens, and those of all."""
        zero, one, first_cache = np.int64(0), np.int64(1), f"past_key_values.0{self.kinds[0]}.key"
        past = self.Gather(self.Shape(first_cache), np.int64(2)) if cached else zero
        total = self.Add(past, self.Gather(self.Shape(x), one))
        return self.Range(past, total, one), self.Range(zero, total, one)

    def causal_mask(self, x, window=None):
        new, every = self.positions(x)
        seen = self.LessOrEqual(every, self.Unsqueeze(new, [1]))
        if window:
            seen = self.And(seen, self.Greater(every, self.Unsqueeze(self.Sub(new, np.int64(window)), [1])))
        return self.And(seen, self.Unsqueeze(self.Cast("attention_mask", to=TensorProto.BOOL), [1, 2]))

    def rms_norm(self, x):
        root = self.Sqrt(self.Add(self.ReduceMean(self.Pow(x, 2.0), [-1]), 1e-5))
        return self.Mul(self.gain(), self.Mul(x, self.Div(1.0, root)))

    def layer_norm(self, x):
        return self.LayerNormalization(x, self.gain(), self.random(self.sizes.width, spread=0.1), epsilon=1e-5)

    def gelu(self, x):
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, math.sqrt(2))), 1.0)), 0.5)

    def project(self, x, name, fan_out=None, fan_in=None, bias=False):
        fan_in, fan_out = fan_in or self.sizes.width, fan_out or self.sizes.width
        product = self.MatMul(x, self.matrix(fan_in, fan_out), name=name)
        return self.Add(self.random(fan_out, spread=0.1), product) if bias else product

    def gated_mlp(self, x, layer):
        gate, up = (self.project(x, f"layers.{layer}.{part}_proj", self.sizes.hidden) for part in ("gate", "up"))
        gated = self.Mul(self.Mul(gate, self.Sigmoid(gate)), up)
        return self.project(gated, f"layers.{layer}.down_proj", fan_in=self.sizes.hidden)

    def split_heads(self, x, like):
        heads = [-1, self.sizes.head_size]
        shape = self.Concat(self.axis(like, 0), self.axis(x, 1), heads, axis=0)
        return self.Transpose(self.Reshape(x, shape), perm=[0, 2, 1, 3])

    def half_turn(self, x):
        half = self.sizes.head_size // 2
        first, second = self.Slice(x, [0], [half], [3], [1]), self.Slice(x, [half], [_END], [3], [1])
        return self.Concat(self.Neg(second), first, axis=-1)

    def extend_cache(self, layer, k, v):
        return [
            self.Concat(f"past_key_values.{layer}.{part}", new, axis=-2, outputs=[f"present.{layer}.{part}"])
            for part, new in zip(PARTS, (k, v), strict=True)
        ]

    def repeat_heads(self, x):
        sizes, batch, length = self.sizes, self.axis(x, 0), self.axis(x, 2)
        if sizes.heads == sizes.kv_heads:
            return x
        wide = self.Concat(batch, [sizes.kv_heads, sizes.heads // sizes.kv_heads], length, [sizes.head_size], axis=0)
        wide = self.Where(self.Equal(wide, [-1] * 5), [1] * 5, wide)
        shape = self.Concat(batch, [sizes.heads], length, [sizes.head_size], axis=0)
        return self.Reshape(self.Expand(self.Unsqueeze(x, [2]), wide), shape)

    def attend(self, q, k, v, like, bias=None, guard=False):
        root = self.sizes.head_size**-0.25
        scores = self.MatMul(self.Mul(q, root), self.Mul(self.Transpose(k, perm=[0, 1, 3, 2]), root))
        weights = self.Softmax(self.Add(scores, bias) if bias else scores, axis=-1)
        if guard:
            weights = self.Where(self.IsNaN(weights), floats([0]), weights)
        mixed = self.Transpose(self.MatMul(weights, v), perm=[0, 2, 1, 3])
        return self.Reshape(mixed, self.Concat(self.axis(like, 0), self.axis(like, 1), [-1], axis=0))
