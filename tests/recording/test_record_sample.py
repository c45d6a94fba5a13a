"""Which feeds are kept."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from programs import feeds_in, recorded, save_model, values_in

import qtool
from qtool.recording.hook.sampling import Candidate, SampleLimits, Traits, choose, rank_of

DECODER = """(float[n, 4] x, float[p, 4] past, bool[1] use_cache, int64[1] position) => (float[m, 4] y, int64[1] next) {
    next = Identity(position)
    y = If(use_cache) <
        then_branch = step() => (float[m, 4] a) { all = Concat<axis = 0>(past, x)  a = MatMul(all, w) },
        else_branch = prompt() => (float[m, 4] b) { b = MatMul(x, w) }
    >
}"""


def test_a_long_run_is_sampled_evenly_and_the_same_each_time():
    code = """
        session = open_model()
        for value in range(2048):
            session.run(None, {"x": x(value)})
    """
    (model,) = recorded(code).models
    values = values_in()
    assert (model.feeds, model.runs, len(values)) == (64, 2048, 64)
    assert np.diff([0, *values, 2048]).max() <= 2 * 2048 / 64
    assert len({value % 8 for value in values}) == 8, "the sample must not fall in step with a loop"
    recorded(code, "again")
    assert all(path.read_bytes() == Path("again/model", path.name).read_bytes() for path in model.folder.iterdir())


def test_a_decoders_prompts_and_its_short_and_long_caches_get_fair_shares():
    save_model(graph=DECODER)
    recorded(
        """
        session = open_model()
        for text in range(20):
            for step in range(100 if text == 11 else 30):
                feed = {"x": x(text, 1 if step else 5), "past": x(1, step), "use_cache": np.array([step > 0])}
                session.run(None, {**feed, "position": np.array([step])})
        """,
        max_feeds=24,
    )
    lengths = np.array([len(feed["past"]) for feed in feeds_in()])
    assert np.histogram(lengths, [0, 1, 16, 32, 64, 128])[0].tolist() == [12, 3, 3, 3, 3]
    prompts = np.array(values_in())[lengths == 0]
    assert np.diff([0, *prompts, 19]).max() <= 3
    result = qtool.quantize("model.onnx", "out.onnx", data="feeds/model", config="full", threads=1)
    assert result.int8_layers == result.layers == 2


def test_a_rare_value_of_a_switch_is_kept_and_a_counter_is_no_switch():
    save_model(graph="(float[n, 4] x, int64 rate, int64 count) => (float[n, 4] y) { y = MatMul(x, w) }")
    recorded(
        """
        session = open_model()
        for value in range(600):
            rate = 8000 if value == 333 else 16000
            session.run(None, {"x": x(value), "rate": np.array(rate), "count": np.array(value)})
        """,
        max_feeds=8,
    )
    assert 333 in values_in() and {value // 200 for value in values_in()} == {0, 1, 2}


def test_a_repeated_feed_is_kept_once():
    (model,) = recorded("""
        session = open_model()
        for value in [0] * 300 + [1, 2, 3] * 5:
            session.run(None, {"x": x(value)})
    """).models
    assert values_in() == [0, 1, 2, 3] and model.runs == 315


def test_the_disk_holds_no_more_than_the_sample_while_the_program_runs():
    recorded(
        """
        import glob, time
        staged = lambda: len(glob.glob("feeds/.*/*/*/*.npy"))
        session = open_model()
        for value in range(50):
            session.run(None, {"x": x(value)})
            assert 1 <= staged() <= 3
        for value in range(50, 60):
            if not os.fork():
                session.run(None, {"x": x(value)})
                os._exit(0)
            os.wait()
        deadline = time.monotonic() + 60
        while staged() > 3:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        """,
        max_feeds=3,
    )
    assert len(values_in()) == 3


def candidates(seed, size=1):
    rng, seen = random.Random(seed), Counter()
    for number in range(200):
        kind = rng.choices("abc", [30, 3, 1])[0], rng.choices("xyz", [9, 3, 1])[0]
        seen[kind] += 1
        rank = rank_of(seen[kind], random.Random(str(kind)).getrandbits(32))
        yield Candidate(str(number), Traits(kind[0], {}, kind[1]), rank, size, {}, number, number)


@pytest.mark.parametrize("seed", range(10))
def test_dropping_feeds_early_and_in_parts_gives_the_same_sample(seed):
    limits, parts = SampleLimits(2 + 3 * seed), [[], [], []]
    for number, candidate in enumerate(candidates(seed)):
        parts[number % 3] = choose([*parts[number % 3], candidate], limits, ())
    assert choose([kept for part in parts for kept in part], limits, ()) == choose(candidates(seed), limits, ())


@pytest.mark.parametrize(("size", "count"), [(1, 64), (5, 20), (1000, 8)])
def test_large_feeds_are_fewer_and_still_cover_each_branch(size, count):
    chosen = choose(candidates(0, size), SampleLimits(64, 100), ())
    assert len(chosen) == count and {candidate.traits.layout for candidate in chosen} == set("abc")
