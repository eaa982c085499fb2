"""`train()` and `eval()` are judged too."""

import pytest
import schedulefree
import torch

import truestep


class EvalIsNotSafeToRepeat(schedulefree.SGDScheduleFree):
    def eval(self):
        self.param_groups[0]["train_mode"] = True
        super().eval()


class EvalStopsShort(schedulefree.SGDScheduleFree):
    @torch.no_grad()
    def eval(self):
        for group in self.param_groups:
            for p in (x for x in group["params"] if group["train_mode"] and "z" in self.state[x]):
                p.lerp_(self.state[p]["z"], group["momentum"] - 1)
            group["train_mode"] = False


@pytest.mark.parametrize(
    ("target", "problem"),
    [(EvalIsNotSafeToRepeat, "a second eval()"), (EvalStopsShort, "outside its bound")],
)
def test_the_modes_of_schedule_free_are_judged(target, problem):
    (row,) = truestep.check(target, rule="schedule_free_sgd", dtype="float32").results
    assert problem in row.reason
    assert "eval() and train()" in row.counterexample.conditions
    printed = []
    exec(
        row.counterexample.reproduction.replace("from test_modes", "#"),
        {target.__name__: target, "print": lambda *x: printed.append(x[0])},
    )
    assert row.counterexample.got in (None, *printed)
