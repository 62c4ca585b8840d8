"""One node of a model, as its converter sees it.

A converter asks for what it needs: an input's rank, its sizes or its numbers. If only a run can tell, the question
raises `NeedsRun`, and the same converter is called again during the run, when it has an answer (see `deferred`).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lanewise.errors import ModelFormatError, UnsupportedError
from lanewise.formats.deferred import Need, NeedsRun
from lanewise.formats.knowledge import Symbolic
from lanewise.formats.onnx import schema
from lanewise.formats.onnx.scope import Scope
from lanewise.graph.dims import is_computable, is_fixed
from lanewise.graph.dtypes import Array, DType, as_dtype
from lanewise.graph.graph import Value, add_node
from lanewise.graph.lazy import Data, LazyArray
from lanewise.graph.shapes import Shape
from lanewise.operators.assertions import require_size
from lanewise.operators.sources import Arange

_REQUIRED: Any = object()
INTS, FLOATS, STRINGS = tuple[int], tuple[float], tuple[str]
_KINDS: dict[Any, tuple[str, tuple[type, ...]]] = {
    **dict.fromkeys((bool, int), ("an integer", (int,))),
    float: ("a number", (float, int)),
    str: ("a string", (str,)),
    **dict.fromkeys((tuple, INTS), ("a list of integers", (int,))),
    FLOATS: ("a list of numbers", (float, int)),
    STRINGS: ("a list of strings", (str,)),
    schema.Tensor: ("a tensor", (schema.Tensor,)),
    schema.Graph: ("a graph", (schema.Graph,)),
}
"""The kinds of attribute: what to call each, and the classes that it or its items may have."""


class Call:
    def __init__(self, scope: Scope, node: schema.Node) -> None:
        self.scope, self.node, self.graph = scope, node, scope.graph
        self.op_type = node.op_type
        self.opset = scope.opsets.get(node.domain, 1)
        """The version of the node's own domain."""
        self.input_count, self.output_count = len(node.inputs), len(node.outputs)

    def attribute(self, name: str, default: Any = _REQUIRED, *, kind: Any = None) -> Any:
        """An attribute, which is required if there is no default.

        `kind` is int, float, str, `INTS`, `FLOATS`, `STRINGS`, `schema.Tensor` or `schema.Graph`. It is otherwise that
        of the default, where a tuple stands for `INTS`.
        """
        if name not in self.node.attributes:
            if default is _REQUIRED:
                raise ModelFormatError(f"the attribute {name} is missing")
            return default
        value, kind = self.node.attributes[name], kind or type(default)
        if kind in _KINDS:
            (wanted, classes), is_list = _KINDS[kind], kind in (tuple, INTS, FLOATS, STRINGS)
            if is_list != (type(value) is tuple) or not all(
                isinstance(v, classes) for v in (value if is_list else [value])
            ):
                raise ModelFormatError(f"the attribute {name} must be {wanted}, not {value!r:.100}")
        return value

    def dtype_attribute(self, name: str, default: DTypeLike | None = None) -> DType:
        """The type that an attribute names by its ONNX code. Absent or 0, it is `default`, or else required."""
        code = self.attribute(name, _REQUIRED if default is None else 0, kind=int)
        return as_dtype(default) if code == 0 and default is not None else schema.dtype_of(code)

    def has(self, index: int) -> bool:
        """Whether an optional input is given."""
        return index < self.input_count and self.node.inputs[index] != ""

    def wants(self, index: int) -> bool:
        """Whether an optional output is named."""
        return index < self.output_count and self.node.outputs[index] != ""

    def input(self, index: int) -> Value:
        return self.scope.value(self._name(index))

    def optional(self, index: int) -> Value | None:
        return self.input(index) if self.has(index) else None

    @property
    def inputs(self) -> list[Value]:
        """All the inputs, none of which may be omitted."""
        return [self.input(index) for index in range(self.input_count)]

    def dtype(self, index: int) -> DType:
        return self.scope.entry(self._name(index)).dtype

    def rank(self, index: int) -> int:
        if (sizes := self.scope.entry(self._name(index)).sizes) is None:
            raise NeedsRun(index, Need.RANK)
        return len(sizes)

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the front."""
        if not -rank <= axis < rank:
            raise ModelFormatError(f"axis {axis} is out of range for {rank} dimensions")
        return axis % rank

    def size(self, index: int, axis: int, *, fixed: bool = False) -> int:
        """One size of an input, fit to be an attribute. It may be symbolic, unless it is asked for as `fixed`."""
        axis = self.axis(axis, self.rank(index))
        size: int = self.scope.entry(self._name(index)).sizes[axis]
        if fixed and not is_fixed(size):
            raise NeedsRun(index, Need.SHAPE)
        if not is_computable(size):
            raise NeedsRun(index, Need.RANK)
        return size

    def sizes(self, index: int, *, fixed: bool = False) -> Shape:
        """Every `size` of an input."""
        return tuple(self.size(index, axis, fixed=fixed) for axis in range(self.rank(index)))

    def shaped(self, index: int, *sizes: int) -> Value:
        """An input that must have these sizes. Those that vary are checked for each run's shapes."""
        x = self.input(index)
        if self.rank(index) != len(sizes):
            raise ModelFormatError(f"input {index} must have {len(sizes)} dimensions, not the shape {x.shape}")
        for axis, size in enumerate(sizes):
            x = require_size(x, axis, size, size, f"input {index} does not fit the others")
        return x

    def is_constant(self, index: int) -> bool:
        """Whether an input follows from constants alone. Asking computes nothing."""
        return self.scope.is_constant(self.scope.entry(self._name(index)))

    def constant(self, index: int) -> Array:
        """An input's numbers, which must not be written to."""
        return self.scope.numbers(self.weights(index))

    def stored(self, index: int) -> Data:
        """`constant`, for weights that are passed on: many numbers are not read yet."""
        return self.scope.stored(self.weights(index))

    def weights(self, index: int) -> Value:
        """An input that must follow from constants alone, with the nodes that compute it left in the graph."""
        if not self.is_constant(index):
            raise NeedsRun(index, Need.NUMBERS)
        return self.input(index)

    def scalar(self, index: int, default: Any = _REQUIRED) -> Any:
        """The one number of an input as Python's own, or `default` if the input is omitted."""
        if default is not _REQUIRED and not self.has(index):
            return default
        if (array := self.constant(index)).size != 1:
            raise ModelFormatError(f"input {index} must hold one number, not the shape {array.shape}")
        return array.item()

    def integers(self, index: int, default: Any = _REQUIRED, *, fixed: bool = False) -> tuple[int, ...] | Any:
        """An input's integers, flat, or `default` if it is omitted. Unless `fixed`, some may be symbolic sizes."""
        if default is not _REQUIRED and not self.has(index):
            return default
        entry = self.scope.entry(self._name(index))
        if entry.dtype.is_float:
            raise ModelFormatError(f"input {index} must hold integers, not {entry.dtype}")
        if isinstance(entry, Symbolic) and not fixed:
            return tuple(entry.array.flat)
        return tuple(map(int, self.constant(index).ravel().tolist()))

    def integer(self, index: int, *, fixed: bool = False) -> int:
        """The one number among an input's `integers`."""
        if len(numbers := self.integers(index, fixed=fixed)) != 1:
            raise ModelFormatError(f"input {index} must hold one integer, not {len(numbers)}")
        return numbers[0]

    def reals(self, index: int) -> tuple[Any, ...]:
        """An input's floats, flat. Some may be symbolic, and those are fit only to be arguments of `computed`."""
        entry = self.scope.entry(self._name(index))
        return tuple(entry.array.flat if isinstance(entry, Symbolic) else map(float, self.constant(index).flat))

    def moved(self, name: str, index: int, *, since: int, default: Any = _REQUIRED, fixed: bool = True) -> Any:
        """Integers that were the attribute `name`, and are an input from the opset `since` on."""
        if self.opset < since:
            return self.attribute(name, default, kind=INTS)
        return self.integers(index, default, fixed=fixed)

    def literal(self, data: ArrayLike | LazyArray, dtype: DTypeLike | None = None) -> Value:
        """A constant of the graph. An array is not copied, so it must not be changed later."""
        if isinstance(data, LazyArray):
            return self.scope.constant(data, dtype)
        array = np.asarray(data, None if dtype is None else as_dtype(dtype).numpy, order="C")
        return self.scope.constant(array, dtype)

    def arange(self, start: int, stop: int) -> Value:
        """The int64 vector of the numbers between two sizes."""
        return add_node(self.graph, Arange.of("int64", start, stop, 1), []).outputs[0]

    def number(self, size: int) -> Value:
        """A size as an int64 scalar."""
        return self.scope.as_value(self.scope.sizes(size))

    def replacing(self, inputs: Mapping[int, Value], **changes: Any) -> Call:
        """For another converter: this node with some other inputs, which must have the ranks of those they replace."""
        scope, names = self.scope.inner(), list(self.node.inputs)
        for index, value in inputs.items():
            names[index] = f"{self.node.label}/input {index}"
            scope.define(names[index], value)
        return Call(scope, replace(self.node, inputs=tuple(names), **changes))

    def allow(self, inputs: int, *attributes: str) -> None:
        """Refuse inputs after this many, and any other attribute that is set. ONNX Runtime's operators keep growing."""
        if extra := [index for index in range(inputs, self.input_count) if self.has(index)]:
            self.refuse(f"input {extra[0]}")
        for name, value in self.node.attributes.items():
            if name not in attributes and value not in (0, "NONE"):
                self.refuse(f"the attribute {name}")

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{what} is not supported")

    def _name(self, index: int) -> str:
        if not self.has(index):
            raise ModelFormatError(f"input {index} is missing")
        return self.node.inputs[index]
