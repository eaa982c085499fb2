"""The suite's call of an op that is large enough for tensor cores."""

from functools import partial

from truestep.adapters.inputs.cases import OpCase

_case = partial(OpCase, values="normal", is_screened=True)
_CONVOLUTION = _case(((2, 64, 16, 16), (64, 64, 3, 3), (64,)), attributes={"padding": 1})
_ROWS = _case(((64, 1024),), attributes={"dim": -1})

# By op, and whether it is the VJP. Each sum has 512 to 1,024 terms, and each size that a library
# tiles is a multiple of 64, which suits tensor cores. The VJP of a sum adds nothing up.
PROBE_CASES = {
    ("matmul", False): _case(((128, 1024), (1024, 128))),
    ("matmul", True): _case(((512, 64), (64, 512))),
    ("linear", False): _case(((128, 1024), (128, 1024), (128,))),
    ("linear", True): _case(((512, 64), (512, 64), (512,))),
    ("conv2d", False): _CONVOLUTION,
    ("conv2d", True): _CONVOLUTION,
    ("sum", False): _ROWS,
    ("mean", False): _ROWS,
}
