import re

import pytest


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int64", "bool"])
def test_reports_the_median_within_its_spread(command, dtype):
    command.use_copy((None, 3), dtype)
    out = command.succeeds("bench", "--seconds", "0.01", "--threads", "2")
    report = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (report["input"], report["threads"]) == (f"x: {dtype} (1, 3)", "2")
    units = {"us": 1e-6, "ms": 1e-3, "s": 1}
    figures = re.findall(r"([\d.]+) (us|ms|s)\b", f"{report['median']} {report['spread']}")
    median, low, high = (float(number) * units[unit] for number, unit in figures)
    assert 0 < low <= median <= high
    assert int(report["runs"]) >= 5


@pytest.mark.parametrize("shapes", [("2,3", "4x5"), ("b=4,5", "a=(2, 3)"), ("4,5", "a=2,3")])
def test_shapes_go_by_position_or_name(command, shapes):
    command.use_copy((1, None), names=("a", "b"))
    out = command.succeeds("bench", "--seconds", "0", *(f"--shape={shape}" for shape in shapes))
    assert "a: float32 (2, 3)" in out and "b: float32 (4, 5)" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give its sizes with --shape"),
        ("--shape 1,-3", "whole numbers"),
        ("--shape 1,2,3", "cannot be (1, 2, 3)"),
        ("--shape y=1,3", 'no input "y"'),
        ("--shape 1,3 --shape 1,3", "given 2 times"),
        ("--shape 999999999,999999999", "more than there is"),
        ("--threads 0", "--threads"),
        ("--seconds nan", "--seconds"),
    ],
)
def test_refusals(command, arguments, message):
    command.use_copy((1, None))
    assert message in command.fails("bench", *arguments.split())
