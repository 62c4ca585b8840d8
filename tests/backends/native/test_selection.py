"""Selection and detection give the same bits as the reference: on each target, on threads, between guard pages."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise import ops
from lanewise.graph.dtypes import DTYPES
from lanewise.graph.graph import add_node
from lanewise.operators.control_flow import read_numbers
from lanewise.operators.detection import PaddedSuppression
from lanewise.operators.selection import NonMaxSuppression, NonZero, Unique
from lanewise.simd import host
from tests.guards import guarded

NO_LIMIT = 2**63 - 1
SPECIALS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, 3e38]
TYPES = [name for name, dtype in DTYPES.items() if dtype.bits >= 8]
TARGETS = [pytest.param(t, id=t.name, marks=[pytest.mark.sweep] * bool(n)) for n, t in enumerate(host.runnable())]
on_each_target = pytest.mark.parametrize("target", TARGETS)


def graph_of(compute, arrays, *, fixed=False, quantizations=()):
    """`compute` is an operator, or a function of the inputs."""
    graph = lw.Graph()
    inputs = [
        graph.input(f"x{number}", x.shape if fixed else [None] * x.ndim, x.dtype, quantization)
        for number, (x, quantization) in enumerate(itertools.zip_longest(arrays, quantizations))
    ]
    for number, y in enumerate(compute(*inputs) if callable(compute) else add_node(graph, compute, inputs).outputs):
        graph.output(f"y{number}", y)
    return graph


def assert_identical(compute, runs, target, **options):
    """One runtime with open sizes takes every run, and one with fixed sizes the first."""
    for fixed, own in (False, runs), (True, runs[:1]):
        graph = graph_of(compute, runs[0], fixed=fixed, **options)
        native = lw.Runtime(graph, backends=[guarded(target)], threads=3)
        reference = lw.Runtime(graph, backends=["reference"])
        for arrays in own:
            for got, expected in zip(native.run(*arrays).values(), reference.run(*arrays).values(), strict=True):
                np.testing.assert_array_equal(*(y.view(f"u{y.itemsize}") for y in (got, expected)), strict=True)


def with_specials(rng, x, share=0.1):
    return np.where(rng.random(x.shape) < share, rng.choice(SPECIALS, x.shape), x).astype(np.float32)


def few_values(rng, shape, dtype):
    dtype = DTYPES[dtype]
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return with_specials(rng, rng.integers(-2, 3, shape), 0.2).astype(dtype.numpy)
    return np.array([0, 0, 1, *dtype.limits], dtype.numpy)[rng.integers(0, 5, shape), ...]


def tied_scores(rng, *shape):
    return with_specials(rng, np.round(rng.uniform(-0.3, 1, shape), 2), 0.03)


def some_boxes(rng, *shape):
    return with_specials(rng, np.round(rng.random((*shape, 4)), 1), 0.02)


@on_each_target
@pytest.mark.parametrize("dtype", TYPES)
def test_nonzero_of_each_type(dtype, target, rng):
    shapes = [(3, 70, 91), (1, 1, 1), (2, 0, 3), (5, 1, 13), (9001, 2, 1)]
    runs = [[few_values(rng, shape, dtype)] for shape in shapes]
    assert_identical(NonZero(), [*runs, [np.zeros_like(runs[0][0])], [np.ones_like(runs[0][0])]], target)


@on_each_target
@pytest.mark.parametrize("shape", [(), (0,), (1,), (67,), (1, 33, 1, 2), (400, 1000)], ids=str)
def test_nonzero_of_each_rank(shape, target, rng):
    assert_identical(NonZero(), [[few_values(rng, shape, "int16")] for _ in range(3)], target)


@on_each_target
@pytest.mark.parametrize(
    "quantization", [lw.Quantization(0.5, -128), lw.Quantization(0.5, 1), lw.Quantization([1, 2, 3], 0, axis=0)]
)
def test_nonzero_compares_with_the_zero_point(quantization, target, rng):
    assert_identical(NonZero(), [[few_values(rng, (3, 70), "int8")]], target, quantizations=[quantization])


@on_each_target
@pytest.mark.parametrize("dtype", TYPES)
def test_unique_of_each_type(dtype, target, rng):
    runs = [[few_values(rng, (length,), dtype)] for length in (300, 0, 1, 2, 9)]
    assert_identical(Unique(0, True), runs, target)


@on_each_target
@pytest.mark.parametrize("is_sorted", [False, True])
def test_unique_of_values_that_share_slots(is_sorted, target, rng):
    runs = [[rng.integers(-length, length, length) * 977 ** rng.integers(6)] for length in (3000, 5, 64, 700)]
    assert_identical(Unique(0, is_sorted), runs, target)


@on_each_target
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(("axis", "is_sorted"), [(0, True), (1, False), (1, True), (-1, False)])
def test_unique_along_an_axis(axis, is_sorted, dtype, target, rng):
    shapes = [(200, 2, 2), (50, 1, 1), (30, 1, 3), (0, 2, 2), (4, 0, 2), (4, 2, 0), (1, 3, 3)]
    arrays = [
        *(few_values(rng, shape, dtype) for shape in shapes),
        np.tile(np.eye(37, 19, dtype=dtype), (2, 1))[:, None],
    ]
    assert_identical(Unique(axis, is_sorted), [[np.moveaxis(x, 0, axis).copy()] for x in arrays], target)


@on_each_target
@pytest.mark.parametrize(("centred", "has_least", "dtype"), [(0, 1, "f4"), (1, 1, "f2"), (0, 0, "f4"), (1, 0, "f4")])
def test_suppression_with_fed_limits(centred, has_least, dtype, target, rng):
    sizes = [(2, 9, 301), (1, 1, 1), (0, 2, 5), (1, 0, 5), (2, 3, 0), (1, 2, 37)]
    limits = [(7, 0.3, 0.5), (NO_LIMIT, 0.5, -np.inf), (0, 0.5, 0), (-NO_LIMIT - 1, 0, 0), (40, 0, 0), (99, 1, np.nan)]
    runs = []
    for (batch, classes, count), (most, *thresholds) in itertools.product(sizes, limits):
        with np.errstate(over="ignore"):
            tensors = some_boxes(rng, batch, count).astype(dtype), tied_scores(rng, batch, classes, count).astype(dtype)
        runs.append([*tensors, np.int64([most]), *np.float32(thresholds)[: 1 + has_least, None]])
    assert_identical(NonMaxSuppression(centred), runs, target)


@on_each_target
@pytest.mark.parametrize("most", [np.int64(NO_LIMIT), np.uint64(2**64 - 1), np.int32(3), np.int64(-1)], ids=str)
def test_suppression_with_constant_limits(most, target, rng):
    def compute(boxes, scores):
        limits = map(boxes.graph.constant, (most, np.float32(0.4), np.float32(0.9)))
        return add_node(boxes.graph, NonMaxSuppression(False), [boxes, scores, *limits]).outputs

    runs = [[some_boxes(rng, 1, count), tied_scores(rng, 1, 80, count)] for count in (700, 2, 0, 41)]
    assert_identical(compute, runs, target)


@on_each_target
@pytest.mark.parametrize("most", [0, 6, 200, None], ids=str)
def test_padded_suppression(most, target, rng):
    def compute(*inputs):
        limit = read_numbers(inputs[-1], 1)[0] if most is None else most
        return add_node(inputs[0].graph, PaddedSuppression(limit), inputs[:5]).outputs

    limits = [(0.5, 0.1, 0.3), (0.4, 0, 0), (1, -np.inf, 0.05), (0, 0, 0), (0.9, -0.2, 1e-45), (np.nan, 0, np.nan)]
    runs = [
        [some_boxes(rng, count), tied_scores(rng, count), *map(np.array, np.float32(numbers)), np.int32([count // 2])]
        for count, numbers in itertools.product((150, 0, 1, 19), limits)
    ]
    assert_identical(compute, runs, target)


@on_each_target
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    "options",
    [
        {"background": True, "score_threshold": 0.5},
        {"classes_per_detection": 3},
        {"detections_per_class": 2, "background": True, "classes_per_detection": 2},
        {"detections_per_class": NO_LIMIT, "score_threshold": 0.5},
        {"max_detections": 0},
    ],
    ids=str,
)
def test_postprocessing(options, dtype, target, rng):
    def compute(*inputs):
        usual = {"max_detections": 40, "iou_threshold": 0.3, "scales": (10, 9, 0.5, 3)}
        return ops.detection_postprocess(*inputs, **usual | options)

    def tensors(batch, count, width, classes):
        shapes = (batch, count, width), (batch, count, classes), (count, 4)
        if dtype == "uint8":
            return [rng.integers(0, 256, shape, np.uint8) for shape in shapes]
        return [tied_scores(rng, *shapes[0]), tied_scores(rng, *shapes[1]), np.abs(tied_scores(rng, *shapes[2]))]

    sizes = [(2, 150, 4, 21), (1, 1, 4, 2), (0, 3, 4, 2), (2, 0, 5, 3), (1, 33, 7, 2), (1, 9, 4, 91)]
    quantizations = [lw.Quantization(0.01, 128), lw.Quantization(1 / 255, 3), lw.Quantization(0.003)] * (
        dtype == "uint8"
    )
    assert_identical(compute, [tensors(*each) for each in sizes], target, quantizations=quantizations)


def ones(*shapes):
    return [np.ones(shape, np.float32) for shape in shapes]


def postprocess(*inputs):
    return ops.detection_postprocess(*inputs, max_detections=2, iou_threshold=0.5, background=True)


LIMITS = [np.int64([1]), np.float32([0.5])]
BROKEN_RULES = [
    (
        NonMaxSuppression(False),
        [*ones((1, 3, 4), (1, 2, 5)), *LIMITS],
        r"\(1, 3, 4\) do not go with scores of \(1, 2, 5\)",
    ),
    (
        NonMaxSuppression(False),
        [*ones((1, 3, 5), (1, 2, 3)), *LIMITS],
        r"\(1, 3, 5\) do not go with scores of \(1, 2, 3\)",
    ),
    (
        NonMaxSuppression(False),
        [*ones((1, 3, 4), (1, 2, 3)), LIMITS[0], *ones(0)],
        r"not the shapes \[\(1,\), \(0,\)\]",
    ),
    (postprocess, ones((1, 3, 3), (1, 3, 2), (3, 4)), r"4 or more\) and scores for a class, not \(1, 3, 3\)"),
    (postprocess, ones((1, 3, 4), (1, 3, 1), (3, 4)), r"scores for a class, not \(1, 3, 4\) and \(1, 3, 1\)"),
    (postprocess, ones((1, 3, 4), (1, 2, 2), (3, 4)), r"scores must have the shape \(1, 3, 2\), not \(1, 2, 2\)"),
    (postprocess, ones((1, 3, 4), (1, 3, 2), (2, 4)), r"anchors must have the shape \(3, 4\), not \(2, 4\)"),
    (PaddedSuppression(2), ones((3, 4), 4, (), (), ()), r"boxes must have the shape \(4, 4\), not \(3, 4\)"),
    (PaddedSuppression(2), [*ones((3, 4), 3, (), ()), np.array(-1, np.float32)], "sigma must not be negative"),
]


@pytest.mark.parametrize(("compute", "arrays", "message"), BROKEN_RULES)
def test_a_rule_that_a_run_breaks(compute, arrays, message, backend):
    runtime = lw.Runtime(graph_of(compute, arrays), backends=[backend])
    with pytest.raises(lw.InvalidParameterError, match=message):
        runtime.run(*arrays)
