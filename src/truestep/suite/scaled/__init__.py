"""The rows of `quantize` and `scaled_matmul`, whose tensors are codes and scales."""
