"""A slice of `python -m tiled`: correct kernels conform, and plain faults fail."""

import pytest
import torch
from tiled import plain, suite
from tiled.calls import DTYPES, check, excess
from tiled.faults import FAULTS, correct, faulty
from tiled.sources import SOURCES
from tiled.trials import plan

from truestep.judge import noise

QUICK = [
    trial
    for trial in (plan(number, 0) for number in range(1200))
    if trial.source in ("tiled", "eager", "plain") and trial.kind != "real"
]

# At a mean of 30 deviations, an admitted form of the layer norm errs as much. Other inputs tell.
WITHIN_A_FORM = {
    "merge-count-one-too-many in layer_norm forward offset 150x1000 eps=1e-05": torch.float16,
    "variance-from-raw-moments in layer_norm forward offset 150x1000 eps=1e-05": torch.float32,
}


@pytest.fixture(autouse=True)
def one_thread():
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("trial", QUICK, ids=lambda each: each.name)
def test_a_correct_kernel_conforms_with_no_glance_to_accept_it(trial, monkeypatch):
    monkeypatch.setattr(noise, "_FEWEST_GLANCED", 2**60)
    assert check(*trial.run(), SOURCES[trial.source].profile).verdict != "fail"


@pytest.mark.parametrize(("number", "seed"), [(2178, 0), (386, 1), (3006, 1), (3717, 8)])
def test_errors_that_are_alike_or_unlike_by_chance_conform(number, seed, monkeypatch):
    """A mean that is absorbed, constant data, equal weights in unlike tiles, a late underflow."""
    monkeypatch.setattr(noise, "_FEWEST_GLANCED", 2**60)
    assert check(*plan(number, seed).run()).verdict != "fail"


@pytest.mark.sampled(12)
@pytest.mark.parametrize("fault", FAULTS, ids=lambda each: each.name)
def test_a_fault_of_fifty_times_the_correct_error_fails_in_each_format(fault, request):
    if fault.name in WITHIN_A_FORM:
        request.applymarker(pytest.mark.xfail(reason="one call misses it", strict=True))
    verdicts = {}
    for name, dtype in DTYPES.items():
        call, right = correct(fault.case, dtype)
        results = faulty(fault, dtype)
        if results and max(excess(results, right, plain.exact(call))) > 50:
            verdicts[name] = check(call, results).verdict
    if not verdicts:
        pytest.skip("it is smaller in each format")
    assert set(verdicts.values()) == {"fail"}, verdicts


@pytest.mark.full
@pytest.mark.parametrize("name", WITHIN_A_FORM)
def test_the_suite_catches_what_that_call_misses(name):
    assert suite.catches(next(each for each in FAULTS if each.name == name), WITHIN_A_FORM[name])
