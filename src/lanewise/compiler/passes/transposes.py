"""Push transposes through the graph until they cancel, so that an NCHW network runs channels-last.

One sweep keeps a `View` for each value. Transposes and reshapes only change the view. Operators that can work in any
order of axes do so in the one that their operands already have. Only the others, and the outputs, make data move.

Those others also divide the graph into *regions*, which do not affect each other. A region with nothing to gain is
copied as it is, and one where pushing would move more data only has its neighbouring transposes and reshapes merged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from lanewise.compiler.passes.frames import reframer
from lanewise.compiler.passes.rewriting import Counterparts, replay
from lanewise.compiler.passes.views import VIEWS, Frame, Materializer, View, typical_bits
from lanewise.graph.atoms import is_computable
from lanewise.graph.dims import is_fixed, is_one, same
from lanewise.graph.graph import Graph, Node, Value
from lanewise.graph.patterns import Readers
from lanewise.limits import MAX_RANK
from lanewise.operators.elementwise import Elementwise

_MAX_REORDERED_WEIGHTS = 1 << 22
"""Beyond this, a copy of the weights costs more than the transpose that it saves."""


def push_transposes(source: Graph) -> Graph:
    readers, outputs = Readers.of(source), set(source.outputs.values())
    regions = _regions(node for node in readers.nodes if not _appends_to_cache(node, outputs))
    budgets: Counter[Value] = Counter()
    merged = set()
    for node in regions:
        if node.op == "transpose":
            budgets[regions[node]] += Materializer().cost(View.of(node.inputs[0]).transposed(node))
        elif _prevents_fusion(node, readers):
            budgets[regions[node]] += 0
        if regions[node] in budgets or _is_needless_reshape(node):
            merged.add(regions[node])
    if not merged:
        return source
    pusher = _TransposePusher(source, readers, regions, merged, pushed=budgets)
    if worse := {region for region in budgets if pusher.moved[region] > budgets[region]}:
        pusher = _TransposePusher(source, readers, regions, merged, pushed=set(budgets) - worse)
    return pusher.new.finish()


def _is_needless_reshape(node: Node) -> bool:
    x, y = node.inputs[0], node.outputs[0]
    return node.op in VIEWS and (same(x.sizes, y.sizes) or (x.producer is not None and x.producer.op in VIEWS))


def _prevents_fusion(node: Node, readers: Readers) -> bool:
    """Whether this is the squeeze that ends a `conv1d`, and stands between the convolution and elementwise work."""
    layer, reader = node.inputs[0].producer, readers.only(node.outputs[0])
    ends_conv1d = node.op == "squeeze" and node.attributes.axis == (1,) and layer is not None and layer.op == "conv2d"
    return ends_conv1d and reader is not None and isinstance(reader.attributes, Elementwise)


def _appends_to_cache(node: Node, outputs: Collection[Value]) -> bool:
    """Whether a node joins an input and more into an output. It keeps their order of axes, so neither has to move."""
    if node.op != "concat" or node.outputs[0] not in outputs:
        return False
    return node.inputs[0].producer is None and node.inputs[0].constant is None


def _regions(nodes: Iterable[Node]) -> dict[Node, Value]:
    """The region of each node that can take a view, named by one of its values."""
    parents: dict[Value, Value] = {}

    def root(value: Value) -> Value:
        while (parent := parents.setdefault(value, value)) is not value:
            parents[value] = parents[parent]
            value = parents[parent]
        return value

    members = list(filter(_takes_views, nodes))
    for node in members:
        for value in (*node.inputs, *node.outputs):
            if value.constant is None:
                parents[root(value)] = root(node.outputs[0])
    return {node: root(node.outputs[0]) for node in members}


def _takes_views(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    if node.op not in VIEWS and reframer(node.attributes) is None:
        return False
    if any(value.sizes is None or (value.quantization and value.quantization.axis is not None) for value in values):
        return False
    if node.op == "reshape" and not all(is_computable(size) for value in values for size in value.sizes):
        return False
    return any(value.constant is None for value in node.inputs)


class _TransposePusher:
    def __init__(
        self,
        source: Graph,
        readers: Readers,
        regions: dict[Node, Value],
        merged: Collection[Value],
        pushed: Collection[Value],
    ) -> None:
        self.new = Counterparts(source)
        self.moved: Counter[Value | None] = Counter()
        self._readers, self._materializer = readers, Materializer()
        self._views: dict[Value, View] = {}
        self._regions = {value: regions[node] for node in regions for value in (*node.inputs, *node.outputs)}
        for node in readers.nodes:
            views: Sequence[View] | None = None
            if regions.get(node) in merged and node.op in VIEWS:
                view = self._view(node.inputs[0]).after(node)
                views = [view] if view else None
            elif regions.get(node) in pushed:
                views = self._on_bases(node) or self._in_frame(node)
            if views:
                self._views.update(zip(node.outputs, views, strict=True))
            else:
                results = self._absorb(node) or replay(self.new.graph, node, list(map(self._value, node.inputs)))
                self.new.update(zip(node.outputs, results, strict=True))
        self.new.update({old: self._value(old) for old in source.outputs.values()})

    def _view(self, old: Value) -> View:
        return self._views.get(old) or View.of(self.new[old])

    def _value(self, old: Value) -> Value:
        return self._realize(old, self._views[old]) if old in self._views else self.new[old]

    def _realize(self, old: Value, view: View) -> Value:
        self.moved[self._regions.get(old)] += self._materializer.cost(view)
        is_view = old.producer is not None and old.producer.op in VIEWS
        return self._materializer.realize(view, old.producer.name if old.producer and is_view else f"{old.name}/layout")

    def _on_bases(self, node: Node) -> list[View] | None:
        """Apply an elementwise node directly to the base tensors, if its operands all have the same layout."""
        if not isinstance(node.attributes, Elementwise):
            return None
        views = {old: self._view(old) for old in node.inputs}
        tensors = [old for old in views if old.constant is None or old.constant.size != 1]
        lead = views[tensors[0]]
        if len(lead.shape) != len(node.outputs[0].sizes) or not all(lead.lies_like(views[old]) for old in tensors):
            return None
        if not lead.arranged(lead.frame()).is_in_order and not all(map(self._readers.only, tensors)):
            return None
        shapes = [lead.base.sizes if old in tensors else () for old in node.inputs]
        inputs = [
            self._materializer.reshape(views[old].base, shape, node.name)
            for old, shape in zip(node.inputs, shapes, strict=True)
        ]
        return [replace(lead, base=result) for result in replay(self.new.graph, node, inputs)]

    def _in_frame(self, node: Node) -> list[View] | None:
        rank = max(len(value.sizes) for value in (*node.inputs, *node.outputs))
        views = [self._view(old).expanded(rank) for old in node.inputs]

        def merit(frame: Frame, owner: View) -> tuple[int, int, bool]:
            cost = sum(self._materializer.cost(view.arranged(frame)) for view in views)
            return -cost, typical_bits(owner.base), frame != tuple(range(rank))

        offers = {
            view.frame(): view
            for view in sorted(views, key=lambda view: typical_bits(view.base))
            if view.base.constant is None
        }
        frame = next(iter(offers), tuple(range(rank)))
        if len(offers) > 1:
            frame = max(offers, key=lambda frame: merit(frame, offers[frame]))
        reframe = reframer(node.attributes)
        if reframe is None or (reframed := reframe(node.attributes, frame, rank)) is None:
            return None
        operation, result_frame = reframed
        inputs = []
        for old, view in zip(node.inputs, views, strict=True):
            view = view.arranged(frame)
            if old.constant is not None and isinstance(operation, Elementwise):
                first = next((axis for axis, size in enumerate(view.shape) if not is_one(size)), len(frame))
                view = view.arranged(range(first, len(frame)))
            inputs.append(self._realize(old, view))
        back = [result_frame.index(axis) for axis in range(rank) if axis in result_frame]
        return [View.of(result).arranged(back) for result in replay(self.new.graph, node, inputs, operation)]

    def _absorb(self, node: Node) -> Sequence[Value] | None:
        """Fold a transpose into a matrix product, so that it reads its operand in the stored layout."""
        if node.op == "matmul" and (b := self._views.get(node.inputs[1])):
            a, rank = self._value(node.inputs[0]), len(b.shape)
            swapped = b.arranged([*range(rank - 2), rank - 1, rank - 2])
            if self._materializer.cost(swapped) < self._materializer.cost(b):
                operation = replace(node.attributes, transpose_b=not node.attributes.transpose_b)
                return replay(self.new.graph, node, [a, self._realize(node.inputs[1], swapped)], operation)
        if node.op == "fully_connected" and (x := self._views.get(node.inputs[0])) and self._materializer.cost(x):
            columns, weights = sorted(x.axes[-1]), node.inputs[1]
            stored = replace(x, axes=(*x.axes[:-1], tuple(columns)))
            sizes = tuple(x.factors[factor] for factor in x.axes[-1])
            if stored.is_in_order and is_fixed(*sizes) and len(sizes) < MAX_RANK and _can_reorder_columns(weights):
                rows = View.of(self.new[weights], (weights.sizes[0], *sizes))
                axes = (0,), tuple(1 + x.axes[-1].index(factor) for factor in columns)
                reordered = self._realize(weights, replace(rows, axes=axes, shape=weights.sizes))
                bias = map(self._value, node.inputs[2:])
                return replay(self.new.graph, node, [self._realize(node.inputs[0], stored), reordered, *bias])
        return None


def _can_reorder_columns(weights: Value) -> bool:
    has_one_scale = weights.quantization is None or weights.quantization.axis is None
    by_row = weights.quantization and weights.quantization.axis == 0 and not weights.quantization.block_size
    return (
        weights.constant is not None
        and weights.constant.size <= _MAX_REORDERED_WEIGHTS
        and bool(has_one_scale or by_row)
    )
