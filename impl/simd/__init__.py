"""A small language for vector kernels: Python functions that emit LLVM code. Internal.

A function runs once, at compile time. Its `Int`s, `Vector`s and `Pointer`s stand for the values
of a run, `for ... in loop(n)` and `with when(flag)` emit control flow, and a plain `if` picks
between variants of the kernel.
"""
