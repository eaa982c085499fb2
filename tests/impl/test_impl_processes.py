"""Threads, forks and the kernel cache."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from impl_support import GENERIC_CPU

from truestep.core.cores import quota_in_cores
from truestep.core.errors import UsageError
from truestep.impl import optim
from truestep.impl.cpu import threads
from truestep.impl.cpu.batch import THREADING_THRESHOLD

KERNELS = """
import ctypes
from truestep.impl.cpu import ir
from truestep.impl.cpu.compiler import compiled

for number in range(3):
    address = compiled(ir.function_text(lambda: ir.word(number), 0))
    print(ctypes.CFUNCTYPE(ctypes.c_int64)(address)(), end="")
"""


def python(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_optimizers_step_at_once_from_several_threads(monkeypatch):
    monkeypatch.setattr(threads, "LIMIT", 3)

    def train(rate):
        param = np.zeros(4 * THREADING_THRESHOLD, "float32")
        opt, grad = optim.SGD([param], lr=rate), np.ones_like(param)
        for step in range(1, 101):
            opt.step([grad])
            assert (param == -rate * step).all()
        return param[-1]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, [1, 2, 3])) == [-100, -200, -300]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_steps_with_threads_of_its_own():
    script = """
import os, threading, numpy as np
from truestep.impl import optim
w = np.zeros(2**20, "float32")
opt = optim.SGD([w], lr=1)
opt.step([np.ones_like(w)])
child = os.fork()
if child:
    os.waitpid(child, 0)
opt.step([np.ones_like(w)])
print(w.min(), w.max(), threading.active_count())
"""
    assert python(script, NUMBA_NUM_THREADS="2").splitlines() == ["-2.0 -2.0 2"] * 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_multiplies_with_threads_of_its_own():
    script = """
import os, numpy as np
from truestep.impl import ops
ones = np.ones((300, 300), "float32")
ops.matmul(ones, ones)
if os.fork():
    os.wait()
print(np.unique(ops.matmul(ones, ones)))
"""
    assert python(script, NUMBA_NUM_THREADS="2").splitlines() == ["[300.]"] * 2


def test_ops_compile_for_a_cpu_without_wide_vectors():
    script = """
import numpy as np
from truestep.impl import ops
x = np.linspace(-9, 9, 37, dtype="float32")
print(*ops.gelu(x), *ops.log_softmax(x))
"""
    plain, native = python(GENERIC_CPU + script), python(script)
    np.testing.assert_allclose(*(np.array(x.split(), float) for x in (plain, native)), rtol=1e-6)


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_a_bad_thread_count_is_a_clear_error(count, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", count)
    with pytest.raises(UsageError, match=f"NUMBA_NUM_THREADS must be .* not '{count}'"):
        threads.thread_limit()


def test_the_ops_load_no_compiler():
    loaded = python("import sys, truestep.impl.ops; print(*sys.modules)").split()
    assert "truestep.impl.cpu.compiler" not in loaded


@pytest.mark.skipif(sys.platform != "linux", reason="it arranges Linux's address space")
def test_a_kernel_runs_with_its_constants_far_from_its_code(tmp_path):
    script = """
import ctypes, mmap
from truestep.impl.cpu import ir
from truestep.impl.cpu.compiler import compiled

def write(address):
    place = ir.pointer(address)
    ir.store(place, ir.op("fmul", ir.load(place, "double"), 0.3))

libc, word, gap = ctypes.CDLL(None), ctypes.c_int64, 2**32
libc.mmap.restype = word
def reserve(size):
    return libc.mmap(None, word(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))

# The next pages to be handed out are 4 GiB apart.
start = reserve(32 * gap)
for at in range(1, 32):
    libc.munmap(word(start + at * gap), word(mmap.PAGESIZE))
while not start < reserve(mmap.PAGESIZE) < start + 32 * gap:
    pass
number = ctypes.c_double(10)
kernel = ctypes.CFUNCTYPE(None, word)(compiled(ir.function_text(write, 1)))
kernel(ctypes.addressof(number))
print(number.value)
"""
    assert python(script, NUMBA_CACHE_DIR=str(tmp_path)) == "3.0"


def test_damaged_cache_files_are_built_again(tmp_path):
    def files():
        assert python(KERNELS, NUMBA_CACHE_DIR=str(tmp_path)) == "012"
        return {x: x.read_bytes() for x in sorted(tmp_path.rglob("*")) if x.is_file()}

    whole = files()
    damages = lambda x: b"", lambda x: x[:-9], lambda x: bytes(len(x))
    for (file, data), damage in zip(whole.items(), damages, strict=True):
        file.write_bytes(damage(data))
    assert files() == whole


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "800000 100000"}, 1),
        ("4:memory:/\n3:cpu,cpuacct:/hidden", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_a_cgroups_quota_is_read(tmp_path, groups, files, cores):
    files = {"cpu,cpuacct/cpu.cfs_period_us": "100000", **files}
    texts = {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{x}": y for x, y in files.items()}}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert quota_in_cores(tmp_path) == cores


def test_a_quota_limits_the_cores_and_the_threads():
    script = """
import os
from truestep.core import cores
os.environ.pop("NUMBA_NUM_THREADS", None)
cores.quota_in_cores = lambda root: 1
from truestep.impl.cpu import threads
print(cores.usable_cores(), threads.LIMIT)
"""
    assert python(script) == "1 1"


def test_the_cache_is_reused_and_follows_edits(tmp_path):
    package = tmp_path / "package"
    source = Path(optim.__file__).parents[1]
    shutil.copytree(source, package / "impl", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "impl/cpu/__pycache__").touch()  # a file, so that not even root can cache there
    script = f"""
import importlib.util, sys, numpy as np, truestep
found = importlib.util.spec_from_file_location("truestep.impl", r"{package}/impl/__init__.py")
sys.modules["truestep.impl"] = importlib.util.module_from_spec(found)
sys.meta_path.insert(0, importlib.machinery.PathFinder)
from truestep.impl.optim import SGD
w = np.zeros(1)
SGD([w], lr=1).step([np.ones(1)])
print(w[0])
"""
    home = tmp_path / "home"

    def step(home=home):
        places = {"HOME": str(home), "XDG_CACHE_HOME": str(home), "NUMBA_CACHE_DIR": ""}
        return python(script, PYTHONDONTWRITEBYTECODE="1", **places)

    def cached():
        return {file: file.stat().st_mtime_ns for file in home.rglob("*") if file.is_file()}

    assert step() == "-1.0"
    first = cached()
    assert first
    assert step() == "-1.0"
    assert cached() == first

    rule = package / "impl/optim/sgd.py"
    rule.write_text(rule.read_text().replace("param, lr * grad", "param, -lr * grad"))
    assert step() == "1.0"

    generator = package / "impl/cpu/updates.py"
    generator.write_text(generator.read_text().replace('"subtract": "fsub"', '"subtract": "fadd"'))
    assert step() == "-1.0"

    assert step(home=rule / "nowhere") == "-1.0"
