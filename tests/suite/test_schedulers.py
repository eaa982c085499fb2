"""The libraries' schedules: correct code passes in each manner, and planted faults are caught."""

import math
from fractions import Fraction

import optax
import pytest
from reproductions import printed_by
from torch.optim import lr_scheduler as lrs
from transformers import optimization as hf

import truestep
from truestep import spec
from truestep.bounds.expected import expect
from truestep.core.profiles import resolve_profile
from truestep.impl.optim import schedules
from truestep.spec.optim.sequences import get_schedule
from truestep.training import LRSchedule

WARM_COSINE = "linear_lr+cosine_annealing_lr"
TENTH = {"options": {"start_factor": 0.1}}


def row(target, rule, **arguments):
    (result,) = truestep.check(target, rule=rule, **arguments).results
    return result


def clamped(step, lr, warmup_steps, total_steps, min_lr):
    if step < warmup_steps:
        return step / warmup_steps * lr
    done = min(1, (step - warmup_steps) / max(1, total_steps - warmup_steps))
    return lr - (lr - min_lr) * math.sin(math.pi * done / 2) ** 2


def triangle(step, warmup_steps, total_steps):
    down = (total_steps - step) / max(1, total_steps - warmup_steps)
    return max(0, min(step / warmup_steps, down)) if step >= warmup_steps else step / warmup_steps


def noam(lr, step, warmup_steps):
    return lr * min(step / warmup_steps, warmup_steps**0.5 * max(step, 1) ** -0.5)


def restarts(lr, epoch, t_0, t_mult, min_lr):
    while t_mult > 1 and epoch >= t_0:
        epoch, t_0 = epoch - t_0, t_0 * t_mult
    weight = math.cos(math.pi / 2 * (epoch % t_0) / t_0) ** 2
    return weight * lr + (1 - weight) * min_lr


def joined_lines(peak_value, warmup_steps, transition_steps):
    up = optax.linear_schedule(0, peak_value, warmup_steps)
    down = optax.linear_schedule(peak_value, 0, transition_steps)
    return optax.join_schedules([up, down], [warmup_steps])


def warm_cosine(optimizer, warmup_steps, total_steps, eta_min=0.0, *, late=0, shorten=1):
    warm = lrs.LinearLR(optimizer, 0.1, total_iters=warmup_steps)
    decay = lrs.CosineAnnealingLR(optimizer, total_steps - shorten * warmup_steps, eta_min)
    return lrs.SequentialLR(optimizer, [warm, decay], [warmup_steps + late])


def warm_then_steps(optimizer, hold, gamma):
    parts = [lrs.LambdaLR(optimizer, lambda _: 1), lrs.ExponentialLR(optimizer, gamma)]
    return lrs.SequentialLR(optimizer, parts, [hold])


class Falling:
    """No class of torch's. It takes each rate from the last, and can be given one fault."""

    def __init__(self, optimizer, total_iters, last_epoch=-1, fault=""):
        self.groups, self.length, self.fault = optimizer.param_groups, total_iters, fault
        self.optimizer, self.count = optimizer, last_epoch + 1
        self.count *= fault != "ignores last_epoch"
        for group in self.groups * (not total_iters):
            group["lr"] = 0.0

    def step(self):
        self.count += 1
        left = max(self.length - self.count, 0)
        ratio = left / (left + 1)
        ratio *= 1 + 1e-13 * (self.fault == "drifts")
        ratio *= 1 - 1e-7 * (self.fault == "jumps" and self.count == 123)
        for group in self.optimizer.param_groups[: 1 if self.fault == "one group" else None]:
            group["lr"] *= ratio

    def state_dict(self):
        return {"count": self.count + (self.fault == "saves one more")}

    def load_state_dict(self, state):
        self.count = 0 if self.fault == "restarts" else state["count"]


