import pytest
from data_support import Model, ramp, write
from numpy.testing import assert_array_equal

from qtool.data.options import DataOptions
from qtool.data.source import open_data

ROWS = Model("float[batch,3] x")


def script(folder, body):
    return f"{write(folder / 'my reader.py', f'import numpy as np{chr(10)}def feeds():{chr(10)}    {body}')}:feeds"


@pytest.mark.parametrize(
    "body",
    [
        "yield from ({'x': np.full((1, 3), i), 'caption': None} for i in range(3))",
        "yield from (np.full(3, i) for i in range(3))",
        "yield from ((np.full((1, 3), i), 'label') for i in range(3))",
        "print('chatter'); return [{'x': [i, i, i]} for i in range(3)]",
        "return {'x': np.arange(3).repeat(3).reshape(3, 3)}",
    ],
)
def test_a_function_gives_feeds(tmp_path, body):
    assert ROWS.values(script(tmp_path, body)).tolist() == [[0] * 3, [1] * 3, [2] * 3]


def test_every_pass_sees_the_same_feeds_of_an_endless_generator(tmp_path):
    data = script(tmp_path, "while True: yield np.random.rand(3)")
    feeds = ROWS.open(data, "--max-feeds", 5)
    assert feeds.count == 5
    assert_array_equal([feed["x"] for feed in feeds], [feed["x"] for feed in feeds])


def test_an_endless_generator_meets_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.data.readers.arrays.python.MAX_GENERATED_FEEDS", 10)
    assert "--max-feeds" in ROWS.refusal(script(tmp_path, "while True: yield np.zeros(3)"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("yield 1 / 0", "line 3: raised ZeroDivisionError"),
        ("yield (", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import no_such_module", "install the module"),
        ("pass", "gives NoneType"),
        ("return []", "gives no feeds"),
        ("yield {'x': [[1], [2, 3]]}", "is not an array"),
        ("yield {'y': np.zeros(3)}", "has no array for the input 'x'"),
    ],
)
def test_a_faulty_function_is_bad_input(tmp_path, body, message):
    assert message in ROWS.refusal(script(tmp_path, body))


def test_the_function_must_be_named(tmp_path):
    data = script(tmp_path, "pass")
    assert "did you mean 'feeds'" in ROWS.refusal(data[:-1])
    assert "reader.py:feeds" in ROWS.refusal(data.removesuffix(":feeds"))


@pytest.mark.parametrize("wrap", [list, iter, lambda feeds: lambda: iter(feeds), lambda _: {"x": ramp(4, 3)}])
def test_python_callers_pass_objects(wrap):
    feeds = open_data(wrap([{"x": row} for row in ramp(4, 1, 3)]), ROWS.inputs, [], DataOptions())
    for _ in range(2):
        assert_array_equal([feed["x"] for feed in feeds], ramp(4, 1, 3))


def test_random_data_warns_and_repeats():
    model = Model("float[batch,3,h,w] x", "int64[batch,length] token_type_ids")
    flags = "--image-size", "8x6", "--max-feeds", 2, "--batch-size", 2
    values = model.values("random", *flags)
    assert "warning: random data" in model.messages
    assert values.shape == (4, 3, 8, 6)
    assert values.std() > 0.5
    assert_array_equal(values, model.values("random", *flags))
