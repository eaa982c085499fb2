"""A use of each dependency. `make floors` runs these on the oldest versions that are allowed."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import torch

import truestep

WITH_NO_EXTRA = """
import sys
sys.modules["numpy_quaddtype"] = None
import numpy as np, pytest, truestep
from truestep.impl import files, optim

def refused(function, *arguments):
    with pytest.raises(truestep.UsageError, match='install the "binary128" extra'):
        function(*arguments)

graph = truestep.trace(truestep.nn.Linear(1, 1), (1,))
refused(graph.init, "binary128")
refused(files.load, sys.argv[1], "sample", 1)

w, g = np.ones(2), np.array([3.0, 4.0])
assert optim.clip_grad_norm([g], 2.5) == 5
with truestep.audit(optimizer := optim.SGD([w], lr=1)) as audit:
    optimizer.step([g])
assert (w.tolist(), audit.report.verdict) == ([-0.5, -1], "pass")

x = np.random.default_rng(0).normal(size=(64, 8))
model = truestep.nn.Sequential(truestep.nn.Linear(8, 64), truestep.nn.Linear(64, 1))
print(truestep.compare(model, x, x[:, 0], steps=3))
"""


def test_torch_is_audited_and_compared():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 1), torch.randn(8, 4)
    with truestep.audit(optimizer := torch.optim.AdamW(model.parameters())) as audit:
        model(x).sum().backward()
        optimizer.step()
    assert audit.report.verdict == "pass"
    options = {"loss": torch.nn.MSELoss(), "optimizer": optimizer, "formats": ["bfloat16"]}
    report = truestep.compare(model, [(x, x[:, :1])], steps=2, **options)
    assert [each.name for each in report.recipes] == ["bfloat16"]


def test_optax_is_audited_under_jit():
    adam, params = truestep.audit_optax(optax.adam, learning_rate=0.1), {"w": jnp.arange(4.0)}
    jax.block_until_ready(jax.jit(adam.update)(params, adam.init(params), params))
    assert adam.report.verdict == "pass"


def test_a_table_is_trained_on_and_plotted(cli):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x % 7}.5,{'ab'[x % 2]}\n" for x in range(40)))
    assert cli("train t.csv --label y --set epochs=2 --out run")[0] == 0
    assert cli("predict run t.csv")[1].count("\n") == 41
    assert cli("compare --formats bf16 --hidden none --steps 2 --html c.html --json c.json")[0] == 0
    assert "<svg" in Path("c.html").read_text("utf-8")
    assert json.loads(Path("c.json").read_text())["recipes"]


def test_only_binary128_needs_numpy_quaddtype():
    stored = Path(__file__).parent / "files" / "tree-1.safetensors"
    words = [sys.executable, "-c", WITH_NO_EXTRA, stored]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    said = " ".join(done.stdout.split())
    assert "float64 and binary128 among the default formats, install" in said
    assert "bfloat16+kahan" in said
