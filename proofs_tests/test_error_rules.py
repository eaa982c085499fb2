"""Each form that an error rule's lemma claims lies inside the rule's bound."""

from fractions import Fraction
from functools import reduce

import gmpy2
import numpy as np
import pytest
from covering import SIZE, assert_covers, model, operand
from forms import Floats, Machine, edge_values, partly_near, products, sums

from truestep.bounds import error_rules
from truestep.bounds.bounded import bound
from truestep.bounds.error_rules import Product
from truestep.bounds.interval import OUTWARD, image, points
from truestep.core.formats import FLOAT32
from truestep.core.profiles import resolve_profile
from truestep.spec.arithmetic.expression import lift, variable
from truestep.spec.arithmetic.primitives import average

pytestmark = pytest.mark.usefixtures("upward_rounding")


def test_one_rounding_direct_or_by_way_of_float32(fl: Machine, rng: np.random.Generator) -> None:
    stored = edge_values(fl.format, rng, SIZE)
    # Numbers of the format, ties, and near-ties that float32 turns into ties.
    half_ulp = np.ldexp(1.0, np.maximum(np.frexp(stored)[1] - 1, fl.format.min_exponent))
    half_ulp *= float(fl.format.roundoff)
    exact = stored + half_ulp * rng.choice((0, 1, 1 - 2**-26, 1 + 2**-26), SIZE)
    forms = [exact, fl(exact), *(fl(Machine(FLOAT32, x)(exact)) for x in (False, fl.flushes))]
    assert_covers(model(fl).apply(points(exact)), forms, 0.9)
    assert_covers(model(fl).apply_to_exact(points(exact)), forms, 0.9)


# Each letter is one tensor.
@pytest.mark.parametrize(
    "formula",
    [
        "ab",
        "a/b",
        "abc",
        "abb",
        "ab/c",
        "ab/cc",
        "ab/cd",
        "a b",
        "a bc",
        "ab cd",
        "a b c",
        "a bc/d",
    ],
)
def test_sum_of_products_in_every_arrangement(
    formula: str, fl: Machine, rng: np.random.Generator
) -> None:
    values = {name: edge_values(fl.format, rng, SIZE) for name in "abcd"}
    terms = [term.partition("/")[::2] for term in formula.split()]
    if len(terms) > 1:
        exact = [
            np.prod([values[x] for x in top], 0) / np.prod([values[x] for x in bottom], 0)
            for top, bottom in terms
        ]
        cancelling = -values["a"] * sum(exact[1:]) / exact[0]
        values["a"] = partly_near(values["a"], cancelling, fl.format, rng)
    intervals = {name: operand(each, fl) for name, each in values.items()}
    allowed = error_rules.sum_of_products(
        [Product(False, *([intervals[x] for x in side] for side in term)) for term in terms],
        model(fl),
    )
    for way in {fl, Machine(fl.format)}:  # where flushing is admitted, so is gradual underflow
        forms = [products(*([way(values[x]) for x in side] for side in y), way) for y in terms]
        assert_covers(allowed, sums(forms, way), 0.25 if formula in ("ab/cc", "ab/cd") else 0.5)


def test_sum_of_products_with_a_coefficient_moved_into_the_divisor(
    fl: Machine, rng: np.random.Generator
) -> None:
    """η·m/d as m/(d/η)."""
    rate, m, d = edge_values(fl.format, rng, (3, SIZE))
    scale, top, bottom = (operand(each, fl) for each in (rate, m, d))
    term = Product(False, [scale, top], [bottom], scales=[scale], tensor_divisors=[bottom])
    allowed = error_rules.sum_of_products([term], model(fl))
    assert_covers(allowed, [fl(fl(m) / fl(fl(d) / fl(rate)))], 0.25)


