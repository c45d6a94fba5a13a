"""Decoders are fused from one plain prompt, and still give the same outputs for any mask, positions and cache."""

import dataclasses
from collections import Counter

import numpy as np
import onnx
import pytest
from decoders import LOWEST, TINY, feed_for, genai, gpt2, llama, merged
from nets import Net, declare, open_session
from written import quantize_model, sqnr

import qtool
from qtool.graph.load import load_model
from qtool.graph.save import serialize
from qtool.passes import pipeline

PER_ROW = 'version = 1\nextends = "dynamic"\n[prepare]\nskip = []\n[layers]\nper_row = true\n'
STEPS = [(6, 0, 1), (1, 0, 2), (1, 5, 1), (1, 5, 3), (4, 3, 1), (3, 4, 2), (5, 0, 3)]  # new, past, batch


def prepared(folder, model, skip=(), feed=None):
    onnx.save(model, folder / "model.onnx")
    result = pipeline.prepare(load_model(folder / "model.onnx"), [feed or feed_for(model)], skip, threads=1)
    assert set(result.skipped) == set(skip)
    onnx.checker.check_model(fused := serialize(result.model), full_check=True)
    assert list(fused.graph.input) == list(model.graph.input)
    assert [value.name for value in fused.graph.output] == [value.name for value in model.graph.output]
    return fused


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def ops(model):
    return Counter(node.op_type for node in nodes_of(model.graph))


def weights(model):
    return sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer if len(tensor.dims) == 2)


def awkward_feeds(model, farthest):
    """Plain ones, and the same with holes, left padding, a row that is all hidden, and positions in any order."""
    for seed, (new, past, batch) in enumerate(STEPS):
        rng = np.random.default_rng(seed)
        mask = (rng.random((batch, past + new)) > 0.3).astype(np.int64)
        mask[0, : past + 1], mask[2:] = 0, 0
        positions = rng.integers(0, farthest, (batch, new))
        yield feed_for(model, new, past, batch, seed)
        yield feed_for(model, new, past, batch, seed, attention_mask=mask, position_ids=positions)


def assert_same(model, fused, feeds=None, farthest=TINY.positions):
    before, after = open_session(model), open_session(fused)
    for feed in feeds or awkward_feeds(model, farthest):
        for wanted, got in zip(before.run(None, feed), after.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4, equal_nan=False, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fill": LOWEST, "biases": True},
        {"window": 3, "tied": "transpose"},
        {"sizes": dataclasses.replace(TINY, kv_heads=TINY.heads)},
        {"sizes": dataclasses.replace(TINY, kv_heads=1), "tied": None},
    ],
)
def test_a_llama_is_fused_and_exact(tmp_path, options):
    fused = prepared(tmp_path, model := llama(**options))
    found = ops(fused)
    assert (found["MultiHeadAttention"], found["RotaryEmbedding"], found["Softmax"]) == (2, 4, 0)
    assert found["Split"] == 2 and found["Gemm"] == (options.get("tied", True) is not None)
    attention = [node for node in fused.graph.node if node.op_type == "MultiHeadAttention"]
    assert [node.output[1:] for node in attention] == [[f"present.{i}.key", f"present.{i}.value"] for i in range(2)]
    assert_same(model, fused, farthest=1_000_000)


@pytest.mark.parametrize("build", [llama, gpt2, merged])
def test_another_block_brings_no_shape_or_mask_arithmetic(tmp_path, build):
    two, three = (ops(prepared(tmp_path, build(dataclasses.replace(TINY, layers=n)))) for n in (2, 3))
    assert not set(three - two) & {"Shape", "Gather", "Unsqueeze", "Concat", "Slice", "Where", "Expand", "Tile"}


def test_a_gpt2_is_fused_and_exact(tmp_path):
    fused = prepared(tmp_path, model := gpt2())
    assert (ops(fused)["MultiHeadAttention"], ops(fused)["Softmax"]) == (2, 0)
    assert_same(model, fused)


@pytest.mark.parametrize("cross", [False, True])
def test_both_branches_of_a_merged_decoder_are_fused_and_share_their_weights(tmp_path, cross):
    fused = prepared(tmp_path, model := merged(cross=cross))
    assert ops(fused)["MultiHeadAttention"] == (6 if cross else 4) and ops(fused)["Split"] == 4
    blocks = TINY.layers * (4 * (1 + cross) * TINY.width + 2 * TINY.hidden)
    assert weights(fused) == TINY.width * (TINY.vocabulary + TINY.positions + blocks)
    left = {node.input[0] for node in nodes_of(fused.graph) if node.op_type == "MatMul"}
    assert ("past_key_values.1.encoder.key" in left) == cross
    assert_same(model, fused)


@pytest.mark.parametrize("name", ["shape-arithmetic", "rotary", "attention"])
def test_the_other_rewrites_hold_without_one(tmp_path, name):
    assert_same(model := llama(), prepared(tmp_path, model, [name]))


def test_one_row_of_positions_serves_a_batch(tmp_path):
    fused = prepared(tmp_path, model := llama())
    assert_same(model, fused, [feed_for(model, 3, 2, 2, position_ids=np.array([[7, 1, 4]]))])


@pytest.mark.parametrize("axis", ["sequence_length", "total", None])
def test_carelessly_named_axes_mislead_nothing(tmp_path, axis):
    model = llama()
    for value in (*model.graph.input, *model.graph.output):
        for size in value.type.tensor_type.shape.dim:
            if "past" in size.dim_param:
                size.Clear() if axis is None else setattr(size, "dim_param", axis)
    fused = prepared(tmp_path, model, feed=feed_for(llama()))
    assert_same(model, fused, list(awkward_feeds(llama(), 100)))


