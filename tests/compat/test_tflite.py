"""The same calls on LiteRT and on its stand-in must give the same results, of the same types, or the same errors."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise.compat import tflite
from tests.formats.builder import Activation, ModelBuilder, litert, litert_outputs, options, schema, small_network
from tests.formats.test_tflite_products import BLOCK_SCALES, add_blockwise
from tests.formats.test_tflite_subgraphs import add_to_total, handle, read_total, start_total

ROW = np.array([[1, -2, 3]], np.float32)
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
SHARED = sorted(path.name for path in Path(__file__).parents[3].glob("shared/models/tflite/*.tflite"))
BEYOND_THE_REFERENCE = ("person_detect_int8.tflite", "selfie_segmentation_f32.tflite")
ERRORS = (ValueError, RuntimeError, TypeError)


def assert_same(got, want, steps=0):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, steps)
    elif isinstance(want, (np.ndarray, np.generic)):
        assert (got.dtype, got.shape, got.flags.writeable) == (want.dtype, want.shape, want.flags.writeable)
        tolerance = {"rtol": 1e-4, "atol": 1e-5} if want.dtype.kind == "f" else {"rtol": 0, "atol": steps}
        np.testing.assert_allclose(got.astype(np.float64), want, **tolerance)
    else:
        assert got == want


def outcome(call, *arguments, **keywords):
    try:
        return call(*arguments, **keywords)
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))


class Both:
    """Makes each call on ours and on theirs, and gives what both give: a result, or the type of an error."""

    def __init__(self, ours, theirs):
        self.ours, self.theirs = ours, theirs

    def __getattr__(self, name):
        return Both(getattr(self.ours, name), getattr(self.theirs, name))

    def __call__(self, *arguments, **keywords):
        got, want = (outcome(call, *arguments, **keywords) for call in (self.ours, self.theirs))
        if callable(want) and want not in ERRORS:
            return Both(got, want)
        assert_same(got, want)
        return got


def both(content, *, preserve=False, allocate=True):
    content = content if isinstance(content, bytes) else content.content()
    reference = {"experimental_op_resolver_type": litert.OpResolverType.BUILTIN_REF}
    pair = Both(
        tflite.Interpreter(model_content=content, experimental_preserve_all_tensors=preserve),
        litert.Interpreter(model_content=content, experimental_preserve_all_tensors=True, **reference),
    )
    assert not allocate or pair.allocate_tensors() is None
    return pair


def run(pair, *feeds):
    for detail, feed in zip(pair.get_input_details(), feeds, strict=True):
        assert pair.resize_tensor_input(detail["index"], feed.shape) is None
    assert pair.allocate_tensors() is None
    for detail, feed in zip(pair.get_input_details(), feeds, strict=True):
        assert pair.set_tensor(detail["index"], feed) is None
    assert pair.invoke() is None
    return [pair.get_tensor(detail["index"]) for detail in pair.get_output_details()]


def sign(m, **signatures):
    def ports(indices):
        return [schema.TensorMapT(name=name, tensorIndex=index) for name, index in indices.items()]

    m.model.signatureDefs = [
        schema.SignatureDefT(inputs=ports(inputs), outputs=ports(outputs), signatureKey=key, subgraphIndex=index)
        for key, (index, inputs, outputs) in signatures.items()
    ]


@pytest.fixture
def m(rng):
    return ModelBuilder(rng)


@pytest.fixture
def chain(m):
    """Tensor 0 is the input, 1 a constant, 2 their sum after a ReLU, and 3 its negative."""
    x, table = m.input((1, 3), signature=[-1, 3]), options("Add", fusedActivationFunction=Activation.RELU)
    m.operator("NEG", [m.operator("ADD", [x, m.constant([0.5, 1, -1], "float32")], table, shape=(7,))])
    return m


@pytest.fixture
def recurrent(m):
    """Tensor 4 is the state, and 5 lies between the two operators."""
    inputs = [m.input((1, 3)), m.weights((2, 3)), m.weights((2, 2)), m.weights((2,)), m.tensor((1, 2))]
    m.tensors[4].isVariable = True
    m.operator("NEG", [m.operator("RNN", inputs, options("RNN"))])
    return m


def test_details_before_and_after_allocating():
    pair = both(small_network(), allocate=False)
    assert pair.get_tensor_details()[1]["quantization_parameters"]["scales"].size == 3
    assert pair.get_input_details()[0]["quantization"] == (0.5, 3)
    assert [op["op_name"] for op in pair._get_ops_details()] == ["CONV_2D", "PAD", "RESHAPE", "SOFTMAX"]
    assert (pair.num_subgraphs(), pair.get_signature_list(), pair.get_tensor_details(1)) == (1, {}, ValueError)
    pair.resize_tensor_input(0, [2, 4, 5, 2])
    pair.allocate_tensors()
    assert pair.get_output_details()[0]["shape"].tolist() == [2, 60]
    assert_same(details := pair.ours.get_tensor_details(), pair.theirs.get_tensor_details()[: len(details)])


def test_details_of_unusual_tensors(m):
    m.operator("NEG", [m.input(())])
    packed = m.packed([1, -2, 3, 4], 4, (0.5, 0))
    for dtype in ("string", "bool", "resource", "complex64", "float16", "uint64"):
        m.tensor((2,), dtype)
    m.tensors[0].name = None
    pair = both(m)
    assert len(pair.get_tensor_details()) == 9
    assert pair.get_tensor(packed).tolist() == [1, -2, 3, 4]
    assert run(pair, np.float32(2)) == [-2]


def test_details_of_weights_in_blocks(m):
    add_blockwise(m, BLOCK_SCALES)
    assert both(m, allocate=False).get_tensor_details()[1]["dtype"] is np.int8


def test_calls_before_allocating(chain):
    pair = both(chain, allocate=False)
    assert [pair.get_tensor(index) for index in (0, 2, 3)] == [ValueError] * 3
    assert pair.get_tensor(1).tolist() == [0.5, 1, -1]
    assert (pair.set_tensor(0, ROW), pair.tensor(0)(), pair.invoke()) == (ValueError, ValueError, RuntimeError)
    assert pair.reset_all_variables() is None
    run(pair, ROW)
    pair.resize_tensor_input(0, [2, 3])
    assert pair.get_input_details()[0]["shape"].tolist() == [2, 3]
    assert pair.get_output_details()[0]["shape"].tolist() == [1, 3]
    assert (pair.set_tensor(0, ROWS), pair.invoke()) == (ValueError, RuntimeError)


def test_bad_values_and_indices(chain):
    pair = both(chain)
    for value in (ROW.astype(np.float64), ROW.astype(np.int32), ROW.tolist(), ROW[0], ROW.T, ROWS, None, "text"):
        assert pair.set_tensor(0, value) is ValueError
    for index, error in [(4, ValueError), (-1, ValueError), ("t0", TypeError), (None, TypeError)]:
        assert pair.set_tensor(index, ROW) is pair.get_tensor(index) is pair.tensor(index)() is error
    assert pair.get_tensor(0, 1) is pair.get_signature_runner() is pair.get_signature_runner("any") is ValueError
    for value in (ROW[:, ::-1], [ROW[0]], np.broadcast_to(np.float32(2), (1, 3))):
        assert pair.set_tensor(np.int32(0), value) is None
        np.testing.assert_array_equal(pair.get_tensor(np.int64(0)), value)


def test_resizing(chain):
    pair = both(chain)
    for index, shape, strict in [(0, [1, 4], True), (0, [1, 1, 3], True), (0, [-1, 3], False), (9, [1], False)]:
        assert pair.resize_tensor_input(index, shape, strict=strict) is RuntimeError
    assert (pair.resize_tensor_input(1, [4]), pair.resize_tensor_input(0, [[1, 3]])) == (RuntimeError, ValueError)
    assert pair.resize_tensor_input(0, np.array([2, 3]), strict=True) is pair.resize_tensor_input(3, [2, 3]) is None
    pair.resize_tensor_input(0, [2, 4])
    assert pair.allocate_tensors() is pair.invoke() is RuntimeError
    for feed in (ROWS, ROW, ROWS + 1, ROWS[:0], ROWS[:, :1], ROW, ROWS[None], ROW - 1):
        assert run(pair, feed)[0].shape == (*feed.shape[:-1], 3)


def test_known_shapes_set_nothing_up(chain, monkeypatch):
    pair = both(chain)
    run(pair, ROWS)
    for name in ("__init__", "reshape", "setup"):
        monkeypatch.setattr(lw.Runtime, name, None)
    for feed in (ROW, ROW + 1, ROWS, ROW):
        assert run(pair, feed)[0].shape == feed.shape


def test_an_input_keeps_its_contents(m):
    m.operator("ADD", [m.input((1, 3), signature=[-1, 3]), m.input((3,))])
    interpreter = both(m).ours
    interpreter.set_tensor(1, ROW[0])
    for rows in [*range(1, 12), 1]:
        interpreter.resize_tensor_input(0, [rows, 3])
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, feed := m.random((rows, 3)))
        for _ in range(2):
            interpreter.invoke()
            np.testing.assert_array_equal(interpreter.get_tensor(2), feed + ROW)


def test_arrays_are_copied_in_and_out(chain):
    pair, feed = both(chain), ROW.copy()
    pair.set_tensor(0, feed)
    feed.fill(0)
    pair.invoke()
    pair.ours.get_tensor(3).fill(7)
    pair.ours.get_tensor(1).fill(7)
    kept = pair.get_tensor(3)
    run(pair, ROW + 1)
    assert kept.tolist() == [[-1.5, 0, -2]]


@pytest.mark.parametrize("side", ["ours", "theirs"])
def test_views(chain, side):
    interpreter = getattr(both(chain), side)
    x, y = interpreter.tensor(0), interpreter.tensor(3)
    for rows, number in [(1, 1), (1, 2), (2, 3)]:
        interpreter.resize_tensor_input(0, [rows, 3])
        interpreter.allocate_tensors()
        x()[...] = number
        interpreter.invoke()
        assert y().tolist() == [[-number - 0.5, -number - 1, -number + 1]] * rows
    held = y()[0][1:]
    calls = [interpreter.invoke, interpreter.allocate_tensors, lambda: interpreter.resize_tensor_input(0, [2, 3])]
    for call in calls:
        with pytest.raises(RuntimeError, match="at least 1 reference to internal data"):
            call()
    del held
    assert [call() for call in calls] == [None] * 3


def test_a_view_outlives_its_interpreter(chain):
    interpreter = both(chain).ours
    litert_outputs(interpreter, [ROW])
    view, alive = interpreter.tensor(3)(), weakref.ref(interpreter._main._program.runtime)
    del interpreter
    gc.collect()
    assert (alive(), view.tolist()) == (None, [[-1.5, 0, -2]])


@pytest.mark.parametrize("preserve", [False, True])
def test_intermediate_tensors(chain, preserve):
    chain.operator("ABS", [3])
    pair = both(chain, preserve=preserve)
    for feed, indices in [(ROW, [2]), (ROW + 1, [2, 3]), (ROWS, range(5))]:
        run(pair, feed)
        assert [pair.get_tensor(index).shape[-1] for index in indices] == [3] * len(indices)
        assert pair.get_tensor_details()[2]["shape"].tolist() == list(feed.shape)


@pytest.mark.parametrize("by_view", [False, True])
def test_intermediate_tensors_are_those_of_the_last_invoke(chain, by_view):
    chain.operator("ABS", [3])
    pair = both(chain)
    for feed, index in [(ROW, 2), (ROW + 1, 3), (ROWS, 2)]:
        run(pair, feed)
        for later in (feed + 5, feed + 9):
            if by_view:
                pair.ours.tensor(0)()[...] = pair.theirs.tensor(0)()[...] = later
            else:
                pair.set_tensor(0, later)
        before = pair.get_tensor(index)
        pair.invoke()
        assert not np.array_equal(pair.get_tensor(index), before)


@pytest.mark.parametrize("allocate", [False, True])
def test_a_reshape_with_a_minus_one_keeps_its_first_size(m, allocate):
    rows = m.operator("RESHAPE", [m.input((1, 3)), m.constant([1, -1])], shape=(1, 3))
    m.operator("SOFTMAX", [rows], options("Softmax", beta=1), shape=(1, 3))
    pair = both(m, allocate=allocate)
    assert run(pair, ROWS)[0].shape == pair.get_tensor(rows).shape == (1, 6)


@pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")
@pytest.mark.parametrize("preserve", [False, True])
def test_intermediate_sizes(m, preserve):
    x = m.input((1, 3), signature=[-1, 3])
    sizes = m.operator("SHAPE", [x], options("Shape", outType=schema.TensorType.INT32), dtype="int32")
    m.operator("RESHAPE", [x, turned := m.operator("REVERSE_V2", [sizes, m.constant([0])], dtype="int32")])
    pair = both(m, preserve=preserve)
    for feed in (ROWS, ROW):
        pair.resize_tensor_input(x, feed.shape)
        pair.allocate_tensors()
        pair.set_tensor(x, feed)
        pair.invoke()
        assert pair.get_tensor(sizes).tolist() == pair.get_tensor(turned).tolist()[::-1] == list(feed.shape)
        assert pair.get_tensor(turned + 1).shape == feed.shape[::-1]


def test_only_inputs_outputs_and_variables_are_written(chain):
    interpreter = both(chain).ours
    for index, value in [(1, ROW[0]), (2, ROW)]:
        with pytest.raises(ValueError, match="Only inputs, outputs and variables"):
            interpreter.set_tensor(index, value)
        assert not interpreter.tensor(index)().flags.writeable


def test_the_files_names_serve_as_extra_outputs(m):
    x = m.input((2, 3))
    total = m.operator("ADD", [x, x], options("Add", fusedActivationFunction=Activation.RELU6))
    same = m.operator("CAST", [total])
    first = m.operator("UNPACK", [same], options("Unpack", num=2), count=2)
    m.operator("SUB", [first, first + 1])
    names = [f"t{index}" for index in range(1, 5)]
    results, pair = lw.load(m.content(), extra_outputs=names).run(*m.feeds), both(m)
    run(pair, *m.feeds)
    assert_same([results[name] for name in names], [pair.get_tensor(index) for index in range(1, 5)])


@pytest.mark.parametrize("outputs", [[3, 0, 3, 1, 2], [0]])
def test_outputs_that_repeat_or_are_not_computed(chain, outputs):
    chain.subgraph.outputs = outputs
    assert len(run(both(chain), ROW)) == len(outputs)


@pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")
def test_a_shape_that_depends_on_the_data(m):
    m.operator("WHERE", [m.input((4,), "bool", feed=[0] * 4)], dtype="int64")
    pair = both(m)
    for flags in ([1, 0, 1, 1], [0, 1, 0, 0]):
        pair.set_tensor(0, np.array(flags, bool))
        pair.invoke()
        assert len(pair.get_tensor(1)) == pair.get_output_details()[0]["shape"][0] == sum(flags)


def test_variable_tensors(recurrent):
    pair = both(recurrent, preserve=True)
    first, second = run(pair, ROW), run(pair, ROW)
    assert not np.allclose(first, second)
    assert_same(pair.get_tensor(4), pair.get_tensor(5))
    pair.reset_all_variables()
    assert_same(run(pair, ROW), first)
    assert pair.set_tensor(4, -first[0]) is None
    assert_same(run(pair, ROW), second)
    pair.resize_tensor_input(0, [2, 3])
    assert_same(run(pair, ROW), first)


def test_state_hides_intermediate_tensors_unless_they_are_preserved(recurrent):
    with pytest.raises(ValueError, match="needs experimental_preserve_all_tensors"):
        both(recurrent).ours.get_tensor(5)


def test_signatures(chain):
    other = chain.another()
    other.operator("SUB", [other.input((2,)), other.input((2,))])
    sign(chain, subtract=(1, {"self_": 1, "b": 0}, {"gap": 2}), negate=(0, {"x": 0}, {"y": 3}))
    pair = both(chain, allocate=False)
    assert list(pair.get_signature_list()) == list(pair._get_full_signature_list()) == ["subtract", "negate"]
    assert pair.get_signature_runner() is ValueError
    negate, subtract = pair.get_signature_runner("negate"), pair.get_signature_runner("subtract")
    assert_same(negate(x=ROWS)["y"], pair.get_tensor(3))
    assert_same(subtract(b=ROW[0], self_=ROWS[1])["gap"], pair.get_tensor(2, 1))
    assert [list(subtract.get_input_details()), list(subtract.get_output_details())] == [["b", "self_"], ["gap"]]
    assert negate() is negate(z=ROW) is negate(x=ROW, z=ROW) is negate(x=ROW.astype(np.float64)) is ValueError
    assert negate(x=ROWS.T) is RuntimeError


def test_signatures_share_resources(m):
    start_total(m)
    total = add_to_total(m, x := m.input((2,)))
    reader, writer = m.another(), m.another()
    read = read_total(reader)
    writer.operator("ASSIGN_VARIABLE", [handle(writer), y := writer.input((2,))], count=0)
    sign(m, add=(0, {"x": x}, {"y": total}), read=(reader.index, {}, {"y": read}), write=(writer.index, {"y": y}, {}))
    pair, step = both(m), np.float32([1, 2])
    assert run(pair, step)[0].tolist() == [11, 22]
    add, read, write = map(pair.get_signature_runner, ["add", "read", "write"])
    pair.reset_all_variables()
    assert read()["y"].tolist() == [11, 22]
    assert add(x=step)["y"].tolist() == read()["y"].tolist() == [12, 24]
    assert write(y=step) == {}
    assert add(x=step)["y"].tolist() == read()["y"].tolist() == [2, 4]


def test_opening(chain, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content := chain.content())
    create = Both(lambda **given: tflite.Interpreter(**given) and 1, lambda **given: litert.Interpreter(**given) and 1)
    assert create(model_path=path, num_threads=2) == create(model_path=str(path)) == 1
    for given in [
        {},
        {"model_path": path, "model_content": content},
        {"model_path": tmp_path / "absent"},
        {"model_path": tmp_path},
        {"model_content": b"not a model at all"},
        {"model_content": content[:40]},
        {"model_path": path, "num_threads": 0},
        {"model_path": path, "num_threads": 1.5},
        {"model_path": path, "experimental_op_resolver_type": 1},
    ]:
        assert create(**given) is ValueError


def test_the_public_names_and_parameters_are_litert_s():
    for name in ("Interpreter", "SignatureRunner", "OpResolverType"):
        ours, theirs = (getattr(module, name) for module in (tflite, litert))
        for key, member in vars(theirs).items():
            if (key == "__init__" or not key.startswith("_")) and hasattr(member, "__code__"):
                codes = getattr(ours, key).__code__, member.__code__
                assert len({code.co_varnames[: code.co_argcount] for code in codes}) == 1
    assert [(kind.name, kind.value) for kind in tflite.OpResolverType] == [
        (k.name, k.value) for k in litert.OpResolverType
    ]


def test_a_delegate_is_ignored_with_a_warning(chain):
    delegates = [tflite.load_delegate("libvx_delegate.so", {"device": "any"})]
    with pytest.warns(UserWarning, match="ignores .*libvx_delegate"):
        interpreter = tflite.Interpreter(model_content=chain.content(), experimental_delegates=delegates)
    assert litert_outputs(interpreter, [ROW])[0].tolist() == [[-1.5, 0, -2]]


@pytest.mark.parametrize("caught", [ValueError, OSError, lw.Error])
def test_a_program_that_looks_for_an_edge_tpu_finds_none(caught):
    with pytest.raises(caught, match="Failed to load delegate"):
        tflite.load_delegate("libedgetpu.so.1", {"device": "usb"})


def test_an_edge_tpu_model_is_refused(m):
    m.operator("edgetpu-custom-op", [m.input((1,))], b"?")
    pair = both(m, allocate=False)
    assert pair._get_ops_details()[0]["op_name"] == "edgetpu-custom-op"
    assert pair.allocate_tensors() is RuntimeError
    with pytest.raises(lw.UnsupportedError, match="compiled for an Edge TPU"):
        pair.ours.allocate_tensors()


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")
def test_a_damaged_file_gives_only_litert_s_kinds_of_error(chain, rng):
    sign(chain, negate=(0, {"x": 0}, {"y": 3}))
    content, refused = chain.content(), 0
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] = rng.choice([0, 1, 2, 5, 127, 255])
        try:
            interpreter = tflite.Interpreter(model_content=damaged)
            for call in ("get_tensor_details", "_get_ops_details", "allocate_tensors", "get_output_details"):
                getattr(interpreter, call)()
            interpreter.get_signature_runner()(x=ROW)
            for detail in interpreter.get_tensor_details():
                interpreter.get_tensor(detail["index"])
        except lw.Error as error:
            assert isinstance(error, ERRORS)
            refused += 1
    assert 0 < refused < len(content)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")
@pytest.mark.parametrize("name", [name for name in SHARED if name not in BEYOND_THE_REFERENCE])
def test_the_shared_models(shared, rng, name):
    """Every description is LiteRT's, every tensor can be read, and the outputs are those of `lw.load`."""
    content = (shared / "models" / "tflite" / name).read_bytes()
    pair, runtime = both(content, allocate=False), lw.load(content, threads=1)
    assert pair.get_tensor_details() and pair._get_ops_details()
    pair.get_signature_list()
    feeds = [rng.uniform(0, 100, d["shape"]).astype(d["dtype"]) for d in pair.get_input_details()]
    np.testing.assert_equal(litert_outputs(pair.ours, feeds), list(runtime.run(*feeds).values()))
    litert_outputs(pair.theirs, feeds)
    details = pair.ours.get_tensor_details()
    for got, want in zip(details, pair.theirs.get_tensor_details(), strict=False):  # it adds scratch tensors
        assert_same(got, want | {"name": got["name"]})  # and renames the results of DENSIFY
    results = [details[index] for op in pair.ours._get_ops_details() for index in op["outputs"]]
    for detail in [] if runtime.state else results:
        array = pair.ours.get_tensor(detail["index"])
        assert (array.dtype, list(array.shape)) == (detail["dtype"], detail["shape"].tolist())
