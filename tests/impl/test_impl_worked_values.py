"""Short runs whose results were worked out from each rule's equations in extended precision."""

import itertools

import numpy as np
import pytest

from truestep.impl import optim

VECTORS = [1, -2], [0.5, 0.25], [-0.25, 1]  # the start, and two gradients that alternate
MATRICES = (
    [[1, -2, 0.5], [0.25, 3, -1]],
    [[0.5, 0.25, -1], [2, 0, 1]],
    [[-0.25, 1, 0.5], [1, 1, -2]],
)

# The class, its options, the operands, the steps, and the first row of each result.
WORKED = [
    (optim.Adadelta, {}, VECTORS, 2, {"param": (0.999865359076, -2.00093915705)}),
    (optim.Adamax, {}, VECTORS, 2, {"param": (0.848657871422, -2.20559209946)}),
    (optim.NAdam, {}, VECTORS, 2, {"param": (0.919332245201, -2.26069390855)}),
    (optim.RAdam, {}, VECTORS, 6, {"param": (0.853752302658, -2.32621638985)}),
    (
        optim.ASGD,
        {"lambd": 0.25, "t0": 0},
        VECTORS,
        4,
        {"param": (0.827437840647, -2.0584359042), "ax": (0.852931574789, -2.02973755373)},
    ),
    (
        optim.Rprop,
        {},
        VECTORS,
        2,
        {"param": (0.875, -2.275), "step_size": (0.0625, 0.15), "prev": (0, 1)},
    ),
    (optim.Lion, {"weight_decay": 0.25}, VECTORS, 2, {"param": (0.9423828125, -2.123046875)}),
    (
        optim.AdEMAMix,
        {"weight_decay": 0.25},
        VECTORS,
        2,
        {"param": (0.783990612436, -2.10876163766)},
    ),
    (optim.LAMB, {"weight_decay": 0.25}, VECTORS, 2, {"param": (0.522139112951, -2.27715499949)}),
    (optim.Adafactor, {}, MATRICES, 2, {"param": (0.98199315044, -2.73726815594, 0.633244446084)}),
    (optim.Muon, {}, MATRICES, 2, {"param": (0.948972586502, -2.10341992738, 0.575690208123)}),
]


@pytest.mark.parametrize("case", WORKED, ids=lambda case: case[0].rule)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 5e-12), ("float32", 1e-5)])
def test_worked_value(case, dtype, tolerance):
    kind, options, operands, steps, expected = case
    param, *grads = (np.array(each, dtype) for each in operands)
    opt = kind([param], lr=0.125, **options)
    for grad in itertools.islice(itertools.cycle(grads), steps):
        opt.step([grad])
    results = opt.state_dict()["state"][0] | {"param": param}
    for name, row in expected.items():
        np.testing.assert_allclose(np.atleast_2d(results[name])[0], row, rtol=tolerance)
