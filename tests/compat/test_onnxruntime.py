"""Each call is made on ONNX Runtime and on the stand-in, and must give the same values, exceptions and warnings."""

import enum
import functools
import json
import queue
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise.compat import onnxruntime as ours
from tests.formats.onnx.models import onnx, parse

theirs = pytest.importorskip("onnxruntime")

CPU = "CPUExecutionProvider"
X = np.array([[1, -2], [3, 4], [-5, 6]], np.float32)
FEED = {"x": X, "y": X + 1, "unused": np.zeros(1, np.int64)}
MAIN = """(float[n, 2] x, float[n, 2] y, int64[?] unused, float[2] w) => (float[n, 2] z, float[7, 9] q, float[k, ?] r)
    <float[2] w = {1, 2}> { z = Add(x, y) q = Add(x, w) r = Identity(x) }"""
SCALAR = "(float x) => (float y) { y = Identity(x) }"
GATHER = "(float[a, 2] x, int64[1] k) => (float[1, 2] y) { y = Gather(x, k) }"
SHAPES = """(float[n, 2] x) => (float[n, 5] a, float[3, 2] b, float[p, q] c, float[] d, float[n] e, float[?, ?] f) {
    a = Identity(x) b = Identity(x) c = Identity(x) d = Concat<axis = 0>(x, x) e = Identity(x) f = Identity(x) }"""
TIED = "(float[n, 2] x, float[n, 2] y) => (int64[2] s) { j = Concat<axis = 0>(x, y) s = Shape(j) }"
NOISE = "(float[n, 2] x) => (float[n, 2] a, float[n, 2] b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }"
BRANCHING = """(float[n] x, bool c) => (float[600] y) {
    t = If(c) <then_branch = a () => (float[600] p) { p = Add(w, inner) }, else_branch = b () => (float[600] q) {
        q = Neg(w) }> u = Mul(t, small) v = LeakyRelu<alpha = 0.5>(x) y = Add(u, v) }"""
BRANCHING_FEED = {"x": X[0, 1:], "c": np.array(True)}
WRONG_RANK = "(float[n, 2] x, int64[k] s) => (float[1, 1, 1] y) { y = Reshape(x, s) }"


def content(text):
    return parse(text).SerializeToString()


def described():
    model = parse(SCALAR)
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "a model", "a graph"
    model.metadata_props.add(key="names", value="cat, dog")
    return model.SerializeToString()


def denoted():
    model = parse("(float[a, b] x) => (float[a, b] y) { y = Identity(x) }")
    first, second = model.graph.input[0].type.tensor_type.shape.dim
    first.denotation, second.dim_param = "DATA_BATCH", "?"
    return model.SerializeToString()


def old_format():
    model = parse(MAIN, opset=8)
    model.ir_version = 3
    return model.SerializeToString()


def options(ort, *calls, **attributes):
    result = ort.SessionOptions()
    result.log_severity_level, result.intra_op_num_threads = 4, 2
    for name, value in attributes.items():
        setattr(result, name, value)
    for name, *arguments in calls:
        getattr(result, name)(*arguments)
    return result


def session(ort, model=MAIN, *calls, **keywords):
    return ort.InferenceSession(content(model) if isinstance(model, str) else model, options(ort, *calls), **keywords)


main = functools.cache(session)


def run(ort, names=None, **changes):
    return main(ort).run(names, {**FEED, **changes})


def in_turn(session, *feeds):
    return [outcome(session.run, None, feed) for feed in feeds]


def ports(session):
    return session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()


def file(data):
    Path("model.onnx").write_bytes(data)
    return Path("model.onnx")


def value(ort, array=X):
    return ort.OrtValue.ortvalue_from_numpy(array.copy())


def terminated(ort):
    result = ort.RunOptions()
    result.terminate, result.log_severity_level = True, 4
    return result


def bound(ort, *calls, runs=1):
    binding = main(ort).io_binding()
    for name, *arguments in [*(("bind_cpu_input", *pair) for pair in FEED.items()), *calls]:
        getattr(binding, name)(*arguments)
    for _ in range(runs):
        main(ort).run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu(), binding.get_outputs()


