"""What was not judged is never a pass."""

import pytest
import torch
from audit_support import MY_NAMES, NAMED, MyAdam, audited, meddling, parameters, reasons

import truestep
from truestep.judge.steps import VisibleJudge

optim = torch.optim


def test_an_active_option_that_no_rule_models(caplog):
    def run(**options):
        a, b = parameters(3, 3)
        optimizer = MyAdam([{"params": [a]}, {"params": [b], "cautious": True}])
        return audited(optimizer, rule="adam", names=MY_NAMES, **options)

    report = run()
    assert reasons(report) == {"param 1": "its option cautious is active, and adam has no such one"}
    assert (report.verdict, report.results[0].verdict) == ("undecided", "pass")
    assert str(report).startswith("audit of MyAdam: undecided, 1 TENSOR SKIPPED")
    assert caplog.text.count("cautious") == 1 and report.skipped[0].steps == 2
    with pytest.raises(AssertionError, match="cautious"):
        report.assert_passed()
    assert (
        "list it in ignore="
        in report.as_dict()["skipped"][0]["remedy"]
        in " ".join(str(report).split())
    )
    assert run(ignore="cautious").verdict == "pass"


@pytest.mark.parametrize(
    ("default", "value", "verdict"),
    [(1.0, 1.0, "skip"), (True, False, "skip"), (True, True, "pass"), (None, 0, "pass")],
)
def test_an_option_kept_as_an_attribute(default, value, verdict):
    class Other(optim.SGD):
        def __init__(self, params, extra=default, **options):
            super().__init__(params, **options)
            self.extra = extra

    optimizer = Other(parameters(2), value, lr=0.1)
    assert audited(optimizer, 1, rule="sgd").verdict == verdict


def test_a_flag_that_is_on_by_default_and_breaks_the_rule():
    class Halving(optim.SGD):
        def __init__(self, params, lr=0.1, halve=True):
            super().__init__(params, lr)
            self.halve = halve

        def step(self):
            for each in (x for x in self.param_groups[0]["params"] if x.grad is not None):
                each.data -= self.param_groups[0]["lr"] * each.grad / (1 + self.halve)

    assert "halve is active" in reasons(audited(Halving(parameters(2)), rule="sgd"))["param 0"]


class Unknown(optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self):
        for each in (x for x in self.param_groups[0]["params"] if x.grad is not None):
            each.data -= self.param_groups[0]["lr"] * each.grad.sin()


def test_an_optimizer_of_no_known_rule_judges_nothing():
    report = audited(Unknown(parameters(2)))
    assert report.verdict == "skip" and "NOTHING WAS JUDGED, 1 TENSOR SKIPPED" in str(report)


def test_right_parameters_with_debiased_moments_are_no_false_alarm():
    class Debiased(MyAdam):
        def direction(self, g, state, b1, b2, eps):
            m = state["m"].lerp_(g, (1 - b1) / (1 - b1 ** state["t"]))
            return m / (state["v"].lerp_(g * g, (1 - b2) / (1 - b2 ** state["t"])).sqrt() + eps)

    report = audited(Debiased(parameters(2)), rule="adam")
    assert report.verdict == "skip" and "no state mapping" in reasons(report)["param 0"]


class _Packed(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("key", "change", "reason"),
    [
        ("exp_avg", lambda x: x.to(torch.uint8), "exp_avg is quantised to uint8"),
        ("exp_avg", lambda x: x.bfloat16(), "exp_avg is quantised to bfloat16"),
        ("exp_avg", lambda x: x.as_subclass(_Packed), "is a _Packed"),
        ("exp_avg", lambda x: x[:1], "no array of the parameter's shape"),
        ("exp_avg", lambda x: None, "its state has no exp_avg"),
        ("master", lambda x: x, "'master' is no part of adamw"),
    ],
)
def test_quantised_and_unmapped_state(key, change, reason):
    (p,) = parameters(4)

    def meddle(step):
        optimizer.state[p][key] = change(optimizer.state[p]["exp_avg"])

    optimizer = meddling([p], meddle)
    report = audited(optimizer, 1, rule="adamw", names=NAMED)
    assert report.verdict == "skip" and reason in reasons(report)["param 0"]


def test_unmapped_state_beside_a_scalar():
    params = parameters(2, ())

    def meddle(step):
        for each in params:
            optimizer.state[each]["master"] = each.double()

    optimizer = meddling(params, meddle)
    assert len(reasons(audited(optimizer, 1, rule="adamw", names=NAMED))) == 2


def test_a_complex_gradient_is_skipped_and_a_sparse_one_is_not():
    params = [*parameters(3, 3), *parameters(3, dtype=torch.complex64)]

    def before(step):
        params[1].grad = params[1].grad.to_sparse()

    report = audited(optim.SGD(params, lr=0.1), 1, before)
    assert reasons(report) == {"param 2": "it is complex64"}
    assert report.verdict == "undecided"


