"""Data types, quantization, shapes, values, nodes and graphs."""
