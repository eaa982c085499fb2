"""Correct code passes. TRUESTEP_SEEDS=20 runs this on twenty seeds."""

import copy
import inspect

import numpy as np
import op_rewritings
import pytest
import torch
from extent import IS_QUICK, SEEDS, in_formats
from rewritings import REWRITINGS

import truestep
from truestep.adapters.inputs import edge_cases
from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HARDWARE_FORMATS
from truestep.core.op_table import OPS, get_op
from truestep.core.schemes import SCALED_OPS
from truestep.impl.cuda.ops.fused import FUSED
from truestep.spec.optim import RULES
from truestep.spec.optim.option_values import corners
from truestep.spec.optim.schedules import SCHEDULES
from truestep.suite.plan import PlannedRow

AROUND_THE_RULES = (
    "schedule_free_sgd@cortex",
    "lbfgs",
    "clip_grad_norm",
    "accumulation",
    "loss_scaling",
)
ON_ARRAYS = [*(each for each in RULES if each != "sparse_adam"), *AROUND_THE_RULES, *OPS]
TORCHS_RULES = ("sgd", "adagrad", "adam", "adamw", "rmsprop")
SIMPLE_OPS = ("add", "subtract", "multiply", "divide", "negate", "power", "relu", "matmul")


def assert_every_row_passed(report, count):
    report.assert_passed()
    assert [each.verdict for each in report.results] == ["pass"] * count
    for each in report.results:
        # One square that overflows leaves a whole tensor of LAMB's undecided.
        share = 1 / 3 if (each.subject, each.dtype) == ("lamb", "float16") else 1 / 5
        assert each.worst_ratio <= 1 and each.undecided < share * each.elements


def correct_code(subject, format):
    """Each target and its arguments. One seed still has all of our own rows on the CPU."""
    yield "numpy", {}
    # On the stand-in, an op with no kernel of its own runs its array form, widened to float32.
    if not IS_QUICK or subject not in set(OPS) - set(FUSED) or format == BFLOAT16:
        yield "cuda-host", {}
    if subject in TORCHS_RULES and format in (FLOAT64, FLOAT32):
        yield "torch", {"options": {"foreach": False, "fused": False}}
    elif subject in SIMPLE_OPS and format in (FLOAT32, BFLOAT16):
        yield "torch", {}
    elif subject in set(OPS) - {"batch_norm", "group_norm"} and format == FLOAT32:  # two findings
        yield "torch", {"budget": 0}
    of_rule = (target for target, rule in REWRITINGS if rule == subject)
    yield from ((target, {}) for target, own in in_formats(of_rule) if own == format)
    if not IS_QUICK or format in (FLOAT32, FLOAT16):
        yield from (
            (x, more) for x, op, more in op_rewritings.REWRITINGS if get_op(op).name == subject
        )


def is_quick(subject, format, target):
    """`make test` has each of our subjects in a wide and a narrow format, and other code in one."""
    if target == "numpy":
        return (subject, format) in in_formats(ON_ARRAYS)
    formats = [x for x in HARDWARE_FORMATS if any(y == target for y, _ in correct_code(subject, x))]
    return format == formats[ON_ARRAYS.index(subject) % len(formats)]


# Neighbours ask the same questions, and so share their bounds.
ROWS = [
    pytest.param(
        subject,
        format,
        target,
        arguments,
        id=f"{subject}-{format}-{getattr(target, '__name__', target)}",
        marks=() if is_quick(subject, format, target) else pytest.mark.full,
    )
    for subject in ON_ARRAYS
    for format in HARDWARE_FORMATS
    for target, arguments in correct_code(subject, format)
]


@pytest.mark.parametrize(("subject", "format", "target", "arguments"), ROWS)
@pytest.mark.parametrize("seed", SEEDS)
def test_correct_code_passes(subject, format, target, arguments, seed, monkeypatch):
    if IS_QUICK:  # the planted fault at step 4,097 has a whole run of right steps before it
        monkeypatch.setattr(edge_cases, "LONG_RUN", 300)
    asked = {"op" if subject in OPS else "rule": subject, **arguments}
    report = truestep.check(target, dtype=format, seed=seed, **asked)
    assert_every_row_passed(report, 1 + (subject in ("lbfgs", *OPS)))
    if target == "numpy" and subject in AROUND_THE_RULES:  # no case refused, no state unjudged
        assert not any(each.notes for each in report.results)


def test_every_rewriting_is_among_those():
    every = {each[0] for each in (*REWRITINGS, *op_rewritings.REWRITINGS)}
    assert every <= {row.values[2] for row in ROWS}