@pytest.mark.parametrize("every", [1, 2])
def test_uncovered_parameters(every):
    names = ("held", "moved", "loose", "frozen", "thawed")
    model = torch.nn.ParameterDict(dict(zip(names, parameters(3, 3, 3, 3, 3), strict=True)))
    model["frozen"].requires_grad = model["thawed"].requires_grad = False

    def before(step):
        for name in ("moved", "thawed") if step == 1 else ():
            model[name].data[2] += 1e-6

    optimizer = optim.SGD([model["held"], model["moved"]], lr=0.1)
    report = audited(optimizer, 3, before, model=model, every=every)
    moved = "it moved outside the optimizer's step"
    assert reasons(report) == {
        "loose": "the optimizer does not hold it",
        "moved": moved,
        "thawed": moved,
    }
    assert report.verdict == "undecided"


def test_a_run_that_has_diverged_is_no_pass():
    a, b = parameters(2, 2)
    report = audited(optim.SGD([a, b], lr=0.1), 2, lambda step: b.grad.fill_(torch.nan))
    assert reasons(report) == {"param 1": "over 1% of its elements have no finite bound"}
    assert [(x.tensor, x.kind) for x in report.hazards] == [("param 1", "gradient not finite")]


def test_a_finite_tensor_with_no_bound_is_not_hidden_by_its_neighbour():
    a, b = parameters(2, 2)
    report = audited(optim.Adam([a, b]), 1, lambda step: b.grad.fill_(1e30))
    assert b.isfinite().all() and report.verdict == "undecided"
    assert reasons(report) == {"param 1": "over 1% of its elements have no finite bound"}


def test_one_decided_element_does_not_vouch_for_its_tensor():
    a, b = parameters(10_000, 50)
    report = audited(optim.Adam([a, b]), 1, lambda step: b.grad[1:].fill_(1e30))
    assert report.verdict == "undecided" and list(reasons(report)) == ["param 1"]


def test_a_printed_audit_says_what_it_judged():
    text = str(audited(optim.SGD(parameters(4), lr=0.1), 1, lambda step: None))
    assert "the optimizer's step only" in text and "resolution: param " in text


@pytest.mark.parametrize("by_name", [False, True])
def test_the_other_arguments_of_a_step_reach_it(by_name):
    class Told(optim.SGD):
        def step(self, closure, extra="unset"):
            closure()
            return extra

    optimizer = Told(parameters(2))
    with truestep.audit(optimizer, rule="sgd", names=NAMED):
        named = {"closure": int, "extra": None}
        assert (optimizer.step(**named) if by_name else optimizer.step(int, None)) is None


def test_a_closure_that_is_called_twice():
    class Twice(optim.SGD):
        def step(self, closure):
            closure()
            super().step(closure)

    (p,) = parameters(2)
    optimizer = Twice([p], lr=0.1)
    with truestep.audit(optimizer, rule="sgd", names=NAMED) as audit:
        optimizer.step(lambda: p.sum().backward())
    assert reasons(audit.report) == {"param 0": "its step calls the closure more than once"}


def test_a_fault_of_the_audit_is_loud_and_spares_the_run(monkeypatch, caplog):
    (p,) = parameters(2)
    optimizer, start = optim.SGD([p], lr=1), p.detach().clone()
    p.grad = torch.ones(2)
    audit = truestep.audit(optimizer)
    optimizer.step()
    monkeypatch.setattr(VisibleJudge, "judge", lambda *_: 1 / 0)
    optimizer.step()
    optimizer.step()
    assert torch.equal(p, start - 1 - 1 - 1)
    assert audit.report.verdict == "undecided" and "STOPPED ON AN ERROR" in str(audit.report)
    assert "step 2: ZeroDivisionError" in audit.report.errors[0] and "unaudited" in caplog.text


def test_a_name_cannot_steer_the_terminal(caplog):
    report = audited(Unknown([("a\x1b[2J", *parameters(2))]), 1, rule="adam")
    assert "a\\x1b[2J" in str(report) and "\x1b" not in str(report) + caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every must be an integer"),
        ({"sample": 0.5}, "sample must be an integer"),
        ({"seed": None}, "seed must be an integer"),
        ({"rule": "adamm"}, "did you mean"),
        ({"rule": "lbfgs"}, "no elementwise rule"),
        ({"names": {"momentun": "m"}}, "unknown sgd option or state"),
        ({"ignore": 3}, "ignore must be"),
        ({"profile": "tight"}, "unknown profile"),
        ({"profile": "storage=float32"}, "leave it out"),
        ({"profile": truestep.Profile(storage="float32")}, "leave it out"),
        ({"cases": "no/such/folder"}, "must be a folder"),
        ({"model": "net"}, "must be a torch module"),
    ],
)
def test_bad_arguments_attach_nothing(options, message):
    optimizer = optim.SGD(parameters(2))
    with pytest.raises(truestep.UsageError, match=message):
        truestep.audit(optimizer, **options)
    assert not optimizer._optimizer_step_pre_hooks


def test_what_is_no_optimizer():
    with pytest.raises(truestep.UsageError, match="not a class"):
        truestep.audit(optim.SGD)
