"""Programs that were written for an earlier release keep working."""

import pytest

from tests.interface import current, listed, still_serves


def test_no_name_parameter_or_flag_is_removed_or_moved():
    now = current()
    assert not [name for name, old in listed().items() if name not in now or not still_serves(old, now[name])]


def test_whatever_is_public_is_so_on_purpose():
    assert current() == listed(), "run python -m tests.interface"


@pytest.mark.parametrize(
    ("new", "serves"),
    [("a b c * k", True), ("a b k *", True), ("b a * k", False), ("a * b k", False), ("a b *", False)],
)
def test_what_counts_as_a_break(new, serves):
    assert still_serves(["a", "b", "*", "k"], new.split()) is serves
