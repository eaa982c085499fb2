"""The recipes that torch can run, and copies of a user's module, loss and optimizer for each."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from truestep.adapters.torch.batches import Loss
from truestep.comparison.pytorch.dispatch import tensors
from truestep.core.errors import UsageError, summarize
from truestep.core.formats import Format
from truestep.core.recipes import Recipe, get_recipe

REFERENCE, WITNESS = get_recipe("float64"), get_recipe("float32")
_AUTOCAST = "float32 weights under torch.autocast to"
DESCRIPTIONS = {
    REFERENCE: "module.double()",
    WITNESS: "module.float()",
    get_recipe("bfloat16+mixed"): f"{_AUTOCAST} bfloat16",
    get_recipe("float16+mixed"): f"{_AUTOCAST} float16, with a GradScaler",
    get_recipe("float16+mixed+unscaled"): f"{_AUTOCAST} float16",
    get_recipe("bfloat16"): "module.bfloat16(): weights, gradients and state in 16 bits",
    get_recipe("float16"): "module.half(): weights, gradients and state in 16 bits",
}
DEFAULT_RECIPES = ("float32", "bfloat16+mixed", "float16+mixed", "bfloat16", "float16")

LOSS = "(loss)"
# Unlike `to`, these methods leave complex buffers alone.
_CASTS = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
}
# torch's optimizers keep these in float32, whatever the dtype of the parameter.
_SCALAR_STATE = ("mu_product", "eta", "mu")


def require_runnable(recipes: Iterable[Recipe]) -> None:
    for each in recipes:
        if each not in DESCRIPTIONS:
            choices = ", ".join(map(str, DESCRIPTIONS))
            raise UsageError(f"a torch module cannot run in {each}; choose from {choices}")


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.name)
    return dtype


@dataclass(frozen=True)
class ModuleSetup:
    """A module, its loss and its optimizer, which may be a factory until it is copied."""

    module: torch.nn.Module
    loss: Loss
    optimizer: Any

    def modules(self) -> dict[str, torch.nn.Module]:
        """Each module once, by its first name. A loss may be a module too."""
        found = dict(self.module.named_modules())
        if isinstance(self.loss, torch.nn.Module):
            found |= self.loss.named_modules(set(found.values()), LOSS)
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and buffers. A tied one goes by its first name."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, module in self.modules().items():
            own = (module.named_parameters(prefix, False), module.named_buffers(prefix, False))
            for name, each in (pair for pairs in own for pair in pairs):
                found.setdefault(id(each), (name, each))
        return dict(found.values())

    def parameters(self) -> list[torch.nn.Parameter]:
        return [x for x in self.tensors().values() if isinstance(x, torch.nn.Parameter)]

    def trained(self) -> dict[str, torch.Tensor]:
        held = {id(each) for each in _held(self.optimizer) if each.requires_grad}
        return {name: each for name, each in self.tensors().items() if id(each) in held}

    def device(self) -> torch.device:
        devices = {each.device for each in self.parameters()}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise UsageError(f"the module's parameters must be on one device, not on {names}")
        return devices.pop()

    def check(self) -> None:
        if not callable(self.loss):
            raise UsageError("a torch module needs a loss, such as loss=torch.nn.MSELoss()")
        if isinstance(self.optimizer, torch.optim.Optimizer):
            self._check_optimizer()
        elif not callable(self.optimizer):
            raise UsageError(
                "a torch module needs a torch optimizer, or a function from parameters to one, "
                "such as optimizer=torch.optim.AdamW"
            )
        for module in self.modules().values():
            if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
                raise UsageError("TorchScript cannot be copied; pass the module that it came from")
        if not self.parameters():
            raise UsageError("the module has no parameters")
        for name, each in self.tensors().items():
            if is_lazy(each) or each.is_meta:
                raise UsageError(f"{name} has no values yet; initialise the module first")
            if each.is_complex() and each.requires_grad:
                raise UsageError(f"{name} is complex; only real parameters can be compared")

    def copied(self, dtype: torch.dtype) -> "ModuleSetup":
        is_live = isinstance(self.optimizer, torch.optim.Optimizer)
        try:
            module, loss, optimizer = self._deep_copy(is_live)
        except Exception as error:
            raise UsageError(f"cannot copy the module and optimizer: {summarize(error)}") from error
        for each in (module, loss):
            if isinstance(each, torch.nn.Module):
                each.zero_grad()
                getattr(each, _CASTS[dtype])()
        if is_live:
            _cast_state(optimizer, dtype)
        else:
            optimizer = _built(self.optimizer, ModuleSetup(module, loss, None).parameters())
        made = ModuleSetup(module, loss, optimizer)
        made._check_optimizer()
        return made

    def _deep_copy(self, is_live: bool) -> tuple[Any, Any, Any]:
        # deepcopy refuses a result that a module keeps, such as the weight under weight_norm.
        kept = tensors([vars(each) for each in self.modules().values()])
        memo: dict[int, Any] = {id(x): x.detach().clone() for x in kept if not x.is_leaf}
        module, loss = copy.deepcopy((self.module, self.loss), memo)
        if not is_live:
            return module, loss, None
        # An optimizer's own deepcopy drops a subclass's attributes. A scheduler's `step` wrapper
        # would step the original.
        optimizer = memo[id(self.optimizer)] = object.__new__(type(self.optimizer))
        attributes = {name: each for name, each in vars(self.optimizer).items() if name != "step"}
        vars(optimizer).update(copy.deepcopy(attributes, memo))
        return module, loss, optimizer

    def _check_optimizer(self) -> None:
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            kind = type(self.optimizer).__name__
            raise UsageError(f"the optimizer's factory returned a {kind}, not a torch optimizer")
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise UsageError("L-BFGS takes many gradients in a step, so it cannot be compared")
        if {id(x) for x in _held(self.optimizer)} - {id(x) for x in self.tensors().values()}:
            raise UsageError(
                "the optimizer holds a tensor that is not the module's or the loss's; a factory "
                "must use the parameters that it is given"
            )
        if not self.trained():
            raise UsageError("no parameter of the optimizer requires a gradient")


def _built(factory: Any, parameters: list[torch.nn.Parameter]) -> Any:
    try:
        return factory(parameters)
    except Exception as error:
        raise UsageError(f"the optimizer's factory raised {summarize(error)}") from error


def _held(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _cast_state(optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
    """Casts the state to what the optimizer would have made for parameters of this dtype."""
    for state in optimizer.state.values():
        for name, value in state.items() if isinstance(state, dict) else ():
            for each in tensors(value):
                is_scalar = name in _SCALAR_STATE and each.ndim == 0 and dtype != torch.float64
                if each.is_floating_point() and name != "step" and not is_scalar:
                    each.data = each.data.to(dtype)
