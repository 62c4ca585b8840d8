"""TEMPORARY."""

from lanewise.backends.native.ops import quantizing  # noqa: F401  TEMPORARY: registers them
