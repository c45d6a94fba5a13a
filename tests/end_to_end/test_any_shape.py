"""A written model takes every shape that the float one takes: empty, long, and broadcast from one row.

QTOOL_TEST_RUNTIME names a folder with another onnxruntime, on which the models are then run.
"""

import dataclasses
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from decoders import LOWEST, RUNTIME, TINY, feed_for, gpt2, llama, merged
from encoders import Encoder
from nets import IMAGE, WIDTH, Net, open_session
from random_nets import RandomNet
from written import FULL, every_node, override, quantize_model, sqnr, untimed

import qtool

SEEDS = int(os.environ.get("QTOOL_TEST_SEEDS", "30"))
REWRITTEN = FULL + "[prepare]\nskip = []\n"
CONFIGS = {
    "static": REWRITTEN,
    "dynamic": REWRITTEN + '[layers]\nranges = "dynamic"\nattention = true\n',
    "per-row": REWRITTEN + '[layers]\nranges = "dynamic"\nper_row = true\n',
    "blocks4": REWRITTEN + '[layers]\nformat = "blocks4"\n',
}
WIDE = 32


def shapes_taken(folder, model, calibration, config, feeds):
    """Quantize, assert that the result takes each feed that the model takes, and return their shapes as text."""
    onnx.save(model, folder / "float.onnx")
    (folder / "config.toml").write_text(config)
    with untimed():
        qtool.quantize(
            folder / "float.onnx", folder / "int8.onnx", data=calibration, config=folder / "config.toml", threads=1
        )
    (folder / "feeds.pickle").write_bytes(pickle.dumps(list(feeds)))
    command = [sys.executable, Path(__file__).with_name("same_shapes.py"), folder]
    environment = os.environ | {"PYTHONPATH": os.environ.get("QTOOL_TEST_RUNTIME", "")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and done.stdout, (done.stdout.splitlines()[-1:], done.stderr)
    return done.stdout


def feeds_of_all_sizes(model):
    """Every named axis gets each length, and then each axis of each input is 1 while all others are 3."""
    rng, inputs = np.random.default_rng(0), model.graph.input
    axes = {v.name: [axis.dim_param or axis.dim_value for axis in v.type.tensor_type.shape.dim] for v in inputs}
    names = sorted({axis for shape in axes.values() for axis in shape if isinstance(axis, str)})

    def feed(lengths, single=None):
        def array(value):
            shape = [1 if (value.name, i) == single else lengths.get(a, a) for i, a in enumerate(axes[value.name])]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            return np.asarray(rng.standard_normal(shape) if dtype.kind == "f" else np.ones(shape), dtype)

        return {value.name: array(value) for value in inputs}

    for lengths in itertools.product(*((0, 1, 3) if name == "batch" else (0, 1, 6, 33) for name in names)):
        yield feed(dict(zip(names, lengths, strict=True)))
    for name, shape in axes.items():
        yield from (feed(dict.fromkeys(names, 3), (name, i)) for i, axis in enumerate(shape) if axis in names)


def check(folder, net, outputs, config):
    model = net.model(*outputs) if isinstance(outputs, list) else net.model(outputs)
    return shapes_taken(folder, model, net.feeds(4), config, feeds_of_all_sizes(model))


def tokens(net, name="x", axis="token"):
    return net.input(("batch", axis, WIDE), name)


def image(net):
    return net.input(("batch", WIDTH, "height", "width"), draw=lambda rng, _: rng.standard_normal(IMAGE))


def attend(net, x, source):
    """An attention whose Reshapes have no -1, and so take empty tensors."""
    q, k, v = (
        net.Transpose(net.Reshape(net.linear(given, None, WIDE, WIDE), [0, 0, 2, WIDE // 2]), perm=order)
        for given, order in zip((x, source, source), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    mixed = net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.25)), v)
    return net.linear(net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDE]), None, WIDE, WIDE)


def fused_attention(net, mask=None, cached=False):
    def ones(rng, index):
        return np.ones([2 + index % 3] * len(mask))

    x = tokens(net)
    inputs = [mask and net.input(mask, "mask", dtype=np.int32, draw=ones)]
    inputs += [net.input((2, "batch", 2, "past", 8), "past")] if cached else []
    weights = net.matrix(WIDE, 48), net.random(48)
    return net.Attention(x, *weights, *inputs, num_heads=2, scale=0.3, outputs=1 + cached, **RUNTIME)


def tied(net):
    ids = net.input(("batch", "token"), dtype=np.int64, draw=lambda rng, _: rng.integers(0, 300, (3, 5)))
    table = net.random(300, WIDE)
    return net.MatMul(net.Tanh(net.Gather(table, ids)), table.T.copy())


def recurrent(net):
    weights = (net.random(2, 4 * WIDE, WIDE, spread=0.1) for _ in range(2))
    return net.LSTM(net.input(("token", "batch", WIDE)), *weights, hidden_size=WIDE, direction="bidirectional")


# A model that takes an empty batch, and the configs that write it in different ways.
MODELS = {
    "products": (lambda n: n.linear(n.Relu(n.linear(tokens(n), None, WIDE, 64)), None, 64, 96), CONFIGS),
    "unknown rank": (lambda n: n.linear(n.Squeeze(n.input(("batch", 2, WIDE))), None, WIDE, 96), ["per-row"]),
    "tied table": (tied, ["static", "per-row"]),
    "attention": (lambda n: attend(n, x := tokens(n), x), ["static", "dynamic"]),
    "one token": (lambda n: n.Gather(attend(n, x := tokens(n), x), np.int64(0), axis=1), ["static", "dynamic"]),
    "cross-attention": (lambda n: attend(n, tokens(n), tokens(n, "source", "key")), ["static", "dynamic"]),
    "fused attention": (fused_attention, ["static", "dynamic"]),
    "fused with a mask": (lambda n: fused_attention(n, ("batch", "token")), ["static"]),
    "fused with lengths": (lambda n: fused_attention(n, ("batch",)), ["static"]),
    "fused with a cache": (lambda n: fused_attention(n, cached=True), ["static"]),
    "short convolution": (lambda n: n.Conv(n.input(("batch", WIDTH, 6)), n.random(8, WIDTH, 3)), ["static"]),
    "softmax": (lambda n: n.Softmax(n.conv(image(n)), axis=1), ["static"]),
    "inner softmax": (lambda n: n.Softmax(n.Sin(n.conv(image(n))), axis=-3), ["static"]),
    "mean": (lambda n: n.linear(n.ReduceMean(image(n), [2, 3], keepdims=0)), ["static"]),
    "maximum": (lambda n: n.Max(n.conv(x := image(n)), n.conv(x)), ["static"]),
}


@pytest.mark.parametrize(("name", "config"), [(name, config) for name in MODELS for config in MODELS[name][1]])
def test_a_format_or_a_rewrite(tmp_path, name, config):
    net = Net()
    assert "'x': (0," in check(tmp_path, net, MODELS[name][0](net), CONFIGS[config])


def test_a_softmax_over_one_position_gives_all_it_can():
    net = Net()
    model, feed = net.model(net.Softmax(net.conv(image(net)), name="it")), {"x": net.random(2, WIDTH, 3, 1)}
    written = quantize_model(model, net.feeds(8), [feed], config=FULL)
    assert written.kernel("it") == "QLinearSoftmax" and written.broken_promises() == {}
    np.testing.assert_allclose(written.got["it_out"], 255 * written.params_after("it")[0], rtol=1e-5)


def float_relu_between_products(net, x):
    return net.linear(net.Relu(net.Gemm(x, net.matrix(), net.random(WIDTH)), name="it"))


def choice_with_a_mask(net, x):
    return net.Relu(net.Where(net.Greater("x", 1.0), -1e9, x, name="it"))


@pytest.mark.parametrize("inside", [float_relu_between_products, choice_with_a_mask])
def test_a_subgraph_that_some_releases_cannot_load_without_a_fence(tmp_path, inside):
    net = Net()
    x = net.conv(image(net)) if inside is choice_with_a_mask else net.input(("batch", WIDTH))
    y = net.branch(net.flag(), lambda: inside(net, x), lambda: net.Neg(x))
    check(tmp_path, net, y, FULL + override(name="it", path="float"))
    assert "it_fence" in [node.name for node in every_node(onnx.load(tmp_path / "int8.onnx").graph)]


def test_a_recurrent_layer(tmp_path):
    net = Net()
    model = net.model(recurrent(net))
    feeds = [feed for feed in feeds_of_all_sizes(model) if feed["x"].shape[1]]  # the float kernel aborts on no rows
    assert "(33, 3, 32)" in shapes_taken(tmp_path, model, net.feeds(4), FULL, feeds)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_graph_with_open_axes(tmp_path, seed):
    case = RandomNet(seed, open_axes=True)
    model = case.net.model(*case.outputs)
    feeds = [*case.net.feeds(1), *feeds_of_all_sizes(model)]
    # Some float kernels end the process on an empty sequence or image.
    feeds = [feed for feed in feeds if all(feed["x"].shape[1:])]
    shapes_taken(tmp_path, model, case.net.feeds(6), case.config(), feeds)


@pytest.mark.parametrize("masking", ["additive", "guarded", "none"])
@pytest.mark.parametrize("config", ["static", "per-row"])
def test_an_encoder(tmp_path, masking, config):
    net = Encoder(masking)
    assert "'ids': (3, 33)" in check(tmp_path, net, net.mean_pool(net.hidden(1)), CONFIGS[config])


def decoder_feeds(model):
    for batch, new, past in itertools.product((0, 1, 3), (0, 1, 40), (0, 5)):
        yield feed_for(model, new, past, batch)
    for new, past in ((4, 0), (1, 5), (3, 2)):
        feed = feed_for(model, new, past, 3)
        small = [name for name, array in feed.items() if array.ndim in (2, 3)]
        for name in small:
            yield from (feed | {name: part} for part in (feed[name][:1], feed[name][:, :1], feed[name][:1, :1]))
        yield feed | {name: feed[name][:1] for name in small[1:]}


def with_sized_reshapes(model):
    """Replace each -1 beside the batch with its size, so that the decoder takes an empty batch."""
    sizes = {"[-1]": [TINY.width], f"[-1, {TINY.head_size}]": [TINY.heads, TINY.head_size]}
    readers = {name: node for node in model.graph.node for name in node.input}
    producers = {node.output[0]: node for node in model.graph.node}
    for tensor in (tensor for tensor in model.graph.initializer if readers[tensor.name].op_type == "Concat"):
        if size := sizes.get(str(onnx.numpy_helper.to_array(tensor).tolist())):
            source = producers[readers[readers[tensor.name].output[0]].input[0]].name
            size = [TINY.kv_heads, TINY.head_size] if source.endswith(("k_proj", "v_proj")) else size
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(size), tensor.name))
    # onnxruntime 1.20 cannot broadcast a MatMul's operand to an empty batch.
    next(node for node in model.graph.node if node.op_type == "MatMul").op_type = "Mul"
    return model


