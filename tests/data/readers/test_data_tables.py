import sys

import numpy as np
import pytest
from data_support import Model, write
from numpy.testing import assert_array_equal

ROWS = Model("float[batch,2] x")
EXPECTED = [[1.5, -2], [1234.25, 0.5]]


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1.5,-2\n1234.25,0.5\n",
        "1.5,-2\n1234.25,.5",
        "\ufeff1.5,-2\r\n\r\n1234.25,0.5\r\n,\r\n",
        "a\tb\r1.5\t-2\r1234.25\t5e-1\r".encode("utf-16"),
        "größe;b\n1,5;-2\n1.234,25;0,5\n".encode("cp1252"),
        "1,5;\u22122\n1\u00a0234,25;0,5\n",
        "sep=;\na;b\n1.5;-2\n1234.25;0.5\n",
        "Measurements\nExported, today\n\na,b\n1.5,-2\n1234.25,0.5\n",
        "Measurements;;\n;;\na;b;\n1,5;-2;\n1234,25;0,5;\n",
        '"a", "b"\n"1.5", "-2"\n"1,234.25", "0.5"\n',
        "item,a,b\nx,\uff11.5,(2)\ny,1234.25,0.5\nTotal,1235.75,1.5-\n",
        "a,b\n-,-\n1.5,-2\n1234.25,0.5\n",
        "a,b,label\nkg,m/s,\n1.5,-2,0\n1234.25,0.5,1\n",
        "a,city,b,kind\n-,,-,\n1.5,Rome,-2,x\n1234.25,Oslo,0.5,y\n",
        "id,a,b\n-,[kg],[m]\n7,1.5,-2\n8,1234.25,0.5\n",
        "```csv\na,b\n1.5,-2\n1234.25,0.5\n```\n",
        "1.5 -2\n1234.25   0.5\n",
        "0,1\n1.5,-2.0\n1234.25,0.5\n",
        ",a,b\n0,1.5,-2\n1,1234.25,0.5\n",
        "id,a,city,b,Label\n7,1.5,Paris,-2,0\n8,1234.25,Rome,0.5,1\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert ROWS.values(write(tmp_path / "rows.csv", content)).tolist() == EXPECTED


@pytest.mark.parametrize(("columns", "expected"), [("c,A", [3, 1]), ("2-3", [2, 3]), ("1,c", [1, 3])])
def test_columns_by_name_and_number(tmp_path, columns, expected):
    assert ROWS.values(write(tmp_path / "rows.tsv", "a\tb\tc\n1\t2\t3\n"), "--columns", columns).tolist() == [expected]


def test_one_input_for_each_column(tmp_path):
    model = Model("float[batch,1] age", "string[batch,1] city", "int64[batch] account")
    path = write(tmp_path / "rows.csv", "City;account;other;Age\nKöln;9007199254740993;x;31,5\n")
    (feed,) = model.open(path)
    expected = {"age": [[31.5]], "city": [["Köln"]], "account": [9007199254740993]}
    assert {name: array.tolist() for name, array in feed.items()} == expected
    assert "no column for the input 'account'" in model.refusal(write(path, "city,age\nRome,3\n"))


def test_rows_of_a_folder_are_sampled_and_batched(tmp_path):
    for number in range(2):
        write(tmp_path / f"{number}.csv", "a,b\n" + "".join(f"{number},{row}\n" for row in range(4)))
    assert Model("float[2,2] x").values(tmp_path, "--max-feeds", 2).tolist() == [[0, 1], [0, 3], [1, 1], [1, 3]]


def test_files_may_order_their_columns_differently(tmp_path):
    write(tmp_path / "1.csv", "a,b\n1,2\n")
    write(tmp_path / "2.csv", "b,a\n4,3\n")
    assert ROWS.values(tmp_path).tolist() == [[1, 2], [3, 4]]
    write(tmp_path / "3.csv", "b,c\n4,3\n")
    assert "3.csv: lacks some columns" in ROWS.refusal(tmp_path)


