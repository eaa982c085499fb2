"""An audit neither breaks the capture of a CUDA graph, nor passes steps that it cannot see."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from audit_support import fill_gradients, parameters
from torch.overrides import TorchFunctionMode

import truestep
from truestep.impl import optim
from truestep.impl.devices import get_device


def assert_unseen(report):
    assert (report.verdict, report.errors, report.audited_steps) == ("undecided", [], 1)
    assert ["captured in a CUDA graph" in each.reason for each in report.skipped] == [True]


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def mock_capture():
    """Gives the torch functions that were called in it."""
    answers = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with mock.patch.multiple(torch.cuda, **answers), Calls() as calls:
        yield calls.seen


@pytest.mark.parametrize("every", [1, 10])
def test_a_captured_step_is_not_touched_and_leaves_the_audit_undecided(every):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fill_gradients(optimizer, 0)
    with truestep.audit(optimizer, model=model, every=every, cases=None) as audit:
        optimizer.step()
        assert audit.report.verdict == "pass"
        with mock_capture() as audited:
            optimizer.step()
    with mock_capture() as plain:
        optimizer.step()
    assert audited == plain and "add_" in plain
    assert_unseen(audit.report)


def test_it_cannot_be_attached_during_a_capture():
    optimizer = torch.optim.SGD(parameters(2), lr=0.1)
    with mock_capture(), pytest.raises(truestep.UsageError, match="before the capture"):
        truestep.audit(optimizer)


def test_a_captured_step_of_ours_on_the_stand_in(monkeypatch):
    device = get_device("cuda-host")
    param, grad = (device.put(np.ones(5, np.float32)) for _ in range(2))
    optimizer = optim.SGD([param], lr=0.25)
    with truestep.audit(optimizer, model={"w": param}, cases=None) as audit:
        optimizer.step([grad])
        monkeypatch.setattr(device, "is_capturing", lambda: True)
        monkeypatch.setattr(type(param), "get", None)  # no array may reach the host
        optimizer.step([grad])
    assert_unseen(audit.report)


def test_torchs_capture_on_a_gpu(gpu):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    runs = [parameters(300, device="cuda") for _ in range(2)]
    plain, optimizer = (torch.optim.AdamW(each, lr=0.1, capturable=True) for each in runs)
    for each in (plain, optimizer):
        fill_gradients(each, 0)
    with truestep.audit(optimizer, cases=None) as audit:
        optimizer.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        graph.replay(), graph.replay()
    for _ in range(3):
        plain.step()
    assert torch.equal(runs[0][0], runs[1][0])
    assert_unseen(audit.report)


def test_cupys_capture_on_a_gpu(gpu):
    param, grad = gpu.put(np.zeros(5000, np.float32)), gpu.put(np.ones(5000, np.float32))
    optimizer = optim.SGD([param], lr=1)
    with truestep.audit(optimizer, cases=None) as audit:
        optimizer.step([grad])
        gpu.xp.cuda.Device().synchronize()
        with gpu.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            optimizer.step([grad])
            stream.end_capture().launch(stream)
            assert set(param.get()) == {-2}
    assert_unseen(audit.report)
