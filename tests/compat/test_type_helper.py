import numpy as np
import pytest

from lanewise.compat import onnxruntime as ort
from lanewise.compat.onnxruntime.transformers.io_binding_helper import TypeHelper
from tests.formats.onnx.models import onnx, parse


@pytest.mark.parametrize("name", ["float", "double", "float16", "int8", "uint8", "int32", "int64", "uint64", "bool"])
def test_types_are_those_of_onnx(name):
    code = getattr(onnx.TensorProto, name.upper())
    assert TypeHelper.ort_type_to_onnx_type(f"tensor({name})") == code
    assert TypeHelper.ort_type_to_numpy_type(f"tensor({name})") == onnx.helper.tensor_dtype_to_np_dtype(code)


@pytest.mark.parametrize(
    "name", ["float", "tensor(float32)", "tensor(string)", "tensor(bfloat16)", "seq(tensor(float))"]
)
def test_a_type_without_a_counterpart_is_refused(name):
    with pytest.raises(ValueError, match="has no counterpart"):
        TypeHelper.ort_type_to_numpy_type(name)


def test_a_session_is_described():
    model = parse("(int64[n] x) => (float[n] y) { y = Cast<to = 1>(x) }")
    session = ort.InferenceSession(model.SerializeToString())
    assert TypeHelper.get_input_type(session, "x") == "tensor(int64)"
    assert TypeHelper.get_output_type(session, "y") == "tensor(float)"
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.int64, "y": np.float32}
    assert TypeHelper.get_io_onnx_type_map(session) == {"x": 7, "y": 1}
    with pytest.raises(ValueError, match="no input 'y'"):
        TypeHelper.get_input_type(session, "y")
