"""The Python operators and NumPy-like methods of a graph's values. `operators/array_methods.py` adds their nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from lanewise.errors import InvalidParameterError
from lanewise.graph import hooks

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from lanewise.graph.dims import Size
    from lanewise.graph.tensors import Quantized

_Value = TypeVar("_Value", bound="ArrayMethods")


def call_method(function: str, *arguments: Any) -> Any:
    """Call the function of this name in `operators/array_methods.py`."""
    return getattr(hooks.array_methods(), function)(*arguments)


def _unary(op: str) -> Callable[[_Value], _Value]:
    return lambda self: call_method("unary", op, self)


def _binary(op: str) -> Callable[[_Value, _Value | Quantized | ArrayLike], _Value]:
    return lambda self, other: call_method("binary", op, self, other)


def _reflected(op: str) -> Callable[[_Value, _Value | Quantized | ArrayLike], _Value]:
    return lambda self, other: call_method("binary", op, other, self)


class ArrayMethods:
    """The base of `Value` that lets it be written like a NumPy array. Each method adds nodes to the value's graph."""

    __array_ufunc__ = None  # NumPy then leaves `array + value` to the reflected methods

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _binary("power"), _reflected("power")
    __matmul__, __rmatmul__ = _binary("matmul"), _reflected("matmul")
    __and__, __rand__ = _binary("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _binary("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _binary("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _binary("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift"), _reflected("right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __neg__, __abs__, __invert__ = _unary("negative"), _unary("abs"), _unary("bitwise_not")

    def __pos__(self) -> Self:
        return self

    def __getitem__(self, subscript: Any) -> Self:
        """NumPy's basic indexing: integers, slices, None and `...`."""
        result: Self = call_method("index", self, subscript)
        return result

    if not TYPE_CHECKING:  # a type checker would take a value for an array

        def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
            """NumPy would otherwise wrap a value as one object, so that `np.argmax` gave 0 and `np.size` 1."""
            raise InvalidParameterError(f"{self!r} has no elements for NumPy until its graph runs; use lanewise.ops")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} is one tensor, and not iterable; ops.unstack splits it along an axis")

    def reshape(self, *shape: Size | str | Sequence[Size | str | None] | None) -> Self:
        """The same elements in another shape. A size may be -1 for what is left, or an entry of a `shape`."""
        result: Self = call_method("reshape", self, shape)
        return result

    def transpose(self, *axes: int | Sequence[int] | None) -> Self:
        """The axes in this order, or reversed if none are given."""
        result: Self = call_method("transpose", self, axes)
        return result

    @property
    def T(self) -> Self:
        """The axes reversed."""
        return self.transpose()