def bound_by_address(ort):
    source, result, binding = X.copy(), np.zeros_like(X), main(ort).io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, source.shape, source.ctypes.data)
    binding.bind_ortvalue_input("y", y := value(ort))
    binding.bind_cpu_input("unused", FEED["unused"])
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, result.shape, result.ctypes.data)
    source += 10
    y.update_inplace(X * 3)
    main(ort).run_with_iobinding(binding)
    return result


def awaited(ort, feed):
    answers = queue.Queue()
    main(ort).run_async(["z"], feed, lambda results, data, error: answers.put((results, data, bool(error))), "data")
    return answers.get(timeout=60)


def profiled(ort):
    session = ort.InferenceSession(content(MAIN), options(ort, enable_profiling=True, profile_file_prefix="trace"))
    session.run(None, FEED)
    events = json.loads(Path(path := session.end_profiling()).read_text())
    runs = [sorted(event) for event in events if event["name"] == "model_run"]
    operators = ["add" in event["args"]["op_name"].lower() for event in events if event["cat"] == "Node"]
    return path.startswith("trace_"), runs, any(operators), session.get_profiling_start_time_ns() > 0


def reloaded(ort):
    ort.InferenceSession(content(MAIN), options(ort, optimized_model_filepath="optimized.onnx"))
    return session(ort, Path("optimized.onnx")).run(None, FEED)


def linked(ort, model="../blobs/model", data="../blobs/data", location="data"):
    """A model and its external data, as Hugging Face's cache lays them out."""
    source = parse("(float[n, 2] x) => (float[n, 2] y) { y = Add(x, w) }", w=X[0])
    onnx.external_data_helper.set_external_data(source.graph.initializer[0], location)
    source.graph.initializer[0].ClearField("raw_data")
    for folder in map(Path, ["blobs", "snapshot", "elsewhere"]):
        folder.mkdir()
        (folder / "model").write_bytes(source.SerializeToString())
    for folder in "blobs", "elsewhere":
        Path(folder, "data").write_bytes(X[0].tobytes())
    Path("snapshot/model.onnx").symlink_to(model)
    Path("snapshot/data").symlink_to(data)
    return session(ort, Path("snapshot/model.onnx")).run(None, {"x": X})


def from_a_data_folder(ort):
    linked(ort)
    entry = "add_session_config_entry", "session.model_external_initializers_file_folder_path", "blobs"
    return session(ort, Path("blobs/model").read_bytes(), entry).run(None, {"x": X})


def with_another_initializer(ort):
    text, weights = "(float[n, 2] x) => (float[n, 2] y) <float[2] w = {1, 2}> { y = Add(x, w) }", value(ort, X[1])
    return session(ort, text, ("add_initializer", "w", weights)).run(None, {"x": X})


def subclassed(ort):
    class Named(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path, providers=[CPU])
            self.model_path = self.model = self._model = path

    named = Named(file(content(SCALAR)))
    return named._model_path, named.run(None, {"x": np.array(1, np.float32)})


def edited_descriptions(ort):
    own = session(ort, described())
    own.get_inputs()[0].shape.append(1)
    own.get_modelmeta().custom_metadata_map.clear()
    return own._inputs_meta, own._outputs_meta, own.get_modelmeta(), str(main(ort).get_inputs()[0])


def seeded(ort):
    """Which draws equal the first one."""
    draws = []
    for seed in 7, 7, 8:
        ort.set_seed(seed)
        own = session(ort, NOISE)
        ort.set_seed(0)
        draws += [*own.run(None, {"x": X}), *own.run(None, {"x": X})]
    return [np.array_equal(draw, draws[0]) for draw in draws]


