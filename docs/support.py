"""Writes support.md, by asking each built-in back end about real nodes. The nodes come from the layer tests."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import lanewise as lw
from lanewise import ops
from lanewise.testing._case import Case, call
from lanewise.testing._product_formats import EVERY, FORMATS, Format, random_layer
from lanewise.testing._samples import INTEGERS, QUANTIZED, bits, numbers, type_of
from lanewise.testing._tables import collect
from lanewise.testing._tolerances import BITS

PAGE = Path(__file__).with_suffix(".md")
MARKS = {"native": "N", "reference": "r"}
COLUMNS = {
    **{kind: (kind,) for kind in ("float32", "float16", "bfloat16", "float64", *QUANTIZED)},
    "integers": INTEGERS,
    "bool": ("bool",),
}

TEXT = """\
# Operators by number format and back end

`make docs` writes this page, by asking each back end about a node of each operator in each format.

| Mark | Meaning |
|---|---|
| N | Both `native` and `reference` run it |
| r | Only `reference` runs it |
| - | The operator does not take this format |

Some forms of an operator that is marked N [fall back](operators.md#what-is-native) all the same.

## By the type of the data

The type is that of the data that goes in, not of indices or a condition. `qint8`, `quint8` and `qint16` are quantized
with one scale and no zero point, and "integers" are the plain ones of 8 to 64 bits.

{operators}

## Products by the format of their weights

A "dynamic" input is float32 with `quantize_input=True`. Blocks are for `fully_connected`.
[Number formats](number-formats.md#products) has the arithmetic.

{products}
"""


def mark_of(nodes: Sequence[lw.Node]) -> str:
    return next(mark for name, mark in MARKS.items() if all(map(lw.backends.get(name).supports, nodes)))


def nodes_in(case: Case, kind: str) -> Sequence[lw.Node]:
    """The case's nodes, with its data in another type."""
    data = case.inputs[-1 if case.operator == "where" else 0]
    graph, values = lw.Graph(), []
    new = (QUANTIZED[kind][0], lw.Quantization(0.05)) if kind in QUANTIZED else (kind, None)
    for index, tensor in enumerate(case.inputs):
        dtype, quantization = new if tensor.dtype == data.dtype else (tensor.dtype, type_of(tensor, None).quantization)
        values.append(graph.input(f"x{index}", tensor.shape, dtype, quantization))
    try:
        case.compute(ops, *values)
    except lw.InvalidParameterError:  # it may need its result's quantization
        case.compute(ops, *values, quantization=new[1])
    return graph.nodes


def mark_in(cases: Iterable[Case], kind: str) -> str:
    """That of the first case whose constants and attributes suit this type."""
    for case in cases:
        try:
            return mark_of(nodes_in(case, kind))
        except lw.Error:
            continue
    return "-"


def cell(cases: Sequence[Case], kinds: Sequence[str]) -> str:
    marks = {kind: mark_in(cases, kind) for kind in kinds}
    if len(set(marks.values())) == 1:
        return marks[kinds[0]]
    groups = {mark: [kind for kind in kinds if marks[kind] == mark] for mark in MARKS.values()}
    return "; ".join(f"{mark} in {', '.join(group)}" for mark, group in groups.items() if group)


def product_mark(format: Format, op: str) -> str:
    if format.scales == "block" and op != "fully_connected":
        return ""
    try:
        return mark_of(random_layer(format, op, 0).as_case().graph("fixed").nodes)
    except lw.Error:
        return "-"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def operator_table() -> str:
    int8 = lw.Quantized(bits((2, 1, 1, 1, 3), "int8"), lw.Quantization(1))
    quantized = [random_layer(FORMATS[0], op, 0) for op in EVERY]
    cases = defaultdict(list)
    for case in (
        *(replace(layer, bounds=None).as_case() for layer in quantized),
        *collect("CASES"),
        *collect("REFERENCE_CASES"),
        call("conv3d", int8, BITS, weights=int8),
        call("nonzero", numbers((3,)), BITS),
    ):
        cases[case.operator].append(case)
    names = sorted({function.__name__ for name, function in vars(ops).items() if not name.startswith("_")})
    rows = [[f"`{name}`", *(cell(cases[name], kinds) for kinds in COLUMNS.values())] for name in names]
    return table(["Operator", *COLUMNS], rows)


def product_table() -> str:
    rows = []
    for format in FORMATS:
        scales = f"per {format.scales}{', with zero points' * format.zero_points}" if format.scales else ""
        x = f"q{format.x}" if "int" in format.x else format.x
        rows.append([x, format.weights, scales, *(product_mark(format, op) for op in EVERY)])
    return table(["Input", "Weights", "Scales", *(f"`{op}`" for op in EVERY)], rows)


def page() -> str:
    return TEXT.format(operators=operator_table(), products=product_table())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
