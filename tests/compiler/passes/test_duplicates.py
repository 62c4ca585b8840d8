import pytest

import lanewise as lw
from lanewise import ops
from tests.compiler.passes.checking import names, optimized

SHAPE, SIZES = ("n", "m"), {"n": 2, "m": 4}


def test_equal_expressions_are_computed_once():
    def mask(x):
        return ops.where(ops.less(ops.split(ops.broadcast_to(x, (3, *x.sizes)), 3)[1], 0), x, -1e9)

    nodes = optimized(lambda x: ops.add(mask(x), mask(x)), SHAPE, sizes=SIZES)
    assert names(nodes) == "broadcast_to split less where add"


def test_equal_outputs_are_still_two_tensors():
    assert names(optimized(lambda x: (ops.exp(x), ops.exp(x)), SHAPE, sizes=SIZES)) == "exp copy"


DIFFERENT = {
    "constants": lambda x: [ops.multiply(x, zero) for zero in (0.0, -0.0)],
    "ranks of constants": lambda x: [ops.add(x, one) for one in (1.0, [[[1.0]]])],
    "attributes": lambda x: [ops.sum(x, axis) for axis in (0, 1)],
    "unknown sizes": lambda x: [ops.broadcast_to(x, (size + 1, 1, 1)) for size in x.sizes],
    "quantizations": lambda x: [ops.convert(x, "int8", quantization=lw.Quantization(scale)) for scale in (0.1, 0.2)],
}


@pytest.mark.parametrize("what", DIFFERENT)
def test_near_duplicates_stay(what):
    one, other = optimized(lambda x: tuple(DIFFERENT[what](x)), SHAPE, sizes=SIZES)
    assert one.op == other.op


def test_equal_selections_share_their_count():
    def marked(x, number):
        (indices,) = ops.nonzero(ops.less(x, 0))
        return ops.add(ops.broadcast_to(ops.sum(x), indices.sizes), number)

    nodes = optimized(lambda x: ops.concat([marked(x, 1.0), marked(x, 2.0)]), ("m",), sizes={"m": 9})
    assert names(nodes) == "less nonzero sum broadcast_to add add concat"
