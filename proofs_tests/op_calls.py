"""Small calls of each op, with every structure that the suite has and no two values alike."""

import math
from dataclasses import replace

import numpy as np
from gmpy2 import mpq

from truestep.core.formats import FLOAT64
from truestep.suite.inputs.op_cases import generated_op_cases, op_cases
from truestep.suite.inputs.op_values import op_values


def rationals(shape, rng, low=-3, high=3):
    """Each is a float32 number too."""
    steps = rng.integers(low << 20, high << 20, math.prod(shape))
    return np.array([mpq(int(each) | 1, 1 << 20) for each in steps], object).reshape(shape)


def calls(op, rng, most_work):
    """The inputs, the attributes and a cotangent of each."""
    cases = [*op_cases(op, True), *generated_op_cases(op, 0)]
    for case in {repr((each.shapes, each.attributes)): each for each in cases}.values():
        if op.work(case.shapes, case.attributes) > most_work:
            continue
        inputs, cotangent = op_values(op, replace(case, values="small"), FLOAT64)
        for at, declared in enumerate(op.declared(len(inputs))):
            if inputs[at] is not None and inputs[at].dtype == np.float64:
                low = 0 if declared.domain in ("positive", "variance", "share") else -3
                inputs[at] = rationals(inputs[at].shape, rng, low)
        yield inputs, case.attributes, rationals(cotangent.shape, rng)
