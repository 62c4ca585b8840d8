"""TEMPORARY."""

from lanewise.backends.native.ops import images  # noqa: F401  TEMPORARY: registers them
