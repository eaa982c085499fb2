"""Each fused kernel passes against its plain reference, and a gross fault in it fails."""

import pytest

torch = pytest.importorskip("torch")

from fused import KERNELS  # noqa: E402
from fused.verdicts import verdict_of  # noqa: E402


@pytest.mark.sampled(6)
@pytest.mark.parametrize("subject", KERNELS, ids=lambda subject: subject.name)
def test_the_kernel_passes_and_its_first_fault_fails(subject):
    fault = next(each for each in subject.faults if not each.startswith("narrow-"))
    assert verdict_of(subject, None, torch.float32, is_small=True).verdict == "pass"
    # A small call's positions are exact in bfloat16, and all within one window.
    is_small = fault not in ("positions-in-bfloat16", "window-one-too-wide")
    assert verdict_of(subject, fault, torch.float32, is_small=is_small).verdict == "fail"
