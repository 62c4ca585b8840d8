"""Whose fault an error is: the file's, the caller's or Lanewise's.

Converters take an operator to be well formed. The errors of Python, NumPy and our own operators show where it is not.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lanewise.errors import (
    Error,
    InvalidParameterError,
    LimitError,
    ModelFormatError,
    OutOfMemoryError,
    UnsupportedError,
)

T = TypeVar("T")

_RUNTIMES = {"onnx": "ONNX Runtime", "tflite": "LiteRT"}


def refusal(format: str, cause: object) -> UnsupportedError:
    """The error for a valid model that cannot run, which ends with the next step."""
    return UnsupportedError(
        f"{cause}. You can try the model on {_RUNTIMES[format]}, or export it without what is refused"
    )


def unsupported_operators(title: str, uses: Mapping[str, Sequence[str]], advice: Sequence[str]) -> UnsupportedError:
    """One error for all the operators that have no converter. `uses` has the places of each."""
    entries = []
    for kind, (first, *others) in uses.items():
        more = f" and {len(others)} more" if others else ""
        entries.append(f"{kind} ({first}{more})")
    listed = ", ".join(entries)
    return UnsupportedError("; ".join([f"these {title} operators are not supported: {listed}", *advice]))


@contextlib.contextmanager
def blaming_the_file(format: str) -> Iterator[None]:
    """Report errors in reading a model as the file's fault. A rule that it breaks is damage, unless the rule is only a
    limit of Lanewise."""
    try:
        with np.errstate(all="ignore"):  # constants and scales may hold anything
            yield
    except (UnsupportedError, LimitError) as error:
        raise refusal(format, error) from None
    except InvalidParameterError as error:
        raise ModelFormatError(str(error)) from None
    except RecursionError:
        raise ModelFormatError("its subgraphs or functions are nested too deeply") from None


@contextlib.contextmanager
def blaming_the_caller() -> Iterator[None]:
    """Report errors as the caller's fault, while a model that was valid is converted for the caller's shapes or
    values."""
    try:
        yield
    except ModelFormatError as error:
        raise InvalidParameterError(str(error)) from None


def guarded(convert: Callable[..., T], *arguments: Any) -> T:
    """`call_converter`, without NumPy's warnings: a file's constants may hold anything."""
    with np.errstate(all="ignore"):
        return call_converter(convert, *arguments)


def call_converter(convert: Callable[..., T], *arguments: Any) -> T:
    """`convert(*arguments)`, with Python's and NumPy's errors reported as a malformed operator."""
    try:
        return convert(*arguments)
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError("its constants do not fit in memory") from None
    except (ArithmeticError, LookupError, ValueError) as error:
        raise ModelFormatError(f"its inputs and attributes do not fit the operator ({error})") from error
