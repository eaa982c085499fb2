"""A plain function in torch, jax or NumPy as the spec of a kernel.

A tracer for each library records a call as a `graph`, with the help of `functions`. `idioms` finds
the built-in ops in it, `lowering` turns it into expressions, and `op` makes an op of those.
"""
