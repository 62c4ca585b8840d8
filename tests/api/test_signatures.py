"""A type checker sees what each operator gives."""

import re
from pathlib import Path

import pytest

import lanewise as lw

PROGRAM = """
import numpy as np
from numpy.typing import NDArray
import lanewise as lw
from lanewise import ops
v = lw.Graph().input("v", (2, 2))
a: NDArray[np.float32] = np.zeros((2, 2), np.float32)
q = lw.Quantized.from_float(a, "int8")
"""
RESULTS = {
    "Value": "ops.relu(v); ops.add(a, v); ops.add(1, v); ops.where(a, 0, v); ops.concat([v, a]); ops.conv2d(v, q); "
    "ops.convert(v, 'int8'); v + 1; 2 * v; a @ v; -v[0].T; (v > 0) & (v < 1); v == 0; v.reshape(-1); "
    "ops.reshape(v, (v.shape[0], -1))",
    "Array": "ops.relu(a); ops.relu([1.0]); ops.add(a, 1); ops.conv2d(a, q, stride=2); ops.concat([a, a]); "
    "ops.less(q, q); ops.argmax(q); ops.convert(q, 'float32'); ops.relu(np.zeros(3))",
    "Quantized": "ops.relu(q); ops.stack([q, q]); ops.where(a, q, q); "
    "ops.convert(a, 'int8', quantization=q.quantization)",
    "tuple[Value, ...]": "ops.split(v, 2); ops.lstm(v, a, a)",
    "tuple[Array, ...]": "ops.unstack(a); ops.nonzero(q)",
    "tuple[Quantized, Array]": "ops.top_k(q, 1)",
}


@pytest.mark.sweep
def test_results_follow_the_operands(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    expected = {call: result for result, calls in RESULTS.items() for call in calls.split("; ")}
    program = tmp_path / "program.py"
    program.write_text(PROGRAM + "".join(f"reveal_type({call})\n" for call in expected) + "ops.relu(v, axis=1)\n")
    monkeypatch.chdir(Path(lw.__file__).parents[2])
    report = mypy.run([str(program)])[0]
    revealed = re.findall(r'Revealed type is "(.+)"', report)
    short = [
        re.sub(r"\b(\w+\.)+(?=\w)", "", re.sub(r"numpy\.ndarray\[.*?dtype\[Any\]\]", "Array", t)) for t in revealed
    ]
    assert dict(zip(expected, short, strict=True)) == expected
    assert report.count("error:") == 1 and "No overload variant" in report
