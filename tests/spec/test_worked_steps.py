"""Short runs of each rule and dialect, whose results its library gave in float64 too."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest

from truestep import spec

EXAMPLES = Path(__file__).parents[2] / "examples"
VECTORS = [1, -2], [0.5, 0.25], [-0.25, 1]  # the start, and two gradients that alternate
MATRICES = (
    [[1, -2, 0.5], [0.25, 3, -1]],
    [[0.5, 0.25, -1], [2, 0, 1]],
    [[-0.25, 1, 0.5], [1, 1, -2]],
)
DECAY = {"weight_decay": 0.25}
FACTORED = 0.98199315044, -2.73726815594, 0.633244446084

# The rule, its options, the steps, and the first row of the parameter or of each result.
WORKED = [
    ("adadelta", {}, 2, (0.999865359076, -2.00093915705)),
    ("adadelta@optax", {}, 2, (0.999865359076, -2.00093915705)),
    ("adadelta@keras", {"rho": 0.9, "eps": 1e-6}, 2, (0.999865359076, -2.00093915705)),
    ("adamax", {}, 2, (0.848657871422, -2.20559209946)),
    ("adamax@optax", {}, 2, (0.848657871422, -2.20559209946)),
    ("radam", {}, 6, (0.853752302658, -2.32621638985)),
    ("radam@optax", {}, 6, (0.853752302399, -2.32621639032)),
    (
        "asgd",
        {"lambd": 0.25, "t0": 0},
        4,
        {"param": (0.827437840647, -2.0584359042), "ax": (0.852931574789, -2.02973755373)},
    ),
    ("rprop", {}, 2, {"param": (0.875, -2.275), "step_size": (0.0625, 0.15), "prev": (0, 1)}),
    ("rprop@optax+move=late", {}, 2, (1, -2.125)),
    *(
        (rule, DECAY, 2, (0.9423828125, -2.123046875))
        for rule in ("lion", "lion@optax", "lion@keras")
    ),
    ("lamb", DECAY, 2, (0.522139112951, -2.27715499949)),
    ("lamb@optax", DECAY, 2, (0.522139112951, -2.27715499949)),
    ("lamb@keras", DECAY, 2, (0.673852220078, -2.32522685278)),
    ("ademamix", DECAY, 2, (0.783990612436, -2.10876163766)),
    ("ademamix@optax", DECAY, 2, (0.783990612436, -2.10876163766)),
    ("adafactor", {}, 2, FACTORED),
    ("adafactor@transformers", {"relative_step": False}, 2, FACTORED),
    ("adafactor@keras", {}, 2, FACTORED),
    ("adafactor@optax+factors=squeezed", {}, 2, FACTORED),
    ("adafactor@optax", {}, 2, (0.935172124894, -2.46220218952, 0.564827875106)),
    ("muon", {}, 2, (0.948972586502, -2.10341992738, 0.575690208123)),
    ("muon@optax", {}, 2, (0.963366269555, -2.18544729239, 0.601245126816)),
    ("muon@keras", {}, 2, (0.989684751544, -2.05116107476, 0.530513468976)),
    ("adopt.py:adopt", {}, 4, (0.99943684369, -2.07405813268)),
    ("cautious.py:cautious_adamw", {"weight_decay": 0}, 2, (0.8750000025, -2.34609411461)),
]


@pytest.mark.parametrize(("rule", "options", "steps", "rows"), WORKED, ids=[x[0] for x in WORKED])
def test_the_spec_gives_the_worked_value(rule, options, steps, rows):
    param, *grads = MATRICES if rule.startswith(("adafactor", "muon")) else VECTORS
    if ":" in rule:
        file, name = rule.split(":")
        rule = runpy.run_path(EXAMPLES / file)[name]
    state = None
    for grad in itertools.islice(itertools.cycle(grads), steps):
        param, state = spec.step(rule, param, grad, state, lr="1/8", **options)
    results = state | {"param": param}
    for name, row in (rows if isinstance(rows, dict) else {"param": rows}).items():
        assert list(map(float, np.atleast_2d(results[name])[0])) == pytest.approx(row, abs=6e-12)


def test_sparse_adam_leaves_an_absent_element_where_its_last_step_put_it():
    first, state = spec.step("sparse_adam", VECTORS[0], VECTORS[1], lr="1/8")
    stored = {name: x if name == "step" else x[1:] for name, x in state.items()}
    (second,), _ = spec.step("sparse_adam", first[1:], [1], stored, lr="1/8")
    wanted = 0.875000079057, -2.23554686929
    assert [float(first[0]), float(second)] == pytest.approx(wanted, abs=6e-12)


def test_five_passes_of_muons_polynomial_take_one_to_0_6964():
    (param,), _ = spec.step("muon", [[0]], [[1]], lr=1)
    assert float(param[0]) == pytest.approx(-0.6964, abs=1e-4)
