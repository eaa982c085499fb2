"""`check_gradients` on torch models: correct loops pass, and it leaves everything as it was."""

import copy
import random

import numpy as np
import pytest
import torch
from gradient_support import MODELS, RECIPES, accumulate, built, loss_of, small, split
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from truestep import UsageError, check_gradients


def row(*arguments, **options):
    (result,) = check_gradients(*arguments, **options).results
    return result


def check_a_correct_loop(name, recipe, seed, count):
    dtype, autocast = RECIPES[recipe]
    model, batch = built(name, dtype, seed)
    model.train(count == 1 or "ResNet" not in name)
    accumulate(model, batch, count, autocast)
    found = row(model, batch, loss_of, autocast=autocast)
    assert found.verdict == "pass", found
    assert found.dtype == ("float32" if recipe == "float32" else "bfloat16")
    assert not any("does not run in float64" in each for each in found.notes)
    assert np.median([*found.resolution.values()]) < (1e-4 if recipe == "float32" else 0.4)
    # What it says it can resolve, it does not pass.
    worst = max(found.resolution, key=found.resolution.get)
    model.get_parameter(worst).grad *= 1 + 2 * found.resolution[worst]
    assert row(model, batch, loss_of, autocast=autocast).verdict != "pass"


@pytest.mark.sampled(5)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_correct_loop_passes(name, recipe):
    seed = len(name) + len(recipe)
    check_a_correct_loop(name, recipe, seed, (1, 4)[seed % 3 > 0])


