"""Stochastic rounding and Kahan summation under an audit, at a fine-tune's learning rate."""

import ml_dtypes
import numpy as np
import pytest
import torch
from audit_support import NAMED, audited, parameters

import truestep
from truestep.auditing.stochastic import _Track
from truestep.impl import optim as ours
from truestep.spec.equations import define_rule, mean

STOCHASTIC = {"profile": "rounding=stochastic"}
TOLD = {"rule": "adamw", "names": NAMED}


def weights(*shapes, dtype=torch.bfloat16):
    return [torch.nn.Parameter((x.detach() / 20).to(dtype)) for x in parameters(*shapes)]


class Storing(torch.optim.Optimizer):
    """AdamW in float32, whose result goes to `store(param, value, state)`."""

    def __init__(self, params, lr=2e-5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, options)

    @torch.no_grad()
    def step(self):
        lr, (b1, b2), eps, decay = map(self.defaults.get, ("lr", "betas", "eps", "weight_decay"))
        for p in self.param_groups[0]["params"]:
            state, g = self.state[p], p.grad.float()
            t = state["step"] = state.get("step", 0) + 1
            m = state["exp_avg"] = b1 * state.get("exp_avg", 0) + (1 - b1) * g
            v = state["exp_avg_sq"] = b2 * state.get("exp_avg_sq", 0) + (1 - b2) * g * g
            direction = m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + eps)
            self.store(p, p.float() * (1 - lr * decay) - lr * direction, state)


def storing(store, params=None, **options):
    optimizer = Storing(params or weights((64, 64)), **options)
    optimizer.store = store
    return optimizer


def cutting(carry):
    """Adds `carry(bits)` to the float32 value's bits, and drops the lower 16."""

    def store(p, value, state):
        bits = value.view(torch.int32)
        p.copy_(((bits + carry(bits)) & -65536).view(torch.float32))

    return store


def drawn(most, seeds=None, least=0):
    generator = torch.Generator().manual_seed(0)

    def carry(bits):
        if seeds:
            generator.manual_seed(seeds())
        return torch.randint(least, most, bits.shape, generator=generator, dtype=torch.int32)

    return carry


@pytest.mark.parametrize(
    ("carry", "fault"),
    [
        pytest.param(lambda bits: 0, "biased", id="truncation"),
        pytest.param(lambda bits: 32768, "absent", id="nearest"),
        pytest.param(lambda bits: (bits > 0).int() * 65535, "biased", id="upward"),
        pytest.param(drawn(256), "biased", id="the low 8 bits alone"),
        pytest.param(drawn(49152, least=16384), "biased", id="half as wide"),
        pytest.param(drawn(65536, lambda: 1), "biased", id="one seed in every step"),
    ],
)
def test_a_store_that_is_not_fair_fails(carry, fault, tmp_path):
    report = audited(storing(cutting(carry)), 100, cases=tmp_path, **TOLD, **STOCHASTIC)
    assert (report.verdict, report.failure.tensor) == ("fail", "param 0")
    assert report.failure.problem.startswith(f"stochastic rounding is {fault}")
    assert report.failure.problem in str(report)
    assert report.as_dict()["results"][0]["counterexample"]["kind"] == "wrong value"
    assert report.failure.case is None and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("dtype", "sample"), [(torch.bfloat16, None), (torch.float16, 2000)])
def test_torchs_own_adamw_fails_since_it_rounds_to_nearest(dtype, sample):
    optimizer = torch.optim.AdamW(weights((64, 64), dtype=dtype), 2e-5, eps=1e-3, fused=True)
    report = audited(optimizer, 100, sample=sample, **STOCHASTIC)
    assert "stochastic rounding is absent" in report.failure.problem


def test_one_unfair_tensor_among_fair_ones_is_named():
    fair, params = cutting(drawn(65536)), weights((64, 64), 1500)
    optimizer = storing(lambda p, x, _: p.copy_(x) if p is params[1] else fair(p, x, _), params)
    assert audited(optimizer, 100, **TOLD, **STOCHASTIC).failure.tensor == "param 1"


def test_torchaos_passes_and_a_small_tensor_is_named_as_untested():
    from torchao.optim import _AdamW

    optimizer = _AdamW(weights((64, 64), 8), 2e-5, bf16_stochastic_round=True)
    with torch.random.fork_rng([]), torch.compiler.set_stance("force_eager"):
        torch.manual_seed(0)
        report = audited(optimizer, 4, ignore="bf16_stochastic_round", **TOLD, **STOCHASTIC)
    report.assert_passed()
    assert "not tested in param 1" in report.notes[0]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_ours_passes(dtype):
    generator = np.random.default_rng(0)
    param = (generator.normal(size=4096) / 20).astype(dtype)
    optimizer = ours.SGD([param], lr=2e-5, rounding="stochastic")
    with truestep.audit(optimizer, cases=None) as audit:
        for _ in range(4):
            optimizer.step([generator.normal(size=4096).astype(dtype)])
    audit.report.assert_passed()


