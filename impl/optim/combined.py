"""Several optimizers as one, for a rule such as Muon that can step only some of the parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep.core.errors import UsageError
from truestep.impl.optim.arguments import Unscaled, field, listed
from truestep.impl.optim.optimizer import Gradients, Optimizer

Saved = Mapping[str, Any]


class Combined:
    """`parts` has each optimizer, with the positions of its parameters among those of all."""

    def __init__(self, parts: Sequence[tuple[Optimizer, list[int]]]) -> None:
        self._parts = parts

    @property
    def lr(self) -> float:
        return self._parts[0][0].lr

    @lr.setter
    def lr(self, value: float) -> None:
        for optimizer, _ in self._parts:
            optimizer.lr = value

    def step(self, grads: Gradients) -> None:
        given, kind = listed(grads, "grads"), Unscaled if type(grads) is Unscaled else list
        for optimizer, positions in self._parts:
            optimizer.step(kind(given[at] for at in positions))

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [x.state_dict() | {"positions": list(at)} for x, at in self._parts]}

    def load_state_dict(self, state_dict: Saved) -> None:
        saved, own = field(state_dict, "parts", "the state dict"), [at for _, at in self._parts]
        if [field(each, "positions", "a part of the state dict") for each in saved] != own:
            raise UsageError("the state dict divides the parameters among other optimizers")
        for (optimizer, _), each in zip(self._parts, saved, strict=True):
            optimizer.load_state_dict(each)


def saved_parts(saved: Any) -> list[dict[str, Any]]:
    """The state dict of each optimizer in that of a `Combined`, or of a single one."""
    return list(saved.get("parts", [saved]))


def saved_alone(saved: Saved, position: int) -> dict[str, Any]:
    """The state dict, if the parameter at `position` of one group were the only one."""
    part = next(x for x in saved_parts(saved) if position in x.get("positions", [position]))
    index = part["positions"].index(position) if "positions" in part else position
    return {name: each for name, each in part.items() if name != "positions"} | {
        "param_groups": [{**part["param_groups"][0], "params": [0]}],
        "formats": [part["formats"][index]],
        "state": {0: part["state"][index]},
    }
