"""Wrong calls of `truestep.compare` on a torch module."""

import copy

import pytest
import torch
from torch import nn
from torch_support import (
    X,
    compare,
    mlp,
    pairs,
    seeded_and_on_one_thread,  # noqa: F401
    sgd,
)

import truestep
from truestep import UsageError

MODULE = mlp()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": pairs()[0]}, r"pass \[batch\]"),
        ({"batches": 3}, "not int"),
        ({"loss": None}, "needs a loss"),
        ({"loss": nn.MSELoss(reduction="none")}, r"not shape \(8, 2\)"),
        (
            {
                "loss": lambda y: y.sum() + MODULE[0].weight.data.zero_().sum(),
                "batches": [X.expand(1, 4)],
            },
            "not its copy",
        ),
        ({"optimizer": None}, "needs a torch optimizer"),
        ({"optimizer": list}, "returned a list"),
        ({"optimizer": lambda: None}, "factory raised TypeError"),
        ({"optimizer": lambda _: sgd(MODULE.parameters())}, "not the module's"),
        ({"optimizer": sgd(mlp().parameters())}, "not the module's"),
        ({"optimizer": torch.optim.LBFGS}, "L-BFGS"),
        ({"module": nn.ReLU()}, "no parameters"),
        ({"module": nn.LazyLinear(2)}, "weight has no values"),
        ({"module": mlp().requires_grad_(False)}, "requires a gradient"),
        ({"formats": "fp8"}, "cannot run in float8_e4m3fn: .* choose from"),
        ({"formats": []}, "from 1 to 64"),
        ({"steps": 0}, "steps"),
        ({"seed": -1}, "seed"),
        ({"metric": "accuracy"}, "metric must be a function"),
        ({"metric": {"top": lambda output: 0}}, "metric 'top' raised TypeError"),
    ],
)
def test_a_wrong_call_is_refused_by_its_cause(given, message):
    before = copy.deepcopy(MODULE.state_dict())
    with pytest.raises(UsageError, match=message):
        compare(**{"module": MODULE, "batches": pairs(), **given})
    torch.testing.assert_close(MODULE.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(UsageError, match="TorchScript"):
        compare(torch.jit.script(mlp()), pairs())


def test_the_trainer_refuses_a_torch_module_as_its_model_or_its_loss():
    for model, loss in ((MODULE, None), (truestep.nn.Linear(1, 1), nn.MSELoss())):
        with pytest.raises(UsageError, match="it is a torch module"):
            truestep.train(model, [[1.0], [2.0]], [1.0, 2.0], loss=loss)
