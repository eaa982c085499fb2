"""The interpreter's bound encloses the exact one closely, and gives the same verdicts."""

import math
from fractions import Fraction

import gmpy2
import numpy as np
import pytest
from extent import SEEDS, in_formats
from test_compiled import DIALECTS, ELEMENTWISE, PROFILES, around_the_ends, op_calls, step_inputs

import truestep
from truestep.bounds.compiled.leaves import raw
from truestep.bounds.compiled.outcomes import outcome_nodes
from truestep.bounds.compiled.programs import Program, working_at
from truestep.bounds.compiled.tape import Tape
from truestep.bounds.expected import expect, expect_exactly
from truestep.bounds.interpreted import stored
from truestep.bounds.interpreted.engine import engines_for
from truestep.bounds.interpreted.machine import DOUBLE, EXTENDED, LIBRARY, machine_of
from truestep.bounds.interval import upward
from truestep.bounds.verdict import Tally
from truestep.core.formats import FLOAT32, FLOAT64, get_format
from truestep.core.op_table import OPS
from truestep.core.profiles import resolve_profile
from truestep.judge.arrays import floats
from truestep.judge.steps import Oracle, StepQuery
from truestep.spec.arithmetic.expression import PRIMITIVES, apply, lift, variable
from truestep.spec.arithmetic.forms import (
    between,
    extra_roundings,
    never_overflowing,
    saved,
    shared,
    undecided_unless,
)
from truestep.spec.arithmetic.primitives import FUNCTIONS, PI, average, by_sign, quantized
from truestep.spec.arithmetic.tensors import (
    broadcast_to,
    greatest,
    mean,
    reshape,
    select,
    shares,
    shifted_exp,
    squared_deviations,
)
from truestep.spec.optim import get_rule
from truestep.spec.optim.option_values import corners

MACHINES = [pytest.param(x, id=x.kind.real) for x in map(machine_of, (DOUBLE, EXTENDED)) if x]


def agree(expected, format, before=0.0, is_verdict=True):
    """Gives the number of elements whose bounds were compared."""
    if (fast := expected.fast()) is None:
        return 0
    exact, (true, allowed) = expected.exact(), map(fast.engine.interval, fast[1:])
    np.testing.assert_array_equal(allowed.is_bounded, exact.allowed.is_bounded)
    at = allowed.is_bounded
    with upward():
        width = allowed.high[at] - allowed.low[at]
        for added in (
            exact.allowed.low[at] - allowed.low[at],
            allowed.high[at] - exact.allowed.high[at],
        ):
            # The exact arithmetic rounds outward too, at 192 bits.
            assert np.all(added >= -width * 2.0**-100)
            assert np.all(
                added <= width * fast.engine.machine.kind.margin * (1 if is_verdict else 8)
            )
        assert np.all((true.low <= exact.true.high) & (true.high >= exact.true.low) | ~at)
    for got in map(floats, around_the_ends(exact, format) if is_verdict else ()):
        ours, theirs = (each.outcomes(got, before) for each in (expected, exact))
        assert np.all(ours.is_open | ~theirs.is_open)
        assert np.all(ours.is_open | theirs.telling | ~ours.telling)
    return np.count_nonzero(at)


def check_op(op, assumed, seed):
    compared = 0
    for call in op_calls(OPS[op], assumed.storage, seed):
        compared += sum(agree(x, assumed.storage) for x in call.expected(assumed).values())
        # The bound of the most accurate forms is narrower, and is only a yardstick for hazards.
        for each in call.expected(assumed, first_forms=True).values():
            agree(each, assumed.storage, is_verdict=False)
    assert compared


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("op", "format"), in_formats(OPS), ids=str)
def test_ops(op, format, seed):
    check_op(op, resolve_profile(None, format), seed)


