"""Lanewise beside its peers: `python -m benchmarks.models` and `python -m benchmarks.eager`."""