def external_model():
    """Has a large and a small initializer, and a large one in a branch, all in external data."""
    large = np.arange(600, dtype=np.float32)
    source = parse(BRANCHING, w=large, small=X[0, :1])
    branch = source.graph.node[0].attribute[0].g
    branch.initializer.append(onnx.numpy_helper.from_array(large * 2, "inner"))
    Path("source").mkdir()
    onnx.save(source, "source/model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return Path("source/model.onnx")


def with_external(ort, name, array, model=None):
    call = "add_external_initializers", [name], [value(ort, array)]
    return session(ort, model or external_model(), call).run(None, BRANCHING_FEED)


def entry(key, setting):
    return "add_session_config_entry", f"session.{key}", setting


def reloaded_with_data(ort, *calls):
    """Both packages must read the optimized model once the original is gone."""
    calls = *calls, entry("optimized_model_external_initializers_file_name", "new")
    ort.InferenceSession(external_model(), options(ort, *calls, optimized_model_filepath="optimized.onnx"))
    shutil.rmtree("source")
    sessions = [session(reader, Path("optimized.onnx")) for reader in (theirs, ours)]
    return Path("new").exists(), [(each.get_inputs(), each.run(None, BRANCHING_FEED)) for each in sessions]


def from_another_data_folder(ort):
    model = external_model()
    Path("data").write_bytes(bytes(Path("source/data").stat().st_size))
    return session(ort, model, entry("model_external_initializers_file_folder_path", ".")).run(None, BRANCHING_FEED)


def changed_options(ort):
    own = ort.InferenceSession(content(SCALAR), given := options(ort))
    given.intra_op_num_threads = 1
    return own.get_session_options().intra_op_num_threads


def doubling(ort, x):
    own = session(ort, "(float[n, 2] x) => (float[n, 2] y) { y = Add(x, x) }")
    binding = own.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    return binding, functools.partial(own.run_with_iobinding, binding)


def changed_after_binding(ort, x):
    binding, invoke = doubling(ort, x)
    invoke()
    held, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
    x[...] = 9
    invoke()
    return held, copies, binding.get_outputs()


def fed_back(ort):
    binding, invoke = doubling(ort, X)
    invoke()
    binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    return invoke(), invoke(), binding.copy_outputs_to_cpu()


def rebound(ort, output):
    binding, invoke = doubling(ort, X)
    invoke()
    held = binding.get_outputs()[0].numpy()
    binding.bind_cpu_input("x", X[:1])
    if output:
        binding.bind_output("y")
    return invoke(), held, binding.copy_outputs_to_cpu()


CALLS = {
    "every output": run,
    "an empty list of outputs": lambda ort: run(ort, []),
    "some outputs": lambda ort: run(ort, ("q", "z", "q")),
    "a string of outputs": lambda ort: run(ort, "z"),
    "an unknown output": lambda ort: run(ort, ["absent"]),
    "an unknown input": lambda ort: run(ort, absent=X),
    "a missing input": lambda ort: main(ort).run(None, {"x": X.astype(float), "y": X}),
    "a feed that is no dict": lambda ort: main(ort).run(None, [X]),
    "lists": lambda ort: run(ort, x=[[1, 2]] * 3, y=list(X), unused=[]),
    "a ragged list": lambda ort: run(ort, x=[[1, 2], [3]]),
    "a tuple": lambda ort: run(ort, x=((1, 2),)),
    "None": lambda ort: run(ort, x=None),
    "strided arrays": lambda ort: run(ort, x=np.asfortranarray(X), y=np.broadcast_to(X[0, ::-1], (3, 2))),
    "a subclass of ndarray": lambda ort: run(ort, x=X.view(np.recarray)),
    "another name of int64": lambda ort: run(ort, unused=np.zeros(1, np.longlong)),
    "empty arrays": lambda ort: run(ort, x=X[:0], y=X[:0]),
    "float64 for float32": lambda ort: run(ort, x=X.astype(float)),
    "int32 for int64": lambda ort: run(ort, unused=np.zeros(1, np.int32)),
    "objects": lambda ort: run(ort, x=X.astype(object)),
    "complex numbers": lambda ort: run(ort, x=X.astype(complex)),
    "a wrong rank": lambda ort: run(ort, x=X[0]),
    "a wrong size": lambda ort: run(ort, x=X.T),
    "sizes that do not broadcast": lambda ort: run(ort, x=X[:2]),
    "sizes of one name that differ": lambda ort: in_turn(session(ort), FEED, {**FEED, "y": X[:1]}, FEED),
    "shape arithmetic on such sizes": lambda ort: in_turn(session(ort, TIED), {"x": X, "y": X}, {"x": X, "y": X[:1]}),
    "a fed initializer": lambda ort: in_turn(session(ort), {**FEED, "w": X[2]}, FEED, {**FEED, "w": X}),
    "None for an initializer": lambda ort: run(ort, w=None),
    "edited descriptions": edited_descriptions,
    "an initializer of the old format": lambda ort: ports(session(ort, old_format())),
    "scalars": lambda ort: in_turn(
        session(ort, SCALAR),
        *({"x": x} for x in (np.array(2, np.float32), X[0], np.array(3, np.float32), X[0, 0], 1.0)),
    ),
    "an open rank": lambda ort: in_turn(session(ort, SCALAR.replace("float", "float[]")), {"x": X}, {"x": X[0]}),
    "an input as the output": lambda ort: session(ort, "(float[n, 2] x) => (float[n, 2] x) {}").run(["x"], {"x": X}),
    "wrong declared shapes": lambda ort: session(ort, SHAPES).run(None, {"x": X[:2]}),
    "a wrong declared rank": lambda ort: session(ort, WRONG_RANK).run(None, {"x": X, "s": [2, 3]}),
    "an index out of range": lambda ort: session(ort, GATHER).run(None, {"x": X, "k": [9]}),
    "termination": lambda ort: main(ort).run(None, FEED, terminated(ort)),
    "run options": lambda ort: main(ort).run(None, FEED, run_options=ort.RunOptions()),
    "inputs and outputs": lambda ort: ports(main(ort)),
    "inferred shapes": lambda ort: ports(session(ort, SHAPES)),
    "metadata": lambda ort: [session(ort, described()).get_modelmeta(), main(ort).get_modelmeta()],
    "a size fixed by name": lambda ort: [
        (fixed := session(ort, MAIN, ("add_free_dimension_override_by_name", "n", 3))).get_inputs(),
        in_turn(fixed, FEED, {**FEED, "x": X[:1]}),
    ],
    "a size fixed by denotation": lambda ort: session(
        ort, denoted(), ("add_free_dimension_override_by_denotation", "Data_Batch", 3)
    ).get_inputs(),
    "a path": lambda ort: session(ort, file(content(MAIN))).run(None, FEED),
    "no file": lambda ort: ort.InferenceSession("absent.onnx"),
    "a folder": lambda ort: ort.InferenceSession("."),
    "an empty file": lambda ort: session(ort, file(b"")),
    "a text file": lambda ort: session(ort, file(b"hello world")),
    "a truncated model": lambda ort: session(ort, content(MAIN)[:50]),
    "a bytearray": lambda ort: session(ort, bytearray(content(MAIN))),
    "an inconsistent model": lambda ort: session(ort, "(float[3] x, float[2] k) => (float[2] y) { y = Add(x, k) }"),
    "providers in the place of options": lambda ort: ort.InferenceSession(content(MAIN), [CPU]),
    "data linked beside the model": linked,
    "data linked elsewhere": lambda ort: linked(ort, data="../elsewhere/data"),
    "data linked away from the model": lambda ort: linked(ort, model="model"),
    "a location that escapes": lambda ort: linked(ort, location="../elsewhere/data"),
    "a folder of data for bytes": from_a_data_folder,
    "a replaced initializer": with_another_initializer,
    "a subclass": subclassed,
    "an unavailable provider": lambda ort: session(ort, providers=["CUDAExecutionProvider", CPU]).get_providers(),
    "a repeated provider": lambda ort: session(ort, providers=[CPU, CPU]).get_providers(),
    "a provider with options": lambda ort: session(ort, providers=[(CPU, {"a": 1})]).get_provider_options(),
    "options beside providers": lambda ort: session(ort, providers=[CPU], provider_options=[{}]).get_providers(),
    "setting providers": lambda ort: [(new := session(ort)).set_providers([CPU]), new.run(None, FEED)],
    "setting no provider": lambda ort: session(ort).set_providers([3]),
    "the session's options": lambda ort: main(ort).get_session_options().intra_op_num_threads,
    "default options": lambda ort: [ort.SessionOptions(), ort.RunOptions()],
    "an unknown option": lambda ort: options(ort, threads=1),
    "an option of a wrong type": lambda ort: options(ort, intra_op_num_threads=None),
    "a number for a level": lambda ort: options(ort, graph_optimization_level=99),
    "an entry": lambda ort: options(ort, ("add_session_config_entry", "a", "1")).get_session_config_entry("a"),
    "an entry that is no string": lambda ort: options(ort, ("add_session_config_entry", "a", 1)),
    "no entry": lambda ort: ort.RunOptions().get_run_config_entry("a"),
    "enums": lambda ort: [
        {name: (str(member), int(member)) for name, member in kind.__members__.items()}
        for kind in (ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder)
    ],
    "the module": lambda ort: [ort.get_device(), CPU in ort.get_available_providers(), ort.disable_telemetry_events()],
    "a wrong severity": lambda ort: ort.set_default_logger_severity(7),
    "values": lambda ort: [value(ort), value(ort, X > 0), value(ort, X.astype(float))],
    "a value of a shape": lambda ort: ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.int8).shape(),
    "a value on a GPU": lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"),
    "an update of another size": lambda ort: value(ort).update_inplace(X[:1]),
    "a fed value": lambda ort: run(ort, x=value(ort)),
    "values in and out": lambda ort: main(ort).run_with_ort_values(["z"], {n: value(ort, a) for n, a in FEED.items()}),
    "bound outputs": lambda ort: bound(ort, ("bind_output", "q"), ("bind_output", "z"), runs=2),
    "a bound value": lambda ort: bound(ort, ("bind_ortvalue_output", "z", value(ort))),
    "a bound value of another shape": lambda ort: bound(ort, ("bind_ortvalue_output", "z", value(ort, X[:1]))),
    "bound addresses": bound_by_address,
    "no bound output": bound,
    "no bound input": lambda ort: bound(ort, ("bind_output", "z"), ("clear_binding_inputs",)),
    "an unknown bound output": lambda ort: bound(ort, ("bind_output", "absent")),
    "an unknown bound input": lambda ort: bound(ort, ("bind_cpu_input", "absent", X)),
    "a bound input of a wrong type": lambda ort: bound(ort, ("bind_output", "z"), ("bind_cpu_input", "x", X > 0)),
    "an address without a shape": lambda ort: bound(ort, ("bind_output", "z", "cpu", 0, None, None, X.ctypes.data)),
    "an asynchronous run": lambda ort: awaited(ort, FEED),
    "an asynchronous failure": lambda ort: awaited(ort, {**FEED, "x": X[0]}),
    "an asynchronous run without inputs": lambda ort: awaited(ort, {}),
    "a profile": profiled,
    "no profile": lambda ort: main(ort).end_profiling(),
    "an optimized model": reloaded,
    "an optimized model with external data": reloaded_with_data,
    "an optimized model with overrides": lambda ort: reloaded_with_data(
        ort,
        ("add_free_dimension_override_by_name", "n", 1),
        ("add_external_initializers", ["w"], [value(ort, np.ones(600, "f"))]),
    ),
    "seeds": seeded,
    "an external initializer": lambda ort: with_external(ort, "small", X[1, :1]),
    "a misspelt external initializer": lambda ort: with_external(ort, "absent", X[1, :1]),
    "an external initializer of another shape": lambda ort: with_external(ort, "w", X[1, :1]),
    "an external initializer of another type": lambda ort: with_external(ort, "small", np.ones(1)),
    "an external initializer that is inline": lambda ort: with_external(ort, "w", X[0], MAIN),
    "an initializer twice": lambda ort: options(ort, *[("add_initializer", "w", value(ort))] * 2),
    "a folder of data for a path": from_another_data_folder,
    "a size fixed twice": lambda ort: session(
        ort, MAIN, *(("add_free_dimension_override_by_name", "n", size) for size in (3, 4))
    ).get_inputs(),
    "strict shapes": lambda ort: session(ort, SHAPES, entry("strict_shape_type_inference", "1")),
    "strict shapes that hold": lambda ort: ports(session(ort, GATHER, entry("strict_shape_type_inference", "1"))),
    "no fallback to the CPU": lambda ort: session(ort, SCALAR, entry("disable_cpu_ep_fallback", "1")),
    "a wrong model format": lambda ort: session(ort, SCALAR, entry("load_model_format", "ORT")),
    "options changed later": changed_options,
    "a bound array that changes": lambda ort: changed_after_binding(ort, X.copy()),
    "a bound strided array that changes": lambda ort: changed_after_binding(ort, X.copy()[::2]),
    "a bound list": lambda ort: doubling(ort, [[1.0, 2.0]]),
    "an output bound as the input": fed_back,
    "a bound output that changes shape": lambda ort: rebound(ort, output=False),
    "an output that is bound again": lambda ort: rebound(ort, output=True),
    "another session's binding": lambda ort: main(ort).run_with_iobinding(doubling(ort, X)[0]),
    "an update of another type": lambda ort: value(ort).update_inplace(value(ort, X.astype(np.int32))),
    "an ONNX type of another size": lambda ort: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(X, 10),
}
QUESTIONS = ["numpy", "shape", "data_type", "element_type", "device_name", "is_tensor", "tensor_size_in_bytes"]