@pytest.mark.parametrize(
    ("target", "rule", "arguments"),
    [
        (clamped, "warmup_cosine_decay", {}),
        (triangle, "linear_with_warmup", {"options": {"lr": 1}}),
        (noam, "inverse_sqrt", {}),
        (restarts, "cosine_annealing_warm_restarts", {"names": {"step": "epoch"}}),
        (Falling, "polynomial_lr", {}),
        (warm_cosine, WARM_COSINE, TENTH),
        (warm_then_steps, "constant+exponential_decay", {"names": {"milestones": "hold"}}),
        (joined_lines, "linear_warmup+polynomial_decay", {}),
        (optax.warmup_cosine_decay_schedule, "warmup_cosine_decay", {}),
        (hf.get_polynomial_decay_schedule_with_warmup, "polynomial_with_warmup", {}),
        (hf.get_cosine_with_min_lr_schedule_with_warmup, "cosine_with_warmup", {}),
        (hf.get_inverse_sqrt_schedule, "inverse_sqrt", {}),
        ("torch", "cosine_annealing_lr", {}),
        ("torch", "one_cycle_lr", {}),
        (
            "torch",
            "linear_lr*multi_step_lr",
            {"without": "empty-phases", "options": {"end_factor": 1}},
        ),
        ("numpy", "(constant+step_decay)*linear_lr+linear_lr", {}),
    ],
)
def test_correct_code_passes_sharply(target, rule, arguments):
    result = row(target, rule, **arguments)
    assert result.verdict == "pass" and result.resolution["rate"] < 1e-12


def unshifted(step, lr, warmup_steps, total_steps, min_lr):
    return clamped(step, lr, warmup_steps * (step < warmup_steps), total_steps, min_lr)


def floor_added(step, lr, warmup_steps, total_steps, min_lr):
    return clamped(step, lr, warmup_steps, total_steps, 0) + min_lr * (step >= warmup_steps)


def below_zero(step, lr, warmup_steps, total_steps):
    return lr * min(step / warmup_steps, (total_steps - step) / (total_steps - warmup_steps))


def from_one(optimizer, warmup_steps, total_steps):
    inner = hf.get_linear_schedule_with_warmup(optimizer, warmup_steps, total_steps).lr_lambdas[0]
    return lrs.LambdaLR(optimizer, lambda step: inner(step + 1))


def distinct_milestones(lr, step, milestones, gamma):
    return lr * gamma ** sum(step >= each for each in set(milestones))


def stable_from_zero(optimizer, warmup_steps, stable_steps, decay_steps):
    stable = max(stable_steps - warmup_steps, 0)
    return hf.get_wsd_schedule(optimizer, warmup_steps, decay_steps, num_stable_steps=stable)


def falling(fault):
    return Falling, "polynomial_lr", {"options": {"fault": fault}}


@pytest.mark.parametrize(
    ("target", "rule", "arguments", "told"),
    [
        (unshifted, "warmup_cosine_decay", {}, ""),
        (floor_added, "warmup_cosine_decay", {}, ""),
        (below_zero, "linear_with_warmup", {}, "a step after the last phase"),
        (distinct_milestones, "multi_step_lr", {}, "a phase of length zero"),
        (stable_from_zero, "warmup_stable_decay", {}, ""),
        (from_one, "linear_with_warmup", {}, "the count is one too high"),
        (hf.get_cosine_schedule_with_warmup, "warmup_cosine_decay", {}, "after the last phase"),
        (warm_cosine, WARM_COSINE, {"options": {"start_factor": 0.1, "late": 1}}, ""),
        (warm_cosine, WARM_COSINE, {"options": {"start_factor": 0.1, "shorten": 0}}, ""),
        (*falling("drifts"), ""),
        (*falling("jumps"), ""),
        (*falling("one group"), ""),
        (*falling("restarts"), "resuming by state_dict"),
        (*falling("saves one more"), "resuming by state_dict"),
        (*falling("ignores last_epoch"), "resuming by last_epoch"),
    ],
)
def test_a_planted_fault_fails(target, rule, arguments, told):
    found = row(target, rule, **arguments).counterexample
    said = "; ".join([*found.conditions, *found.causes])
    assert found.kind == "wrong value" and told in said
    assert ("resuming" in said) == ("resuming" in told)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("restarts", "reloads"), ("ignores last_epoch", "last-epoch"), ("one group", "groups")],
)
def test_a_kind_of_case_can_be_left_out(fault, kind):
    assert row(Falling, "polynomial_lr", options={"fault": fault}, without=kind).verdict == "pass"


def test_steps_past_the_end_can_be_left_out():
    assert row(below_zero, "linear_with_warmup", without="past-the-end").verdict == "pass"