@pytest.mark.parametrize("op", ["linear", "scaled_dot_product_attention", "layer_norm"])
@pytest.mark.parametrize(
    ("format", "profile"),
    [
        ("float16", "cuda,compute=float32,partial_sums=float16"),
        ("float32", "cuda,compute=tf32"),
        ("bfloat16", "loose"),
        ("float8_e4m3fn", "cuda,compute=float32"),
    ],
)
def test_other_profiles(op, format, profile):
    check_op(op, resolve_profile(profile, get_format(format)), 0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "format"), in_formats([*ELEMENTWISE, *DIALECTS]), ids=str)
def test_steps(name, format, seed):
    """Steps of one structure share a plan, so each here is another test of that sharing."""
    rule, rng = get_rule(name), np.random.default_rng([seed, *name.encode(), format.precision])
    usual, others = rule.options.defaults, corners(rule)
    trials = [(usual, None, 0), (usual, None, 7), (usual | {"lr": 0.0}, None, 7)]
    trials += [(others[x], rng.choice(PROFILES), 5000) for x in rng.choice(len(others), 2)]
    for options, profile, count in trials:
        options, running = rule.options.resolve(options), dict.fromkeys(rule.running, lift(0.5))
        inputs = step_inputs(rule, options, format, FLOAT32, rng)
        inputs = {key: floats(each[::3]) for key, each in inputs.items()}
        query = StepQuery(rule, options, count, previous=running)
        found = Oracle(resolve_profile(profile, format)).expect(query, inputs)
        assert sum(agree(x, format, inputs[key]) for key, x in found.items())


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", LIBRARY)
def test_the_c_library_is_as_accurate_as_it_is_trusted_to_be(machine, name, rng):
    planes = np.exp2(rng.uniform(-30, 4.5, (2, 2000))).astype(machine.dtype) / 3
    planes[0] *= 1 if name in ("log", "log1p", "pow") else rng.choice([-1, 1], 2000)
    tape = Tape()
    operands = [tape("load", at, "narrow") for at in range(1 + (name == "pow"))]
    program = machine.assemble(*tape.listing([(tape(name, *operands), "narrow")]))
    with upward():
        true = np.frompyfunc(getattr(gmpy2.get_context(), name), len(operands), 1)(
            *machine.exactly(planes[: len(operands)])
        )
        machine.run(program, planes, 2000)
        assert max(abs(machine.exactly(planes[0]) / true - 1)) <= machine.kind.trusted / 2
    assert 1 + math.ulp(1) / 4 * rng.uniform(1, 1.5) == 1  # the rounding is put back


@pytest.mark.parametrize("machine", MACHINES)
def test_numbers_pass_between_mpfr_and_the_machine(machine):
    with upward():
        for number in (gmpy2.mpfr(1) / 3, gmpy2.mpfr(-7) / 11, gmpy2.mpfr(2) ** -20000):
            above = np.array([machine.above(number)])
            assert machine.exactly(np.nextafter(above, -np.inf)) < number <= machine.exactly(above)
        assert machine.above(gmpy2.mpfr(2) ** 20000) == np.inf


@pytest.mark.parametrize("format", [FLOAT32, FLOAT64], ids=str)
def test_only_a_failure_takes_the_exact_arithmetic(format, monkeypatch, rng):
    assumed, calls = resolve_profile(None, format), []
    if not any(engines_for(assumed)):
        pytest.skip("this CPU has no numbers that are wider than a double")
    counted = lambda *given: calls.append(1) or expect_exactly(*given)  # noqa: E731
    monkeypatch.setattr("truestep.bounds.expected.expect_exactly", counted)
    x = rng.uniform(1, 2, 20).astype(format.dtype)
    (expected,) = expect({"y": variable("x", (20,)) ** 3 + 1}, {"x": floats(x)}, assumed).values()
    assert Tally().judge("y", expected, floats(x**3 + 1), 0.0) is None and not calls
    found = Tally().judge("y", expected, floats(x**3 + 2), 0.0)
    assert calls and found.true == gmpy2.mpq(Fraction(float(x[0])) ** 3 + 1)


