"""Convolutions and transposed convolutions, as steps of the GEMM kernel."""

from __future__ import annotations

import itertools
import math

from lanewise.backends.native.buffers import Constants
from lanewise.backends.native.elementwise.groups import in_place
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.gemm.bands import Geometry, add_product
from lanewise.backends.native.gemm.panels import WIDENED_WEIGHTS, pack, with_row_scales
from lanewise.backends.native.gemm.terms import terms_of, weights_of
from lanewise.backends.native.gemm.weighted import Weighted
from lanewise.backends.native.lowering import Lowering, lowers
from lanewise.backends.native.steps import Steps
from lanewise.graph.dims import ceil_divide, is_fixed
from lanewise.graph.dtypes import Array
from lanewise.graph.graph import Node
from lanewise.operators import products as products_operators
from lanewise.operators.windows import WindowAxis
from lanewise.simd.targets import Target


@lowers(products_operators.Conv2D)
class Convolution(Weighted):
    """One product for each group of channels."""

    multiplies_bytes = True

    @classmethod
    def alternatives(cls, node: Node) -> list[type[Lowering]]:
        from lanewise.backends.native.ops.products.sparse import SparseProduct
        from lanewise.backends.native.ops.products.winograd import WinogradConvolution

        return [SparseProduct, WinogradConvolution] if node.outputs[0].dtype.is_float and node.op == "conv2d" else []

    def __init__(self, node: Node, constants: Constants, target: Target) -> None:
        super().__init__(node, constants, target)
        weights = weights_of(node)
        self._shape = weights.shape
        terms, outputs = terms_of(node, len(weights)), len(weights) // self.attributes.groups
        bits = 16 if weights.size <= WIDENED_WEIGHTS else self.format.weights.dtype.bits
        joined = self.attributes.dilation[1] == 1
        self._parts = [
            [
                pack(taps, terms.of_channels(channels), self.inputs, bits, joined, constants.add, target)
                for taps in self.windows(weights[channels])
            ]
            for channels in (slice(index * outputs, (index + 1) * outputs) for index in range(self.attributes.groups))
        ]
        self.packed = (self._shape, *map(tuple, self._parts))

    def row_window(self, steps: Steps) -> WindowAxis | None:
        if self.node.op != "conv2d" or len(self._parts) > 1 or self.format.kind == "dynamic":
            return None
        down: WindowAxis = self.bound(steps.shapes).attributes.window_axes(
            steps.shapes[self.node.inputs[0]], self._shape
        )[0]
        return down

    def windows(self, weights: Array) -> list[Array]:
        """The weights of each plain convolution that this one is made of."""
        return [weights]

    def geometries(self, whole: Geometry, by_lines: bool) -> list[tuple[Geometry, int]]:
        """For each of `windows`: its geometry, and the first pixel that it writes."""
        (source, pitch, batch, down, across), padding = whole[:5], self.attributes.padding
        if is_fixed(*down, *across):
            padded = whole.overhangs
        else:
            padded = down.taps * across.taps > 1 if padding == "same" else padding not in ("valid", ((0, 0), (0, 0)))
        whole = whole._replace(padded=padded)
        if whole.is_pointwise:
            rows = (across.size, batch * down.size) if by_lines else (batch * down.size * across.size, 1)
            return [(Geometry.of_matrices(source, pitch, *rows)._replace(matrices_are_lines=by_lines), 0)]
        return [(whole, 0)]

    def lower(self, steps: Steps, group: Group) -> None:
        (x, scales), expression, channels = self.source(steps), self.expression(steps, group), self._shape[3]
        down, across = self.attributes.window_axes(x.shape, self._shape)
        pixels = math.prod(steps.shapes[self.node.outputs[0]][1:3])
        for index, part in enumerate(self._parts):
            pitch = x.pitch or channels * len(self._parts)
            whole = Geometry(x.pointer + index * channels, pitch, x.shape[0], down, across)
            for packed, (geometry, first) in zip(part, self.geometries(whole, steps.by_lines), strict=True):
                own = expression.moved(first, index * packed.shape[0])
                add_product(steps, geometry, with_row_scales(packed, scales, pixels), own, in_place(steps, group))


@lowers(products_operators.ConvTranspose2D)
class TransposedConvolution(Convolution):
    """The results at one offset within the stride see every so many taps, and are a plain convolution of their own."""

    def windows(self, weights: Array) -> list[Array]:
        far = 1 << 40  # which taps a phase has does not depend on the image
        down, across = self.attributes.window_axes((1, far, far, 1), weights.shape)
        return [weights[:, _taps(down, y)][:, :, _taps(across, x)] for y, x in _phases(down, across)]

    def geometries(self, whole: Geometry, by_lines: bool) -> list[tuple[Geometry, int]]:
        down, across = whole.down, whole.across
        whole = whole._replace(landing=(down.size * across.size, across.size * down.stride, across.stride))
        geometries = []
        for y, x in _phases(down, across):
            phase = whole._replace(down=_phase(down, y), across=_phase(across, x))
            padded = phase.overhangs or not is_fixed(*phase.down, *phase.across)
            geometries.append((phase._replace(padded=padded), y * across.size + x))
        return geometries


def _phases(down: WindowAxis, across: WindowAxis) -> list[tuple[int, int]]:
    return list(itertools.product(range(down.stride), range(across.stride)))


def _taps(along: WindowAxis, phase: int) -> list[int]:
    """The taps that reach this phase, in the order of the inputs that they read."""
    return [
        tap for tap in reversed(range(along.taps)) if (phase + along.before - tap * along.dilation) % along.stride == 0
    ]


def _phase(along: WindowAxis, phase: int) -> WindowAxis:
    taps = _taps(along, phase)
    before = (taps[0] * along.dilation - phase - along.before) // along.stride if taps else 0
    dilation = along.dilation // math.gcd(along.dilation, along.stride)
    return WindowAxis(
        along.outputs, max(len(taps), 1), 1, dilation, before, ceil_divide(along.size - phase, along.stride)
    )
