"""Parquet columns that hold arrays, and columns that the model does not take."""

import datetime
import decimal

import numpy as np
import pytest
from data_support import Model, ramp
from numpy.testing import assert_array_equal

arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

GRIDS = ramp(3, 2, 4)
GRID = Model("float[batch,2,4] x")
PLAIN = {"a": [1.5, 2.5, 3.5], "b": [4.5, 5.5, 6.5]}
tensor = arrow.FixedShapeTensorArray.from_numpy_ndarray


@pytest.fixture
def saved(tmp_path):
    def save(name="rows", /, **columns):
        parquet.write_table(arrow.table(columns), path := tmp_path / f"{name}.parquet", row_group_size=2)
        return path

    return save


def test_unused_columns_of_any_type_do_no_harm(saved):
    unused = {
        "tensor": tensor(ramp(3, 5)),
        "nested": GRIDS.tolist(),
        "ragged": [[[1], [2, 3]], None, []],
        "half_list": arrow.FixedSizeListArray.from_arrays(arrow.array(ramp(9, dtype=np.float16)), 3),
        "late": [None, [1, None, 3], [4]],
        "words": [["x"], [], None],
        "record": [{"a": 1}] * 3,
        "record.a": ["x"] * 3,
        "pairs": arrow.array([[("k", 1)]] * 3, arrow.map_(arrow.string(), arrow.int8())),
        "nothing": [None] * 3,
        "raw": [b"\xff"] * 3,
        "broken_text": arrow.array([b"\xff"] * 3).view(arrow.string()),
        "wait": [datetime.timedelta(1)] * 3,
        "when": arrow.array([0] * 3, arrow.timestamp("ms", "Nowhere/Land")),
    }
    model, path = Model("float[batch,2] x"), saved(**unused, **PLAIN)
    for flags in ((), ("--columns", "a,b")):
        assert model.values(path, *flags).T.tolist() == list(PLAIN.values())
    assert "column 'when': cannot be read" in model.refusal(path, "--columns", "a,when")


@pytest.mark.parametrize(
    "column",
    [
        tensor(GRIDS),
        tensor(GRIDS.astype(np.float16)),
        tensor(GRIDS.reshape(3, 1, 2, 4)),
        GRIDS.tolist(),
        GRIDS.reshape(3, 8).tolist(),
        arrow.array(GRIDS.tolist(), arrow.list_(arrow.list_(arrow.float32(), 4), 2)),
        arrow.array(GRIDS.tolist(), arrow.large_list(arrow.large_list(arrow.float64()))),
        [[[decimal.Decimal(int(value)) for value in row] for row in grid] for grid in GRIDS],
    ],
)
def test_an_array_in_each_row_is_a_sample(saved, column):
    assert_array_equal(GRID.values(saved(grid=column)), GRIDS)
    assert_array_equal(GRID.values(saved(id=[7, 8, 9], grid=column, label=[0, 1, 0]), "--batch-size", 2), GRIDS)


def test_a_tensor_keeps_its_axes(saved):
    kind = arrow.fixed_shape_tensor(arrow.float32(), [2, 3, 4], permutation=[2, 0, 1])
    stored = arrow.FixedSizeListArray.from_arrays(arrow.array(ramp(48)), 24)
    path = saved(x=arrow.ExtensionArray.from_storage(kind, stored))
    logical = ramp(2, 2, 3, 4).transpose(0, 3, 1, 2)
    assert_array_equal(Model("float[batch,4,height,width] x").values(path), logical)
    assert_array_equal(Model("float[batch,24] x").values(path), logical.reshape(2, 24))
    assert "has shape [1, 4, 2, 3]" in Model("float[batch,2,3,4] x").refusal(path)


def test_arrays_are_chosen_by_name_or_by_the_flag(saved):
    path = saved(first=tensor(GRIDS), second=tensor(-GRIDS), **PLAIN)
    assert "several choices" in GRID.refusal(path)
    assert_array_equal(GRID.values(path, "--columns", "second"), -GRIDS)
    assert_array_equal(Model("float[batch,2,4] second").values(path), -GRIDS)
    assert_array_equal(Model("float[batch,rows,4] second", "float[batch] a").values(path), -GRIDS)
    assert_array_equal(Model("float[batch,rows,4] x", "float[batch] y").values(path, "--columns", "first,b"), GRIDS)
    assert Model("float[batch,9] x").values(path, "--columns", "a,first")[1].tolist() == [2.5, *range(8, 16)]


def test_plain_columns_that_fit_win_with_a_warning(saved):
    model = Model("float[batch,2] x")
    assert model.values(saved(**PLAIN, pair=tensor(ramp(3, 2)))).T.tolist() == list(PLAIN.values())
    assert "'pair' would also fit 'x'" in model.messages


def test_token_ids_may_differ_in_length_from_row_to_row_and_file_to_file(saved, tmp_path):
    saved("a", text=["x", "y"], input_ids=[[1, 2], [3]], attention_mask=[[1, 1], [1]])
    saved("b", attention_mask=[[1, 1, 0]], input_ids=[[4, 5, 6]])
    feeds = Model("int64[batch,n] input_ids", "int64[batch,n] attention_mask").open(tmp_path)
    assert [feed["input_ids"].tolist() for feed in feeds] == [[[1, 2]], [[3]], [[4, 5, 6]]]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "row 2, column 'x': is empty"),
        ([[1, 2, 3, 4], [5]], "unequal lengths"),
        ([[1, 2, 3, 4], [5, 6, 7, None]], "row 2: 'x' holds NaN"),
        ([[1, 2], [3, 4], [5, 6], [7, 8]], "row 2: 'x' has shape [1, 4, 2]"),
    ],
)
def test_a_bad_array_is_named(saved, second, message):
    assert message in GRID.refusal(saved(x=[GRIDS[0].tolist(), second]))


def test_a_row_without_an_array_leaves_an_optional_input_out(saved):
    feeds = Model("float[batch,2] x", "optional(float[batch,2]) hint").open(saved(**PLAIN, hint=[None, [1, 2], None]))
    assert [feed["hint"].tolist() if "hint" in feed else None for feed in feeds] == [None, [[1, 2]], None]
