"""`truestep.torch_optim`, as a user of torch's optimizers meets it."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import truestep
from truestep import UsageError, torch_optim

NAMES = [each for each in torch_optim.__all__ if each != "Optimizer"]
SHARED = [each for each in NAMES if hasattr(torch.optim, each)]
OPTIONS = {"SGD": {"lr": 0.1, "momentum": 0.9}, "Muon": {"lr": 0.02}}


def parameters(dtype=torch.float64, device="cpu"):
    """The second is not contiguous."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(5, 7, generator=generator), torch.randn(3, 4, generator=generator).T
    return [nn.Parameter(each.to(device, dtype)) for each in values]


def build(module, name, params=None, **options):
    return getattr(module, name)(params or parameters(), **OPTIONS.get(name, {}) | options)


def params_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def train(optimizer, steps=range(3), after=lambda: None):
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for each in params_of(optimizer):
            each.grad = torch.randn(each.shape, generator=generator).to(each)
        optimizer.step()
        after()
    return torch.cat([each.detach().flatten() for each in params_of(optimizer)])


def assert_alike(name, got, wanted):
    """torch keeps some scalars in float32, and iterates Muon in bfloat16."""
    limit = {"Muon": 3e-3, "NAdam": 1e-8, "ASGD": 1e-8}.get(name, 1e-13)
    assert (
        (got - wanted).abs().max() < limit < (got - train(build(torch.optim, name), ())).abs().max()
    )


@pytest.mark.parametrize("name", SHARED)
def test_it_steps_as_torchs_does_under_a_scheduler(name):
    def run(module):
        optimizer = build(module, name)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        return train(optimizer, range(7), scheduler.step)

    assert_alike(name, run(torch_optim), run(torch.optim))


def test_a_scheduler_may_cycle_the_betas():
    def run(module):
        optimizer = module.AdamW(parameters())
        return train(optimizer, range(7), torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 9).step)

    assert_alike("AdamW", run(torch_optim), run(torch.optim))


