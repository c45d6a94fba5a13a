"""How each workload drives a model."""

import numpy as np
from decoders import feed_for, llama, merged
from nets import open_session
from onnx_ir import serde

from qtool.data.workloads import Decoder, Stream, workload_of
from qtool.feeds import Cache, Workload
from qtool.graph.query import input_specs, output_names


def driven(proto, feed):
    model, session = serde.deserialize_model(proto), open_session(proto)
    workload = workload_of({}, input_specs(model), output_names(model))

    def run(call):
        return dict(zip(output_names(model), session.run(None, call), strict=True))

    (episode,) = workload.episodes(run, [feed])
    return workload, episode, run(feed)


def test_a_prompt_and_its_steps_give_what_the_whole_text_does():
    for model in (llama(), merged(), merged(cross=True)):
        workload, episode, whole = driven(model, feed_for(model, 12, batch=2))
        assert isinstance(workload, Decoder)
        assert [workload.phase_of(feed) for feed, _ in episode] == [("prompt", 20), ("step", 2), ("step", 2)]
        joined = np.concatenate([outputs["logits"] for _, outputs in episode], axis=1)
        assert np.allclose(joined, whole["logits"], atol=1e-4)


def test_a_feed_with_a_filled_cache_is_one_call():
    model = llama()
    _, episode, whole = driven(model, feed_for(model, 12, past=5))
    assert len(episode) == 1 and np.array_equal(episode[0][1]["logits"], whole["logits"])


def test_texts_are_priced_as_a_whole_generation_and_recorded_steps_as_they_are():
    model = llama()
    text, step = feed_for(model, 12), feed_for(model, 1, past=5)
    workload, episode, _ = driven(model, text)
    calls = [call for call, _ in episode]
    assert workload.in_use([text], calls) == [1, 32, 32]
    assert workload.in_use([text, step], [*calls, step]) is None


def test_every_workload_knows_the_cache():
    model = serde.deserialize_model(llama())
    inputs, outputs = input_specs(model), output_names(model)
    cache = workload_of({}, inputs, outputs).cache
    assert cache.fed_back["present.1.value"] == "past_key_values.1.value"
    assert cache.outputs == set(cache.fed_back) == set(outputs) - {"logits"}
    assert cache.inputs == set(cache.fed_back.values())
    assert workload_of(cache.fed_back, inputs, outputs) == Stream(cache.fed_back, cache)
    first_step = [spec for spec in inputs if spec.name not in cache.inputs]
    assert workload_of({}, first_step, outputs) == Workload(cache=Cache(outputs=cache.outputs))


def test_a_stream_carries_its_state_until_a_feed_brings_its_own():
    feeds = [{"x": 1, "total": 0}, {"x": 2}, {"x": 3}, {"x": 4, "total": 0}]
    calls = Stream({"sum": "total"}).calls(lambda feed: {"sum": feed["x"] + feed["total"]}, feeds)
    assert [outputs["sum"] for _, outputs in calls] == [1, 3, 6, 4]
    assert type(workload_of({})) is Workload
