"""The recipes that torch can run, and copies of a user's module, loss and optimizer for each."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from truestep.adapters.torch.batches import Loss
from truestep.comparison.pytorch.dispatch import address, tensors
from truestep.comparison.trials import products_described
from truestep.core.errors import UsageError, summarize
from truestep.core.formats import BFLOAT16, FLOAT16, FLOAT32, HARDWARE_FORMATS, Format
from truestep.core.recipes import Recipe, get_recipe, working_format
from truestep.core.schemes import SCHEMES

REFERENCE, WITNESS = get_recipe("float64"), get_recipe("float32")
DEFAULT_RECIPES = ("float32", "bfloat16+mixed", "float16+mixed", "bfloat16", "float16")

LOSS = "(loss)"
_NARROW = (FLOAT16, BFLOAT16)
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
        is_narrow = each.storage in _NARROW
        if {each.storage, each.compute, each.state} - set(HARDWARE_FORMATS):
            why = f"torch computes in {', '.join(map(str, HARDWARE_FORMATS))}"
            why += f"; for quantised products, choose from {', '.join(SCHEMES)}"
        elif each.compute != each.storage and (
            each.storage != FLOAT32 or each.compute not in _NARROW
        ):
            why = "autocast takes float32 weights to 16 bits"
        elif each.accumulator != working_format(each.compute):
            why = "torch chooses the format of its sums"
        elif each.loss_scaling and (is_narrow or each.storage == each.compute):
            why = "a GradScaler needs float32 weights under autocast, as with +mixed"
        elif each.state not in (each.storage, FLOAT32 if is_narrow else each.storage):
            why = "its state is in the weights' format, or in float32 beside 16-bit weights"
        elif each.rounding != "nearest" and not is_narrow:
            why = f"{each.rounding} rounding is for 16-bit weights"
        else:
            continue
        raise UsageError(f"a torch module cannot run in {each}: {why}")


def described(recipe: Recipe) -> str:
    parts = [f"module.{_CASTS[dtype_of(recipe.storage)]}()"]
    if recipe.storage != recipe.compute:
        parts = [f"float32 weights under torch.autocast to {recipe.compute}"]
    elif recipe.storage in _NARROW:
        held = (
            "weights, gradients and state" if recipe.state in _NARROW else "weights and gradients"
        )
        parts[0] += f": {held} in 16 bits"
    parts += ["with a GradScaler"] * recipe.loss_scaling
    parts += [f"with {recipe.rounding} rounding"] * (recipe.rounding != "nearest")
    return ", ".join([*parts, *products_described(recipe)])


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.name)
    return dtype


@dataclass(frozen=True)
class ModuleSetup:
    """A module and its loss. The optimizer and its scheduler may be factories until it is copied.

    `reference` is never changed, and is shared by all copies.
    """

    module: torch.nn.Module
    loss: Loss
    optimizer: Any
    scheduler: Any = None
    reference: torch.nn.Module | None = None

    @cached_property
    def modules(self) -> dict[str, torch.nn.Module]:
        """Each module once, by its first name. A loss may be a module too."""
        found = dict(self.module.named_modules())
        if isinstance(self.loss, torch.nn.Module):
            found |= self.loss.named_modules(set(found.values()), LOSS)
        return found

    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and buffers. A tied one goes by its first name."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for prefix, module in self.modules.items():
            own = (module.named_parameters(prefix, False), module.named_buffers(prefix, False))
            for name, each in (pair for pairs in own for pair in pairs):
                found.setdefault(id(each), (name, each))
        return dict(found.values())

    @cached_property
    def parameters(self) -> list[torch.nn.Parameter]:
        return [x for x in self.tensors().values() if isinstance(x, torch.nn.Parameter)]

    @cached_property
    def trained(self) -> dict[str, torch.Tensor]:
        held = {id(each) for each in _held(self.optimizer) if each.requires_grad}
        return {name: each for name, each in self.tensors().items() if id(each) in held}

    @cached_property
    def layers(self) -> dict[int, str]:
        """The layer of each matrix or stack of them, by its address. A tied table is the head's."""
        pairs = sorted(self.modules.items(), key=lambda x: not isinstance(x[1], torch.nn.Embedding))
        return {
            address(each): name.removesuffix(".weight")
            for prefix, module in pairs
            for name, each in module.named_parameters(prefix, recurse=False)
            if each.ndim > 1
        }

    def device(self) -> torch.device:
        devices = {each.device for each in self.parameters}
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
        self._check_scheduler()
        if self.reference is not None:
            self._check_reference()
        for module in self.modules.values():
            if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
                raise UsageError("TorchScript cannot be copied; pass the module that it came from")
        if not self.parameters:
            raise UsageError("the module has no parameters")
        for name, each in self.tensors().items():
            if is_lazy(each) or each.is_meta:
                raise UsageError(f"{name} has no values yet; initialise the module first")
            if each.is_complex() and each.requires_grad:
                raise UsageError(f"{name} is complex; only real parameters can be compared")

    def copied(self, dtype: torch.dtype, is_plain: bool = False) -> "ModuleSetup":
        """With `is_plain`, the reference stands in for the module, and takes its weights."""
        is_live = isinstance(self.optimizer, torch.optim.Optimizer)
        try:
            module, loss, optimizer, scheduler = self._deep_copy(is_live, is_plain)
        except Exception as error:
            raise UsageError(f"cannot copy the module and optimizer: {summarize(error)}") from error
        for each in (module, loss):
            if isinstance(each, torch.nn.Module):
                each.zero_grad()
                getattr(each, _CASTS[dtype])()
        if is_live:
            cast_state(optimizer, dtype)
        else:
            parameters = ModuleSetup(module, loss, None).parameters
            optimizer = _built("optimizer", self.optimizer, parameters)
        made = ModuleSetup(module, loss, optimizer, None, None if is_plain else self.reference)
        made._check_optimizer()
        if callable(scheduler):
            scheduler = _built("scheduler", scheduler, optimizer)
        (made := replace(made, scheduler=scheduler))._check_scheduler()
        return made

    def with_copied_weights(self) -> "ModuleSetup":
        """A copy for its optimizer to step, which spares copying the modules if it holds none."""
        memo: dict[int, Any] = {}
        optimizer = self._copied_optimizer(memo)
        if any(id(each) in memo for each in self.modules.values()):
            return self.copied(torch.float64)
        made = ModuleSetup(self.module, self.loss, optimizer)
        vars(made)["trained"] = {name: memo[id(each)] for name, each in self.trained.items()}
        return made

    def _copied_optimizer(self, memo: dict[int, Any]) -> Any:
        # An optimizer's own deepcopy drops a subclass's attributes. A scheduler's `step` wrapper
        # would step the original.
        optimizer = memo[id(self.optimizer)] = object.__new__(type(self.optimizer))
        attributes = {name: each for name, each in vars(self.optimizer).items() if name != "step"}
        vars(optimizer).update(copy.deepcopy(attributes, memo))
        return optimizer

    def _deep_copy(self, is_live: bool, is_plain: bool) -> tuple[Any, Any, Any, Any]:
        # deepcopy refuses a result that a module keeps, such as the weight under weight_norm.
        kept = tensors([vars(each) for each in self.modules.values()])
        memo: dict[int, Any] = {id(x): x.detach().clone() for x in kept if not x.is_leaf}
        if is_plain and self.reference is not None:
            memo |= self._as_reference(copy.deepcopy(self.reference))
        module, loss = copy.deepcopy((self.module, self.loss), memo)
        if not is_live:
            return module, loss, None, self.scheduler
        optimizer, scheduler = self._copied_optimizer(memo), self.scheduler
        scheduler = scheduler if callable(scheduler) else copy.deepcopy(scheduler, memo)
        return module, loss, optimizer, scheduler

    def _as_reference(self, plain: torch.nn.Module) -> dict[int, Any]:
        """Gives `plain` the module's values. The result says what stands in for each original."""
        theirs = dict(plain.named_parameters()) | dict(plain.named_buffers())
        standing: dict[int, Any] = {id(self.module): plain.train(self.module.training)}
        for name, own in (*self.module.named_parameters(), *self.module.named_buffers()):
            if name in theirs and theirs[name].shape == own.shape:
                theirs[name].data = own.detach().clone()
                standing[id(own)] = theirs[name].requires_grad_(own.requires_grad)
        return standing

    def _check_reference(self) -> None:
        if not isinstance(self.reference, torch.nn.Module):
            raise UsageError(
                f"reference must be a torch module, not {type(self.reference).__name__}"
            )
        own, theirs = (
            {name: tuple(x.shape) for name, x in each.named_parameters()}
            for each in (self.module, self.reference)
        )
        for name in (each for each in own | theirs if own.get(each) != theirs.get(each)):
            raise UsageError(
                f"the reference takes the model's weights by name, but {name} is "
                f"{own.get(name, 'absent')} in the model and {theirs.get(name, 'absent')} there"
            )

    def _check_scheduler(self) -> None:
        if (scheduler := self.scheduler) is None or callable(scheduler):
            return
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau would give each recipe other rates; use a fixed one"
            )
        if getattr(scheduler, "optimizer", None) is not self.optimizer:
            raise UsageError(
                "scheduler must be a scheduler of the optimizer that you passed, or a function "
                "from an optimizer to one"
            )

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
        if not self.trained:
            raise UsageError("no parameter of the optimizer requires a gradient")


def _built(what: str, factory: Any, argument: Any) -> Any:
    try:
        return factory(argument)
    except Exception as error:
        raise UsageError(f"the {what}'s factory raised {summarize(error)}") from error


def _held(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def cast_state(optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> None:
    """Casts the state to what the optimizer would have made for parameters of this dtype."""
    for state in optimizer.state.values():
        for name, value in state.items() if isinstance(state, dict) else ():
            for each in tensors(value):
                is_scalar = name in _SCALAR_STATE and each.ndim == 0 and dtype != torch.float64
                if each.is_floating_point() and name != "step" and not is_scalar:
                    each.data = each.data.to(dtype)