@pytest.mark.full
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_correct_loop_passes_on_many_seeds(name, recipe):
    for seed in range(8):
        check_a_correct_loop(name, recipe, seed, (1, 2, 4, 8)[seed // 2])


def test_the_gradient_of_a_square_is_judged_by_its_true_value():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 3)
    for grad, verdict in ((24.0, "pass"), (24.01, "fail")):
        model.weight.grad = torch.tensor([[grad]])
        found = row(model, torch.tensor([[2.0]]), lambda output: output.square().sum())
        assert found.verdict == verdict
    assert (found.counterexample.true, found.counterexample.basis) == ("24", "noise")


def test_nothing_is_changed():
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.seen += 1
            self.last = x
            self.log.append(x)
            return super().forward(x.mul_(2))

    torch.manual_seed(0)
    model = Counting(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model.seen, x, other = torch.zeros(()), torch.randn(6, 3), nn.Linear(2, 1)
    model.log = []
    model[0].weight.grad = grad = torch.ones(4, 3)
    model[2].bias.register_post_accumulate_grad_hook(lambda _: pytest.fail("a hook ran"))

    def state():
        values = [*model.state_dict().values(), model.seen, x, grad, torch.get_rng_state()]
        held = [id(x) for p in (*model.parameters(), *other.parameters()) for x in (p, p.grad)]
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return [each.tolist() for each in values], held, [*vars(model), *model.log], generators

    before = state()
    for dropout in (0, 0.5):
        with torch.no_grad():
            row(model, x, lambda output, p=dropout: other(F.dropout(output, p)).square().mean())
        assert state() == before


def test_autocast_comes_from_the_context_and_is_named_when_forgotten():
    model, batch = small()
    with torch.autocast("cpu", torch.bfloat16):
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        assert row(model, batch, F.cross_entropy).verdict == "pass"
    assert "give autocast" in str(row(model, batch, F.cross_entropy).counterexample)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clipping_and_a_loss_scale(dtype):
    model, batch = built("LlamaForCausalLM", dtype, 1)
    accumulate(model, batch, 2, weights=[512, 512])
    for each in model.parameters():
        each.grad /= 1024
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.25) > 1
    found = row(model, batch, loss_of, max_norm=0.25)
    assert found.verdict == "pass" and "hides a wrong factor" in str(found)


def test_float16_with_a_scaler():
    model, batch = small()

    def loss(output, target):
        return F.cross_entropy(output, target) / 2**19

    with torch.autocast("cpu", torch.float16):
        (loss(model(batch[0]), batch[1]) * 2**20).backward()
        for each in model.parameters():
            each.grad /= 2**20
        assert row(model, batch, loss, loss_scale=2**20).verdict == "pass"
        assert "give the step's loss_scale" in row(model, batch, loss).reason
        model[0].bias.grad[0] = torch.inf
        assert "overflowed" in row(model, batch, loss, loss_scale=2**20).reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_zero_by_cancellation_passes_and_garbage_in_it_fails(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    batch = torch.randn(16, 5).to(dtype), torch.randint(3, (16,))
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    found = row(model, batch, F.cross_entropy)
    assert found.verdict == "pass" and "0.bias" not in found.resolution
    assert "held to its noise, in 0.bias" in str(found)
    model[0].bias.grad.copy_(model[1].bias.grad / 4)
    found = row(model, batch, F.cross_entropy, micro_batches=1)
    assert found.verdict == "fail" and "where the true one is zero" in found.reason


def test_an_unused_parameter_must_have_no_gradient():
    model, batch = small()
    model.spare = nn.Parameter(torch.ones(3))
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    assert row(model, batch, F.cross_entropy).verdict == "pass"
    model.spare.grad = torch.full((3,), 1e-4)
    assert row(model, batch, F.cross_entropy).counterexample.output == "spare"


def test_a_pass_that_could_not_have_failed_is_undecided():
    model, batch = small()
    assert "true gradient is zero" in row(model, batch[0], lambda output: 0 * output.sum()).reason
    model, x = nn.Linear(64, 8, bias=False).bfloat16(), torch.randn(256, 64).bfloat16()
    target = model(x).detach() + 0.002 * torch.randn(256, 8)  # the residual is of a rounding's size
    F.mse_loss(model(x).float(), target).backward()
    found = row(model, (x, target), lambda output, target: F.mse_loss(output.float(), target))
    assert found.verdict == "undecided" and "rounding" in found.reason


@pytest.mark.parametrize("count", [2, 32])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_micro_batches_that_cancel_or_repeat_do_not_alarm(count, is_repeated):
    torch.manual_seed(count)
    model, x = nn.Linear(16, 1).bfloat16(), torch.randn(1024, 16).bfloat16()
    y = torch.arange(1024)[:, None] // 512 * 1.0
    x, y = (each[:32].repeat(32, 1) if is_repeated else each for each in (x, y))

    def loss(output, target):
        return F.binary_cross_entropy_with_logits(output.float(), target)

    for inputs, target in zip(x.chunk(count), y.chunk(count), strict=True):
        (loss(model(inputs), target) / count).backward()
    assert row(model, (x, y), loss).verdict == "pass"


@pytest.mark.parametrize(
    "draw",
    [
        nn.Dropout(0.01),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.1)[0, 0],
        lambda x: x * random.random(),
        lambda x, own=torch.Generator(): x + torch.rand(x.shape, generator=own),  # noqa: B008
    ],
)
def test_random_draws_are_undecided(draw):
    model, (x, y) = small()
    F.cross_entropy(draw(model(x)), y).backward()
    found = row(model, (x, y), lambda output, target: F.cross_entropy(draw(output), target))
    assert found.verdict == "undecided" and "model.eval()" in found.reason


def test_batch_norm_over_micro_batches_is_undecided_but_a_factor_still_fails():
    model, batch = built("ResNetForImageClassification")
    accumulate(model, batch, 2)
    found = row(model, batch, loss_of)
    assert found.verdict == "undecided" and "evaluation mode" in found.reason
    assert row(model, batch, loss_of, micro_batches=1).verdict == "fail"
    model.zero_grad()
    accumulate(model, batch, 1, weights=[2])
    assert "2 times the true one" in row(model, batch, loss_of).reason


def test_a_forward_that_changes_the_next_is_undecided():
    model, (x, y) = small()
    nn.utils.spectral_norm(model[0])
    F.cross_entropy(model(x), y).backward()
    found = row(model, (x, y), F.cross_entropy)
    assert found.verdict == "undecided" and "keep state" in found.reason


def test_routing_that_rounding_flipped_does_not_alarm():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts, self.tilt = nn.Linear(8, 2), nn.Embedding(2, 8), 0

        def forward(self, x):
            scores = self.router(x)
            weights, chosen = (scores + torch.tensor([0, self.tilt])).softmax(1).topk(1)
            return (weights * x * self.experts(chosen[:, 0])).sum()

    torch.manual_seed(0)
    model, x = Routed(), torch.randn(6, 8)
    with torch.no_grad():  # a near tie in the first row
        first, second = model.router(x)[0]
        model.router.bias[1] += first - second - 2e-7
    verdicts = []
    for model.tilt in (0, 4e-7):
        model.zero_grad()
        model(x).backward()
        model.tilt = 0
        verdicts.append(row(model, x, lambda output: output))
    assert [each.verdict for each in verdicts] == ["pass", "undecided"]
    assert "flipped a choice" in verdicts[1].reason
    model.experts.weight.grad += 10
    assert row(model, x, lambda output: output).verdict == "fail"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_with_tied_weights(is_reentrant):
    model, batch = built("GPT2LMHeadModel", torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    accumulate(model, batch, 2)
    found = row(model, batch, loss_of)
    assert found.verdict == "pass" and "lm_head.weight" not in found.resolution
    assert not any("float64 (" in each for each in found.notes)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_model_is_not_compiled_again(backend):
    model, (x, y) = small()
    compiled = torch.compile(model, backend=backend)
    F.cross_entropy(compiled(x), y).backward()
    model[0].compile(backend=lambda *_: pytest.fail("it compiled"))
    found = row(compiled, (x, y), F.cross_entropy)
    assert found.verdict == "pass" and "0.weight" in found.resolution


def test_a_loss_may_hold_parameters_targets_and_another_model():
    model, (x, y) = small()
    weight, critic = model[0].weight, nn.Linear(3, 3)

    def loss(output):
        decay = weight.square().sum() + sum(each.square().sum() for each in model.parameters())
        return F.cross_entropy(checkpoint(critic, output, use_reentrant=False), y) + decay / 100

    loss(model(x)).backward()
    kept = copy.deepcopy([weight.grad, critic.weight.grad])
    assert row(model, x, loss).verdict == "pass"
    assert all(map(torch.equal, kept, [weight.grad, critic.weight.grad]))
    weight.grad[0, 0] += 1e-3
    assert row(model, x, loss).verdict == "fail"


def test_sparse_frozen_and_recurrent_parameters():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.lstm = nn.Embedding(20, 4, sparse=True), nn.LSTM(4, 5)

        def forward(self, tokens):
            return self.lstm(self.words(tokens).transpose(0, 1))[0].square().mean()

    torch.manual_seed(0)
    model, batch = Tagger(), {"tokens": torch.randint(20, (4, 6))}
    model.lstm.bias_hh_l0.requires_grad_(False)
    for each in split(batch, 2):
        (model(**each) / 2).backward()
    found = row(model, batch, lambda output: output)
    assert found.verdict == "pass" and "such as lstm.bias_hh_l0, not judged" in str(found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": 3}, "must be a torch module"),
        ({"model": nn.ReLU()}, "no parameter"),
        ({"model": nn.LazyLinear(3)}, "no values yet"),
        ({"model": nn.Linear(2, 3)}, "raised RuntimeError"),
        ({"model": nn.Linear(6, 3, dtype=torch.complex64)}, "only real"),
        ({"loss": None}, "needs a loss"),
        ({"loss": lambda output, target: output}, r"one real, not shape \(8, 3\)"),
        ({"loss": lambda output, target: output.sum().detach()}, "does not depend"),
        ({"max_norm": 0}, "max_norm must be above 0"),
        ({"autocast": True}, "autocast must be"),
        ({"micro_batches": 0}, "micro_batches"),
        ({"reduce_dtype": "int8"}, "reduce_dtype must be"),
        ({"grads": []}, "for JAX"),
    ],
)
def test_a_wrong_call_is_refused(change, message):
    model, batch = small()
    with pytest.raises(UsageError, match=message):
        check_gradients(**{"model": model, "batch": batch, "loss": F.cross_entropy} | change)
