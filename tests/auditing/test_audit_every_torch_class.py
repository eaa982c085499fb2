"""Each class in torch.optim is audited with no argument, and a step that is too long fails."""

import pytest
import torch

import truestep

CLASSES = [
    each
    for each in vars(torch.optim).values()
    if isinstance(each, type) and each is not torch.optim.Optimizer
]


def audited(make, dtype=torch.float32, steps=7, sparse=False, after=None, **arguments):
    """`after` may change the optimizer at the end of each step, before the audit looks."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(48, 128, False), torch.nn.Tanh(), torch.nn.Linear(128, 32, False)
    model = torch.nn.Embedding(90, 32, sparse=True) if sparse else torch.nn.Sequential(*layers)
    inputs = torch.randint(90, (64,)) if sparse else torch.randn(64, 48, dtype=dtype)
    optimizer, targets = make(model.to(dtype).parameters()), torch.randn(64, 32, dtype=dtype)
    old = []

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        (loss := (model(inputs) - targets).square().mean()).backward()
        return loss

    with truestep.audit(optimizer, model=model, cases=None, **arguments) as audit:
        if after:
            hook = optimizer.register_step_post_hook(lambda *_: after(optimizer, old))
            optimizer._optimizer_step_post_hooks.move_to_end(hook.id, last=False)
        for _ in range(steps):
            old[:] = [each.detach().clone() for each in model.parameters()]
            with torch.compiler.set_stance("force_eager"):
                optimizer.step(closure)
    return audit.report


def longer(factor):
    def after(optimizer, old):
        params = (each for group in optimizer.param_groups for each in group["params"])
        for param, before in zip(params, old, strict=True):
            param.detach().lerp_(before, 1 - factor)

    return after


@pytest.mark.parametrize("kind", CLASSES, ids=lambda each: each.__name__)
def test_each_class_passes_and_a_longer_step_fails(kind):
    sparse, steps = kind is torch.optim.SparseAdam, 2 if kind is torch.optim.LBFGS else 7
    report = audited(kind, sparse=sparse, steps=steps)
    assert (report.verdict, report.audited_steps) == ("pass", steps), report
    factor = 1.1 if kind is torch.optim.Muon else 1.01
    report = audited(kind, sparse=sparse, after=longer(factor))
    assert (report.verdict, report.failure.step, report.errors) == ("fail", 1, [])


def test_rprop_starts_from_the_rate_of_its_group():
    report = audited(lambda params: torch.optim.Rprop([{"params": params, "lr": 0.003}]), steps=2)
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("module", "name", "rule"),
    [
        ("torchao.optim", "AdamW8bit", "adamw"),
        ("transformers.optimization", "Adafactor", "adafactor@transformers"),
    ],
)
def test_another_librarys_step_that_is_one_percent_long_fails(module, name, rule):
    kind = getattr(pytest.importorskip(module), name)
    report = audited(kind, steps=2)
    assert (report.verdict, report.results[0].name) == ("pass", rule)
    assert audited(kind, after=longer(1.01)).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("iterations", [1, 7])
def test_lbfgs_passes(dtype, search, iterations):
    options = {"max_iter": iterations, "max_eval": 25, "history_size": 5, "line_search_fn": search}
    report = audited(lambda params: torch.optim.LBFGS(params, 0.5, **options), dtype, steps=4)
    assert (report.verdict, report.results[0].subject) == ("pass", "lbfgs"), report
    assert {"d", "param", "old_stps", "old_dirs", "ro"} <= report.results[0].resolution.keys()


@pytest.mark.parametrize("name", ["d", "t", "H_diag", "ro", "old_stps", "old_dirs"])
def test_lbfgs_fails_on_state_that_is_one_percent_off(name):
    def after(optimizer, old):
        (state,) = optimizer.state.values()
        holder, key = (state[name], 1) if isinstance(state[name], list) else (state, name)
        holder[key] = holder[key] * 1.01

    report = audited(lambda params: torch.optim.LBFGS(params, max_iter=4), after=after)
    assert report.verdict == "fail"
    assert report.failure.problem.startswith(name)
