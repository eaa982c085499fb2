"""`check_step`, `check_op` and `check_vjp` on results that the caller made."""

import ml_dtypes
import numpy as np
import pytest
import torch

import truestep
from truestep import Profile, UsageError, WorkLimitError, check_op, check_step, check_vjp


def f32(*values):
    return np.array(values, np.float32)


def bf16(*values):
    return np.array(values, ml_dtypes.bfloat16)


def row(report):
    (only,) = report.results
    return only


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_torch_steps_pass_and_one_moved_element_fails(dtype):
    torch.manual_seed(0)
    param = torch.randn(4, 5).to(dtype).requires_grad_()
    options = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 1e-3}
    optimizer = torch.optim.AdamW([param], **options)
    for _ in range(3):
        param.grad = torch.randn(4, 5).to(dtype)
        old, state = (
            param.detach().clone(),
            {k: x.clone() for k, x in optimizer.state[param].items()},
        )
        optimizer.step()
        arguments = ("adamw", old, param.grad, state)
        passed = row(check_step(*arguments, param, optimizer.state[param], **options))
        assert (passed.verdict, passed.elements, passed.undecided) == ("pass", 60, 0)
    moved = param.detach().clone()
    moved[2, 3] += 100 * torch.finfo(dtype).eps
    found = row(check_step(*arguments, moved, optimizer.state[param], **options)).counterexample
    assert (found.output, found.index, found.got) == ("param", (2, 3), moved[2, 3].item())


def test_a_rounding_is_allowed_and_two_ulp_are_not():
    a, b = f32(1.1), f32(2.3)
    assert check_op("add", (a, b), a + b).verdict == "pass"
    assert check_op("add", (a, b), a + b + 2 * np.spacing(a + b)).verdict == "fail"
    assert check_op("add", (f32(1), f32(2)), np.nextafter(f32(3), 4)).verdict == "fail"


def test_state_is_judged_too():
    old = ("sgd", f32(0), f32(1), {"momentum_buffer": f32(2)})
    assert (
        check_step(*old, f32(-2), {"momentum_buffer": f32(2)}, lr=1, momentum=0.5).verdict == "pass"
    )
    wrong = row(check_step(*old, f32(-2), {"momentum_buffer": f32(3)}, lr=1, momentum=0.5))
    assert wrong.counterexample.output == "momentum_buffer"


def test_a_count_that_sticks_fails():
    state = {"step": 256, "sum": bf16(3)}
    new = {"step": torch.tensor(256.0), "sum": bf16(4)}
    report = check_step(
        "adagrad", bf16(0), bf16(1), state, bf16(-0.25), new, lr=1, lr_decay=1 / 256
    )
    assert row(report).reason == "the step count is 256, not 257"


def test_an_update_below_the_rounding_is_undecided_not_passed():
    result = row(check_step("sgd", bf16(1), bf16(1), None, bf16(1), None, lr=1e-4))
    assert (result.verdict, result.telling_share) == ("undecided", 0)
    assert "would also conform unchanged" in result.reason


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_input_leaves_its_neighbours_judged(bad):
    def verdict(neighbour):
        return row(check_step("sgd", f32(0, 0), f32(bad, 1), None, f32(7, neighbour), None, lr=1))

    assert (verdict(-1).verdict, verdict(-1).undecided) == ("undecided", 1)
    assert verdict(0).verdict == "fail"


def test_undefined_values_and_overflow_are_undecided():
    assert check_step("adam", f32(0), f32(0), None, f32(5), None, eps=0).verdict == "undecided"
    assert check_op("multiply", (f32(1e30), f32(1e30)), f32(0)).verdict == "undecided"
    assert check_op("add", (f32(), f32()), f32()).verdict == "undecided"


def test_nan_is_outside_a_finite_bound():
    result = row(check_op("negate", (f32(1),), f32(np.nan)))
    assert (result.verdict, result.worst_ratio) == ("fail", np.inf)


def test_the_wrong_shape_or_dtype_fails():
    assert "shape (1,), not (2,)" in row(check_op("relu", (f32(1, 1),), f32(1))).reason
    assert "dtype float64" in row(check_step("sgd", f32(1), f32(0), None, np.ones(1), None)).reason


