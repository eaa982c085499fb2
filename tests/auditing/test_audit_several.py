"""Several optimizers in one audit, and many tensors over many steps."""

import numpy as np
import pytest
import torch
from audit_support import NAMED, audited, fill_gradients, meddling, move, parameters, reasons

import truestep
from truestep.impl import optim as ours

optim = torch.optim


def run(optimizers, stepped=None, steps=3, **options):
    with truestep.audit(optimizers, cases=None, **options) as audit:
        for step in range(steps):
            for each in stepped or optimizers:
                fill_gradients(each, step)
                each.step()
    return audit.report


def model_of(*names):
    return torch.nn.ParameterDict(dict(zip(names, parameters(*[3] * len(names)), strict=True)))


def test_a_parameter_is_uncovered_only_if_no_optimizer_holds_it():
    model = model_of("a", "b", "both", "loose")
    pair = [optim.SGD([model["a"], model["both"]], 0.1), optim.AdamW([model["b"], model["both"]])]
    report = run(pair, model=model, every=2)
    assert [(x.tensor, x.steps) for x in report.skipped] == [("loose", 2)]
    assert [(x.subject, x.verdict, x.cases) for x in report.results] == [
        ("sgd", "pass", 2),
        ("adamw", "pass", 2),
    ]
    assert (report.target, report.steps, report.audited_steps) == ("SGD and AdamW", 3, 2)


def test_a_fault_of_the_second_is_named():
    a, b = parameters(3, 3)
    pair = optim.SGD([a], 0.1), meddling([b], lambda step: move(b, 1, 100 * (step == 2)))
    bad = run(pair, rule=[None, "adamw"], names=[None, NAMED]).failure
    assert (bad.step, bad.tensor, bad.index) == (2, "param 1", (1,))


def test_an_optimizer_that_never_steps_is_no_pass():
    pair = [optim.SGD([each], 0.1) for each in parameters(3, 3)]
    report = run(pair, pair[:1])
    assert (report.verdict, reasons(report)) == (
        "undecided",
        {"param 1": "its optimizer took no step"},
    )


def test_two_of_ours():
    model = {name: np.ones(2) for name in ("a", "b", "loose")}
    pair = [ours.SGD([model["a"]], lr=0.5), ours.Adam([model["b"]])]
    with truestep.audit(pair, model=model) as audit:
        for each in pair:
            each.step([np.ones(2)])
    assert [x.verdict for x in audit.report.results] == ["pass", "pass"]
    assert list(reasons(audit.report)) == ["loose"]


def test_lists_that_make_no_sense():
    sgd = optim.SGD(parameters(2))
    for optimizers, options, message in (
        ([], {}, "at least one"),
        ([sgd, sgd], {}, "only once"),
        ([sgd, ours.SGD([np.ones(1)])], {}, "not both"),
        ([sgd], {"rule": ["sgd", "adam"]}, "one entry for each"),
        ([sgd, optim.SGD(parameters(2))], {"names": [None, {"m": "x"}]}, "unknown sgd option"),
    ):
        with pytest.raises(truestep.UsageError, match=message):
            truestep.audit(optimizers, **options)
    assert not sgd._optimizer_step_pre_hooks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_step_that_is_not_measured_still_judges_every_element(dtype):
    params = parameters((4, 5), 7, (3, 3), (), dtype=dtype)

    def meddle(step):
        params[2][2, 1] *= 1 + 30 * torch.finfo(dtype).eps * (step == 7)

    report = audited(meddling(params, meddle, eps=1e-3), 7, rule="adamw", names=NAMED)
    assert (report.failure.step, report.failure.tensor) == (7, "param 2")
    assert report.failure.index == (2, 1) and report.results[0].elements >= 6 * 3 * 37


def test_one_element_is_found_in_a_large_float16_tensor():
    (p,) = parameters((600, 500), dtype=torch.float16)
    optimizer = meddling([p], lambda step: p[400, 7].mul_(1 + 0.03 * (step == 3)), eps=1e-3)
    bad = audited(optimizer, 3, rule="adamw", names=NAMED).failure
    assert (bad.step, bad.index) == (3, (400, 7))


def test_a_tensor_that_diverges_in_such_a_step_is_no_pass():
    a, b = parameters(500, 2)
    report = audited(optim.SGD([a, b], 0.1), 7, lambda step: step == 6 and b.grad.fill_(torch.nan))
    assert reasons(report) == {"param 1": "over 1% of its elements have no finite bound"}


def test_steps_in_which_nothing_moved_do_not_vouch_for_later_ones():
    (p,) = parameters(4)
    optimizer = optim.SGD([p], lr=1e-12)
    report = audited(optimizer, 7, lambda step: p.grad.mul_(step == 6))
    assert "would also conform unchanged" in report.results[0].reason


def test_one_count_among_many_is_wrong():
    params = parameters(3, 3, 3)
    optimizer = meddling(params, lambda step: optimizer.state[params[1]]["step"].add_(step == 2))
    bad = audited(optimizer, 2, rule="adamw", names=NAMED).failure
    assert (bad.tensor, bad.problem) == ("param 1", "the step count is 3, not 2")
