"""Rules whose state has other shapes than the parameter, and rules with matrix products."""

import json

import numpy as np
import pytest
import torch
from reproductions import printed_by

import truestep
from truestep import spec
from truestep.spec.equations import Buffer, average, define_rule, mean, norm, rsqrt, scalar, sqrt


@define_rule(
    rows=Buffer(shape=lambda x: (*x[:-1], 1) if len(x) > 1 else None),
    columns=Buffer(shape=lambda x: (*x[:-2], 1, x[-1]) if len(x) > 1 else None),
    squares=Buffer(shape=lambda x: x if len(x) < 2 else None),
    size=Buffer(shape=scalar),
)
def factored(p, g, state, *, lr=0.5, decay=0.75, eps=1e-3):
    """Adafactor's second moment, and a step that follows the mean size of the gradient."""
    q = g * g + eps
    new = {"size": average(state.size, mean(abs(g)), decay)}
    if p.ndim < 2:
        v = new["squares"] = average(state.squares, q, decay)
    else:
        new["rows"] = average(state.rows, mean(q, axis=-1, keepdim=True), decay)
        new["columns"] = average(state.columns, mean(q, axis=-2, keepdim=True), decay)
        v = new["rows"] * new["columns"] / mean(new["rows"], axis=-2, keepdim=True)
    return p - lr * new["size"] * g * rsqrt(v), new