def test_tensors_may_share_their_random_bits():
    optimizer = storing(None, weights(2048) + weights(2048) + weights(2048))
    optimizer.store = cutting(drawn(65536, lambda: optimizer.state[first]["step"]))
    first = optimizer.param_groups[0]["params"][0]
    audited(optimizer, 3, **TOLD, **STOCHASTIC).assert_passed()


@pytest.mark.parametrize(("shape", "lr"), [(16, 1e-3), (512, 4.0)], ids=["few", "huge"])
def test_steps_that_cannot_tell_earn_no_pass(shape, lr):
    """A huge step's own error is many ulps, so its rounding is hidden."""
    optimizer = storing(cutting(lambda bits: 32768), weights(shape), lr=lr)
    report = audited(optimizer, 2, **TOLD, **STOCHASTIC)
    assert report.verdict == "undecided"
    assert "audit more steps" in report.results[0].reason


def test_a_long_run_raises_no_false_alarm_and_shows_a_slight_bias():
    """The values are known exactly here, so no slack in their bounds can help."""
    format, generator = truestep.get_format("bfloat16"), np.random.default_rng(0)
    tracks, positions = {1.0: _Track(1000), 0.95: _Track(1000)}, np.arange(1000)
    for _ in range(1000):
        shares, draws = generator.random((2, 1000))
        value = 1 + shares / 128
        for rate, track in tracks.items():
            track.add(positions, value, value, 1 + (draws < rate * shares) / 128, format)
        assert tracks[1.0].fault() is None
    assert tracks[1.0].is_tested and "biased" in tracks[0.95].fault()


@pytest.mark.parametrize(("carry", "verdict"), [(drawn(65536), "pass"), (lambda _: 32768, "fail")])
def test_a_rule_that_reduces_over_its_tensor_is_tested_too(carry, verdict):
    @define_rule()
    def rule(p, g, state, *, lr=1e-3):
        return p - lr * (g - mean(g)), {}

    class Centred(torch.optim.Optimizer):
        def __init__(self, params, lr=2e-5):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                g = p.grad.float()
                cutting(carry)(p, p.float() - self.defaults["lr"] * (g - g.mean()), None)

    told = {"rule": rule, "names": NAMED, "profile": "rounding=stochastic,compute=float32"}
    assert audited(Centred(weights(2048)), 3, **told).verdict == verdict


@pytest.mark.parametrize(
    ("carry", "leaning"),
    [
        (lambda bits: 0, "toward zero"),
        (lambda bits: (bits > 0).int() * 65535, "upward"),
        (lambda bits: 32768, None),
    ],
)
def test_under_rounding_to_nearest_a_bias_within_the_bound_is_a_hazard(carry, leaning):
    """AdamW may round its decay apart, so its bound has room for an ulp."""
    report = audited(storing(cutting(carry), weights(512), lr=1e-3), 5, **TOLD)
    effects = [each.effect for each in report.hazards if each.kind == "biased error"]
    assert report.verdict == "pass"
    assert [f"ulp {leaning} in each step" in each for each in effects] == [True] * bool(leaning)


def kahan(reads, writes):
    def store(p, value, state):
        lacking = state.setdefault("lacking", torch.zeros_like(p))
        whole = value + lacking.float() * reads
        p.copy_(whole)
        lacking.copy_((whole - p.float()) * writes)

    return store


@pytest.mark.parametrize(
    ("reads", "writes", "verdict"), [(1, 1, "pass"), (0, 1, "fail"), (1, 0, "fail")]
)
def test_a_compensation_must_be_written_and_read(reads, writes, verdict):
    told = {"rule": "adamw", "names": {**NAMED, "compensation": "lacking"}}
    optimizer = storing(kahan(reads, writes), weights(64))
    assert audited(optimizer, 3, profile="rounding=kahan", **told).verdict == verdict


def test_an_optimizer_with_no_compensation_gets_no_pass():
    own = audited(torch.optim.AdamW(weights(16), 2e-5), profile="rounding=kahan")
    assert (own.verdict, own.failure.output) == ("fail", "compensation")
    # Another class may keep it outside its state.
    optimizer = storing(cutting(lambda bits: 32768), weights(16))
    assert audited(optimizer, profile="rounding=kahan", **TOLD).verdict == "skip"