def test_a_bound_that_was_carried_far_still_gives_the_exact_truth():
    assumed, carried = resolve_profile(None, FLOAT32), np.zeros(1)
    for _ in range(1500):
        carried = expect({"y": variable("x", (1,)) + 1}, {"x": carried}, assumed)["y"]
    assert Tally().judge("y", carried, np.array([1500.0]), 0.0) is None
    assert Tally().judge("y", carried, np.array([1501.0]), 0.0).true == 1500


def test_an_input_may_be_overwritten_before_its_bound_is_needed():
    x = np.full(3, 1.25)
    expected = expect({"y": -variable("x", (3,))}, {"x": x}, resolve_profile(None, FLOAT32))["y"]
    x[:] = 7
    assert Tally().judge("y", expected, -x, 0.0).true == -1.25


def test_a_change_that_doubles_cannot_see_earns_no_pass():
    x = np.ones(8)
    moved = {"y": variable("x", (8,)) + Fraction(1, 2**80)}
    (tally := Tally()).judge(
        "y", expect(moved, {"x": x}, resolve_profile(None, FLOAT32))["y"], x, x
    )
    assert tally.shortfall() == "y should change, but would also conform unchanged"


class TestBetweenRuns:
    @pytest.fixture(autouse=True)
    def worked_out(self, tmp_path, monkeypatch):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        self.folder, self.calls, enclose = tmp_path / "truestep" / "bounds", [], stored.enclose
        monkeypatch.setattr(stored, "enclose", lambda *x: self.calls.append(x) or enclose(*x))

    def run(self, scale=3, x=1.25, profile=None, format=FLOAT64):
        """Gives the bound of scale·x + 1, and whether it had to be worked out."""
        self.calls.clear()
        outputs = {"y": variable("x", (2,)) * (lift(scale) + 1) + 1}
        with stored.keeping_bounds("a row"):
            expected = expect(outputs, {"x": np.full(2, x)}, resolve_profile(profile, format))
            fast = expected["y"].fast()
        if fast is None:
            pytest.skip("this CPU has no numbers that are wider than a double")
        return fast.allowed.tolist(), bool(self.calls)

    @pytest.mark.parametrize("format", [FLOAT32, FLOAT64], ids=str)
    def test_a_bound_is_read_back(self, format):
        bound, is_new = self.run(format=format)
        assert is_new and self.run(format=format) == (bound, False)

    @pytest.mark.parametrize("change", [{"scale": 4}, {"x": 1.5}, {"profile": "compute=float32"}])
    def test_another_case_has_its_own(self, change):
        bound = self.run()[0]
        other, is_new = self.run(**change)
        assert is_new and other != bound

    def test_an_edit_of_the_source_or_a_damaged_file_discards_it(self, monkeypatch):
        bound = self.run()[0]
        (file,) = self.folder.iterdir()
        file.write_bytes(file.read_bytes()[:-1] + b"?")
        assert self.run() == (bound, True)
        monkeypatch.setattr(stored, "source_digest", lambda: b"edited")
        assert self.run() == (bound, True)


