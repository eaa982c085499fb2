"""⟨u, Jv⟩, from dual numbers run through an op's forward pass, equals ⟨vjp(u), v⟩.

Also, a built-in op's forms have the value of its definition, and its VJP is the derived one.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from dual import EXACT, ZERO, Dual, Duals
from gmpy2 import mpq
from op_calls import calls, rationals

from truestep import spec
from truestep.core.op_table import OPS
from truestep.spec.arithmetic.arrays import each_element
from truestep.spec.arithmetic.exact import ends
from truestep.spec.arithmetic.expression import PRIMITIVES, apply, nodes_of
from truestep.spec.equations import define_op
from truestep.spec.ops import defined, trace
from truestep.spec.ops.op import Equations

IRRATIONAL = {
    *("power", "exp", "log", "sqrt", "tanh", "sigmoid", "softplus", "gelu", "silu"),
    *("logsumexp", "softmax", "log_softmax", "layer_norm", "rms_norm", "batch_norm"),
    *("scaled_dot_product_attention", "cross_entropy", "binary_cross_entropy_with_logits"),
    *("swiglu", "geglu", "group_norm", "kl_div", "linear_cross_entropy"),
    "every_primitive",
}


def inner(left, right):
    return reduce(EXACT.add, map(EXACT.multiply, left.flat, right.flat), ZERO)


def both_sides(op, inputs, attributes, cotangent, directions):
    """`directions` maps the position of an input to its v."""
    moving = [
        each_element(Dual, each, directions[at]) if at in directions else each
        for at, each in enumerate(inputs)
    ]
    output = spec.forward(op, moving, arithmetic=Duals(), **attributes)
    gradients = spec.vjp(op, inputs, cotangent, arithmetic=EXACT, **attributes)
    assert all(gradients[at].shape == v.shape for at, v in directions.items())
    backward = reduce(EXACT.add, (inner(gradients[at], v) for at, v in directions.items()))
    return inner(cotangent, each_element(lambda each: each.slope, output)), backward


def confirm(op):
    """The number of calls on which the two sides agree and are not zero."""
    rng, confirmed = np.random.default_rng(0), 0
    for inputs, attributes, cotangent in calls(op, rng, 150):
        if not all(map(is_defined, spec.forward(op, inputs, **attributes).flat)):
            continue
        roles = op.roles_of(inputs)
        directions = {
            at: rationals(inputs[at].shape, rng) for at, role in enumerate(roles) if role == "real"
        }
        if attributes.get("padding_idx") is not None:  # by definition, that row never moves
            directions[1][attributes["padding_idx"]] = ZERO
        forward, backward = both_sides(op, inputs, attributes, cotangent, directions)
        if op.name in IRRATIONAL:
            gap = EXACT.add(forward, EXACT.negate(backward))
            assert all(abs(each) < mpq(1, 2**250) for each in ends(gap)), attributes
        else:
            assert type(forward) is type(backward) is mpq
            assert forward == backward, attributes
        confirmed += abs(float(forward)) > 1e-6
    return confirmed


def is_defined(value):
    return type(value) is mpq or value.is_defined


@pytest.mark.parametrize("name", OPS)
def test_the_vjp_is_the_transposed_derivative(name):
    assert confirm(OPS[name]) >= 8


@pytest.mark.parametrize("name", ["matmul", "layer_norm"])
def test_a_vjp_that_is_off_by_one_part_in_2_to_the_200_is_refuted(name, monkeypatch):
    equations = defined(OPS[name]).equations
    right = equations.vjp

    def wrong(cotangent, *inputs, **attributes):
        return right(cotangent + cotangent / 2**200, *inputs, **attributes)

    monkeypatch.setattr(equations, "vjp", wrong)
    with pytest.raises(AssertionError):
        confirm(OPS[name])
    with pytest.raises(AssertionError):
        compare(OPS[name])


def are_equal(left, right):
    """Rationals must be the same. Enclosures must lie within 2⁻²⁵⁰ of one another."""
    if type(left) is type(right) is mpq:
        return left == right
    return all(abs(x) < mpq(1, 2**250) for x in ends(EXACT.add(left, EXACT.negate(right))))


def compare(signature):
    """The number of gradient elements that agree and are not zero."""
    op, agreed = defined(signature), 0
    equations = op.equations
    # The forms are differentiated too, since a user's definition may be built of the same parts.
    plain = [
        replace(op, equations=Equations(x)) for x in (equations.definition, equations.forms) if x
    ]
    for inputs, attributes, cotangent in calls(op, np.random.default_rng(1), 40):
        output = spec.forward(op, inputs, arithmetic=EXACT, **attributes)
        if not all(map(is_defined, output.flat)):
            continue
        stated = spec.vjp(op, inputs, cotangent, arithmetic=EXACT, **attributes)
        for each in plain:
            value = spec.forward(each, inputs, arithmetic=EXACT, **attributes)
            derived = spec.vjp(each, inputs, cotangent, arithmetic=EXACT, **attributes)
            if attributes.get("padding_idx") is not None:  # by definition, that row never moves
                derived[1][attributes["padding_idx"]] = ZERO
            for ours, theirs in zip((output, *stated), (value, *derived), strict=True):
                assert np.shape(ours) == np.shape(theirs) and (ours is None) == (theirs is None)
                assert ours is None or all(map(are_equal, ours.flat, theirs.flat)), attributes
        agreed += sum(float(x) != 0 for each in stated if each is not None for x in each.flat)
    return agreed


@pytest.mark.parametrize("name", OPS)
def test_the_stated_forms_and_vjp_are_those_of_the_definition(name):
    assert compare(OPS[name]) >= 30


@define_op(x="n k", w="k")
def every_primitive(x, w):
    """Those that no built-in op's definition or forms reach."""
    mixed = apply("interpolate", x, w, 0.25, 0.75)
    waves = apply("cos", mixed) + apply("sin", x) * apply("quantized", w, attribute=(None, "up"))
    return waves * apply("shared", x, attribute=2, shape=x.shape)


def test_the_derivative_of_every_primitive_is_confirmed():
    assert confirm(every_primitive) >= 8
    reached = set()
    for op in (every_primitive, *map(defined, OPS.values())):
        for inputs, attributes, _ in calls(op, np.random.default_rng(0), 40):
            outputs = trace(op, inputs, attributes).forward().values()
            reached |= {each.primitive for each in nodes_of(outputs)}
    assert set(PRIMITIVES) - reached == {"shares"}  # it is constant between ties


@pytest.mark.parametrize(("base", "exponent"), [(0, 1), (0, 2), ("-3/2", 3), (-2, -2), (2, 0)])
def test_an_integer_power_is_exact_at_any_base(base, exponent):
    inputs = [np.array(mpq(each), object) for each in (base, exponent)]
    u, v = np.array(mpq(3), object), np.array(mpq(5, 7), object)
    forward, backward = both_sides(OPS["power"], inputs, {}, u, {0: v})
    assert type(forward) is mpq
    assert forward == backward