def test_sum_of_products_with_factors_taken_out(fl: Machine, rng: np.random.Generator) -> None:
    """p − ηg − ηλp."""
    rate, decay = (np.minimum(np.abs(edge_values(fl.format, rng, SIZE)), 2) for _ in range(2))
    p, g = edge_values(fl.format, rng, (2, SIZE))
    g = partly_near(g, -decay * p, fl.format, rng)
    param, grad, lr, weight_decay = (operand(each, fl) for each in (p, g, rate, decay))
    terms = [
        Product(False, [param], [], can_be_factored_out=True),
        Product(True, [lr, grad], []),
        Product(True, [lr, weight_decay, param], []),
    ]
    p, g, rate, decay = map(fl, (p, g, rate, decay))
    forms = []
    for shrink in sums([[np.ones(SIZE)], [-rate * decay]], fl):
        forms += list(sums([[p * shrink], [-rate * g]], fl))
    for direction in sums([[g], [decay * p]], fl):
        forms += list(sums([[p], [-rate * direction]], fl))
    assert_covers(error_rules.sum_of_products(terms, model(fl)), forms)


def test_sum_of_products_with_decay_as_a_factor(fl: Machine, rng: np.random.Generator) -> None:
    """p·(1−λ), for a small λ: its own term has too little error to hide the rounding of 1−λ."""
    p = edge_values(fl.format, rng, SIZE)
    decay = fl(rng.uniform(-1, 1, SIZE) * 8 * float(fl.format.roundoff))
    param = operand(p, fl)
    terms = [
        Product(False, [param], [], can_be_factored_out=True),
        Product(True, [points(decay), param], []),
    ]
    allowed = error_rules.sum_of_products(terms, model(fl))
    assert_covers(allowed, [fl(fl(p) * fl(1 - decay))], 0.8)


def lerps(start: Floats, end: Floats, weight: Floats, fl: Machine) -> Floats:
    return sums([[start], [weight * fl(end - start)]], fl)


@pytest.mark.parametrize("keep", [0.0, 0.1, 0.5, 0.75, 0.9, 0.999])
def test_interpolate(keep: float, fl: Machine, rng: np.random.Generator) -> None:
    old, new = edge_values(fl.format, rng, (2, SIZE))
    new = partly_near(new, old, fl.format, rng)
    old = partly_near(old, np.where(keep, new * (keep - 1), 0) / (keep or 1), fl.format, rng)
    wide = Machine(FLOAT32, True)
    kept = model(wide).apply_to_exact(points(keep))
    weight = model(wide).apply_to_exact(error_rules.UNIT - kept)
    allowed = error_rules.interpolate(
        operand(old, fl),
        operand(new, fl),
        kept,
        weight if fl == wide else model(fl).apply_to_exact(weight),
        model(fl),
        model(wide),
    )
    old, new = fl(old), fl(new)
    forms = [*fl(lerps(new, old, wide(keep), wide))]
    for each in (1 - keep, wide(1 - wide(keep))):
        forms += list(lerps(old, new, fl(each), fl))
    if keep <= 0.5:
        forms += list(lerps(new, old, fl(keep), fl))
    assert_covers(allowed, forms, 0.7)


