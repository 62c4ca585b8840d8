"""Each engine behind one call: inputs by position in, fresh outputs by position out."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

Arrays = Sequence[NDArray[Any]]
Run = Callable[[Arrays], Arrays]


def open_lanewise(model: Path, threads: int) -> Run:
    import lanewise

    runtime = lanewise.load(model, threads=threads)
    return lambda inputs: list(runtime.run(*inputs).values())


def open_litert(model: Path, threads: int) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    sources = [detail["index"] for detail in interpreter.get_input_details()]
    results = [detail["index"] for detail in interpreter.get_output_details()]

    def run(inputs: Arrays) -> Arrays:
        for index, array in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return run


def open_onnxruntime(model: Path, threads: int, *, exact: bool = False) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if exact:
        _avoid_saturation(options, model)
    session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda inputs: list(session.run(None, dict(zip(names, inputs, strict=True))))


def _avoid_saturation(options: Any, model: Path) -> None:
    """ONNX Runtime's integer products saturate on x86 without VNNI. It has a setting against that, which fails on some
    QDQ models, so those run unoptimized, in floats."""
    import onnx
    import onnxruntime

    operators = {node.op_type for node in onnx.load(model, load_external_data=False).graph.node}
    if any(name.startswith(("QLinear", "QGemm")) or name.endswith("Integer") for name in operators):
        options.add_session_config_entry("session.x64quantprecision", "1")
    elif "DequantizeLinear" in operators:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


def open_openvino(model: Path, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # makes its import fail, so nothing is sent
    import openvino

    # Left to itself, it computes in bfloat16 on CPUs that have it.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(str(model), "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(list(inputs)).to_tuple())


class Engine(NamedTuple):
    title: str
    package: str
    open: Callable[[Path, int], Run]

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


LANEWISE = Engine("Lanewise", "lanewise", open_lanewise)
LITERT = Engine("LiteRT", "ai_edge_litert", open_litert)
ONNXRUNTIME = Engine("ONNX Runtime", "onnxruntime", open_onnxruntime)
OPENVINO = Engine("OpenVINO", "openvino", open_openvino)
