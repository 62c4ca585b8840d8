"""Recognize the activations that exporters spell out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from lanewise.compiler.passes.rewriting import Replacement, substitute
from lanewise.graph.dims import same
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.patterns import Either, Op, Pattern, Readers, match
from lanewise.operators.elementwise import gelu, hardswish, mish, silu


def _scaled(x: Pattern, factor: float) -> Pattern:
    """A model that was converted to float16 has its constants rounded too."""
    forms = ("multiply", factor), ("divide", 1 / factor)
    return Either(*(Op(op, x, each) for op, number in forms for each in {number, float(np.float16(number))}))


def _product(a: Pattern, b: Pattern, factor: float) -> Pattern:
    """a * b * factor, in any order."""
    return Either(
        _scaled(Op("multiply", a, b), factor),
        Op("multiply", _scaled(a, factor), b),
        Op("multiply", a, _scaled(b, factor)),
    )


def _clamped(x: Pattern, high: float) -> Pattern:
    return Op("clamp", x, where=lambda clamp: same((clamp.min, clamp.max), (0, high)))


_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)
_SQUARE = Either(Op("square", "x"), Op("multiply", "x", "x"))
_TANH_ARGUMENT = Either(
    _scaled(Op("add", "x", Either(_scaled(Op("power", "x", 3), _CUBIC), _product(_SQUARE, "x", _CUBIC))), _SLOPE),
    _product("x", Op("add", Either(_scaled(_SQUARE, _CUBIC), _product("x", "x", _CUBIC)), 1), _SLOPE),
)
_FORMS: list[tuple[Pattern, Callable[..., Value]]] = [
    (_product("x", Op("add", Op("erf", _scaled("x", math.sqrt(0.5))), 1), 0.5), gelu),
    (_product("x", Op("add", Op("tanh", _TANH_ARGUMENT), 1), 0.5), functools.partial(gelu, approximate="tanh")),
    (_product("x", _clamped(Op("add", "x", 3), 6), 1 / 6), hardswish),
    (Op("multiply", "x", _clamped(Op("add", _scaled("x", 1 / 6), 0.5), 1)), hardswish),
    (Op("multiply", "x", Op("sigmoid", "x")), silu),
    (Op("multiply", "x", Op("tanh", Op("softplus", "x"))), mish),
]


def recognize_activations(graph: Graph) -> Graph:
    return substitute(graph, _find)


def _find(node: Node, readers: Readers) -> Replacement | None:
    result = node.outputs[0]
    if node.op not in ("multiply", "divide") or not result.dtype.is_float or result.sizes is None:
        return None
    for pattern, activation in _FORMS:
        if (found := match(pattern, result, readers)) and len(found["x"].sizes) == len(result.sizes):
            return Replacement([found["x"]], functools.partial(activation, name=node.name))
    return None