def through_a_file(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("order", [(torch_optim, torch.optim), (torch.optim, torch_optim)])
@pytest.mark.parametrize("name", SHARED)
def test_a_state_dict_moves_to_and_from_torchs_class(name, order):
    first = build(order[0], name)
    train(first)
    second = build(order[1], name, copy.deepcopy(params_of(first)))
    second.load_state_dict(through_a_file(first))
    assert_alike(name, train(second, range(3, 6)), train(first, range(3, 6)))


@pytest.mark.parametrize("rounding", ["nearest", "kahan", "stochastic"])
@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_or_copied_run_is_bit_for_bit_the_same(name, rounding):
    storage = {"rounding": rounding, "state_dtype": torch.float32}
    first = build(torch_optim, name, parameters(torch.bfloat16), **storage)
    train(first)
    second = build(torch_optim, name, copy.deepcopy(params_of(first)))
    second.load_state_dict(through_a_file(first))
    others = second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    wanted = train(first, range(3, 6))
    assert all(torch.equal(train(each, range(3, 6)), wanted) for each in others)


@pytest.mark.parametrize("name", NAMES)
def test_an_audit_passes_it(name):
    optimizer = build(torch_optim, name, parameters(torch.float32))
    with truestep.audit(optimizer, cases=None) as audit:
        train(optimizer)
    audit.report.assert_passed()


@pytest.mark.sampled(16)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_suite_passes_it(name, dtype):
    report = truestep.check(getattr(torch_optim, name), rule=name.lower(), dtype=dtype, budget=0)
    assert [each.verdict for each in report.results] == ["pass"]


@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_small_updates_arrive_and_an_audit_passes_them(rounding):
    """Without the second tensor, no single step could be told from none."""
    param, quick = (nn.Parameter(torch.full((x,), 1.5, dtype=torch.bfloat16)) for x in (4096, 300))
    optimizer = torch_optim.SGD([param, quick], 2**-10, rounding=rounding)
    with truestep.audit(optimizer, cases=None) as audit:
        for _ in range(64):
            param.grad, quick.grad = torch.ones_like(param), torch.full_like(quick, 37)
            optimizer.step()
    assert param.double().mean().item() == pytest.approx(23 / 16, abs=0.002)
    audit.report.assert_passed()


def test_a_grad_scaler_unscales_and_skips():
    def run(module):
        (param, _), scaler = parameters(torch.float32), torch.amp.GradScaler("cpu")
        optimizer = module.SGD([param], 0.5)
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(param.sum() * factor).backward()
            scaler.step(optimizer), scaler.update()
        return param.detach(), scaler.get_scale()

    (ours, scale), (theirs, _) = run(torch_optim), run(torch.optim)
    assert torch.equal(ours, theirs) and scale == 2**15


def test_it_steps_torchs_own_memory_and_follows_a_move():
    model = nn.Linear(3, 2)
    optimizer, place = torch_optim.AdamW(model.parameters()), model.weight.data_ptr()
    twin = torch.optim.AdamW(copy.deepcopy(model).parameters())
    train(optimizer), train(twin)
    assert model.weight.data_ptr() == place
    for each in (optimizer, twin):
        param = params_of(each)[0]
        param.data = param.data.clone()
        each.state[param]["exp_avg"] = torch.ones(2, 3)
        each.state[params_of(each)[1]]["step"] += 5
        each.add_param_group({"params": [nn.Parameter(torch.ones(2))], "lr": 0.5})
    torch.testing.assert_close(train(optimizer), train(twin), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_may_change_their_place_their_layout_and_their_presence(dtype):
    forms = [
        lambda x: x,
        lambda x: x.clone(),
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand_as(x),
        lambda x: torch.cat([x, x])[1:4],
        lambda x: None,
    ]
    params = [nn.Parameter(torch.zeros(3, 3, dtype=dtype)) for _ in range(2)]
    optimizer, wanted = torch_optim.SGD(params, 1), torch.zeros(2, 3, 3)
    generator = torch.Generator().manual_seed(0)
    for pair in itertools.product(forms, forms, range(2)):
        for at, param in enumerate(params):
            param.grad = pair[at](torch.randint(-2, 3, (3, 3), generator=generator).to(dtype))
            wanted[at] -= 0 if param.grad is None else param.grad
        optimizer.step()
        assert torch.equal(torch.stack(params).float(), wanted)


def test_it_keeps_no_gradient_alive():
    optimizer = torch_optim.Adam(params := parameters())
    train(optimizer)
    memory = StorageWeakRef(params[0].grad.untyped_storage())
    optimizer.zero_grad()
    assert memory.expired()


def test_a_live_one_can_be_compared():
    model, batches = nn.Linear(4, 2), [(torch.randn(8, 4), torch.randn(8, 2))]
    optimizer = torch_optim.AdamW(model.parameters())
    before = train(optimizer).clone()
    optimizer.zero_grad()
    given = {"loss": nn.MSELoss(), "optimizer": optimizer, "formats": "float32", "steps": 2}
    assert truestep.compare(model, batches, **given).recipes[0].error.update.value > 10
    assert torch.equal(train(optimizer, ()), before)


def test_autograd_notices_a_step_between_a_forward_and_its_backward():
    optimizer = torch_optim.SGD(params := parameters(), 0.1)
    loss = (params[0] ** 2).sum()
    train(optimizer, range(1))
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_parameter_with_no_gradient_gets_no_state_and_a_closure_gives_the_loss():
    optimizer = torch_optim.Adam(params := parameters())

    def closure():
        (loss := params[0].sum()).backward()
        return loss

    assert optimizer.step(closure).item() == parameters()[0].sum().item()
    assert list(optimizer.state) == params[:1] and torch.equal(params[1], parameters()[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be at least 0"),
        ({"rounding": "kahn"}, "did you mean 'kahan'"),
        ({"state_dtype": "e8m10"}, "unknown state_dtype"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        torch_optim.AdamW(parameters(), **options)


def test_a_sparse_gradient_is_refused_and_changes_nothing():
    optimizer = torch_optim.Adam(params := parameters())
    params[0].grad, params[1].grad = torch.ones_like(params[0]), params[1].detach().to_sparse()
    with pytest.raises(UsageError, match="sparse"):
        optimizer.step()
    assert all(map(torch.equal, params, parameters()))


@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_it_steps_as_on_the_cpu(gpu, name):
    got, wanted = (train(build(torch_optim, name, parameters(device=x))) for x in ("cuda", "cpu"))
    torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rounding", ["nearest", "kahan", "stochastic"])
def test_on_a_gpu_it_waits_for_torchs_stream_and_gives_the_cpus_bits(gpu, rounding):
    def run(device):
        params = parameters(torch.bfloat16, device)
        optimizer = torch_optim.AdamW(params, lr=0.01, rounding=rounding)
        for step in range(3):
            grads = [torch.full_like(x, step + 1.0) for x in params]
            if device == "cuda":
                torch.cuda._sleep(10**7)  # the gradients are written only after this
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad * param.detach()
            optimizer.step()
        return [each.detach().cpu() for each in params]

    with torch.cuda.stream(torch.cuda.Stream()):
        got = run("cuda")
    assert all(map(torch.equal, got, run("cpu")))
