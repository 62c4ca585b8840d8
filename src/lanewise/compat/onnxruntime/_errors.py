"""The original's exceptions. Each is also an `lw.Error`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import ClassVar, Self

from lanewise.errors import Error, IndexRangeError, OutOfMemoryError, UnsupportedError


class Status(Error):
    _prefix: ClassVar[str]
    reason = ""
    """The message without its prefix."""

    def __init_subclass__(cls, code: int, label: str) -> None:
        cls._prefix = f"[ONNXRuntimeError] : {code} : {label} : "

    @classmethod
    def with_message(cls, message: object) -> Self:
        """An error with the prefix that programs look for in the original's messages."""
        error = cls(f"{cls._prefix}{message}")
        error.reason = str(message)
        return error


class Fail(Status, code=1, label="FAIL"):
    """A model is inconsistent, or a run cannot go on."""


class InvalidArgument(Status, code=2, label="INVALID_ARGUMENT"):
    """A name, type, shape or index is wrong."""


class NoSuchFile(Status, code=3, label="NO_SUCHFILE"):
    """The model's path leads nowhere."""


class NoModel(Status, code=4, label="NO_MODEL"):
    pass


class EngineError(Status, code=5, label="ENGINE_ERROR"):
    pass


class RuntimeException(Status, OutOfMemoryError, code=6, label="RUNTIME_EXCEPTION"):
    """Memory ran out."""


class InvalidProtobuf(Status, code=7, label="INVALID_PROTOBUF"):
    """The file is not ONNX, or is damaged."""


class ModelLoaded(Status, code=8, label="MODEL_LOADED"):
    pass


class NotImplemented(Status, code=9, label="NOT_IMPLEMENTED"):
    """Lanewise does not support an operator or type."""


class InvalidGraph(Status, code=10, label="INVALID_GRAPH"):
    pass


class EPFail(Status, code=11, label="EP_FAIL"):
    pass


class ModelLoadCanceled(Status, code=12, label="MODEL_LOAD_CANCELED"):
    pass


class ModelRequiresCompilation(Status, code=13, label="MODEL_REQUIRES_COMPILATION"):
    pass


class NotFound(Status, code=14, label="NOT_FOUND"):
    pass


class DeviceReset(Status, code=15, label="DEVICE_RESET"):
    pass


_STATUSES: dict[type[Error], type[Status]] = {
    IndexRangeError: InvalidArgument,
    UnsupportedError: NotImplemented,
    OutOfMemoryError: RuntimeException,
}


def status_of(error: Error) -> Status:
    if isinstance(error, Status):
        return error
    return _STATUSES.get(type(error), Fail).with_message(error)


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise status_of(error) from None
