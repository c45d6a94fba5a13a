"""Decoders with a cache are understood without data: they run on made-up input, and their work is counted."""

import numpy as np
import pytest
from inspect_models import random, write
from written import untimed

import qtool
from qtool.feeds import InputSpec, synthetic_feed

WIDTH, HEADS, PROMPT = 64, 2, 64
TOKENS = (PROMPT + 1) / 2  # a prompt and a step, averaged


def fused_decoder(path, accuracy_level):
    """As onnxruntime-genai's builder writes it: the size of a head is not declared."""
    cache = f"float[batch, {HEADS}, past_length, head_size]"
    product = f"com.microsoft.MatMulNBits<K = {WIDTH}, bits = 4, block_size = 32, accuracy_level = {accuracy_level}"
    text = f"""g (int64[batch, length] input_ids, int64[batch, total] attention_mask,
                  {cache} past_key, {cache} past_value)
        => (float[batch, length, 32] logits, float[batch, {HEADS}, total, head_size] present_key,
            float[batch, {HEADS}, total, head_size] present_value) <float[batch, length, {WIDTH}] mixed> {{
        x = Gather(table, input_ids)
        count = ReduceSum<keepdims = 0>(attention_mask, ones) last = Sub(count, one) seen = Cast<to = 6>(last)
        shape = Shape(attention_mask) width = Gather(shape, one) total_length = Cast<to = 6>(width)
        qkv = {product}, N = {3 * WIDTH}>(x, qkv_codes, qkv_scales)
        [attention] mixed, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {HEADS}>(qkv, , , past_key, past_value, seen, total_length)
        normal = com.microsoft.SkipSimplifiedLayerNormalization(mixed, x, gain)
        logits = {product}, N = 32>(normal, head_codes, head_scales)
    }}"""
    weights = {}
    for name, outputs in (("qkv", 3 * WIDTH), ("head", 32)):
        weights[f"{name}_codes"] = np.random.default_rng(0).integers(0, 256, (outputs, 2, 16), np.uint8)
        weights[f"{name}_scales"] = np.full(outputs * 2, 0.02, np.float32)
    small = {"table": random(32, WIDTH), "gain": random(WIDTH), "ones": np.array([1]), "one": np.int64(1)}
    return write(path, text, **weights, **small)


@pytest.mark.parametrize("accuracy_level", [4, 0])
def test_fused_attention_and_blocks_of_4_bits(tmp_path, accuracy_level):
    report = qtool.inspect(fused_decoder(tmp_path / "m.onnx", accuracy_level), threads=1)
    products, attention = TOKENS * WIDTH * (3 * WIDTH + 32), 2 * WIDTH * (PROMPT * PROMPT + PROMPT + 1) / 2
    assert (report.kind, report.shapes) == ("quantized", "synthetic")
    assert report.multiply_adds == pytest.approx(products + attention, rel=0.01)
    assert report.int8_percent == pytest.approx(100 * products / report.multiply_adds * (accuracy_level == 4))
    assert any("accuracy_level" in finding.remedy for finding in report.findings) == (accuracy_level != 4)


def test_quantize_does_not_say_that_such_a_model_gains_nothing(tmp_path):
    with untimed():
        result = qtool.quantize(fused_decoder(tmp_path / "m.onnx", 4), tmp_path / "o.onnx", config="dynamic", threads=1)
    assert result.int8_percent > 50 and not any("no layer runs on" in note for note in result.notes)


def test_text_starts_on_an_empty_cache_with_the_right_head_size(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("a b c b a c c a b b\n")
    model, reference = fused_decoder(tmp_path / "m.onnx", 4), fused_decoder(tmp_path / "reference.onnx", 0)
    options = qtool.DataOptions(tokenizer=tmp_path / "tokenizer.json")
    with untimed():
        report = qtool.inspect(model, reference=reference, data=tmp_path / "text.txt", data_options=options, threads=1)
    assert (report.outputs[0].kind, report.outputs[0].answers) == ("tokens", 10)


def test_both_branches_of_a_merged_export_are_counted(tmp_path):
    text = """g (float[B, T, 16] x, float[B, T2] attention_mask, float[B, P, 16] past, bool[1] use_cache_branch)
        => (float[B, T2, 16] y) {
        keys = If(use_cache_branch) <
            then_branch = a () => (float[B, T2, 16] all) { [step] k = MatMul(x, w) all = Concat<axis = 1>(past, k) },
            else_branch = b () => (float[B, T, 16] first) { [prompt] first = MatMul(x, w) }
        >
        column = Unsqueeze(attention_mask, last) y = Mul(keys, column)
    }"""
    report = qtool.inspect(write(tmp_path / "m.onnx", text, w=random(16, 16), last=np.array([2])), threads=1)
    work = {row.name: row.multiply_adds for row in report.nodes if row.multiply_adds}
    assert report.shapes == "synthetic" and work == {"step": 256 / 2, "prompt": PROMPT * 256 / 2}


def test_made_up_lengths_agree_with_each_other():
    whole, real = np.dtype(np.int64), np.dtype(np.float32)
    specs = (
        *(InputSpec(name, whole, (None, None)) for name in ("ids", "mask", "position_ids", "encoder_mask")),
        InputSpec("past.decoder", real, (2, "batch", 4, None, 8)),
        InputSpec("past.encoder", real, (None, 4, None, 8)),
    )
    feed = synthetic_feed(specs, 10, past=5, new=2)
    assert [array.shape for array in feed.values()] == [(1, 2), (1, 7), (1, 2), (1, 10), (2, 1, 4, 5, 8), (1, 4, 10, 8)]
    assert feed["position_ids"].tolist() == [[5, 6]]
