"""torch's own OpInfo samples, with each operator as both the kernel and its reference."""
