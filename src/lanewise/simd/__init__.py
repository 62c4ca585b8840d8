"""A small language for SIMD kernels, and the way from it to machine code. It knows nothing of networks.

| Module | What it gives a kernel |
|---|---|
| `kernel` | The function being written: loops, tiles, branches and variables |
| `values` | Scalars and vectors, with Python's operators. A `Size` is an int or a value, and ints fold |
| `memory` | Pointers, and loads and stores of a `Span`, which never touch the lanes past its end |
| `primitives`, `numbers`, `shuffles` | What instruction sets do differently, each with a portable expansion |
| `dots`, `bytewise` | The same for integer products, and for vectors of bytes |
| `maths` | exp, log and the like |
| `system` | Atomics, and the floating-point mode |

`targets` describes the instruction sets, and `host` picks one for this machine. Only `llvm` calls llvmlite.
"""
