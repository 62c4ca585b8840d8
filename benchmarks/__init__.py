"""Lanewise beside its peers. A module with a `main` is a benchmark, run as `python -m benchmarks.models`."""
