"""Recurrent layers."""

from __future__ import annotations

import numpy as np

from lanewise.backends.native.buffers import Constants, Tensor
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.kernels import recurrent as kernels
from lanewise.backends.native.kernels.expressions import Operand
from lanewise.backends.native.lowering.base import Lowering, number_refusal
from lanewise.backends.native.lowering.expressions import operand_of
from lanewise.backends.native.lowering.nests import cut, whole
from lanewise.backends.native.steps import Steps
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node
from lanewise.graph.operation import to_real
from lanewise.graph.shapes import ceil_divide, is_one, round_up
from lanewise.simd.targets import Target
from lanewise.simd.types import f32

_MOST_SEQUENCES = 4 * kernels.TILE_ROWS


class Recurrence(Lowering):
    @classmethod
    def refusal(cls, node: Node) -> str:
        projection, weights, *others = node.inputs
        if weights.data is None or not weights.data.size:
            return "the recurrent weights are not constant, or are empty"
        first, *rest = map(node.attributes.activations_of, range(node.attributes.directions))
        if any(each != first for each in rest) or any(each.name not in kernels.ACTIVATIONS for each in first):
            return f"kernels have the activations {', '.join(kernels.ACTIVATIONS)}, alike in both directions"
        if node.attributes.coupled:
            return "kernels do not couple the input and forget gates"
        return next(filter(None, map(number_refusal, (projection, *others))), "")

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights = node.inputs[1]
        assert weights.data is not None
        self.units = units = weights.data.shape[1]
        real = to_real(weights.data, weights.type).reshape(self.attributes.directions, -1, units)
        resets_first = node.op == "gru" and not self.attributes.linear_before_reset
        self.weights = self._packed(constants, real[:, : 2 * units] if resets_first else real)
        self.reset_weights = self._packed(constants, real[:, 2 * units :]) if resets_first else None
        # A product is stored in whole blocks, wherever it starts.
        products = round_up(real.shape[1], self.lanes) + self._block_columns
        self.state_offsets = products, products + round_up(units, self.lanes)
        self.pitch = products + 2 * round_up(units, self.lanes)

    @property
    def _block_columns(self) -> int:
        return kernels.BLOCK_PANELS * kernels.PANEL_VECTORS * self.lanes

    def _packed(self, constants: Constants, weights: Array) -> kernels.Matrix:
        directions, columns, depth = weights.shape
        padded = np.zeros((directions, round_up(columns, self._block_columns), depth), np.float32)
        padded[:, :columns] = weights
        panels = padded.reshape(-1, kernels.PANEL_VECTORS * self.lanes, depth).swapaxes(1, 2)
        return kernels.Matrix(constants.add(panels, f32), ceil_divide(columns, self._block_columns))

    def lower(self, steps: Steps, group: Group) -> None:
        attributes, units, gates = self.attributes, self.units, self.attributes.cell.gates
        given = attributes.named(self.node.inputs)
        projection, y, *final = map(steps.tensor, (self.node.inputs[0], *self.node.outputs))
        length, batch = y.shape[1::-1] if attributes.batch_first else y.shape[:2]

        def rows_of(name: str, pitch: int) -> Operand | None:
            return operand_of(steps.tensor(given[name]), pitch) if name in given else None

        def sequences(tensor: Tensor, columns: int) -> kernels.Sequences:
            pitch, stride = (length * columns, columns) if attributes.batch_first else (columns, batch * columns)
            return kernels.Sequences(operand_of(tensor, pitch), stride)

        shares = ceil_divide(steps.threads, attributes.directions)
        shares *= ceil_divide(int(batch), shares * _MOST_SEQUENCES) or 1
        per_task = ceil_divide(int(batch), shares) or 1
        layer = kernels.Layer(
            cell=self.node.op,
            projection=sequences(projection, attributes.directions * gates * units),
            result=sequences(y, attributes.directions * units),
            initial=tuple(rows_of(name, units) for name in attributes.cell.states),
            final=tuple(operand_of(state, units) for state in final),
            weights=self.weights,
            reset_weights=self.reset_weights,
            bias=rows_of("recurrent_bias", gates * units),
            peepholes=rows_of("peepholes", 3 * units),
            lengths=steps.tensor(given["lengths"]).pointer if "lengths" in given else None,
            steps=length,
            batch=whole(1) if is_one(batch) else cut(batch, per_task),
            units=units,
            gates=gates,
            pitch=self.pitch,
            state_offsets=self.state_offsets,
            direction=attributes.direction,
            activations=tuple(activation.name for activation in attributes.activations_of(0)),
            clip=attributes.clip,
        )
        steps.add(
            kernels.recurrence,
            layer,
            tasks=attributes.directions * ceil_divide(int(batch), per_task),
            cycles=y.size * gates * (units + 20) / self.lanes,
            scratch_bytes=per_task * self.pitch * f32.size,
        )
