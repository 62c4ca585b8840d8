"""Converters take an operator to be well formed. The errors of Python and NumPy show where it is not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from lanewise.errors import Error, ModelFormatError, OutOfMemoryError

T = TypeVar("T")


def guarded(convert: Callable[..., T], *arguments: Any) -> T:
    try:
        with np.errstate(all="ignore"):
            return convert(*arguments)
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError("its constants do not fit in memory") from None
    except (ArithmeticError, LookupError, ValueError) as error:
        raise ModelFormatError(f"its inputs and attributes do not fit the operator ({error})") from error
