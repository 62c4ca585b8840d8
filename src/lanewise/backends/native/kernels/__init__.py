"""The kernels. Each is `kernel(k, work, arguments)` and computes the tasks `work.first` up to `work.stop`.

A kernel knows pointers, sizes and pitches, and nothing of nodes. How a sum is ordered depends on the layer alone,
never on the tasks or tiles, so the thread count does not change a bit. `arguments.py` explains the argument trees.
"""