def plain(result):
    """What can be compared between the two packages, with its type."""
    kind = type(result).__name__
    if isinstance(result, (list, tuple)):
        return kind, [plain(entry) for entry in result]
    if isinstance(result, np.ndarray):
        return kind, result.dtype.name, result.shape, result.tolist(), result.flags.writeable
    if kind == "OrtValue":
        return kind, [plain(getattr(result, name)()) for name in QUESTIONS]
    if kind in ("NodeArg", "ModelMetadata", "SessionOptions", "RunOptions"):
        fields = {name: getattr(result, name) for name in dir(result) if not name.startswith("_")}
        return kind, {name: plain(field) for name, field in fields.items() if not callable(field)}
    return kind, str(result) if isinstance(result, enum.Enum) or hasattr(result, "__members__") else result


def outcome(call, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = plain(call(*arguments))
        except Exception as error:
            result = "RuntimeError" if isinstance(error, lw.InvalidStateError) else type(error).__name__
    return result, [warning.category for warning in caught]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_does_what_the_original_does(name, tmp_path, monkeypatch):
    outcomes = []
    monkeypatch.setattr(ours._environment, "_seed", None)
    for ort in theirs, ours:
        (folder := tmp_path / ort.__name__).mkdir()
        monkeypatch.chdir(folder)
        outcomes.append(outcome(CALLS[name], ort))
    assert outcomes[1] == outcomes[0]


def test_the_exceptions_that_programs_catch_exist():
    original, stand_in = (vars(ort.capi.onnxruntime_pybind11_state) for ort in (theirs, ours))
    names = ["Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented", "EPFail"]
    assert all(issubclass(module[name], Exception) for module in (original, stand_in) for name in names)


def test_an_unsupported_operator_is_named():
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.NotImplemented, match=r"NOT_IMPLEMENTED.*Levitate"):
        session(ours, "(float[2] x) => (float[2] y) { y = Levitate(x) }")


