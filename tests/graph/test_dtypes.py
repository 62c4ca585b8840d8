import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.graph.dtypes import DTYPES, as_dtype
from tests.samples import INTEGERS


@pytest.mark.parametrize("name", ["bool", *INTEGERS, "float16", "float32", "float64", "bfloat16"])
def test_a_type_is_given_by_name_or_as_numpy_has_it(name):
    dtype = as_dtype(name)
    assert str(dtype) == name
    assert as_dtype(np.dtype(name)) is as_dtype(np.dtype(name).type) is dtype
    assert dtype == name
    assert dtype == np.dtype(name)
    assert np.empty(1, dtype).dtype == dtype.numpy == np.dtype(name)
    assert dtype.itemsize == np.dtype(name).itemsize
    assert pickle.loads(pickle.dumps(dtype)) is dtype


@pytest.mark.parametrize("name", [*INTEGERS, "int4", "uint4", "int2"])
def test_limits(name):
    limits = ml_dtypes.iinfo(np.dtype(name))
    assert DTYPES[name].limits == (limits.min, limits.max)


def test_types_under_a_byte_are_held_one_to_a_byte():
    assert [DTYPES[name].numpy for name in ("int4", "uint4", "int2")] == [np.int8, np.uint8, np.int8]
    assert DTYPES["int4"] != np.dtype("int8")


@pytest.mark.parametrize("given", ["float", np.dtype(">f8")])
def test_other_spellings_mean_what_they_do_in_numpy(given):
    assert as_dtype(given) == "float64"


@pytest.mark.parametrize("given", ["float8", None, np.complex64, object, 3, "U4", "f4,("])
def test_anything_else_is_refused(given):
    with pytest.raises(lw.InvalidParameterError, match="is not a tensor type; the types are bool, "):
        as_dtype(given)


def test_slow_imports_wait_until_they_are_needed():
    script = (
        "import sys, lanewise as lw; lw.ops.abs([1.0], backends=['reference']); lw.TensorType('bfloat16');"
        "print([name for name in ('ml_dtypes', 'llvmlite') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "[]"
