"""A caller's buffers, checked once and bound to the plan that will run in them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lanewise.compiler.compiled import CompiledGraph
from lanewise.errors import InvalidStateError
from lanewise.graph.dtypes import Array
from lanewise.graph.shapes import is_complete
from lanewise.graph.tensors import TensorType
from lanewise.plan.workspace import allocate
from lanewise.runtime.arguments import check_names
from lanewise.runtime.arrays import as_buffer, check_overlaps, pitch_of


class Binding(NamedTuple):
    run: Callable[..., None]
    buffers: list[Array]
    copies: list[tuple[Array, Array]]
    """Where a result waits, and the buffer that it then goes to."""


def bind(
    buffers: Mapping[str, Any],
    inputs: Mapping[str, TensorType],
    outputs: Mapping[str, TensorType],
    compiled: CompiledGraph,
    function_for: Callable[[tuple[int | None, ...]], Callable[..., None]],
    *,
    sliced: bool,
) -> Binding:
    """`sliced` allows slices of wider rows. `function_for` gives what runs in buffers, given the pitch of each."""
    if unsure := [name for name, type in outputs.items() if not is_complete(type.shape)]:
        raise InvalidStateError(f'the shape of "{unsure[0]}" depends on the data, so it has no buffer; use run')
    types, copies = {**inputs, **outputs}, []
    check_names("buffer", buffers, types, complete=True)
    arrays = [
        as_buffer(f'the buffer of "{name}"', buffers[name], type, type.shape, written=name in outputs, sliced=sliced)
        for name, type in types.items()
    ]
    in_place = check_overlaps([*compiled.whole.inputs[: len(inputs)], *compiled.whole.outputs], arrays, len(inputs))
    if len(compiled.whole.outputs) > 1 or not compiled.is_elementwise:
        for index in in_place:  # some other node may still need the input, so the result waits elsewhere
            copies.append((allocate(arrays[index].shape, arrays[index].dtype), arrays[index]))
            arrays[index] = copies[-1][0]
    return Binding(function_for(tuple(map(pitch_of, arrays))), arrays, copies)