DECODERS = {
    "llama": llama,
    "llama without groups": lambda: llama(dataclasses.replace(TINY, kv_heads=TINY.heads), fill=LOWEST),
    "gpt2": lambda: gpt2(viewed=True),
    "merged": lambda: merged(cross=True),
}


@pytest.mark.parametrize("config", ["per-row", "blocks4"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder(tmp_path, name, config):
    model = DECODERS[name]()
    calibration = [feed_for(model), feed_for(model, 1, 5)]
    taken = shapes_taken(tmp_path, model, calibration, CONFIGS[config], decoder_feeds(model))
    assert ("'encoder_hidden_states': (1, 7, 64)" if name == "merged" else "'position_ids': (1, 4)") in taken


def test_a_decoder_that_takes_an_empty_batch(tmp_path):
    model = with_sized_reshapes(llama())
    taken = shapes_taken(tmp_path, model, [feed_for(model)], CONFIGS["per-row"], decoder_feeds(model))
    assert "'input_ids': (0, 40)" in taken


@pytest.mark.parametrize("in_the_data", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_one_row_of_positions_gives_the_same_answers_to_a_batch_of_three(name, in_the_data, caplog):
    model = DECODERS[name]()
    steps = ((4, 0), (1, 5))
    feeds = [feed_for(model, new, past, 3, position_ids=np.arange(past, past + new)[None]) for new, past in steps]
    written = quantize_model(model, feeds if in_the_data else [feed_for(model)], feeds, config=CONFIGS["per-row"])
    assert written.sqnr > 25 and "left out" not in caplog.text
    assert written.running_ops["MultiHeadAttention"] == TINY.layers and not written.running_ops["If"]
    assert list(written.proto.graph.input) == list(model.graph.input)


@pytest.mark.parametrize("config", ["static", "dynamic"])
def test_a_guarded_attention_gives_the_same_answers_and_is_counted(config):
    net = Net()
    model = net.model(attend(net, tokens(net), tokens(net, "source", "key")))
    (feed,) = net.feeds(1)
    feeds = [feed | {"source": part} for part in (feed["source"][:1], feed["source"][:, :0])]
    written = quantize_model(model, net.feeds(8), feeds, config=CONFIGS[config])
    assert sqnr(*(session.run(None, feeds[1]) for session in (open_session(model), written.session))) > 25
    assert written.sqnr > 20 and written.broken_promises() == {}
    assert (written.summary.int8_percent == 100) == (config == "dynamic")
