"""Recurrent layers.

A layer is two nodes. `fully_connected` multiplies the inputs of all steps by their weights at once, and a
`Recurrence` then walks through time. Weights have a row for each direction, gate and hidden unit, in that order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, Unpack

import numpy as np

from lanewise.errors import Error, InvalidParameterError
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Value
from lanewise.graph.operation import Operation, attribute
from lanewise.graph.quantization import Quantization
from lanewise.graph.shapes import Shape
from lanewise.graph.tensors import TensorType
from lanewise.operators import checks
from lanewise.operators.calls import Operand, Options, Result, Weights, apply
from lanewise.operators.products import fully_connected

T = TypeVar("T")
Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]

ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "thresholded_relu": lambda x, alpha: np.where(x > alpha, x, 0),
    "scaled_tanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "hard_sigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
}


class Activation(NamedTuple):
    name: str
    parameters: tuple[float, ...] = ()

    def __call__(self, x: Array) -> Array:
        return ACTIVATIONS[self.name](x, *self.parameters)


class Cell(NamedTuple):
    gates: int
    states: tuple[str, ...]
    activations: tuple[Activation, ...]
    """The usual ones."""


_SIGMOID, _TANH = Activation("sigmoid"), Activation("tanh")
CELLS = {
    "lstm": Cell(4, ("hidden", "cell"), (_SIGMOID, _TANH, _TANH)),
    "gru": Cell(3, ("hidden",), (_SIGMOID, _TANH)),
    "rnn": Cell(1, ("hidden",), (_TANH,)),
}


@dataclass(frozen=True)
class Recurrence(Operation):
    """The inputs are the projection, the recurrent weights and those that `optional` names.

    The results are the hidden state at every step, and each of the cell's states at the end.
    """

    rank = 3
    op: str  # type: ignore[misc]
    optional: tuple[str, ...]
    direction: str = attribute(checks.one_of("forward", "reverse", "bidirectional"))
    batch_first: bool = attribute(checks.flag)
    clip: float | None = attribute(checks.optional(checks.finite))
    linear_before_reset: bool = attribute(checks.flag, default=False)
    coupled: bool = False
    """Whether an LSTM's forget gate is 1 less its input gate."""
    activations: tuple[tuple[Activation, ...], ...] = ()
    """For each direction, if they are not the usual ones."""

    @property
    def cell(self) -> Cell:
        return CELLS[self.op]

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def activations_of(self, direction: int) -> tuple[Activation, ...]:
        return self.activations[direction] if self.activations else self.cell.activations

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        return dict(zip(("projection", "recurrent_weights", *self.optional), inputs, strict=True))

    def types(self, inputs: Sequence[TensorType], quantization: Quantization | None) -> list[TensorType]:
        if self.clip is not None and self.clip <= 0:
            raise InvalidParameterError(f"clip must be positive, not {self.clip}")
        if not inputs[0].dtype.is_float:
            raise InvalidParameterError(f"takes float tensors, not {inputs[0]}")
        for name, type in self.named(inputs).items():
            if name == "lengths" and (type.quantization or not type.dtype.is_integer):
                raise InvalidParameterError(f"lengths must be plain integers, not {type}")
            if name != "lengths" and not (type.dtype.is_float or type.quantization):
                raise InvalidParameterError(f"{name} must be float or quantized, not plain {type.dtype}")
        return super().types(inputs[:1], quantization) * (1 + len(self.cell.states))

    def shapes(self, projection: Shape, weights: Shape, *others: Shape) -> list[Shape]:
        if len(weights) != 2:
            raise InvalidParameterError(f"recurrent_weights must have 2 dimensions, not the shape {weights}")
        units, batch = weights[1], projection[0 if self.batch_first else 1]
        rows, state = self.directions * self.cell.gates * units, (self.directions, batch, units)
        if projection[2] != rows or weights[0] != rows:
            raise InvalidParameterError(
                f"{self.directions} direction(s) of {units} units need weights and recurrent_weights of {rows} rows, "
                f"not {projection[2]} and {weights[0]}"
            )
        wanted = {"lengths": (batch,), "recurrent_bias": (rows,), "peepholes": (self.directions * 3 * units,)}
        for name, shape in zip(self.optional, others, strict=True):
            checks.shape(name, shape, wanted.get(name, state))
        return [(*projection[:2], self.directions * units), *[state] * len(self.cell.states)]

    def evaluate(self, *inputs: Array) -> list[Array]:
        given = self.named(inputs)
        projection = inputs[0].swapaxes(0, 1) if self.batch_first else inputs[0]
        (steps, batch, _), units = projection.shape, inputs[1].shape[1]
        lengths = given.get("lengths", np.full(batch, steps))[:, None]
        states = np.array([given.get(name, np.zeros((self.directions, batch, units))) for name in self.cell.states])
        y = np.zeros((steps, batch, self.directions, units))
        for direction, projected in enumerate(np.split(projection, self.directions, axis=2)):
            step = self._step(direction, given)
            for time in range(steps)[:: -1 if direction or self.direction == "reverse" else 1]:
                new = step(np.split(projected[time], self.cell.gates, axis=1), *states[:, direction])
                states[:, direction] = np.where(time < lengths, new, states[:, direction])
                y[time, :, direction] = np.where(time < lengths, new[0], 0)
        joined = y.reshape(steps, batch, self.directions * units)
        return [joined.swapaxes(0, 1) if self.batch_first else joined, *states]

    def _step(self, direction: int, given: Mapping[str, Array]) -> Callable[..., list[Array]]:
        """One direction's function from each gate's projection and the states to the next states."""

        def own(name: str, gates: int) -> Sequence[Any]:
            if name not in given:
                return [0.0] * gates
            return np.split(np.split(given[name], self.directions)[direction], gates)

        weights, biases = own("recurrent_weights", self.cell.gates), own("recurrent_bias", self.cell.gates)
        peepholes, activations = own("peepholes", 3), self.activations_of(direction)

        def fed_back(gate: int, hidden: Array) -> Array:
            return np.asarray(hidden @ weights[gate].T + biases[gate])

        def activate(which: int, x: Array) -> Array:
            return activations[which](x if self.clip is None else x.clip(-self.clip, self.clip))

        def lstm(projected: list[Array], hidden: Array, cell: Array) -> list[Array]:
            def peeping(gate: int, peephole: int, cell: Array) -> Array:
                peeped = peepholes[peephole] * cell if "peepholes" in given else 0
                return activate(0, projected[gate] + fed_back(gate, hidden) + peeped)

            admit = peeping(0, 0, cell)
            keep = 1 - admit if self.coupled else peeping(1, 1, cell)
            cell = keep * cell + admit * activate(1, projected[2] + fed_back(2, hidden))
            return [peeping(3, 2, cell) * activations[2](cell), cell]

        def gru(projected: list[Array], hidden: Array) -> list[Array]:
            reset, update = (activate(0, projected[gate] + fed_back(gate, hidden)) for gate in range(2))
            recalled = reset * fed_back(2, hidden) if self.linear_before_reset else fed_back(2, reset * hidden)
            return [(1 - update) * activate(1, projected[2] + recalled) + update * hidden]

        def rnn(projected: list[Array], hidden: Array) -> list[Array]:
            return [activate(0, projected[0] + fed_back(0, hidden))]

        steps: dict[str, Callable[..., list[Array]]] = {"lstm": lstm, "gru": gru, "rnn": rnn}
        return steps[self.op]