def test_relu_takes_any_slope_at_zero_and_only_there():
    def verdict(x, gradient):
        return check_vjp("relu", (f32(x, 1),), f32(2, 2), (f32(gradient, 2),)).verdict

    assert [verdict(0, each) for each in (0, 1, 2, 3, -1)] == ["pass"] * 3 + ["fail"] * 2
    assert [verdict(-1e-30, each) for each in (0, 1)] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("op", "inputs", "cotangent", "right", "wrong"),
    [
        (
            "power",
            (f32(0, 2), f32(2, 0)),
            f32(1, 1),
            (f32(0, 0), f32(0, np.log(2))),
            (f32(0, 0), f32(np.nan, np.log(2))),
        ),
        (
            "power",
            (f32(-2, 2), f32(3, 0)),
            f32(1, 1),
            (f32(12, 0), f32(np.nan, np.log(2))),
            (f32(-12, 0), f32(0, np.log(2))),
        ),
        ("multiply", (f32(1, 1), f32(1)), f32(2, 3), (f32(2, 3), f32(5)), (f32(2, 3), f32(2))),
    ],
)
def test_known_vjp_faults(op, inputs, cotangent, right, wrong):
    has_value = not np.isnan(right[1]).any()  # a negative base has no slope in its exponent
    assert check_vjp(op, inputs, cotangent, right).verdict == ("pass" if has_value else "undecided")
    assert check_vjp(op, inputs, cotangent, (right[0], None)).verdict == "pass"
    assert check_vjp(op, inputs, cotangent, wrong).verdict == "fail"


def test_one_dropped_term_shows_in_a_long_sum_of_integers():
    terms = np.resize(bf16(1, -1), 50_001)
    assert check_op("sum", (terms,), bf16(1)[0]).verdict == "pass"
    assert check_op("sum", (terms,), bf16(0)[0]).verdict == "fail"


def test_a_narrow_accumulator_fails_and_names_its_profile():
    arguments = ("sum", (np.ones(300, ml_dtypes.bfloat16),), bf16(256)[0])
    assert row(check_op(*arguments)).counterexample.looser_profile == "accumulator=bfloat16"
    assert check_op(*arguments, profile=Profile(accumulator="bf16")).verdict != "fail"


def test_beta_may_be_held_in_float32_unless_the_profile_is_strict():
    def verdict(square, profile=None):
        new = {"step": 1, "exp_avg": f32(0.1), "exp_avg_sq": f32(square)}
        return check_step("adam", f32(0), f32(1), None, f32(-1e-3), new, profile=profile).verdict

    assert verdict(0.001) == verdict(0.00099998713) == verdict(0.001, "strict") == "pass"
    assert verdict(0.00099998713, "strict") == verdict(0.001001) == "fail"


@pytest.mark.parametrize("grad", [2.0**-24, -(2.0**-24)])
def test_noise_that_adam_amplifies_is_right_on_its_own_inputs(grad):
    new = f32(-1e-3 * grad / (abs(grad) + 1e-8))
    assert check_step("adam", f32(0), f32(grad), None, new, None).verdict == "pass"
    assert check_step("adam", f32(0), f32(grad), None, -new, None).verdict == "fail"


def test_subnormals_may_flush_only_in_wide_formats():
    def verdict(dtype, profile=None):
        x = np.array([ml_dtypes.finfo(dtype).smallest_subnormal, 1], dtype)
        return check_op("negate", (x,), np.array([0, -1], dtype), profile=profile).verdict

    assert (verdict(np.float32), verdict(np.float16)) == ("pass", "fail")
    assert verdict(np.float32, "flush_to_zero=false") == "fail"
    assert verdict(np.float16, "loose") == "pass"


def test_a_failure_names_the_variant_that_fits():
    report = check_step(
        "adam", f32(0), f32(1), None, f32(-1 / 3), None, lr=1, betas=(0.5, 0.75), eps=1
    )
    assert "ε is added before the bias correction" in row(report).counterexample.causes
    with pytest.raises(AssertionError, match=r"true +-0\.5\n"):
        report.assert_passed()


def test_every_element_of_a_repetitive_tensor_is_counted_and_judged():
    grad = np.repeat(f32(1, 2, 1, np.nan), (5000, 1, 3000, 7))
    result = row(check_step("sgd", 0 * grad, grad, None, -grad, None, lr=1))
    assert (result.elements, result.undecided) == (8008, 7)
    wrong = -grad
    wrong[7000] = 0
    assert row(check_step("sgd", 0 * grad, grad, None, wrong, None, lr=1)).counterexample.index == (
        7000,
    )


