"""Small runs, and optimizers with and without faults."""

import torch

import truestep

# Vouching for the state spares a test the probing.
NAMED = {"step": "step"}


def parameters(*shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(each, generator=generator) for each in shapes)
    return [torch.nn.Parameter(each.to(device, dtype)) for each in values]


def fill_gradients(optimizer, seed):
    generator = torch.Generator().manual_seed(100 + seed)
    for group in optimizer.param_groups:
        for each in group["params"]:
            each.grad = torch.randn(each.shape, generator=generator).to(each.device, each.dtype)


def audited(optimizer, steps=2, before=lambda step: None, **options):
    with truestep.audit(optimizer, **{"cases": None, **options}) as audit:
        for step in range(steps):
            fill_gradients(optimizer, step)
            before(step)
            optimizer.step()
    assert not audit.report.errors and all(each.remedy for each in audit.report.skipped)
    return audit.report


def reasons(report):
    return {each.tensor: each.reason for each in report.skipped}


class MyAdam(torch.optim.Optimizer):
    """Right, with names of its own."""

    def __init__(self, params, lr=0.1, betas=(0.9, 0.99), eps=1e-3, cautious=False):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "cautious": cautious})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(t=0, m=torch.zeros_like(p), v=torch.zeros_like(p))
                state["t"] += 1
                torch.rand(1)
                p -= group["lr"] * self.direction(p.grad, state, *group["betas"], group["eps"])

    def direction(self, g, state, b1, b2, eps):
        m, v = state["m"].lerp_(g, 1 - b1), state["v"].lerp_(g * g, 1 - b2)
        return m / (1 - b1 ** state["t"]) / ((v / (1 - b2 ** state["t"])).sqrt() + eps)


MY_NAMES = {"exp_avg": "m", "exp_avg_sq": "v", "step": "t"}


class EarlyEps(MyAdam):
    def direction(self, g, state, b1, b2, eps):
        return super().direction(g, state, b1, b2, eps / (1 - b2 ** state["t"]) ** 0.5)


class Meddling(torch.optim.AdamW):
    """Calls `meddle(step)` at the end of each step."""

    calls = 0

    def step(self):
        super().step()
        self.calls += 1
        with torch.no_grad():
            self.meddle(self.calls)


def meddling(params, meddle, **options):
    torch.optim.AdamW(parameters(1))  # so that the base's step has hooks as well
    optimizer = Meddling(params, **options)
    optimizer.meddle = meddle
    return optimizer


def move(tensor, index, ulps):
    tensor.detach().view(torch.int32)[index] += ulps
