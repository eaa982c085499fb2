"""Expressions over one table of primitives, their derivatives, and the arithmetics for them."""

from truestep.spec.arithmetic import table as table  # no expression can be built without it
