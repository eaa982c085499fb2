"""The row of L-BFGS, which steps through a closure and branches on values."""
