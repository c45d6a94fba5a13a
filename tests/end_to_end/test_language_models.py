"""Decoders with a cache, from texts to a written model, in each form that exporters give them."""

import numpy as np
import onnx
import pytest
from decoders import Sizes, feed_for, genai, gpt2, llama, merged
from nets import open_session
from written import quantize_model

SIZES = Sizes(vocabulary=2500, head_size=32, hidden=256)
ANY_CPU = "[search]\nspeed = false\n"
# Random weights lose more by 4 bits than trained ones.
INT4 = 'extends = "int4"\n[goals]\ntokens = { max_kl = 0.2 }\n' + ANY_CPU


def texts(model, count=12, first=0):
    return [feed_for(model, 24, seed=first + seed, sizes=SIZES) for seed in range(count)]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def stepwise_divergence(model, written):
    """Over eight tokens taken one by one, each model on its own cache."""
    ids, rows = np.random.default_rng(99).integers(0, SIZES.vocabulary, (1, 20)), []
    for session in (open_session(model), written.session):
        names, caches, found = [value.name for value in session.get_outputs()], {}, []
        for start, stop in [(0, 12), *((at, at + 1) for at in range(12, 20))]:
            feed = feed_for(model, stop - start, start, sizes=SIZES, input_ids=ids[:, start:stop]) | caches
            outputs = dict(zip(names, session.run(None, feed), strict=True))
            found.append(outputs.pop("logits")[0, -1])
            caches = {name.replace("present", "past_key_values"): array for name, array in outputs.items()}
        rows.append(log_softmax(np.stack(found)))
    return float((np.exp(rows[0]) * (rows[0] - rows[1])).sum(-1).mean())


def weight_bytes(proto):
    return sum(len(tensor.raw_data) for tensor in proto.graph.initializer)


def distinct_weights(model):
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]
    return sum({np.sort(array, axis=None).tobytes(): array.size for array in arrays if array.ndim == 2}.values())


@pytest.mark.parametrize("build", [llama, gpt2, merged, genai])
def test_a_decoder_keeps_its_tokens_on_its_own_cache_with_each_weight_stored_once(build):
    model = build(SIZES)
    out = quantize_model(model, texts(model), texts(model, 2, 50), config=ANY_CPU)
    (logits,) = out.summary.outputs
    assert (logits.name, logits.kind) == ("logits", "tokens") and logits.kl < 0.015 and out.summary.passed
    assert out.summary.int8_layers == out.summary.layers
    assert stepwise_divergence(model, out) < 0.015
    assert weight_bytes(out.proto) < 1.25 * distinct_weights(model)
    assert [rate.phase for rate in out.summary.rates] == ["prompt", "step"]
    assert not any("branch" in note for note in out.summary.notes)


@pytest.mark.parametrize("build", [llama, gpt2, merged])
def test_int4_writes_blocks_and_keeps_one_copy_of_a_tied_table(build):
    model = build(SIZES)
    out = quantize_model(model, texts(model), texts(model, 2, 50), config=INT4)
    assert out.running_ops["MatMulNBits"] >= 3 * SIZES.layers and out.summary.passed
    assert 0.002 < stepwise_divergence(model, out) < 0.2
    tables = (out.initializers(kind, SIZES.vocabulary * SIZES.width // 2) for kind in (np.int8, np.uint8))
    assert sum(map(len, tables)) == 1
    assert weight_bytes(out.proto) < distinct_weights(model)


def test_a_stricter_goal_gives_the_noisiest_layers_more_bits_and_none_float():
    model = llama(SIZES)
    loose = quantize_model(model, texts(model), texts(model, 1, 50), config=INT4)
    limit = loose.summary.outputs[0].kl / 2
    strict = quantize_model(model, texts(model), texts(model, 1, 50), config=INT4, max_kl=limit)
    assert strict.summary.outputs[0].kl <= limit and strict.summary.int8_layers == strict.summary.layers
    assert 0 < strict.running_ops["MatMulNBits"] < loose.running_ops["MatMulNBits"]
    assert any("given more bits" in decision.reason for decision in strict.decisions.values())


def test_portable_has_only_standard_operators():
    model = llama(SIZES)
    out = quantize_model(model, texts(model), texts(model, 1, 50), config='extends = "portable"\n' + ANY_CPU)
    assert {node.domain for node in out.nodes.values()} == {""} and out.summary.passed


def test_recorded_steps_are_taken_as_they_are():
    model = merged(SIZES, cross=True)
    pasts = [0, 0, 0, *range(4, 13)] * 2
    steps = [feed_for(model, 1 if past else 4, past, seed=seed, sizes=SIZES) for seed, past in enumerate(pasts)]
    out = quantize_model(model, steps, steps[:2], config=ANY_CPU)
    assert out.summary.passed and out.summary.outputs[0].kind == "tokens"
    assert out.summary.int8_percent > 90 and not any("branch" in note for note in out.summary.notes)


def test_a_branch_that_no_feed_takes_shares_the_codes_of_the_other_and_is_named():
    model = merged(SIZES)
    prompts = [
        feed_for(model, 1, batch=4, seed=seed, sizes=SIZES) for seed in range(12)
    ]  # too short to be followed by steps
    out = quantize_model(model, prompts, prompts[:1], config=ANY_CPU)
    assert any("no feed takes the branch" in note for note in out.summary.notes)
    assert weight_bytes(out.proto) < 1.25 * distinct_weights(model)
    assert stepwise_divergence(model, out) < 0.015
