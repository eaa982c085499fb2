"""A case as plain data: what an adapter is asked to do, and the arrays that it is given."""
