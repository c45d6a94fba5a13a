import pytest
from data_support import Model, write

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
        ("a,b\n1,2\n3,NaN\n5,6\n", "not a finite number"),
        ("a,b\n1,oops\n3,4\n5,6\n", "line 2, column 'b': 'oops' is not a number"),
        ("1,oops\n3,4\n5,6\n", "line 1, column '2': 'oops' is not a number"),
        ("a,b\n1,2\n3\n5,6\n", "line 3: has 1 cell"),
        ("a;b\n1,5;2.5\n", "'2.5' is not a number with a decimal comma"),
        (b"\x00\x01\x00\x00\x07", "not a text file"),
    ],
)
def test_bad_tables_are_refused_by_line(tmp_path, content, message):
    assert message in ROWS.refusal(write(tmp_path / "rows.csv", content))
