"""One row through one large fully connected layer in each weight format, beside ONNX Runtime's MatMulNBits.

Such a layer reads each weight once, so its time follows the bytes of its weights, and whether they fit in a cache.
Both engines get the same 4-bit integers and scales. Each result is checked against the float64 product of the weights
as they are stored. The variants take turns in short rounds, each in a process of its own.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

import lanewise as lw
from benchmarks.engines import Engine, Run
from benchmarks.models import difference
from benchmarks.report import print_header, print_machine, print_row
from benchmarks.workers import Worker, time_in_turns
from lanewise import ops

BLOCK_SIZE = 32
_FLOAT_TOLERANCE = 1e-4
_QUANTIZED_INPUT_TOLERANCE = 0.02


class Variant(NamedTuple):
    title: str
    dtype: str
    quantize_input: bool = False
    package: str = "lanewise"

    @property
    def engine(self) -> Engine:
        opener = _open_lanewise if self.package == "lanewise" else _open_matmul_nbits
        return Engine(self.title, self.package, functools.partial(opener, self))

    def stored(self, weights: NDArray[Any]) -> Any:
        if self.dtype == "int4":
            return lw.Quantized.from_float(weights, "int4", block_size=BLOCK_SIZE)
        return lw.Quantized.from_float(weights, "int8", axis=0) if self.dtype == "int8" else weights.astype(self.dtype)


VARIANTS = [
    Variant("Lanewise, float32", "float32"),
    Variant("Lanewise, float16 weights", "float16"),
    Variant("Lanewise, int8 weights, float arithmetic", "int8"),
    Variant("Lanewise, int8 weights, quantized input", "int8", True),
    Variant("Lanewise, 4-bit blocks, float arithmetic", "int4"),
    Variant("Lanewise, 4-bit blocks, quantized input", "int4", True),
    Variant("MatMulNBits, float arithmetic (accuracy_level 0)", "int4", False, "onnxruntime"),
    Variant("MatMulNBits, quantized input (accuracy_level 4)", "int4", True, "onnxruntime"),
]


def _open_lanewise(variant: Variant, path: Path, threads: int) -> Run:
    weights = variant.stored(np.load(path))
    operator = lw.Operator(
        ops.fully_connected,
        [lw.TensorType("float32", shape=(1, weights.shape[1]))],
        weights=weights,
        quantize_input=variant.quantize_input,
        threads=threads,
        backends=["native"],
    )
    return lambda inputs: [operator.run(*inputs)]


def _open_matmul_nbits(variant: Variant, path: Path, threads: int) -> Run:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    weights = variant.stored(np.load(path))
    width, depth = weights.shape
    # Its integers are unsigned, with a zero point of 8, and the first of two is in a byte's low half.
    halves = (weights.data + 8).astype(np.uint8).reshape(width, -1, BLOCK_SIZE)
    constants = {"packed": halves[..., ::2] | halves[..., 1::2] << 4, "scales": weights.quantization.scale}
    level = 4 if variant.quantize_input else 0
    attributes: dict[str, Any] = {"K": depth, "N": width, "bits": 4, "block_size": BLOCK_SIZE, "accuracy_level": level}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **attributes)],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, depth))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, width))],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, {"x": inputs[0]}))


def compare(variants: Sequence[Variant], size: int, threads: int, rounds: int, seconds: float) -> dict[Variant, float]:
    """The median time of each variant."""
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((1, size), np.float32), random.standard_normal((size, size), np.float32)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        np.save(path := Path(folder, "weights.npy"), weights)
        workers = {variant: stack.enter_context(contextlib.closing(Worker())) for variant in variants}
        for variant, worker in workers.items():
            stored = variant.stored(weights)
            real = stored.dequantize() if isinstance(stored, lw.Quantized) else stored
            share = difference(worker.open(variant.engine, path, threads, [x]), [x @ real.astype(np.float64).T])
            if share > (_QUANTIZED_INPUT_TOLERANCE if variant.quantize_input else _FLOAT_TOLERANCE):
                raise click.ClickException(f"{variant.title} is wrong by {share:.2g} of the peak")
        return time_in_turns(workers, rounds, seconds)


@click.command(help=__doc__)
@click.option("--size", type=click.IntRange(min=1), default=4096, show_default=True, help="Inputs, and outputs.")
@click.option("--threads", type=click.IntRange(min=1), default=1, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=0.25, show_default=True, help="Of each turn.")
def main(size: int, threads: int, rounds: int, seconds: float) -> None:
    if size % BLOCK_SIZE:
        raise click.UsageError(f"--size must be a multiple of {BLOCK_SIZE}, not {size}")
    variants = [variant for variant in VARIANTS if variant.engine.is_installed]
    print_machine(threads, list(dict.fromkeys(variant.package for variant in variants)))
    times = compare(variants, size, threads, rounds, seconds)
    print_header(f"One row, {size} by {size}", "Time, ms", "Speed-up over float32")
    for variant, taken in times.items():
        print_row(variant.title, f"{taken * 1e3:.3f}", f"{times[VARIANTS[0]] / taken:.2f}")


if __name__ == "__main__":
    main()