@pytest.mark.parametrize("seed", SEEDS)
def test_our_schedules_pass(seed):
    report = truestep.check(rule=list(SCHEDULES), seed=seed)
    assert_every_row_passed(report, len(SCHEDULES))
    assert not any(each.notes for each in report.results)


def test_those_are_all_the_rows_of_the_default_check(monkeypatch):
    monkeypatch.setattr(PlannedRow, "run", lambda row, deadline: row.skipped(""))
    planned = truestep.check().results
    assert {each.name for each in planned} == {*ON_ARRAYS, *SCHEDULES, *SCALED_OPS}
    planned = [each for each in planned if each.name not in SCALED_OPS]  # see test_scaled.py
    assert len(planned) == 4 * (len(ON_ARRAYS) + len(OPS) + 1) + len(SCHEDULES)


FUNCTIONS = [each for each in REWRITINGS if not isinstance(each[0], type)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("step", "rule"), FUNCTIONS, ids=lambda x: getattr(x, "__name__", x))
def test_each_rounding_of_a_large_parameter_is_counted(step, rule, seed):
    """The suite favours small parameters. Here the parameter's own roundings fill the bound."""
    rng, chosen = np.random.default_rng(seed), RULES[rule]
    named = inspect.signature(step).parameters
    every = ({k: x for k, x in each.items() if k in named} for each in corners(chosen))
    for options in {repr(each): each | {"lr": 1e-3} for each in every}.values():
        param = rng.uniform(1, 1.05, 100).astype(np.float32)
        state = {k: None if x.initial is None else 0 * param for k, x in chosen.buffers.items()}
        state["step"] = 0
        for _ in range(2):
            grad = rng.standard_normal(100, np.float32)
            new, returned = step(param.copy(), grad, copy.deepcopy(state), **options)
            truestep.check_step(rule, param, grad, state, new, returned, **options).assert_passed()
            param, state = new, {**returned, "step": state["step"] + 1}


@pytest.mark.parametrize("length", range(62_000, 62_040, 4))
def test_what_underflows_in_a_long_float16_softmax_may_go_to_its_greatest_values(length):
    """Few runs take both choices that lead there, so eight runs alone must not decide."""
    torch.manual_seed(length)
    x, u = (torch.rand(2, length) / 2 + 0.5).half()
    (grad,) = torch.autograd.grad(op_rewritings.softmax_through_the_shift(x.requires_grad_()), x, u)
    assert grad.min() < -0.01
    assert truestep.check_vjp("softmax", [x.detach()], u, [grad], dim=-1).verdict != "fail"


def test_a_float16_sum_of_weights_overflows_in_a_long_row_and_is_no_false_alarm():
    report = truestep.check(
        lambda x, dim: x - x.logsumexp(dim, True), op="log_softmax", dtype="float16"
    )
    assert report.results[0].verdict == "fail"


def test_a_gradient_that_is_stored_before_its_cotangent_is_applied_passes():
    """As in a fused cross-entropy, where it underflows in float16."""
    logits, labels = np.float16([[0, -12]] * 32), np.zeros(32, int)
    weights = np.exp(np.float32(logits))
    stored = np.float16((weights / weights.sum(1, keepdims=True) - np.eye(2)[labels]) / 32)
    u = np.float16(1024)
    report = truestep.check_vjp("cross_entropy", (logits, labels), u, (stored * u, None))
    assert report.verdict != "fail"
    assert report.results[0].undecided == 0


@pytest.mark.parametrize(
    ("target", "op", "seed"),
    [
        (op_rewritings.softmax_through_the_shift, "softmax", 1),
        (op_rewritings.rms_norm_rounded_before_its_weight, "rms_norm", 3),
    ],
)
def test_autograd_may_underflow_or_overflow_between_float16_ops(target, op, seed):
    assert_every_row_passed(truestep.check(target, op=op, dtype="float16", seed=seed), 2)


def test_softplus_has_a_bound_at_any_size():
    x = np.float32([1e9, 1e38])
    (row,) = truestep.check_op("softplus", [x], x, threshold=None).results
    assert (row.verdict, row.undecided) == ("pass", 0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "dtype"), [("SGD", "bfloat16"), ("AdamW", "float32")])
def test_the_schedulefree_package_passes(name, dtype, seed):
    target, rule = f"schedulefree:{name}ScheduleFree", f"schedule_free_{name.lower()}"
    assert_every_row_passed(truestep.check(target, rule=rule, dtype=dtype, seed=seed), 1)
