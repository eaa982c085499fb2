"""The shares of a tie must add up in a derived VJP too, however they are split."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import truestep
from truestep.spec import equations as eq
from truestep.spec.equations import define_op


@define_op(x="... d")
def below_top(x):
    z = 2 * eq.tanh(x)
    return z - eq.greatest(z, axis=-1, keepdim=True)


@define_op
def larger(a, b):
    return 3 * eq.maximum(a, b)


def judged(shares, dtype):
    """Rows of three tied maxima, of which only the last is split as `shares` says."""
    x = torch.tensor([[0.5, -1.0, 0.5, 0.5]] * 4, dtype=dtype)
    given = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1], [shares[0], 0, *shares[1:]]])
    gradient = 2 * (1 - 4 * given.double()) * (1 - x.double().tanh() ** 2)
    profile = None if dtype.itemsize > 2 else "compute=float32"
    u, gradients = torch.ones_like(x), (gradient.to(dtype),)
    return truestep.check_vjp(below_top, (x,), u, gradients, profile=profile).results[0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_any_split_conforms_but_not_all_or_nothing(dtype):
    for shares in ([1 / 3] * 3, [0, 0, 1], [0.875, 0.125, 0]):
        assert judged(shares, dtype).verdict != "fail"
    assert "add up to more than 1" in judged([1, 1, 1], dtype).reason
    assert "add up to less than 1" in judged([0, 0, 0], dtype).reason


@pytest.mark.parametrize(
    ("shares", "fault"),
    [((1, 0), ""), ((0, 1), ""), ((0.5, 0.5), ""), ((1, 1), "more"), ((0, 0), "less")],
)
def test_the_two_sides_of_a_maximum_share_a_tie(shares, fault):
    a, b = np.float32([1, 2, 3]), np.float32([0, 2, 4])
    gradients = 3 * np.float32([[1, shares[0], 0], [0, shares[1], 1]])
    (row,) = truestep.check_vjp(larger, (a, b), np.ones_like(a), tuple(gradients)).results
    assert f"add up to {fault} than 1" in row.reason if fault else row.verdict != "fail"


def test_the_suite_finds_a_kernel_that_gives_each_winner_the_whole_cotangent():
    def kernel(x: torch.Tensor):
        z = 2 * x.tanh()
        top = z.amax(-1, keepdim=True).detach()
        return z - (top + ((z - z.detach()) * (z == top)).sum(-1, keepdim=True))

    forward, vjp = truestep.check(kernel, op=below_top, dtype="float32", budget=0).results
    assert forward.verdict == "pass"
    assert "add up to more than 1" in vjp.reason


def by_amax(x: torch.Tensor):
    return (z := 2 * x.tanh()) - z.amax(-1, keepdim=True)


def by_index(x: torch.Tensor):
    return (z := 2 * x.tanh()) - z.max(-1, keepdim=True).values


def by_jax(a: jnp.ndarray, b: jnp.ndarray):
    return 3 * jnp.maximum(a, b)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("kernel", "op"), [(by_amax, below_top), (by_index, below_top), (by_jax, larger)]
)
def test_automatic_differentiation_passes(kernel, op):
    truestep.check(kernel, op=op, dtype="float32", budget=0).assert_passed()


def test_only_a_call_past_the_limit_says_that_its_ties_were_not_judged():
    def says_so(size):
        a, b = np.ones((2, size), np.float32)
        (row,) = truestep.check_vjp(larger, (a, b), a, (3 * a, 0 * a)).results
        return any("tied maxima" in each for each in row.notes)

    assert [says_so(8), says_so(2**14 + 1)] == [False, True]


def test_the_suite_finds_a_maximum_that_gives_both_sides_the_whole_cotangent():
    def kernel(a: torch.Tensor, b: torch.Tensor):
        top = torch.maximum(a, b).detach()
        return 3 * (top + (a - a.detach()) * (a == top) + (b - b.detach()) * (b == top))

    _, vjp = truestep.check(kernel, op=larger, dtype="float32", budget=0).results
    assert "add up to more than 1" in vjp.reason


def test_scalars_can_tie():
    one, three = np.float32(1), np.float32(3)
    assert truestep.check_vjp(larger, (one, one), one, (three, three)).verdict == "fail"


def test_a_call_past_the_limit_does_not_pass_with_a_tie():
    a, b = np.float32([[1], [0]]).repeat(2**14 + 1, axis=1)

    def verdict():
        gradients = np.float32(3 * (a >= b)), np.float32(3 * (b >= a))
        return truestep.check_vjp(larger, (a, b), np.ones_like(a), gradients).verdict

    assert verdict() == "pass"
    b[7] = 1
    assert verdict() == "undecided"


def test_rows_past_the_limit_do_not_pass_with_a_tie():
    @define_op(x="... d")
    def top(x):
        return 2 * eq.greatest(x, axis=-1)

    x = np.tile(np.arange(256, dtype=np.float32), (128, 1))

    def verdict():
        u, gradient = np.ones(128, np.float32), np.float32(2 * (x == 255))
        return truestep.check_vjp(top, (x,), u, (gradient,)).verdict

    assert verdict() == "pass"
    x[7, 0] = 255
    assert verdict() == "undecided"
