"""What the products share: the GEMM kernel, the packing of its weights, and its number formats."""