@pytest.mark.parametrize(
    ("rule", "without", "condition"),
    [
        ("step_decay", None, "resuming by last_epoch at step 2"),
        (WARM_COSINE, None, "a phase of length zero"),
        ("linear_lr", "empty-phases", None),
    ],
)
def test_a_finding_in_torch_has_a_script(rule, without, condition):
    found = row("torch", rule, without=without).counterexample
    assert found.conditions == [condition] if condition else found.got < 0
    assert printed_by(found.reproduction) == [found.got]


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("linear_lr+polynomial_lr", {"start_factor": "1/3", "total_iters": 3, "total_steps": 8}),
        ("constant_lr*step_decay", {"factor": "1/3", "total_iters": 3, "step_size": 2, "gamma": 3}),
        ("exponential_decay*multi_step_lr", {"gamma": 2, "milestones": (2, 2, 5), "gamma_2": 3}),
        ("cosine_annealing_lr", {"t_max": 3, "min_lr": "1/4"}),
        ("cosine_annealing_lr*exponential_decay", {"t_max": 3, "gamma": 2}),
    ],
)
def test_going_on_from_the_true_rate_admits_only_rounding(rule, options):
    """A form that is not equal to the definition would let a fault pass."""

    assumed = resolve_profile(None, truestep.get_format("float64"))
    for step in range(1, 12):
        last = spec.learning_rate(
            rule, 1, step - 1, 0, arithmetic=spec.Nearest("float64"), **options
        )
        rate = get_schedule(rule).trace({"lr": 1, "step": step, **options}, float(last))
        allowed = expect({"rate": rate}, {}, assumed)["rate"].allowed
        # A cosine's error is a share of its peak, even where its value is 0.
        peak = options["gamma"] ** step if "cosine_annealing_lr*" in rule else max(allowed.high, 1)
        assert allowed.is_bounded and allowed.high - allowed.low < 1e-13 * peak


def test_a_sequence_takes_its_milestones_from_its_parts():
    ours = schedules.Sequence([schedules.LinearLR(0.25, 3), schedules.CosineAnnealingLR(2)])
    parts = [{"kind": "linear_lr", "start_factor": 0.25, "total_iters": 3}]
    config = LRSchedule("sequence", parts=[*parts, {"kind": "cosine_annealing_lr", "t_max": 2}])
    options = {"start_factor": 0.25, "total_iters": 3, "total_steps": 5}
    for step, rate in enumerate([1, 2, 3, 4, 2, 0, 2]):
        assert spec.learning_rate(WARM_COSINE, 4, step, 0, **options) == rate
        assert ours.rate(4, step, 0) == config.get_lr(Fraction(4), step, 0) == rate


def test_what_was_not_judged_is_said():
    class Stateless:
        def __init__(self, optimizer):
            pass

        def step(self):
            pass

    assert [each.split(",")[0] for each in row(Stateless, "constant").notes] == [
        "it has no state_dict",
        "it takes no last_epoch",
    ]


class ByEpoch:
    def __init__(self, optimizer):
        pass

    def step(self, epoch):
        pass


@pytest.mark.parametrize(
    ("target", "rule", "options", "words"),
    [
        (warm_cosine, WARM_COSINE, {}, "has no argument 'start_factor'"),
        (warm_cosine, "linear_lr+cosine", {}, "unknown schedule 'cosine'"),
        (warm_cosine, "linear_lr+", {}, "joined by"),
        (warm_cosine, "linear_lr+constant-constant", {}, "joined by"),
        (lambda optimizer: None, "constant+constant", {}, "needs milestones"),
        (ByEpoch, "constant", {}, "step that takes no argument"),
        ("torch", "linear_lr*cosine_annealing_lr", {"min_lr": 0.1}, "can have no min_lr"),
        ("torch", WARM_COSINE, {"milestones": (1, 2)}, "needs 1 milestone"),
        (hf.get_wsd_schedule, "warmup_stable_decay", {"decay_type": "exp"}, "must be 'linear' or"),
        ("numpy", "cosine_with_warmup", {"min_lr": 0, "min_lr_ratio": 0}, "not both"),
    ],
)
def test_a_mistake_is_a_usage_error(target, rule, options, words):
    with pytest.raises(truestep.UsageError, match=words):
        truestep.check(target, rule=rule, options=options)