@pytest.mark.parametrize("profile", ["", ",compute=float32", ",coefficient=bfloat16"])
@pytest.mark.parametrize("keep", [0.3, 0.99])
def test_average_with_its_casts(
    keep: float, profile: str, fl: Machine, rng: np.random.Generator
) -> None:
    assumed = resolve_profile(f"flush_to_zero={fl.flushes}{profile}", fl.format)
    compute, coefficient = (Machine(x, fl.flushes) for x in (assumed.compute, assumed.coefficient))
    old, grad = edge_values(fl.format, rng, (2, SIZE // 2))
    old = np.abs(partly_near(old, grad * grad, fl.format, rng))
    before, gradient = variable("old", old.shape), variable("grad", old.shape)
    output = average(before, gradient * gradient, lift(Fraction(keep)))
    (allowed,) = bound([output], {"old": points(old), "grad": points(grad)}, assumed)
    old, grad, ones = fl(old), fl(grad), np.ones_like(old)
    forms = []
    for weight in (coefficient(1 - keep), coefficient(1 - coefficient(keep))):
        squares = products([compute(weight) * ones, grad, grad], [], compute)
        forms += list(sums([[compute(coefficient(keep)) * old], squares], compute))
        forms += list(lerps(old, compute(grad * grad), compute(weight), compute))
    assert_covers(allowed, map(fl, forms))


@pytest.mark.parametrize("name", ["sqrt", "log", "power"])
@pytest.mark.parametrize("ulps", [0.5, 2, 8])
def test_function_result(name: str, ulps: float, fl: Machine, rng: np.random.Generator) -> None:
    arguments = [np.abs(edge_values(fl.format, rng, SIZE // 2))]
    if name == "power":
        arguments.append(fl(rng.uniform(-2, 3, SIZE // 2)))
    exact = image(getattr(OUTWARD, name), *map(points, arguments))
    allowed = error_rules.function_result(exact, gmpy2.mpfr(ulps), model(fl))
    true = getattr(np, name)(*arguments)
    exponent = np.maximum(np.frexp(true)[1] - 1, fl.format.min_exponent)
    ulp = np.ldexp(1.0, exponent - fl.format.fraction_bits)
    forms = [fl(true)]
    for way, to_grid in ((-1, np.ceil), (1, np.floor)):
        farthest = to_grid(true / ulp + way * ulps) * ulp
        forms.append(fl(np.where(farthest * true > 0, farthest, 0.0)))
    assert_covers(allowed, forms, 0.7)


@pytest.mark.parametrize("exponent", [1, 2, 3, 7, 12])
def test_repeated_product(exponent: int, fl: Machine, rng: np.random.Generator) -> None:
    values = edge_values(fl.format, rng, SIZE // 2)
    values = np.where(rng.random(values.shape) < 0.5, fl(rng.random(values.shape)), values)
    base = fl(values)
    running = reduce(lambda left, right: fl(left * right), [base] * exponent)
    squared = base
    for bit in f"{exponent:b}"[1:]:
        squared = fl(fl(squared * squared) * (base if bit == "1" else 1))
    allowed = error_rules.repeated_product(operand(values, fl), exponent, model(fl))
    assert_covers(allowed, [running, squared])


def test_maximum(fl: Machine, rng: np.random.Generator) -> None:
    left, right = edge_values(fl.format, rng, (2, SIZE))
    allowed = error_rules.maximum(operand(left, fl), operand(right, fl))
    forms = [np.maximum(a, b) for a in (left, fl(left)) for b in (right, fl(right))]
    assert_covers(allowed, forms, 0.99)


@pytest.mark.parametrize("branches", [(1, 2, 3), (2, 3, 1), (3, 1, 2)])
@pytest.mark.parametrize(("low", "high"), [(-2, -1), (-1, 0), (-1, 1), (0, 0), (0, 1), (1, 2)])
def test_by_sign_admits_the_reachable_branches_and_no_other(
    low: int, high: int, branches: tuple[int, int, int]
) -> None:
    test = points(float(low)).hull(points(float(high)))
    allowed = error_rules.by_sign(test, *(points(float(each)) for each in branches))
    reached = [branches[np.sign(each) + 1] for each in range(low, high + 1)]
    assert allowed.is_bounded
    assert (allowed.low, allowed.high) == (min(reached), max(reached))


@pytest.mark.parametrize("parts", [2, 3, 7])
def test_shared(parts: int, fl: Machine, rng: np.random.Generator) -> None:
    """The shares are added exactly, as the judge of ties adds them."""
    value = edge_values(fl.format, rng, SIZE)
    allowed = error_rules.shared(operand(value, fl), parts, model(fl), model(fl).largest)
    shares = [fl(fl(value) / fl(parts)), fl(fl(value) * fl(1 / fl(parts)))]
    assert_covers(allowed, [fl(value), *(each * parts for each in shares)], 0.99)


def test_inexact_covers_a_factor_taken_into_a_difference(
    fl: Machine, rng: np.random.Generator
) -> None:
    """c·x − c·m is c·(x′ − m′), for c ≥ 1. An underflow that a small c makes is the product's."""
    x, m = edge_values(fl.format, rng, (2, SIZE))
    m, c = partly_near(m, x, fl.format, rng), fl(rng.uniform(1, 4, SIZE))
    moved = [error_rules.extra_roundings(operand(each, fl), [(model(fl), 1)]) for each in (x, m)]
    got = fl(c * fl(x)) - fl(c * fl(m))
    assert_covers(
        (points(c) * (moved[0] - moved[1])).undecided_unless(np.isfinite(got)), [got], 0.8
    )