def test_a_sequence_model_gets_windows_of_rows(tmp_path):
    path = write(tmp_path / "series.csv", "a,b\n1,2\n3,4\n5,6\n")
    model = Model("float[batch,steps,2] x")
    assert model.values(path, "--window", 2, "--hop", 1).tolist() == [[[1, 2], [3, 4]], [[3, 4], [5, 6]]]
    assert "--window" in model.refusal(path)
    assert Model("float[batch,3,2] x").values(path).shape == (1, 3, 2)


def test_an_ambiguous_decimal_mark_names_the_flag(tmp_path):
    path = write(tmp_path / "rows.csv", "a;b\n1,250;2\n")
    assert "line 2: '1,250' could be 1250 or 1.25; pass --decimal" in ROWS.refusal(path)
    assert ROWS.values(path, "--decimal", "comma").tolist() == [[1.25, 2]]
    assert ROWS.values(path, "--decimal", "point").tolist() == [[1250, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no rows"),
        ("a,b\n", "no rows of numbers"),
        ("a,b,c\n1,2,3\n", "--columns"),
        ("a,b\n1,2\n3,\n5,6\n", "line 3, column 'b': is empty"),
        ("a,b\nNaN,NaN\n1,2\n3,4\n", "line 2, column 'a': holds 'NaN'"),
        ("a,b\n1,2\n3,NaN\n5,6\n", "not a finite number"),
        ("a,b\n1,oops\n3,4\n5,6\n", "line 2, column 'b': 'oops' is not a number"),
        ("1,oops\n3,4\n5,6\n", "line 1, column '2': 'oops' is not a number"),
        ("a,b\n1,2\n3\n5,6\n", "line 3: has 1 cell"),
        ("a;b\n1,5;2.5\n", "'2.5' is not a number with a decimal comma"),
        (b"\x00\x01\x00\x00\x07", "not a text file"),
        ("a,b,city\n1,2,Köln\0\n3,4,Rome\n5,6,Bonn\n", "stray NUL byte"),
        ("a,b,city\n1,2,Köln\0\n3,4,Rome\n5,6,Paris\n", "stray NUL byte"),
    ],
)
def test_bad_tables_are_refused_by_line(tmp_path, content, message):
    assert message in ROWS.refusal(write(tmp_path / "rows.csv", content))


THREE = Model("float[batch,3] x")
LEVELS = [[130, 97, 141], [88, 120, 101], [152, 140, 99]]


def table(path, header, rows, separator=","):
    return write(path / "rows.csv", "\n".join([header, *(separator.join(map(str, row)) for row in rows)]))


@pytest.mark.parametrize(
    ("header", "doubtful"),
    [("x,y,z,activity", "y"), ("t,z,x,y", "y"), ("class,age,fare,survived", "class"), ("a,index,b,c", "index")],
)
def test_a_name_alone_does_not_drop_a_column(tmp_path, header, doubtful):
    path = table(tmp_path, header, [[1, 0.5, 2.5, 0], [3, 1.5, 3.5, 1]])
    for model in (THREE, Model("float[batch,features] x")):
        assert (
            f"whether '{doubtful}' is among the model's features; choose the features with --columns"
            in model.refusal(path)
        )
    assert THREE.values(path, "--columns", "1-3").tolist() == [[1, 0.5, 2.5], [3, 1.5, 3.5]]


@pytest.mark.parametrize(
    ("header", "columns"),
    [("x,y,z,label", [0, 1, 2]), ("x1,x2,x3,y", [0, 1, 2]), ("class,p1,p2,p3", [1, 2, 3]), ("id,x,y,z", [1, 2, 3])],
)
def test_a_plain_label_or_index_is_dropped(tmp_path, header, columns):
    rows = [[1, 0.5, 2.5, 0], [3, 1.5, 3.5, 1]]
    assert THREE.values(table(tmp_path, header, rows)).tolist() == [[row[c] for c in columns] for row in rows]


