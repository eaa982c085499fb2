"""The tiled kernels are right without a fault, and each fault acts. No test here asks a judge."""

import pytest
import torch
from tiled import data, kernels, plain
from tiled.calls import DTYPES, errors
from tiled.faults import FAULTS, correct, faulty
from tiled.kernels.machine import Machine
from tiled.trials import plan

CASES = list(dict.fromkeys(fault.case for fault in FAULTS))


def assert_near_float64(call, results, roundoffs):
    exact = plain.exact(call)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, call.dtype) for x in exact]
    limits = torch.finfo(call.dtype)
    sizes = torch.stack([x.square().mean().sqrt() for x in exact]).clamp(min=limits.tiny)
    assert (errors(results, exact)[0] <= roundoffs * limits.eps / 2 * sizes).all()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_correct_kernel_is_near_float64(case):
    for dtype in DTYPES.values():
        # In 16 bits only the operands and the store round; float32 shows its sums too.
        assert_near_float64(*correct(case, dtype), 40 if dtype == torch.float32 else 2)


@pytest.mark.parametrize("tile", [(16, 32), (32, 16), (128, 128)])
@pytest.mark.parametrize("lengths", [(37, 70), (70, 37)])
@pytest.mark.parametrize("backward", [False, True])
def test_causal_attention_skips_the_right_tiles_of_any_shape(tile, lengths, backward):
    call = data.draw("attention", (2, *lengths, 8), {"is_causal": True}, backward, "normal")
    assert_near_float64(call, kernels.run(Machine(torch.float32, *tile), call), 40)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_fault_changes_a_result_in_some_format(case):
    idle = [fault for fault in FAULTS if fault.case == case]
    for dtype in DTYPES.values():
        idle = [fault for fault in idle if faulty(fault, dtype) is None]
    assert not idle


def test_a_switch_that_changes_nothing_is_no_fault():
    fault = next(each for each in FAULTS if each.switch == "narrow-logsumexp")
    assert faulty(fault, torch.float32) is None
    assert faulty(fault, torch.bfloat16) is not None


def test_a_site_confines_a_fault():
    fault = next(each for each in FAULTS if each.name.startswith("split-lost@i=2,j=0,split=1,row"))
    (right,), (wrong,) = correct(fault.case, torch.float32)[1], faulty(fault, torch.float32)
    assert (right != wrong).nonzero().tolist() == [[2 * 64 + 3, column] for column in range(64)]


def test_the_faults_are_many_and_distinct():
    assert len({fault.name for fault in FAULTS}) == len(FAULTS)
    assert len({fault.switch for fault in FAULTS}) >= 110


def test_a_trial_follows_from_its_number_and_is_near_float64():
    trials = [plan(number, seed=0) for number in range(1000)]
    quick = [each for each in trials if each.source in ("tiled", "eager", "plain")]
    chosen = [each for each in quick if each.kind == "normal"]
    assert {each.op for each in chosen} == set(plain.FORMS)
    for trial in chosen:
        call, results = trial.run()
        assert all(map(torch.equal, results, plan(trial.number, seed=0).run()[1]))
        assert_near_float64(call, results, 100)
