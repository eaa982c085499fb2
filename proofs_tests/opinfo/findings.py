"""The failures that are torch's own. docs/findings.md reproduces each with torch alone."""

# Their CPU kernels add up in bfloat16. The convolutions do so only without oneDNN.
_SUMS_IN_16_BITS = {
    "forward": """addbmm _unsafe_masked_index_put_accumulate conv_transpose2d
        conv_transpose3d""",
    "vjp": """_unsafe_masked_index conv2d conv3d embedding interpolate.area max_pool2d pad.reflect
        pad.replicate pad.replicate_negative tile unfold""",
}


def is_finding(outcome):
    """torch's float32 kernel must conform on the same call, or the cause is another."""
    name = outcome.operator.removeprefix("nn.functional.")
    is_listed = outcome.dtype == "bfloat16" and name in _SUMS_IN_16_BITS[outcome.phase].split()
    return is_listed and outcome.widened in ("pass", "undecided")
