"""From nodes to steps: which kernel runs an operator, with what packing, tiles and tasks."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Collection

from lanewise.backends.native.lowering.base import Lowering
from lanewise.graph.graph import Node
from lanewise.simd.targets import Target

_LOWERINGS = {
    "elementwise.Elementwise": "elementwise.Elementwise",
    "products.FullyConnected": "products.FullyConnected",
    "attention.Attention": "attention.Attention",
    "products.MatMul": "matmul.MatMul",
    "products.Conv2D": "products.Convolution",
    "volumes.Conv3D": "volumes.Convolution3D",
    "products.ConvTranspose2D": "products.TransposedConvolution",
    "products.DepthwiseConv2D": "depthwise.Depthwise",
    "pooling.Pool": "images.Pool",
    "pooling.ArgmaxPool2D": "images.ArgmaxPool",
    "pooling.Unpool2D": "images.Unpool",
    "resizing.Resize": "resizing.Resize",
    "sampling.GridSample": "sampling.GridSample",
    "reduction.Reduce": "reductions.Reduce",
    "reduction.Softmax": "reductions.Softmax",
    "indexing.ArgExtreme": "indexing.ArgExtreme",
    "indexing.TopK": "indexing.TopK",
    "indexing.Take": "indexing.Take",
    "indexing.TakeAlongAxis": "indexing.Gather",
    "indexing.GatherND": "indexing.Gather",
    "indexing.Scatter": "indexing.Scatter",
    "scans.Cumulative": "scans.Cumulative",
    "quantized.DynamicQuantize": "quantizing.DynamicQuantize",
    "normalization.LayerNorm": "normalization.LayerNorm",
    "normalization.GroupNorm": "normalization.GroupNorm",
    "normalization.L2Normalize": "normalization.L2Normalize",
    "normalization.LocalResponseNorm": "normalization.LocalResponseNorm",
    "recurrent.Recurrence": "recurrent.Recurrence",
    "rotary.Rope": "rotary.Rope",
    "layout.Copy": "movement.Reshape",
    "assertions.Require": "assertions.Require",
    "assertions.RequireSize": "movement.Reshape",
    "layout.BroadcastTo": "movement.Broadcast",
    "sources.Source": "movement.Source",
    "layout.Permutation": "movement.Permute",
    "regions.Extraction": "movement.Extract",
    "regions.Concat": "movement.Concat",
    "regions.Pad": "movement.Pad",
    "regions.Triangle": "movement.Triangle",
    "blocks.SpaceToBatch": "movement.SpaceToBatch",
    "blocks.BatchToSpace": "movement.BatchToSpace",
    "filling.Tile": "filling.Tile",
    "filling.OneHot": "filling.OneHot",
    "filling.Rank": "filling.Rank",
}
"""From a class in `operators` to one here. They are named, so that a model imports only those that it needs."""


def lowering_for(node: Node) -> type[Lowering] | None:
    """The lowering that decides whether a node is native."""
    if node.op in ("conv2d", "conv3d") and node.attributes.groups > 1 and (node.inputs[1].shape or ())[-1:] == (1,):
        return _named("depthwise.Depthwise")
    if node.op == "matmul" and node.inputs[1].constant is not None and math.prod(node.inputs[1].shape[:-2]) == 1:
        return _named("products.FullyConnected")
    if node.op in ("resize", "scaled_resize") and node.attributes.is_filter:
        return _named("resizing.Filter")
    names = (f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}" for kind in type(node.attributes).__mro__)
    return next((_named(_LOWERINGS[name]) for name in names if name in _LOWERINGS), None)


def quickest_lowering(node: Node, target: Target, barred: Collection[str] = ()) -> type[Lowering]:
    """The lowering for a native node: the usual one, or a special one where that is quicker."""
    usual = lowering_for(node)
    assert usual is not None
    is_float = node.outputs[0].dtype.is_float  # as every rival needs, so that none is imported for nothing
    rivals = (_named(name) for name in usual.rivals if is_float and name not in barred)
    return next((rival for rival in rivals if rival.pays(node, target)), usual)


@functools.cache
def _named(name: str) -> type[Lowering]:
    module, _, kind = name.partition(".")
    lowering: type[Lowering] = getattr(importlib.import_module(f"{__name__}.{module}"), kind)
    return lowering