def test_a_gradient_may_be_left_out_and_an_op_named_as_in_torch():
    result = row(check_vjp("mul", (f32(2), f32(3)), f32(1), (None, f32(2))))
    assert (result.subject, result.verdict, result.elements) == ("multiply", "pass", 1)


def test_a_torch_group_must_agree_with_the_rule():
    group = torch.optim.AdamW([torch.zeros(1)]).param_groups[0]
    assert check_step("adamw", f32(0), f32(1), None, f32(-1e-3), None, **group).verdict == "pass"
    with pytest.raises(UsageError, match="the rule is adamw"):
        check_step("adam", f32(0), f32(1), None, f32(-1e-3), None, **group)


def f16(*values):
    return np.array(values, np.float16)


def test_one_still_element_does_not_pass_for_undecided_ones_that_should_move():
    param, state = f16(1, 1), {"step": 1, "sum": f16(0, 0)}
    report = check_step("adagrad", param, f16(300, 0), None, param.copy(), state, lr=0.1, eps=1e-3)
    assert report.verdict == "undecided"
    assert check_op("power", (f32(10, 0), f32(50, 2)), f32(0, 0)).verdict == "undecided"


def test_a_rate_moved_into_the_divisor_may_overflow_there():
    """torch's differentiable and capturable paths work out m/(d/η)."""

    def verdict(grad):
        param = torch.zeros(1, dtype=torch.float16)
        param.grad = torch.full_like(param, grad)
        with torch.no_grad():
            torch.optim.Adam([param], lr=1e-4, differentiable=True).step()
        return check_step("adam", f16(0), param.grad, None, param, None, lr=1e-4).verdict

    assert (verdict(1), verdict(100)) == ("pass", "undecided")


def test_a_difference_rounded_below_storage_can_make_an_average_negative():
    old = f32(1 + 3 * 2**-12)
    new = old + (-old).astype(np.float16)
    arguments = ("rmsprop", f32(1), f32(0), {"square_avg": old}, f32(1), {"square_avg": new})
    assert check_step(*arguments, alpha=0, eps=0.1, profile="compute=float16").verdict != "fail"
    assert check_step(*arguments, alpha=0, eps=0.1).verdict == "fail"


def test_a_vjp_may_use_the_stored_output_under_a_strict_profile():
    a, b, u = np.random.default_rng(0).uniform(0.5, 3, (3, 200)).astype(np.float16)
    by_b = (-u.astype(np.float32) * (a / b) / b).astype(np.float16)
    assert check_vjp("divide", (a, b), u, (u / b, by_b), profile="strict").verdict == "pass"


def test_wide_state_may_be_stored_narrow():
    top = f32(1 + 2**-11 + 2**-20)
    old = {"step": 5, "exp_avg": f32(0), "exp_avg_sq": f32(0), "max_exp_avg_sq": top}
    new = {name: x.astype(np.float16) for name, x in old.items() if name != "step"}
    report = check_step("adam", f16(1), f16(0), old, f16(1), new, amsgrad=True, eps=0.1)
    assert report.verdict == "pass"


def test_a_wider_format_can_flush_a_normal_number_of_storage():
    x, got = (np.array(each, ml_dtypes.float8_e5m2fnuz) for each in ([4.58e-5, 1], [0, 1]))
    assert (
        check_op("relu", (x,), got, profile="compute=float16,flush_to_zero=true").verdict == "pass"
    )
    assert check_op("relu", (x,), got, profile="flush_to_zero=true").verdict == "fail"


def test_bounds_stay_sharp_where_nothing_coarse_can_happen():
    def sgd(new):
        arrays = (np.ones(1), np.full(1, 1e-3), None, np.full(1, new), None)
        return check_step("sgd", *arrays, lr=1e-3, profile="coefficient=float32").verdict

    assert (sgd(1 - 1e-3 * float(np.float32(1e-3))), sgd(1 - 1.0001e-6)) == ("pass", "fail")
    assert check_op("divide", (f32(1e-37), f32(1e-30)), f32(1.0001e-7)).verdict == "fail"
    late = {"step": 2**31, "exp_avg": f32(1), "exp_avg_sq": f32(1)}
    assert check_step("adam", f32(0), f32(1), late, f32(-1e-3), None).verdict == "pass"