class Factored(torch.optim.Optimizer):
    gain = 1.0  # of the step
    columns_gain = 1.0  # of the stored columns alone, which no first step shows in the parameter

    def __init__(self, params, lr=0.5, decay=0.75, eps=1e-3):
        super().__init__(params, {"lr": lr, "decay": decay, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                self._update(p, self.state[p], group["lr"], group["decay"], group["eps"])

    def _update(self, p, state, lr, decay, eps):
        def averaged(name, value):
            state[name] = decay * state.get(name, 0) + (1 - decay) * value
            return state[name]

        q = p.grad * p.grad + eps
        if p.ndim < 2:
            v = averaged("squares", q)
        else:
            rows = averaged("rows", q.mean(-1, True))
            v = rows * averaged("columns", q.mean(-2, True)) / rows.mean(-2, True)
            state["columns"] = state["columns"] * self.columns_gain
        p -= self.gain * lr * averaged("size", p.grad.abs().mean()) * p.grad * v.rsqrt()


@define_rule("m")
def orthogonal(p, g, state, *, lr=0.5, momentum=0.5):
    """One Newton-Schulz step on the momentum."""
    _, _ = p.shape
    m = momentum * state.m + g
    x = m / (norm(m) + 1)
    return p - lr * (1.5 * x - 0.5 * (x @ x.T) @ x), {"m": m}


class Orthogonal(torch.optim.Optimizer):
    cubic = 0.5

    def __init__(self, params, lr=0.5, momentum=0.5):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                m = self.state[p]["m"] = group["momentum"] * self.state[p].get("m", 0) + p.grad
                x = m / (m.norm() + 1)
                p -= group["lr"] * (1.5 * x - self.cubic * (x @ x.T) @ x)


def faulty(kind, **faults):
    return type(kind.__name__, (kind,), faults)


WRONG = [
    (factored, faulty(Factored, gain=1.01), "param"),
    (factored, faulty(Factored, columns_gain=1.01), "columns"),
    (orthogonal, faulty(Orthogonal, cubic=0.45), "param"),
]
RIGHT = [(factored, Factored), (orthogonal, Orthogonal)]
# Large enough for the compiled arithmetic.
LARGE = {factored: (130, 128), orthogonal: (24, 50)}


def test_the_exact_step_has_state_in_its_own_shapes():
    grad = [[1, 1, 1], [1, 7, 1]]
    param, state = spec.step(factored, np.zeros((2, 3)), grad, None, decay=0, eps=0, lr=1)
    assert state["rows"].tolist() == [[1], [17]] and state["columns"].tolist() == [[1, 25, 1]]
    assert (state["size"].shape, state["size"], "squares" in state) == ((), 2, False)
    assert param[0, 0] == -6  # v is 1·1/9 there
    assert spec.step(factored, param, grad, state)[1]["step"] == 2
    with pytest.raises(truestep.UsageError, match=r"rows has shape \(2,\).*must have \(2, 1\)"):
        spec.step(factored, param, grad, {**state, "rows": [1, 17]})


def test_the_exact_step_multiplies_matrices():
    param, _ = spec.step(orthogonal, np.zeros((1, 2)), [[3, 4]], None, lr=432)
    assert param.tolist() == [[-249, -332]]  # x is (3, 4)/6, and xxᵀ is 25/36


def row(target, rule, **arguments):
    (result,) = truestep.check(target, rule=rule, dtype="float32", budget=0, **arguments).results
    return result


@pytest.mark.parametrize(("rule", "kind"), RIGHT)
def test_the_suite_passes_a_right_class_and_judges_all_of_its_state(rule, kind):
    result = row(kind, rule, without=["layouts", "mixed-dtypes"])
    assert result.verdict == "pass", result
    assert set(result.state_mapping) == set(rule.buffers) == set(result.resolution) - {"param"}


@pytest.mark.parametrize(("rule", "kind", "output"), WRONG)
def test_the_suite_fails_a_wrong_class_at_the_output_at_fault(rule, kind, output):
    names = {name: name for name in rule.buffers}
    assert row(kind, rule, names=names).counterexample.output == output


def wrong_columns(p, g, state, *, lr, decay, eps):
    new = {"size": decay * state["size"] + (1 - decay) * abs(g).mean()}
    q = g * g + eps
    if p.ndim < 2:
        v = new["squares"] = decay * state["squares"] + (1 - decay) * q
    else:
        new["rows"] = decay * state["rows"] + (1 - decay) * q.mean(-1, keepdims=True)
        new["columns"] = decay * state["columns"] + (1 - decay) * q.mean(-2, keepdims=True)
        v = new["rows"] * new["columns"] / new["rows"].mean(-2, keepdims=True)
        new["columns"] = 2 * new["columns"]
    return p - lr * new["size"] * g / np.sqrt(v), new


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of the mean of an empty tensor
def test_a_function_is_given_state_in_its_shapes_and_so_is_the_reproduction():
    found = row(wrong_columns, factored).counterexample
    assert found.output == "columns"
    assert printed_by(found.reproduction, wrong_columns=wrong_columns) == [found.got]


def stepping(kind, shapes):
    """An optimizer, and what gives it new gradients."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(each, generator=generator) for each in shapes]

    def backward():
        for each in params:
            each.grad = torch.randn(each.shape, generator=generator)

    return kind(params), backward


def second_step(rule, kind, shape):
    optimizer, backward = stepping(kind, [shape])
    (p,) = optimizer.param_groups[0]["params"]
    backward(), optimizer.step(), backward()
    old, state = p.clone(), dict(optimizer.state[p])
    optimizer.step()
    return truestep.check_step(rule, old, p.grad, state, p, optimizer.state[p]).results[0]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("is_large", [False, True])
def test_check_step_tells_right_from_wrong(is_large):
    for rule, kind in RIGHT:
        assert second_step(rule, kind, LARGE[rule] if is_large else (3, 3)).verdict == "pass"
    for rule, kind, output in WRONG:
        found = second_step(rule, kind, LARGE[rule] if is_large else (3, 3)).counterexample
        assert (found.output, len(found.index)) == (output, 2)


def audited(rule, kind, shapes, **arguments):
    optimizer, backward = stepping(kind, shapes)
    with truestep.audit(optimizer, rule=rule, **arguments) as audit:
        for _ in range(2):
            backward(), optimizer.step()
    return audit.report


def test_an_audit_passes_a_right_class_even_when_told_to_sample():
    audited(factored, Factored, [(4, 3), (5,), (2, 2, 3), ()], sample=2, cases=None).assert_passed()
    audited(orthogonal, Orthogonal, [(4, 3), (24, 50)], sample=2, cases=None).assert_passed()


@pytest.mark.sampled(5)
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("rule", "kind", "output"), WRONG)
def test_an_audit_saves_a_case_that_fails_again(rule, kind, output, is_large, tmp_path):
    shape = LARGE[rule] if is_large else (4, 3)
    names = {name: name for name in rule.buffers}
    bad = audited(rule, kind, [shape], names=names, cases=tmp_path).failure
    assert (bad.step, bad.output, len(bad.index)) == (1, output, 2)
    assert truestep.check(bad.case, rule=rule).results[0].counterexample.output == output
    if not is_large:
        assert truestep.check(kind.__base__, case=bad.case, rule=rule).verdict == "pass"


def test_a_scalar_of_state_is_judged_and_may_be_a_float():
    @define_rule(peak=Buffer(shape=scalar))
    def by_norm(p, g, state, *, lr=1.0):
        peak = state.peak + norm(g)
        return p - lr * g / sqrt(peak), {"peak": peak}

    p, g = np.float32([[0, 0], [3, 4]])
    verdicts = [
        truestep.check_step(by_norm, p, g, {"peak": 11.0}, -g / 4, {"peak": new}).verdict
        for new in (16.0, 16.01)
    ]
    assert verdicts == ["pass", "fail"]


def test_vectors_hold_state_in_its_shapes(cli, tmp_path):
    assert cli(f"vectors --rule {__file__}:factored --dtype float32 --out v.jsonl")[0] == 0
    lines = list(map(json.loads, (tmp_path / "v.jsonl").read_text().splitlines()[1:]))
    sizes = {len(x["true.state.rows"]) // 8 for x in lines if x["shape"] == [2, 3]}
    assert sizes == {2}