@pytest.mark.parametrize(("kv_heads", "fusable"), [(TINY.heads, 2), (2, 0)])
def test_a_mask_for_each_head_is_fused_unless_heads_are_grouped(tmp_path, kv_heads, fusable):
    model = llama(dataclasses.replace(TINY, kv_heads=kv_heads), fill=[[[-1.0 - head]] for head in range(TINY.heads)])
    fused = prepared(tmp_path, model)
    assert ops(fused)["MultiHeadAttention"] == fusable
    assert_same(model, fused)


def test_a_size_that_callers_may_feed_is_no_constant(tmp_path):
    model = llama(window=3)
    window = next(node for node in model.graph.node if node.op_type == "Sub").input[1]
    model.graph.input.append(declare(window, np.int64, ()))
    fused = prepared(tmp_path, model, feed=feed_for(llama()))
    assert_same(model, fused, [feed_for(llama(), 4, 3) | {window: np.array(size)} for size in (2, 3, 5)])


def swapped_without_sign(n, x):
    return n.Concat(n.Slice(x, [8], [16], [3]), n.Slice(x, [0], [8], [3]), axis=-1)


def turned_off_centre(n, x):
    return n.Concat(n.Neg(n.Slice(x, [4], [16], [3])), n.Slice(x, [0], [4], [3]), axis=-1)


@pytest.mark.parametrize("rotate", [swapped_without_sign, turned_off_centre])
def test_another_rotation_stays_as_it_is_before_the_fused_attention(tmp_path, rotate):
    fused = prepared(tmp_path, model := llama(rotate=rotate))
    assert (ops(fused)["RotaryEmbedding"], ops(fused)["MultiHeadAttention"]) == (0, 2)
    assert_same(model, fused)


def test_angles_that_differ_between_the_halves_are_no_rotary_embedding(tmp_path):
    model = llama()
    index, angles = next((i, n) for i, n in enumerate(model.graph.node) if len(set(n.input)) < len(n.input))
    model.graph.node.insert(index, onnx.helper.make_node("Neg", angles.input[:1], ["backwards"]))
    angles.input[1] = "backwards"
    fused = prepared(tmp_path, model, feed=feed_for(model, 1))  # at position 0 the halves are equal
    assert not ops(fused)["RotaryEmbedding"]
    assert_same(model, fused)


def test_heads_repeated_in_turn_are_no_groups(tmp_path):
    model = llama()
    repeated = {node.input[0] for node in model.graph.node if node.op_type == "Expand"}
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "before_the_heads"))
    for node in model.graph.node:
        if node.output[0] in repeated:
            node.input[1] = "before_the_heads"
    assert_same(model, prepared(tmp_path, model))


def test_attention_weights_that_are_given_out_stay(tmp_path):
    model = llama(fill=LOWEST)
    softmax = next(node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.output.append(onnx.helper.make_tensor_value_info(softmax.output[0], onnx.TensorProto.FLOAT, [None] * 4))
    fused = prepared(tmp_path, model)
    assert ops(fused)["MultiHeadAttention"] == 1
    assert_same(model, fused)


@pytest.mark.parametrize("equal", [True, False])
def test_weights_become_one_only_if_every_entry_agrees(tmp_path, equal):
    net = Net()
    table = net.random(300, 16)
    again = table.copy()
    again[-1, -1] += not equal
    x = net.Gather(table, net.input((2, 5), "ids", dtype=np.int64, draw=lambda rng, _: rng.integers(0, 300, (2, 5))))
    x = net.Add(x, net.Gather(again, "ids"))
    head = table.T.copy()
    head[3, -1] -= not equal
    model = net.model(net.Add(net.MatMul(x, head), net.random(300)))
    fused = prepared(tmp_path, model, feed=net.feeds(1)[0])
    assert weights(fused) == table.size * (1 if equal else 3)
    assert [len(node.input) for node in fused.graph.node if node.op_type == "Gemm"] == [3] * equal
    assert_same(model, fused, net.feeds(2, seed=1))


@pytest.mark.parametrize(("build", "layers"), [(llama, 12), (gpt2, 11)])
def test_every_product_is_a_layer_even_without_data(build, layers):
    model = build()
    written = quantize_model(model, None, [feed_for(model), feed_for(model, 1, 5)], config=PER_ROW)
    assert sum(decision.int8 for decision in written.decisions.values()) == layers
    assert not ops(written.proto)["Softmax"] and written.sqnr > 25


def test_a_graph_that_is_fused_already_gets_its_products_quantized(tmp_path):
    onnx.save(model := genai(), tmp_path / "model.onnx")
    (tmp_path / "rows.toml").write_text(PER_ROW)
    qtool.quantize(tmp_path / "model.onnx", tmp_path / "int8.onnx", config=tmp_path / "rows.toml", threads=1)
    found = ops(written := onnx.load(tmp_path / "int8.onnx"))
    assert (found["GroupQueryAttention"], found["MatMul"], found["Gemm"]) == (2, 0, 0)
    feed = feed_for(model, 1, 5)
    assert sqnr(*(open_session(each).run(["logits"], feed) for each in (model, written))) > 25


@pytest.mark.parametrize("preset", ["portable", "full"])
def test_presets_that_keep_the_standard_operators(preset):
    model = llama()
    written = quantize_model(model, [feed_for(model, seed=n) for n in range(4)], [feed_for(model)], config=preset)
    assert {node.domain for node in written.proto.graph.node} == {""}
