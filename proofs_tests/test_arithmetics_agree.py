"""The three arithmetics on the same rule, in formats that no array type holds too."""

import numpy as np
import pytest
from gmpy2 import mpq

from truestep import Bounded, spec
from truestep.conformance.inputs.option_values import corners
from truestep.core.formats import get_format
from truestep.core.op_table import OPS
from truestep.spec.arithmetic.exact import Exact, ends
from truestep.spec.arithmetic.expression import variable
from truestep.spec.ops import trace_vjp
from truestep.spec.optim import RULES


def numbers(format, rng, size=6):
    rounded = spec.Rounded(format)
    return [rounded.number(mpq(int(each), 3 << 20)) for each in rng.integers(-(2**23), 2**23, size)]


@pytest.mark.parametrize("format", ["e6m9", "bfloat16", "float64", "binary128"])
@pytest.mark.parametrize("rule", RULES)
def test_a_rounded_run_stays_within_narrow_bounds(rule, format):
    rng = np.random.default_rng(0)
    for options in corners(RULES[rule]):
        param, state = numbers(format, rng), None
        for _ in range(2):
            arguments = (rule, param, numbers(format, rng), state)
            allowed, _ = spec.step(*arguments, arithmetic=Bounded(format), **options)
            param, state = spec.step(*arguments, arithmetic=spec.Rounded(format), **options)
            for got, interval in zip(param, allowed, strict=True):
                assert interval.low <= got <= interval.high
            widths = sorted(each.high - each.low for each in allowed)
            assert widths[3] < 128 * mpq(get_format(format).roundoff)


def test_an_undecided_element_has_no_finite_bound():
    quotients = spec.forward("divide", ([1, 1], [0, 2]), arithmetic=Bounded("float32"))
    assert (quotients[0].low, quotients[0].high) == (-np.inf, np.inf)
    assert 0.4999 < quotients[1].low < 0.5 < quotients[1].high < 0.5001


def choices_in(outputs):
    seen, waiting = set(), list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += node.arguments
    return [each for each in seen if each.primitive == "any_of"]


def traced_cases():
    for rule in RULES.values():
        for options in corners(rule):
            given = dict.fromkeys(rule.buffers, True)
            yield (
                rule.trace((), rule.options.resolve(options), 3, given),
                dict.fromkeys(("param", "grad", *given), ()),
            )
    for name, shapes in (
        ("divide", ((3,), (1,))),
        ("power", ((3,), (3,))),
        ("matmul", ((2, 3, 2), (2, 4))),
    ):
        op = OPS[name]
        output = op.output_shape(shapes, {})
        yield (
            trace_vjp(op, shapes, output, {}),
            {**dict(zip(op.inputs, shapes, strict=True)), "cotangent": output},
        )


def test_the_admitted_forms_of_a_value_are_equal():
    """A form with a slip in it would widen a bound, and nothing else would notice."""
    rng, compared = np.random.default_rng(0), 0
    for traced, shapes in traced_cases():
        inputs = {name: rng.uniform(1, 2, shape) for name, shape in shapes.items()}
        for node in choices_in(traced.values()):
            forms = [each for each in node.arguments if each.primitive != "interpolate"]
            first, *others = Exact().evaluate(forms, inputs)
            for other in others:
                for a, b in zip(first.ravel(), other.ravel(), strict=True):
                    assert abs(mpq(ends(a)[0]) - mpq(ends(b)[0])) < mpq(1, 2**170)
                    compared += 1
    assert compared > 50


def test_a_rule_cannot_branch_on_a_value():
    with pytest.raises(TypeError, match="may branch on an option"):
        bool(variable("x", ()) + 1)