def test_a_buffer_that_keeps_its_exact_start_did_not_have_to_change():
    new = {"step": 1, "sum": f32(0.1)}
    report = check_step(
        "adagrad", f32(1), f32(0), None, f32(1), new, initial_accumulator_value="1/10"
    )
    assert report.verdict == "pass"


ONE = f32(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_step("adma", ONE, ONE, None, ONE, None), "did you mean 'adam'"),
        (
            lambda: check_step("sgd", ONE, ONE, None, ONE, None, momentun=1),
            "did you mean 'momentum'",
        ),
        (lambda: check_step("sgd", ONE, ONE, None, ONE, None, lr=np.nan), "lr must be a finite"),
        (
            lambda: check_step("sgd", ONE, ONE, None, ONE, None, lr=np.ones((2, 2))),
            "lr must be a finite",
        ),
        (lambda: check_step("sgd", ONE, f32(1, 2), None, ONE, None), r"grad has shape \(2,\)"),
        (lambda: check_step("sgd", ONE, np.ones(1), None, ONE, None), "grad has dtype float64"),
        (lambda: check_step("sgd", np.ones(1, int), ONE, None, ONE, None), "param has dtype int64"),
        (lambda: check_step("sgd", [1.0], ONE, None, ONE, None), "must be an array, not list"),
        (lambda: check_step("adam", ONE, ONE, None, ONE, {"step": 1}), "no 'exp_avg'"),
        (lambda: check_step("sgd", ONE, ONE, None, ONE, None, lr=1), "copy it before the step"),
        (lambda: check_op("matmull", (ONE, ONE), ONE), "did you mean 'matmul'"),
        (lambda: check_op("add", (ONE,), ONE), "takes 2 input"),
        (lambda: check_op("relu", ONE, ONE), "must be a tuple"),
        (lambda: check_op("add", (f32(1, 2), f32(1, 2, 3)), ONE), "do not broadcast"),
        (lambda: check_op("matmul", (f32(1, 2), ONE), ONE), "do not multiply"),
        (lambda: check_op("sum", (ONE,), ONE, dim=1), "out of range"),
        (lambda: check_op("sum", (ONE,), ONE, dims=0), "did you mean 'dim'"),
        (lambda: check_op("add", (ONE, ONE), ONE, profile="sqrt=0"), "at least 0.5 ulp"),
        (lambda: check_op("add", (ONE, ONE), ONE, profile=Profile("bf16")), "the dtype is float32"),
        (lambda: check_vjp("add", (ONE, ONE), f32(1, 2), (ONE, ONE)), "the cotangent has shape"),
        (lambda: check_vjp("add", (ONE, ONE), ONE, (ONE,)), "one array for each input"),
    ],
)
def test_bad_input_gets_one_line(call, message):
    with pytest.raises(UsageError, match=message) as caught:
        call()
    assert "\n" not in str(caught.value)


def test_work_past_the_limit_is_refused():
    row, square = (np.broadcast_to(ONE[:1], each) for each in ((2**26 + 1,), (2**15,) * 2))
    with pytest.raises(WorkLimitError, match="67,108,865 elements that cannot be cut into tiles"):
        truestep.check_op("softmax", (row,), row)
    with pytest.raises(WorkLimitError, match="terms are past"):
        truestep.check_op("matmul", (square, square), square)
    with pytest.raises(WorkLimitError, match="moved by index"):
        truestep.check_op("transpose", (square,), square, dim0=0, dim1=1)


def test_a_count_that_sticks_at_2_to_the_24_is_no_fault():
    one, zero = np.float32([1]), np.float32([0])

    def verdict(count):
        old, new = ({"step": count, "exp_avg": +one, "exp_avg_sq": +one} for _ in range(2))
        return truestep.check_step("adam", zero, one, old, -one, new, lr=1, eps=0).verdict

    assert (verdict(2**24), verdict(2**23)) == ("pass", "fail")


def test_the_running_numbers_of_a_new_state_are_judged():
    one, zero = np.float32([1]), np.float32([0])

    def verdict(weight_sum):
        new = {"step": 1, "z": -one / 2, "weight_sum": weight_sum, "lr_max": 0.5}
        rule = "schedule_free_sgd"
        return truestep.check_step(rule, zero, one, None, -one / 2, new, lr=0.5).verdict

    assert (verdict(0.25), verdict(0.5)) == ("pass", "fail")
