"""The suite on a GPU and on its stand-in."""

import contextlib
import io
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import truestep
from truestep.adapters.devices import on_device
from truestep.adapters.inputs.layouts import LAYOUTS, place
from truestep.adapters.numpy import LIBRARY as NUMPY
from truestep.core.formats import BFLOAT16, FLOAT32, FLOAT64
from truestep.core.profiles import resolve_profile
from truestep.impl.cuda import updates
from truestep.impl.devices import device_of, get_device
from truestep.impl.optim import stepping


def name_of(device):
    return device.name.partition(":")[0]


def printed(source):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(source, {})
    return output.getvalue()


@pytest.mark.parametrize("shape", [(), (1,), (5,), (0, 2), (3, 1, 4), (2, 3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_and_its_source_text_have_the_layout_of_the_original(device, layout, shape):
    values = np.arange(np.prod(shape)).reshape(shape).astype(ml_dtypes.bfloat16)
    placed, names = place(values, layout), {}
    with on_device(name_of(device)):
        copy = NUMPY.array(placed)
        lines = [*NUMPY.preamble([values.dtype]), f"written = {NUMPY.source(placed)}"]
        exec("\n".join(lines), names)
    for each in (copy, names["written"]):
        assert device_of(each) is device and np.array_equal(each.get(), values)
        axes = zip(each.strides, placed.array.strides, shape, strict=True)
        assert not values.size or all(own == other or n == 1 for own, other, n in axes)
    copy[...] = 7
    assert placed.is_intact() and (placed.array == 7).all()


def test_a_users_function_gets_arrays_on_the_device(device):
    def step(param, grad, state, *, lr):
        assert device_of(param) is device_of(grad) is device
        return param - lr * grad, state

    report = truestep.check(step, rule="sgd", dtype="float64", device=name_of(device))
    assert (report.verdict, report.environment["device"]) == ("pass", name_of(device))


def test_an_op_that_answers_on_the_cpu_fails(device):
    def negate(input):
        result = -input
        return result.get() if result.size > 1000 else result

    report = truestep.check(negate, op="negate", dtype="float64", device=name_of(device))
    assert report.verdict == "fail" and "of type" in str(report.results[0].counterexample)


# Faults in the kernel's own text: what is replaced, by what, and how the failure shows.
KERNEL_FAULTS = {
    "no tail": ("at < stop; at += THREADS", "at < stop - 1; at += THREADS", "outside its bound"),
    "one pass of the tail": ("at += THREADS)", "at += CHUNK)", "outside its bound"),
    "past the end": ("start + CHUNK : t.size;", "start + CHUNK : t.size + 1;", "wrote outside"),
    "the wrong tensor": ("a.ends[middle] <= block", "a.ends[middle] < block", "outside its bound"),
    "unaligned vectors": ("addresses % 16 == 0 &&", "", "not aligned"),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_the_stand_in_catches_a_fault_in_a_kernel(monkeypatch, fault):
    old, new, sign = KERNEL_FAULTS[fault]
    text = updates.header("update.cuh")
    assert text.count(old) == 1
    monkeypatch.setattr(updates, "header", lambda name: text.replace(old, new))
    monkeypatch.setattr(stepping, "_kernels", {})
    held = {"momentum": 0, "nesterov": False, "weight_decay": 0}
    (result,) = truestep.check("cuda-host", rule="sgd", dtype="float32", options=held).results
    assert result.verdict == "fail" and sign in str(result.counterexample)
    if sign == "outside its bound":
        got = printed(result.counterexample.reproduction)
        monkeypatch.undo()
        assert printed(result.counterexample.reproduction) != got


def test_torch_is_given_tensors_on_the_gpu(gpu):
    torch = pytest.importorskip("torch")

    class Sloppy(torch.optim.SGD):
        def step(self):
            super().step()
            for param in self.param_groups[0]["params"]:
                param.detach().mul_(1.001 if param.is_cuda else 1)

    class Norm(torch.nn.LayerNorm):
        def forward(self, input):
            assert input.is_cuda
            return super().forward(input)

    on_gpu = {"dtype": "float32", "device": torch.device("cuda:0")}
    assert truestep.check(Sloppy, rule="sgd", dtype="float32").verdict == "pass"
    report = truestep.check(Sloppy, rule="sgd", **on_gpu)
    assert report.verdict == "fail" and "device='cuda'" in str(report.results[0].counterexample)
    assert report.environment["gpu"] == gpu.model
    results = truestep.check(Norm, op="layer_norm", **on_gpu).results
    assert not any("raised" in str(each.counterexample) for each in results)
    assert all(each.elements for each in results)


def test_a_fused_path_that_the_device_lacks_is_skipped(monkeypatch):
    torch = pytest.importorskip("torch")
    home = sys.modules[torch.optim.Optimizer.__module__]
    monkeypatch.setattr(home, "_get_fused_kernels_supported_devices", lambda: ["cuda"])
    report = truestep.check(
        "torch", rule="adam", dtype="float32", options={"fused": True}, budget=0
    )
    assert (report.verdict, report.results[0].reason) == ("skip", "it has no fused kernel for cpu")


def test_the_cuda_profile_adds_half_an_ulp_to_nvidias_figures():
    single, double = (resolve_profile("cuda", each).ulps for each in (FLOAT32, FLOAT64))
    assert (single["exp"], single["power"], double["exp"], double["power"]) == (2.5, 4.5, 1.5, 2.5)
    assert resolve_profile("cuda", BFLOAT16).ulps == single


def command(*arguments, before=""):
    script = f"import sys\n{before}\nfrom truestep.cli.main import main\nmain()"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("before", "missing"),
    [
        ("sys.modules['cupy'] = None", "a GPU needs CuPy, but it is not installed"),
        ("import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", "CuPy finds no"),
    ],
)
def test_without_a_gpu_one_line_says_what_is_missing(before, missing):
    pytest.importorskip("cupy")
    done = command("check", "cupy", *["--in-process"] * ("sys.modules" in before), before=before)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert missing in done.stderr


def test_the_stand_in_is_never_reported_as_a_gpu(tmp_path):
    path = tmp_path / "report.json"
    done = command("check", "cuda-host", "--op", "negate", "--dtype", "fp32", "--json", str(path))
    report = json.loads(path.read_text())
    assert done.returncode == 0 and "cuda-host on the CPU" in done.stdout
    assert report["target"] == report["environment"]["device"] == "cuda-host"
    assert "gpu" not in report["environment"]


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(truestep.UsageError, match=r"needs a C\+\+ compiler"):
        type(get_device("cuda-host"))()