def one_of_each_primitive():
    x, y = variable("x", (2, 3)), variable("y", (2, 3))
    row, flags = (2, 1), np.ones((2, 3), bool)
    waiting = [
        *(apply(name, x) for name in (*FUNCTIONS, "sqrt")),
        *(x**y, x**3, x / y * PI, by_sign(x - y, negative=x, zero=0, positive=abs(y))),
        *(average(x, y, lift(0.25)), between(x, y), undecided_unless(saved(x), y)),
        *(extra_roundings(x, 1), never_overflowing(x), shared(x, 2), select(flags, x, y)),
        *(reshape(x, (6,)), broadcast_to(x, (2, 2, 3)), shares(x, flags, to_first=True)),
        *(mean(x, row), squared_deviations(x, x - mean(x, row), row)),
        quantized(x / y, "float8_e4m3fn"),
        shifted_exp(x - greatest(x, row), x, row),
    ]
    found = {}
    while waiting:
        found.setdefault((node := waiting.pop()).primitive, node)
        waiting += node.arguments
    return found


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_each_primitive_of_the_table_has_an_error_rule_in_every_engine(primitive, rng):
    node, assumed = one_of_each_primitive()[primitive], resolve_profile(None, FLOAT32)
    outputs = {"z": node * variable("w", ())}
    shapes = {"x": (2, 3), "y": (2, 3), "w": ()}
    inputs = {name: rng.uniform(1, 2, shape).astype(np.float32) for name, shape in shapes.items()}
    expected = expect(outputs, {name: floats(x) for name, x in inputs.items()}, assumed)["z"]
    assert expected.allowed.is_bounded.all()
    assert agree(expected, FLOAT32)
    with working_at(FLOAT32.precision):
        compiled = expect(outputs, {name: raw(x) for name, x in inputs.items()}, assumed)["z"]
        got = raw(expected.true.low.astype(np.float32))
        (passed,), *_ = Program(outcome_nodes(compiled, got, 0), brief=True).evaluate()
    assert passed.all()


@pytest.mark.parametrize("width", [2, 2000])  # for the interpreter, and for the compiled arithmetic
@pytest.mark.parametrize(("tiny", "verdict"), [(1e-20, "undecided"), (0, "pass")])
def test_rows_that_doubles_cannot_tell_from_zero_earn_no_pass_unless_they_are(width, tiny, verdict):
    x = np.zeros((16, width + 2), np.float32)
    x[0, :2], x[1:, :3] = (1, 2), (1 / 3, tiny, -1 / 3)
    got = np.float32([3 / x.shape[1]] + [1e-12] * 15)
    assert truestep.check_op("mean", (x,), got, dim=1).verdict == verdict


def test_saturated_logits_earn_no_pass():
    x, labels = np.float32([[0, 0]] + [[40, 0]] * 15), np.zeros(16, int)
    got = np.float32([math.log(2)] + [1e-7] * 15)
    assert (
        truestep.check_op("cross_entropy", (x, labels), got, reduction="none").verdict
        == "undecided"
    )


@pytest.mark.parametrize(
    ("format", "profile", "beta"),
    [
        (FLOAT32, "strict", 1 - 1e-10),
        (FLOAT64, None, 0.99999),
        (FLOAT64, "coefficient=fp128", 0.99),
    ],
)
def test_a_weight_that_cancels_widens_no_bound(format, profile, beta, rng):
    x, y = variable("x", (8,)), variable("y", (8,))
    inputs = {"x": np.zeros(8), "y": floats(rng.uniform(1, 2, 8).astype(format.dtype))}
    expected = expect({"z": average(x, y, lift(beta))}, inputs, resolve_profile(profile, format))
    assert agree(expected["z"], format) or expected["z"].fast() is None


def test_a_result_on_an_end_that_was_rounded_outward_fails():
    x, got = (
        np.array([float.fromhex(x)]) for x in ("0x1.b529053702cc1p-1", "0x1.2c9fa19a2b182p+1")
    )
    assert truestep.check_op("exp", (x,), got).verdict == "fail"


def test_a_change_far_below_an_ulp_of_a_double_is_measured():
    x = np.linspace(1, 2, 4)
    moved = (variable("x", (4,)) + Fraction(1, 2**90)) * 3 / 3 - variable("x", (4,))
    expected = expect({"y": moved}, {"x": x}, resolve_profile(None, FLOAT64))["y"]
    assert expected.least_true().tolist() == [2.0**-90] * 4


@pytest.mark.parametrize("rows", [4, 600])
def test_a_gradient_that_cancels_to_zero_still_passes(rows, rng):
    x = rng.standard_normal((rows, 30)).astype(np.float32)
    assert truestep.check_vjp("softmax", (x,), np.ones_like(x), (0 * x,)).verdict == "pass"
