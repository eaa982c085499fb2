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