def test_a_label_is_not_taken_in_place_of_an_index(tmp_path):
    assert "--columns" in THREE.refusal(table(tmp_path, "id,a,b,label", [[1, 0.5, 2.5, 0]]))
    assert "has 'a' above the columns 1 and 2" in ROWS.refusal(table(tmp_path, "a,a,b", LEVELS), "--columns", "a,b")


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021", "400.5,412.25,431"])
def test_a_header_of_numbers_that_could_be_a_sample(tmp_path, header):
    path = table(tmp_path, header, LEVELS)
    assert "line 1: " + header.replace(",", ", ") + " could be a header or a sample" in THREE.refusal(path)
    assert THREE.values(path, "--header", "yes").tolist() == THREE.values(path, "--columns", header).tolist() == LEVELS
    assert THREE.values(path, "--header", "no").tolist() == [list(map(float, header.split(","))), *LEVELS]


def test_headers_of_numbers_that_are_plain_to_see(tmp_path):
    indexed, labelled = [[n, *row] for n, row in enumerate(LEVELS)], [[*row, 1] for row in LEVELS]
    for header, rows in ((",0,1,2", indexed), ("id,2019,2020,2021", indexed), ("0,1,2,label", labelled)):
        assert THREE.values(table(tmp_path, header, rows)).tolist() == LEVELS
    wide = [row * 3 for row in LEVELS]
    assert Model("float[batch,9] x").values(table(tmp_path, "0,1,2,3,4,5,6,7,8", wide)).tolist() == wide
    assert THREE.values(table(tmp_path, "0,1,2", [[3, 4, 5]])).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("quote", ['"', ""])
def test_the_header_of_r_has_no_cell_for_the_row_names(tmp_path, separator, quote):
    header = separator.join(f"{quote}{name}{quote}" for name in ("a", "b", "c", "kind"))
    rows = [[f"{quote}{n}{quote}", *row, f"{quote}iris{quote}"] for n, row in enumerate(LEVELS, 1)]
    path = table(tmp_path, header, rows, separator)
    assert THREE.values(path).tolist() == LEVELS
    assert ROWS.values(path, "--columns", "c,a").tolist() == [[row[2], row[0]] for row in LEVELS]


def test_one_column_with_decimal_commas_is_not_taken_for_rs_row_names(tmp_path):
    model, path = Model("float[batch,1] x"), write(tmp_path / "rows.csv", "price\n6,75\n36,5\n")
    assert "line 2: '6,75' could be one number" in model.refusal(path)
    assert model.values(path, "--decimal", "comma").tolist() == [[6.75], [36.5]]
    assert model.values(path, "--decimal", "point").tolist() == [[75], [5]]
    for from_r in ("price\n1,75\n2,5\n", '"price"\n"6",75\n"36",5\n'):
        assert model.values(write(path, from_r)).tolist() == [[75], [5]]


def test_parquet(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "a": arrow.array([0.1, 1.25], arrow.float32()),
        "text": arrow.array(["one", "two"]).dictionary_encode(),
        "vector": [[1, 2**53 + 1], [3, 4]],
        "photo": [{"bytes": b"\xff"}] * 2,
        "label": [0, None],
    }
    parquet.write_table(arrow.table(columns), path := tmp_path / "rows.parquet")
    assert_array_equal(THREE.values(path), np.float32([[0.1, 1, 2**53], [1.25, 3, 4]]))
    assert Model("int64[batch,2] vector", "float[batch] a").values(path).tolist() == columns["vector"]
    assert Model("string[batch] x").values(path).tolist() == ["one", "two"]
    assert "row 2, column 'label': is empty" in ROWS.refusal(path, "--columns", "a,label")
    assert "is damaged" in ROWS.refusal(write(path, path.read_bytes()[:-9]))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "extra 'parquet'" in ROWS.refusal(path)
