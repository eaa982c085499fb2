"""NAdam: its worked values, and that each part of truestep knows it from its two files."""

import copy
from fractions import Fraction

import numpy as np
import pytest
import torch

import truestep
from truestep import spec
from truestep.impl import optim

START, GRADS = [1.0, -2.0], ([0.5, 0.25], [-0.25, 1.0])
WORKED = {
    "nadam": (0.919332245201, -2.26069390855),
    "nadam@keras": (0.916225946275, -2.25893320208),
    "nadam@optax": (0.83639742814, -2.34420780356),
}


@pytest.mark.parametrize("rule", WORKED)
def test_the_spec_gives_the_worked_values(rule):
    param, state = START, None
    for grad in GRADS:
        param, state = spec.step(rule, param, grad, state, lr="1/8")
    assert list(map(float, param)) == pytest.approx(WORKED[rule], abs=6e-12)
    assert ("mu_product" in state) == (rule != "nadam@optax")


def test_ours_gives_the_worked_values_across_a_save_and_a_load(tmp_path):
    param = np.array(START)
    first, second = optim.NAdam([param], lr=0.125), optim.NAdam([param])
    first.step([np.array(GRADS[0])])
    first.save(tmp_path / "nadam.safetensors")
    second.load(tmp_path / "nadam.safetensors")
    second.step([np.array(GRADS[1])])
    assert param == pytest.approx(WORKED["nadam"], abs=6e-12)
    saved = second.state_dict()
    del saved["state"][0]["mu_product"]
    with pytest.raises(truestep.UsageError, match="missing the entry 'mu_product'"):
        second.load_state_dict(saved)


def test_ours_keeps_the_product_as_long_as_a_wide_format_needs():
    quad = pytest.importorskip("numpy_quaddtype").QuadPrecDType()
    param, true, state = np.array(START, quad), START, None
    optimizer = optim.NAdam([param], lr=0.125)
    for grad in GRADS:
        optimizer.step([np.array(grad, quad)])
        true, state = spec.step("nadam", true, grad, state, lr="1/8")
    for got, wanted in zip(truestep.rationals(param), true, strict=True):
        assert abs(got - Fraction(*map(int, wanted.low.as_integer_ratio()))) < 1e-32


def torch_row(dtype, **arguments):
    given = {"options": {"foreach": True}, "budget": 0, **arguments}
    return truestep.check("torch", rule="nadam", dtype=dtype, **given).results[0]


def test_torch_keeps_the_product_in_float32_beside_float64_parameters():
    found = torch_row("float64").counterexample
    assert (found.output, found.looser_profile) == ("param", "coefficient=float32")


def test_torchs_loader_narrows_the_product_which_is_a_hazard():
    row = torch_row("bfloat16")
    assert row.verdict == "pass"
    assert "loading narrows mu_product to the parameter's dtype" in row.hazards


def test_identify_names_torchs():
    assert truestep.identify(torch.optim.NAdam, dtype="float32").rule == "nadam"


def audited(dtype, spoil=lambda optimizer: None, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(size, generator=generator).to(dtype) for size in (5, 9)]
    optimizer = torch.optim.NAdam(params, lr=0.125, weight_decay=0.25, **options)
    with truestep.audit(optimizer, cases=None) as audit:
        for step in range(4):
            for each in params:
                each.grad = torch.randn(each.shape, generator=generator).to(dtype)
            params[0].grad = None if step == 1 else params[0].grad
            if step == 2:
                spoil(optimizer)
            optimizer.step()
    return audit.report


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_an_audit_needs_no_argument(is_decoupled):
    report = audited(torch.float32, decoupled_weight_decay=is_decoupled)
    report.assert_passed()
    assert [each.subject for each in report.results] == ["nadam"]


def spoil_the_product(optimizer, factor=1.25):
    def hook(optimizer, *_):
        next(iter(optimizer.state.values()))["mu_product"].mul_(factor)

    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


def reload(optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def test_an_audit_judges_the_product_and_reports_a_narrowed_one():
    assert audited(torch.float32, spoil_the_product).failure.problem.startswith("mu_product is")
    report = audited(torch.bfloat16, reload, foreach=True)
    report.assert_passed()
    assert "running number narrowed" in {each.kind for each in report.hazards}
    spoiled = audited(torch.bfloat16, lambda x: (reload(x), spoil_the_product(x)))
    assert spoiled.failure.problem.startswith("mu_product is")


def test_check_step_takes_torchs_group_and_state_whole():
    p = torch.tensor(START)
    p.grad, optimizer = torch.tensor(GRADS[0]), torch.optim.NAdam([p], lr=0.125)
    optimizer.step()
    old, state = p.clone(), copy.deepcopy(optimizer.state[p])
    optimizer.step()
    given = (old, p.grad, state, p, optimizer.state[p])
    verdicts = [
        truestep.check_step("nadam", *given, **optimizer.param_groups[0] | changes).verdict
        for changes in ({}, {"momentum_decay": 5e-3})
    ]
    assert verdicts == ["pass", "fail"]


def test_optax_follows_its_dialect_in_an_audit_with_no_argument():
    optax, jnp = pytest.importorskip("optax"), pytest.importorskip("jax.numpy")
    audit, param = truestep.audit_optax(optax.nadam, learning_rate=0.125), jnp.array(START)
    state = audit.init(param)
    for grad in GRADS:
        updates, state = audit.update(jnp.array(grad), state, param)
        param = optax.apply_updates(param, updates)
    audit.report.assert_passed()
    assert param.tolist() == pytest.approx(WORKED["nadam@optax"], abs=1e-5)


@pytest.mark.full
def test_keras_follows_its_dialect_and_its_unnamed_product_is_found():
    pytest.importorskip("jax")
    without = ["mixed-dtypes", "accumulation"]
    (row,) = truestep.check(
        "keras", rule="nadam", dtype="float32", without=without, budget=0
    ).results
    assert (row.name, row.verdict) == ("nadam@keras", "pass")
    assert not any("long run" in each for each in row.notes)
