"""A gradient that serves two steps fails, and no way of clearing or replacing one does."""

import copy
import pickle

import pytest
import torch

import truestep

clip_norm, clip_value = torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_


class Loop:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(3, 20), torch.nn.Linear(20, 1))
        self.params = list(self.model.parameters())
        self.optimizer = torch.optim.SGD(self.params, lr=0.01)

    def loss(self):
        return self.model(torch.randn(4, 3)).square().mean()

    def backward(self):
        self.loss().backward()

    def gradients(self):
        return zip(self.params, torch.autograd.grad(self.loss(), self.params), strict=True)

    def run(self, *actions, steps=3, **options):
        with truestep.audit(self.optimizer, model=self.model, cases=None, **options) as audit:
            for _ in range(steps):
                for each in actions:
                    each(self)
        assert not audit.report.errors
        return audit.report


backward = Loop.backward


def step(loop):
    loop.optimizer.step()


def zero(loop):
    loop.optimizer.zero_grad()


def zero_behind_the_version(loop):
    for each in loop.params:
        each.grad.data.mul_(0)


def assign(loop):
    for each, grad in loop.gradients():
        each.grad = grad


def copy_in(loop):
    for each, grad in loop.gradients():
        each.grad = grad if each.grad is None else each.grad.copy_(grad)


def step_with_closure(loop):
    loop.optimizer.step(lambda: (zero(loop), backward(loop)))


RIGHT = {
    "to none": (zero, backward, step),
    "to zeros": (backward, step, lambda x: x.optimizer.zero_grad(set_to_none=False)),
    "by the model": (backward, step, lambda x: x.model.zero_grad()),
    "through data": (backward, step, zero_behind_the_version),
    "micro-batches": (backward, backward, backward, step, zero_behind_the_version),
    "closure": (step_with_closure,),
    "assigned": (assign, step),
    "copied": (copy_in, step),
    "copied, then added to": (copy_in, backward, step),
    "added to, then assigned": (backward, assign, step),
    "added to, then copied": (backward, copy_in, step),
    "added to, then cleared, as in a GAN": (zero, backward, step, backward),
    "looked at before it is cleared": (zero, backward, step, lambda x: list(x.gradients())),
    "two steps on one backward": (zero, backward, step, step),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    report = Loop().run(*RIGHT[name])
    report.assert_passed()
    assert bool(report.notes) == (name in ("added to, then assigned", "added to, then copied"))


WRONG = {
    "plain": (backward, step),
    "micro-batches": (backward, backward, step),
    "clipped by norm": (backward, lambda x: clip_norm(x.params, 0.01), step),
    "clipped by value": (backward, lambda x: clip_value(x.params, 0.01), step),
    "divided anew": (backward, lambda x: [setattr(p, "grad", p.grad / 3) for p in x.params], step),
    "closure": (lambda x: x.optimizer.step(x.backward),),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_missing_zero_grad_fails(name):
    report = Loop().run(*WRONG[name])
    assert (report.verdict, report.failure.step, report.failure.tensor) == ("fail", 2, "0.weight")
    assert "nor were those of 3 more" in report.failure.problem and "zero_grad()" in str(report)
    assert report.as_dict()["failures"][0]["case"] is None


def test_a_few_overwritten_elements_are_not_taken_for_clipped_ones():
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.ones(size)) for size in (1, 2, 3) * 20]
    with truestep.audit(optimizer := torch.optim.SGD(params), cases=None) as audit:
        for _ in range(3):
            sum((each * torch.rand_like(each)).sum() for each in params).backward()
            for each in params:
                each.grad.uniform_()
            optimizer.step()
    audit.report.assert_passed()


def test_one_parameter_of_one_element_is_missed():
    def zero_most(loop):
        for each in loop.params[:-1]:
            each.grad = None

    failure = Loop().run(zero_most, backward, step).failure
    assert str(failure) == "step 2, 1.bias: its gradient was not cleared since the last step"


def test_a_gradient_that_no_later_backward_reaches():
    def first_layer_only(loop):
        loop.model[0].zero_grad()
        loop.model[0](torch.randn(3)).sum().backward()

    assert Loop().run(backward, step, first_layer_only, step, steps=1).failure.tensor == "1.weight"


def test_only_the_audited_steps_are_checked_and_it_can_be_allowed():
    assert Loop().run(backward, step, steps=5, every=3).failure.step == 4
    Loop().run(*RIGHT["to zeros"], steps=5, every=3).assert_passed()
    Loop().run(backward, step, ignore="zero_grad").assert_passed()


def test_an_embedding_whose_gradient_is_nearly_all_zeros():
    table = torch.nn.Embedding(5000, 2)
    with truestep.audit(optimizer := torch.optim.SGD(table.parameters()), cases=None) as audit:
        for row in (17, 4001):
            table(torch.tensor(row)).sum().backward()
            optimizer.step()
    assert "not cleared" in audit.report.failure.problem


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clears", [False, True])
def test_under_a_grad_scaler(fused, clears):
    loop, scaler = Loop(), torch.amp.GradScaler("cpu", init_scale=1000.0)
    loop.optimizer = torch.optim.AdamW(loop.params, fused=fused)
    factors = iter([1, torch.inf if clears else 1, 1])

    def scaled_step(loop):
        scaler.scale(loop.loss() * next(factors)).backward()
        scaler.step(loop.optimizer)
        scaler.update()

    report = loop.run(scaled_step, *[zero] * clears)
    assert report.verdict == ("pass" if clears else "fail")


def test_the_hooks_are_not_copied_and_go_with_the_audit(recwarn):
    loop = Loop()
    loop.run(zero, backward, step, lambda x: (pickle.dumps(x.model), copy.deepcopy(x.model)))
    assert not any(x._backward_hooks or x._post_accumulate_grad_hooks for x in loop.params)
    assert not recwarn
