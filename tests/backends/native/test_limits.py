"""Attributes too large for a kernel's 64-bit offsets."""

import pytest

import lanewise as lw
from lanewise import ops
from tests.samples import numbers, weights
from tests.tolerances import SUMMED, assert_close


def strided(stride, backend):
    return ops.conv2d(numbers((1, 5, 5, 4)), weights(3, 2, 2, 4), stride=stride, backends=[backend])


def test_a_stride_far_beyond_the_image_works():
    assert_close(strided(2**31 - 1, "native"), strided(2**31 - 1, "reference"), SUMMED)


def test_a_stride_that_overflows_an_offset_is_refused():
    with pytest.raises(lw.InvalidParameterError, match="stride"):
        strided(2**62, "native")
