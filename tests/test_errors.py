import pytest

import lanewise as lw


@pytest.mark.parametrize(
    ("error", "built_in"),
    [
        (lw.InvalidParameterError, ValueError),
        (lw.InvalidStateError, RuntimeError),
        (lw.UnsupportedError, NotImplementedError),
        (lw.ModelFormatError, ValueError),
        (lw.OutOfMemoryError, MemoryError),
    ],
)
def test_an_error_is_ours_and_the_matching_built_in(error, built_in):
    placed = error("the rule").within("the node")
    assert (type(placed), str(placed)) == (error, "the node: the rule")
    assert isinstance(placed, lw.Error)
    assert isinstance(placed, built_in)
