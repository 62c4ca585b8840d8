"""Translation between the tensor types of ONNX Runtime, ONNX, NumPy and PyTorch. Only calls about PyTorch import it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lanewise.compat.onnxruntime._descriptions import NodeArg
from lanewise.compat.onnxruntime._session import InferenceSession
from lanewise.compat.onnxruntime._values import ELEMENT_CODES, tensor_type_name

_T = TypeVar("_T")

_ELEMENTS = {tensor_type_name(name): name for name in ELEMENT_CODES}
"""Such as "float32" for "tensor(float)"."""
_NUMPY_TYPES = {name: vars(np)[name] for name in ELEMENT_CODES if name in vars(np)} | {"bool": bool}


class TypeHelper:
    """An `ort_type` is a `NodeArg.type`. A type without a counterpart is a `ValueError`."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name, "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return _counterpart(ELEMENT_CODES, _ELEMENTS.get(ort_type), ort_type)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _counterpart(_NUMPY_TYPES, _ELEMENTS.get(ort_type), ort_type)

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_ELEMENTS.get(ort_type), ort_type)

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(np.dtype(numpy_type).name, numpy_type)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return _counterpart(_NUMPY_TYPES, str(torch_type).removeprefix("torch."), torch_type)

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return _types_by_name(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _types_by_name(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _types_by_name(ort_session, TypeHelper.ort_type_to_torch_type)


def _type_of(entries: Sequence[NodeArg], name: str, role: str) -> str:
    types = {entry.name: entry.type for entry in entries}
    if name not in types:
        raise ValueError(f"there is no {role} {name!r}; the names are {list(types)}")
    return types[name]


def _counterpart(types: Mapping[str, _T], element: str | None, given: object) -> _T:
    if element is None or element not in types:
        raise ValueError(f"the type {given} has no counterpart")
    return types[element]


def _torch_type(element: str | None, given: object) -> Any:
    torch = vars(importlib.import_module("torch"))
    return _counterpart(torch, element and element.replace("float8", "float8_"), given)


def _types_by_name(session: InferenceSession, translate: Callable[[str], _T]) -> dict[str, _T]:
    return {entry.name: translate(entry.type) for entry in (*session.get_inputs(), *session.get_outputs())}
