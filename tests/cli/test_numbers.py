from pathlib import Path

import pytest

import lanewise as lw

TABLE = [[0.5, -1.25, 3.0], [4.0, 0.125, 6.5]]


def read(command, text):
    Path("x.csv").write_bytes(text.encode())
    return command.outputs("x.csv")["x_out"].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25,3\n4,0.125,6.5",
        "\ufeff0.5,-1.25,3,\r\n\r\n4,0.125,6.5,\r\n,,,\r\n",
        "# saved by NumPy\n5.0e-01 -1.25e+00 3.0e+00\n4.0e+00  1.25e-01 6.5e+00\n",
        "Run 7\n\na;b;c\n0,5;-1,25;3\n4;0,125;6,5\n",
        '"0,5","\N{MINUS SIGN}1,25","3"\n"4","0,125","6,5"',
        "Run 7,,\n,,\n0.5,-1.25,3\n4,0.125,6.5",
        "```csv\n0.5,-1.25,3\n4,0.125,6.5\n```",
        "0.5\t-1.25\t3\n4\t.125\t6.5",
        ",0,1,2\n0,0.5,-1.25,3.0\n1,4.0,0.125,6.5\n",
        "0,1,2\n0.5,-1.25,3.0\n4.0,0.125,6.5\n",
        '"","a","b","c"\n"1",0.5,-1.25,3\n"2",4,0.125,6.5',
        "[[0.5, -1.25, 3.],\n [4., 0.125, 6.5]]",
        "0.5\n-1.25\n3\n4\n0.125\n6.5",
    ],
)
def test_tables_as_people_save_them(command, text):
    command.use_copy((None, 3))
    assert read(command, text) == TABLE


@pytest.mark.parametrize(
    ("shape", "dtype", "text", "expected"),
    [
        ((1, 2, 2, 1), "float32", "1 2\n3 4", [[[[1], [2]], [[3], [4]]]]),
        (("batch", "tokens"), "int64", "0,1,2\n3,4,9007199254740993", [[0, 1, 2], [3, 4, 2**53 + 1]]),
        ((2,), "int32", "1.0e+00 2.0e+00", [1, 2]),
        ((2,), "bool", "TRUE,0", [True, False]),
    ],
)
def test_shapes_and_types(command, shape, dtype, text, expected):
    command.use_copy(shape, dtype)
    assert read(command, text) == expected


def test_only_real_numbers_are_quantized(command):
    command.use_copy((2,), "int8", lw.Quantization(0.5))
    assert read(command, "1.0,2") == [2, 4]
    Path("x.csv").write_text("1,2")
    _, out, err = command("run", "model", "x.csv", "--backends", "reference")
    assert "0.5 1" in out and "already quantized" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5", "line 2 has 2 numbers"),
        ("1,,3\n4,5,6", "line 1: an empty cell"),
        ("1,n/a,3\n4,5,6", "line 1: 'n/a'"),
        ("1,234;2;3\n4;5;6", "line 1: '1,234' is ambiguous"),
        ("1;2;3\n4;5;1.234,5", "line 2: '1.234,5' is ambiguous"),
        ("1,2\n3,4\n5,6", "3 row(s) of 2 number(s) do not fit (2, 3)"),
        ("a,b,c\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_refusals(command, text, message):
    command.use_copy((2, 3))
    Path("x.csv").write_text(text)
    assert message in command.fails("run", "x.csv")


@pytest.mark.parametrize(
    ("shape", "text", "line"),
    [
        ((1, None), 'v\n1.5\n""\n2.5\n', 3),
        ((1, None), '1.5\n2.5\n""\n', 3),
        ((1, None), "1.5\n\n2.5\n3.5\n", 2),
        ((1, None), "v\n\n2.5\n3.5\n", 2),
        ((1, None), "1.5,2.5,3.5,,\n", 1),
        ((1, None), "1.5,2.5,\n", 1),
        ((1, None), ",1.5,2.5\n", 1),
        ((None, 3), "1.5,2,3\n,,\n4,5,6\n", 2),
        ((None, 3), "1.5\t2\t3\n\t\t\n4\t5\t6\n", 2),
        ((None, 3), "a;b;c\n;;\n4;5;6\n", 2),
        ((None, 3), "1.5,2,3\n4,5,6\n,,\n", 3),
        ((None, 3), "1.5,2,\n4,5,6\n", 1),
        ((None, 3), "NA,NA,NA\n4,5,6\n", 1),
        ((None, 2), "a,b,c\n1,2,\n4,5,\n", 2),
        ((None, None), "1,2,\n4,5,\n", 1),
        ((3,), "1.5\n\n2.5\n", 2),
        *(((1, None), f"{mark}\n1.5\n2.5\n", 1) for mark in ("#N/A", "#DIV/0!", "#NV", "NA", "null", "-", "?", "<0.1")),
        ((1, None), "about 1.5\n2.5\n", 1),
        ((1, None), "v\n2 or so\n2.5\n", 2),
        ((1, None), "v\nNone\n1.5\n", 2),
    ],
)
def test_a_missing_value_is_refused_with_its_line(command, shape, text, line):
    command.use_copy(shape)
    Path("x.csv").write_text(text)
    assert f"line {line}: " in command.fails("run", "x.csv")


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ((3,), "1\n\n2\n3\n"),
        ((3,), ",,,,\n,1,2,3,\n,,,,\n"),
        ((None,), "\n1\n2\n3\n\n\n"),
        ((None,), "1\r\r\n2\r\r\n3\r\r\n"),
        ((None,), "1,\n2,\n3,\n"),
        ((None,), "[\n 1,\n\n 2,\n 3\n]\n"),
    ],
)
def test_padding_that_cannot_be_a_value_is_left_out(command, shape, text):
    command.use_copy(shape)
    assert read(command, text) == [1, 2, 3]


def test_nan_is_not_quantized(command):
    command.use_copy((2,), "int8", lw.Quantization(0.5))
    Path("x.csv").write_text("1.5\nnan")
    assert "line 2: int8 cannot hold a NaN" in command.fails("run", "x.csv")
