"""The back end that generates SIMD kernels.

For each set of shapes, `fusion` groups the nodes, `lowering` turns each group into steps (a kernel from `kernels`,
its arguments and a number of tasks), `arena` places the tensors, and `table` writes it all down for the native loop
in `walker`, which the `threads` join.
"""
