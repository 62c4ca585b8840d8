"""What the families of operators share: elementwise expressions, loop nests, and copies of strided tensors."""
