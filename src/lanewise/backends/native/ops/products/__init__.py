"""The lowerings of `operators/products.py`. Importing them registers them."""

from lanewise.backends.native.ops import depthwise  # noqa: F401
from lanewise.backends.native.ops.products import convolution, fully_connected, matmul  # noqa: F401
