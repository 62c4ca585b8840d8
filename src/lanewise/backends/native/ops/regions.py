"""TEMPORARY."""

from lanewise.backends.native.ops import movement  # noqa: F401  TEMPORARY: registers them
