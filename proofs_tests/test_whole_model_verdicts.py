"""`check_model` and `check_gradients` on subjects that were written without sight of them."""

import pytest
from whole_models import verdicts
from whole_models.layer_faults import CORRECT_PATCHES, LAYER_FAULTS
from whole_models.loop_faults import CORRECT_LOOPS, LOOP_FAULTS
from whole_models.models import MODELS


def name_of(each):
    return each.name


@pytest.mark.sampled(7)
@pytest.mark.parametrize("mode", verdicts.MODES)
@pytest.mark.parametrize("name", MODELS)
def test_a_plain_model_has_nothing_open_and_fails_only_by_the_findings(name, mode):
    report = verdicts.of_model(name, mode)
    assert not report.open_rows() and not verdicts.failures_of(report, name), str(report)
    assert report.verdict == "pass" or mode != "float32"


@pytest.mark.sampled(18)
@pytest.mark.parametrize("fault", LAYER_FAULTS, ids=name_of)
def test_a_fault_is_named_to_its_module_and_phase(fault):
    report = verdicts.of_patch(fault, "float32", has_reference=True)
    assert verdicts.is_named(report, fault), str(report)


@pytest.mark.sampled(11)
@pytest.mark.parametrize("patch", CORRECT_PATCHES, ids=name_of)
def test_a_correct_patch_passes_against_the_plain_model(patch):
    verdicts.of_patch(patch, "float32", has_reference=True).assert_passed()


@pytest.mark.sampled(6)
@pytest.mark.parametrize("loop", [*LOOP_FAULTS, *CORRECT_LOOPS], ids=name_of)
def test_a_loop_fails_if_it_is_faulty(loop):
    assert verdicts.of_loop(loop, "float32").verdict == ("fail" if loop in LOOP_FAULTS else "pass")
