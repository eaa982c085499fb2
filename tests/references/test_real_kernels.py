"""Kernels in Pallas and Triton, under their interpreters. benchmarks/real_kernels.py has more."""

import importlib.util
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas

import truestep


def softmax(x, length):
    """Each row is taken to end at `length`, as far as its sum goes."""

    def kernel(rows, out):
        values = rows[...].astype(jnp.float32)
        weights = jnp.exp(values - values.max(-1, keepdims=True))
        out[...] = (weights / weights[:, :length].sum(-1, keepdims=True)).astype(out.dtype)

    block = pallas.BlockSpec((8, x.shape[1]), lambda at: (at, 0))
    return pallas.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // 8,),
        in_specs=[block],
        out_specs=block,
        interpret=True,
    )(x)


@pytest.mark.parametrize(("length", "verdict"), [(160, "pass"), (128, "fail")])
def test_a_pallas_kernel_is_judged_forward(length, verdict):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(32, 160)), jnp.bfloat16)
    (result,) = truestep.check_call(partial(softmax, length=length), jax.nn.softmax, (x,)).results
    assert result.verdict == verdict
    assert "not judged: the gradients" in result.notes


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="triton is not installed")
def test_triton_kernels_pass_and_a_narrow_sum_fails():
    """In a process of its own, since the interpreter is chosen when triton is imported."""
    script = Path(__file__).parents[2] / "benchmarks" / "real_kernels.py"
    command = [sys.executable, script, "triton", "float16"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    verdicts = {line.split()[0]: set(line.split()[3:-2:2]) for line in lines}
    assert verdicts.pop("planted_narrow_sum") == {"fail"}
    assert [*verdicts.values()] == [{"pass"}] * 4


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="it needs liger-kernel")
def test_the_findings_on_triton_hold(tmp_path):
    """Triton reads a kernel's source from its file."""
    page = (Path(__file__).parents[2] / "docs" / "findings.md").read_text("utf-8")
    blocks = re.findall(r"test_the_findings_on_triton_hold -->\n```python\n(.*?)```", page, re.S)
    assert len(blocks) == 2
    (script := tmp_path / "findings.py").write_text("\n".join(blocks))
    subprocess.run([sys.executable, script], check=True)
