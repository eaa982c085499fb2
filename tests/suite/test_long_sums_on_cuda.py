import pytest
import torch

import truestep


@pytest.mark.parametrize("allow_tf32", [True, False])
def test_tf32_on_real_tensor_cores_is_named(gpu, monkeypatch, allow_tf32):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("it needs a CUDA build of torch, and a GPU with TF32")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allow_tf32)
    torch.manual_seed(0)
    a, b = torch.randn(256, 4096, device="cuda"), torch.randn(4096, 256, device="cuda")
    (direct,) = truestep.check_op("matmul", (a, b), a @ b).results
    rows = truestep.check("torch", op="matmul", dtype="float32", device="cuda").results
    for row, outputs in zip([direct, *rows], (1, 1, 2), strict=True):
        assert row.verdict == "pass"
        assert any("allow_tf32" in each for each in row.hazards) == allow_tf32
        named = sum(each.endswith("as in TF32") for each in row.hazards)
        assert row is direct or named == outputs * allow_tf32


def test_a_real_tensor_core_loses_the_terms_beside_a_subnormal_factor(gpu):
    """The truth is 8.3e-7. No order of float32 additions gives less than 7e-7."""
    a = torch.tensor([[2**-24, -(2**-9), *[2**-12] * 14]] * 64, dtype=torch.float16)
    b = torch.tensor([[2**15, 1, *[2**-12 * (1 - 2**-10)] * 14]] * 64, dtype=torch.float16).T
    got = a.cuda() @ b.cuda()
    assert not got.any()
    assert truestep.check_op("matmul", (a, b), got.cpu()).verdict == "fail"
    assert truestep.check_op("matmul", (a.cuda(), b.cuda()), got).verdict != "fail"
    assert truestep.check_op("matmul", (a.cuda(), b.cuda()), got + 2**-12).verdict == "fail"