def lstm(
    x: Operand,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None = None,
    hidden: Weights | None = None,
    cell: Weights | None = None,
    lengths: Weights | None = None,
    *,
    peepholes: Weights | None = None,
    direction: Direction = "forward",
    batch_first: bool = False,
    clip: float | None = None,
    **options: Unpack[Options],
) -> Result:
    """Long short-term memory over x of (steps, batch, inputs). Gives `(y, hidden, cell)`.

    With D directions of H units, `weights` are (D * 4 * H, inputs), `recurrent_weights` (D * 4 * H, H) and `bias`
    (D * 4 * H,). The gates are in PyTorch's order: input, forget, cell, output. `peepholes` are (D * 3 * H,), for the
    input, forget and output gates. `clip` bounds what each gate's activation is given.

    y is (steps, batch, D * H); `batch_first` swaps the first two axes of x and y. The states are (D, batch, H), and
    start as zeros by default. From step `lengths[b]` on, a sequence's y is zero and its states stay as they are.
    """
    optional = present(hidden=hidden, cell=cell, lengths=lengths, peepholes=peepholes)
    operation = Recurrence("lstm", tuple(optional), direction, batch_first, clip)
    return recur(operation, x, weights, recurrent_weights, bias, optional, options)


def gru(
    x: Operand,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None = None,
    recurrent_bias: Weights | None = None,
    hidden: Weights | None = None,
    lengths: Weights | None = None,
    *,
    direction: Direction = "forward",
    batch_first: bool = False,
    clip: float | None = None,
    linear_before_reset: bool = True,
    **options: Unpack[Options],
) -> Result:
    """A gated recurrent unit, laid out as `lstm` is but with three gates: reset, update, new. Gives `(y, hidden)`.

    With `linear_before_reset`, as in PyTorch, the reset gate scales the new gate's recurrent product and
    `recurrent_bias`. Without it, the gate scales the hidden state that goes into that product.
    """
    optional = present(recurrent_bias=recurrent_bias, hidden=hidden, lengths=lengths)
    operation = Recurrence("gru", tuple(optional), direction, batch_first, clip, linear_before_reset)
    return recur(operation, x, weights, recurrent_weights, bias, optional, options)


def present(**inputs: Weights | None) -> dict[str, Weights]:
    return {name: given for name, given in inputs.items() if given is not None}


def recur(
    operation: Recurrence,
    x: Operand,
    weights: Weights,
    recurrent_weights: Weights,
    bias: Weights | None,
    optional: Mapping[str, Weights],
    options: Options,
) -> Result:
    """Add both nodes of a layer."""
    try:
        projection = fully_connected(x, weights, bias)
    except Error as error:
        raise error.within(operation.op) from None
    lengths = optional.get("lengths")
    if lengths is not None and not isinstance(lengths, Value):  # a list would take the type of x
        optional = {**optional, "lengths": projection.graph.constant(lengths, name="lengths")}
    return apply(operation, [projection, recurrent_weights, *optional.values()], options)
