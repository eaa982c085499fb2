"""NVRTC, which needs no GPU, compiles every kernel. The cache on disk is sound."""

import itertools
import operator
import os
import re

import ml_dtypes
import numpy as np
import pytest

from truestep import UsageError
from truestep.impl import optim
from truestep.impl.cuda.device import compiled, header
from truestep.impl.cuda.ops import launching as ops_source
from truestep.impl.cuda.updates import CAPACITIES
from truestep.impl.devices import get_device
from truestep.impl.numbers import COMPUTE_DTYPE

cupy = pytest.importorskip("cupy")

from truestep.impl.cuda.device import cubin  # noqa: E402

ARCHITECTURES = [pytest.param(80, marks=pytest.mark.full), 90]
DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
# The options whose being on or off shapes each rule's kernel.
SHAPING = {
    optim.SGD: {"weight_decay": 0.1, "momentum": 0.5, "nesterov": True},
    optim.Adagrad: {"weight_decay": 0.1},
    optim.Adam: {"weight_decay": 0.1, "amsgrad": True},
    optim.AdamW: {"amsgrad": True},
    optim.RMSprop: {"weight_decay": 0.1, "momentum": 0.5, "centered": True},
    optim.ScheduleFreeSGD: {"weight_decay": 0.1},
    optim.ScheduleFreeAdamW: {"weight_decay": 0.1},
    optim.CortexScheduleFreeSGD: {"weight_decay": 0.1},
}
# The rounding, the state's dtype, whether gradients come unscaled, and the length of the list.
PLAIN = ("nearest", None, False, 1)
STORES = list(
    itertools.product(("nearest", "kahan", "stochastic"), (None, "float32"), (False, True), (1,))
)


def uses(dtype):
    """Every form of every rule. Each way to store meets one of them, or all if that is asked."""
    stores = [*(STORES if np.dtype(dtype).itemsize == 2 else []), (*PLAIN[:3], CAPACITIES[0] + 1)]
    for kind, shaping in SHAPING.items():
        for picked in itertools.product((False, True), repeat=len(shaping)):
            options = dict(itertools.compress(shaping.items(), picked))
            is_crossed = os.environ.get("TRUESTEP_KERNELS") or (kind is optim.Adam and all(picked))
            yield from ((kind, options, *each) for each in [PLAIN, *stores * bool(is_crossed)])


def launched(monkeypatch, dtype):
    """The source of each kernel that those uses launch, and the size of the struct it is given."""
    device, sizes = get_device("cuda-host"), {}

    def record(source, name):
        return lambda blocks, threads, struct: sizes.setdefault(source, struct.nbytes)

    monkeypatch.setattr(device, "kernel", record)
    for kind, options, rounding, state_dtype, is_unscaled, count in uses(dtype):
        params = [device.put(np.ones(1, dtype)) for _ in range(count)]
        try:
            optimizer = kind(params, rounding=rounding, state_dtype=state_dtype, **options)
        except UsageError:
            assert "nesterov" in options and "momentum" not in options
            continue
        for _ in range(2):
            getattr(optimizer, "train", lambda: None)()
            optimizer.step(optim.LossScaler().unscale(params) if is_unscaled else params)
        getattr(optimizer, "eval", lambda: None)()
    return sizes


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_compiles_and_takes_the_struct_that_it_is_given(
    monkeypatch, dtype, architecture
):
    sizes = launched(monkeypatch, dtype)
    # The forms of each rule in turn, with AdamW's among Adam's; a switch of mode; a long list.
    assert len(sizes) >= 10 + 2 + 4 + 8 + 4 + 4 + 4 + 1 + 1
    parts = (
        f"#define step step_{at}\nnamespace kernel_{at} {{\n{source}\n"
        f"static_assert(sizeof(Arguments) == {size});\n}}\n#undef step\n"
        for at, (source, size) in enumerate(sizes.items())
    )
    code = cubin(header("common.cuh") + "".join(parts), architecture)
    assert len(set(re.findall(rb"\.text\.step_(\d+)", code))) == len(sizes)


def op_sources():
    """A label and the source, which follows common.cuh, of every kernel that an op can launch."""
    for dtype in COMPUTE_DTYPE:
        widths = 1, ops_source.VECTOR_BYTES // dtype.itemsize
        variants = [(name, x) for name in ops_source.ON_TEAMS for x in widths]
        variants.append(("casts", ops_source.CAST_WIDTH))
        if COMPUTE_DTYPE[dtype] == dtype:  # these serve the array forms
            variants += [("scatter", 1), ("masking", 1)]
        for name, width in variants:
            yield f"{name}-{dtype}-{width}", ops_source.source(name, dtype, width).text


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_of_every_op_compile(architecture):
    for label, source in op_sources():
        assert b".text." in cubin(header("common.cuh") + source, architecture), label


def test_an_error_in_the_source_is_shown():
    with pytest.raises(RuntimeError, match="undeclared_name"):
        cubin("__global__ void f() { undeclared_name(); }", 80)


@pytest.mark.parametrize(
    "name",
    [
        "cuda.Device.compute_capability",
        "cuda.Device.__enter__",
        "cuda.MemoryPointer.device_id",
        "cuda.MemoryPointer.ptr",
        "cuda.Module.load",
        "cuda.Module.get_function",
        "cuda.Function.__call__",
        "cuda.runtime.CUDARuntimeError",
        "cuda.runtime.deviceSynchronize",
        "cuda.runtime.driverGetVersion",
        "cuda.runtime.getDevice",
        "cuda.runtime.getDeviceCount",
        "cuda.runtime.getDeviceProperties",
    ],
)
def test_cupy_has_what_loads_and_launches_a_kernel(name):
    assert operator.attrgetter(name)(cupy) is not None


def test_the_cache_builds_once_and_mends_a_damaged_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [compiled(key, lambda x=x: x) for key, x in [(1, b"a"), (1, b"b"), (2, b"c")]] == [
        b"a", b"a", b"c",
    ]  # fmt: skip
    for entry in (tmp_path / "truestep" / "cuda").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert (compiled(1, lambda: b"d"), compiled(1, lambda: b"e")) == (b"d", b"d")


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, tmp_path):
    (tmp_path / "file").write_text("")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert (compiled(1, lambda: b"a"), compiled(1, lambda: b"b")) == (b"a", b"b")
