"""The bounded arithmetic for small tensors: the same error rules, with no compile for each one.

A rule is traced once to a kernel, which one interpreter runs on vectors with the CPU rounding
upward. The ends of an interval are doubles, or x87's 64-bit numbers where the results are doubles.
"""
