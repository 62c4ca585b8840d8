"""TEMPORARY."""

from lanewise.backends.native.ops import reductions  # noqa: F401  TEMPORARY: registers them
