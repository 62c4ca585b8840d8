"""The lowerings of `operators/products.py`. Importing them registers them."""

from lanewise.backends.native.ops.products import convolution, depthwise, fully_connected, matmul  # noqa: F401
