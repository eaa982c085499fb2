"""A user's own op: a function or a module, bound to the op's signature and probed."""
