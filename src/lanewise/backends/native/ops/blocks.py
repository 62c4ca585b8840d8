"""Moving blocks of pixels to and from the batch: a transposition, with padding before it or cropping after it."""

from __future__ import annotations

from lanewise.backends.native.elementwise.copies import add_gather, define_as
from lanewise.backends.native.fusion import Group
from lanewise.backends.native.lowering import lowers
from lanewise.backends.native.ops.layout import Movement, permuted
from lanewise.backends.native.ops.regions import Pad, located
from lanewise.backends.native.steps import Steps
from lanewise.operators import blocks


@lowers(blocks.SpaceToBatch)
class SpaceToBatch(Pad):
    def lower(self, steps: Steps, group: Group) -> None:
        x = padded = steps.tensor(self.node.inputs[0])
        if self.attributes.has_margins:
            pad = self.attributes.pad(x.shape)
            padded = steps.temporary(pad.shapes(x.shape)[0], x.pointer.type)
            self.pad(steps, pad, x, padded)
        define_as(steps, self.node.outputs[0], padded.raw, *permuted(*self.attributes.view(padded.shape)))


@lowers(blocks.BatchToSpace)
class BatchToSpace(Movement):
    def lower(self, steps: Steps, group: Group) -> None:
        x = steps.tensor(self.node.inputs[0])
        source, walk = x.raw, permuted(*self.attributes.view(x.shape))
        if self.attributes.has_margins:
            joined = steps.temporary(self.attributes.joined(x.shape), x.pointer.type)
            add_gather(steps, source, joined.raw, *walk)
            kept, _ = self.attributes.crop(x.shape).kept(joined.shape)
            source, strides = located(joined, kept)
            walk = kept.shape, strides
        define_as(steps, self.node.outputs[0], source, *walk)