def test_threads_whose_feeds_need_different_graphs():
    feeds, shared = [FEED, {**FEED, "y": X[:1]}, {**FEED, "w": X[2]}] * 20, session(ours)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: shared.run(None, feed), feeds))
    assert plain(results) == plain([main(theirs).run(None, feed) for feed in feeds])


def test_the_optimized_model_spares_the_data_of_the_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, call = external_model(), entry("optimized_model_external_initializers_file_name", "data")
    before = Path("source/data").read_bytes()
    with pytest.raises(lw.Error, match="would replace"):
        ours.InferenceSession(model, options(ours, call, optimized_model_filepath="source/optimized.onnx"))
    assert Path("source/data").read_bytes() == before


def test_the_ort_format_is_not_written(tmp_path):
    with pytest.raises(lw.Error, match=r"\.ort format"):
        ours.InferenceSession(content(SCALAR), options(ours, optimized_model_filepath=str(tmp_path / "model.ort")))


def test_an_input_too_large_to_copy():
    huge = np.broadcast_to(X[0], (1 << 48, 2))
    for use in (lambda x: run(ours, x=x)), ours.OrtValue.ortvalue_from_numpy, functools.partial(doubling, ours):
        with pytest.raises(lw.OutOfMemoryError):
            use(huge)


def test_a_failed_write_of_the_optimized_model_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(_):
        raise OSError(28, "No space left on device")

    session(ours, SCALAR)  # so that no kernel is cached meanwhile
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(ours.capi.onnxruntime_pybind11_state.Fail, match="No space left"):
        ours.InferenceSession(content(SCALAR), options(ours, optimized_model_filepath=str(path)))
    assert path.read_bytes() == b"old"
