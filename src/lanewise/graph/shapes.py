"""Sizes and shapes.

A shape rule is written once, in plain integer arithmetic, and is given two special kinds of size as well:

- `Unknown`, while a graph is built (see `symbols`). Arithmetic works, and *every* comparison with it is false. So a
  rule states each check as its violation (`if height % block != 0: raise`), and the check waits for the real size.
- `Varying`, while a run is planned. It is an ordinary number that marks whatever is computed from it. The native
  back end passes marked sizes to a kernel as arguments and bakes the others in. Losing a mark costs a compilation,
  never a wrong result.

The built-in `min` and `max` respect neither; use `smaller` and `larger`, and `computed` for any other function.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from lanewise.errors import InvalidParameterError
from lanewise.graph.symbols import Unknown, same, size_function
from lanewise.limits import MAX_RANK

Shape: TypeAlias = tuple[int, ...]
DeclaredShape: TypeAlias = tuple[Any, ...]
"""As users write it: each size is an int, or None or a name where it varies."""


class Varying(int):
    __slots__ = ()

    def __neg__(self) -> int:
        return 0 - self


def _marking(method: Callable[[int, int], Any]) -> Callable[[int, int], Any]:
    def marked(a: int, b: int) -> Any:
        result = method(a, b)
        return result if result is NotImplemented else Varying(result)

    return marked


for _name in (side + name for name in ("add", "sub", "mul", "floordiv", "mod") for side in ("", "r")):
    setattr(Varying, f"__{_name}__", _marking(getattr(int, f"__{_name}__")))

_OPEN = frozenset({Unknown, Varying})


def is_fixed(*sizes: int) -> bool:
    """Whether these sizes are the same in every run."""
    return _OPEN.isdisjoint(map(type, sizes))


def is_one(size: int) -> bool:
    """Whether a size is 1 in every run."""
    return type(size) is int and size == 1


def derived(value: int, *sources: int) -> int:
    """`value`, marked as varying if any of the sizes that it was worked out from is."""
    return Varying(value) if Varying in map(type, sources) else value


def computed(function: Callable[..., int], *arguments: Any) -> int:
    """A function of plain ints, applied to sizes of any kind. It must be the same object in every call."""
    kinds = set(map(type, arguments))
    if Unknown in kinds:
        return Unknown.of(function, *arguments)
    if Varying in kinds:
        return Varying(function(*(int(size) if type(size) is Varying else size for size in arguments)))
    return function(*arguments)


def smaller(a: int, b: int) -> int:
    return computed(min, a, b)


def larger(a: int, b: int) -> int:
    return computed(max, a, b)


def ceil_divide(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(size: int, multiple: int) -> int:
    return ceil_divide(size, multiple) * multiple


def surest(sizes: Iterable[int]) -> int:
    """Of sizes that must be equal, the one that says most: a fixed one if there is any."""
    return min(sizes, key=lambda size: not is_fixed(size))


def element_count(shape: Iterable[int]) -> int:
    """A plain int, whatever the sizes' marks."""
    return math.prod(map(int, shape))


def dense_strides(shape: Shape) -> Shape:
    """The strides of a C-contiguous tensor, in elements."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule."""
    if shapes.count(shapes[0]) == len(shapes) and len({tuple(map(type, shape)) for shape in shapes}) == 1:
        return shapes[0]
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and not is_one(shape[axis])]
        if wide := [size for size in sizes if size != 1]:
            if any(size != wide[0] for size in wide):
                raise InvalidParameterError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            result.append(surest(wide))
        else:
            result.append(_one_of(sizes) if sizes else 1)
    return tuple(result)


def _one_of(sizes: Sequence[int]) -> int:
    """What sizes broadcast to, where each is unknown or varies and is 1."""
    if not isinstance(sizes[0], Unknown) or all(same(size, sizes[0]) for size in sizes):
        return sizes[0]
    parts = {}
    for size in sizes:
        assert isinstance(size, Unknown)
        for part in size.atom.arguments if size.atom and size.atom.function is _stretched else (size,):
            parts[part.terms] = part
    return Unknown.of(_stretched, *sorted(parts.values(), key=hash))


@size_function("broadcast")
def _stretched(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def check_axis(axis: int, shape: Shape) -> int:
    """An axis counted from the front."""
    if not -len(shape) <= axis < len(shape):
        raise InvalidParameterError(f"axis {axis} is out of range for the shape {shape}")
    return axis % len(shape)


def declared_shape(given: Iterable[Any]) -> DeclaredShape:
    """Check a shape that a user wrote."""
    try:
        shape = tuple(size if size is None or isinstance(size, str) else operator.index(size) for size in given)
    except TypeError:
        shape = (-1,)
    if isinstance(given, str) or any(isinstance(size, int) and size < 0 for size in shape):
        raise InvalidParameterError(
            f"a shape lists sizes of 0 or more, with None or a name for one that varies, not {given!r}"
        )
    if len(shape) > MAX_RANK:
        raise InvalidParameterError(f"a tensor has at most {MAX_RANK} dimensions, not {len(shape)}: {shape}")
    return shape


def with_unknowns(shape: DeclaredShape, input_name: str | None = None) -> Shape:
    """Each size that varies becomes the one of its name, or else that axis of that input, or else an opaque one."""

    def unknown(axis: int, name: str | None) -> Unknown:
        return Unknown.of(None, name) if name else Unknown.of(None, input_name, axis) if input_name else Unknown()

    return tuple(size if isinstance(size, int) else unknown(axis, size) for axis, size in enumerate(shape))


def as_declared(shape: Sequence[int]) -> DeclaredShape:
    """Undo `with_unknowns`, and drop `Varying` marks."""
    return tuple(size.name if isinstance(size, Unknown) else int(size) for size in shape)


def is_complete(shape: DeclaredShape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def conforms(shape: Shape, declared: DeclaredShape | None) -> bool:
    """Whether a shape has the declared rank and fixed sizes."""
    return declared is None or (
        len(shape) == len(declared)
        and all(size == fixed for size, fixed in zip(shape, declared, strict=True) if isinstance(fixed, int))
    )
