"""The primitives that rules and ops are written in, and the arithmetics that evaluate them."""
