"""Calls on torch tensors, with their gradients by autograd."""

import zlib
from typing import Any

import torch

from truestep.adapters.base import Results, require_hardware_format, require_own
from truestep.adapters.devices import current_device, transferring
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.limits import Limits
from truestep.adapters.op_calls import Call, Library, Scope, Site, WrittenOp, written_out
from truestep.adapters.transcript import torch_source
from truestep.adapters.watching import target_code
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature
from truestep.judge.failure import Failure, require_array, require_form


class TorchLibrary(Library):
    name = "torch"
    features = frozenset({"layouts", "frozen-inputs"})

    def run(self, call: Call, scope: Scope) -> Results:
        # A module that is built for the call would draw its weights from the user's generator.
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            return _run(call, scope)

    def imports(self, site: Site) -> list[str]:
        return ["import torch"]

    def lines(self, call: Call) -> list[str]:
        cotangent = call.site.cotangent
        tracked = call.wanted if cotangent else ()
        lines = [
            f"{name} = {torch_source(each)}{'.requires_grad_()' * (name in tracked)}"
            for name, each in call.site.present.items()
        ]
        if cotangent is None:
            return [*lines, f"results = [{call.expression}]"]
        lines += [f"cotangent = {torch_source(cotangent)}", f"output = {call.expression}"]
        arguments = f"output, [{', '.join(call.wanted)}], cotangent, materialize_grads=True"
        return [*lines, *call.results_source(f"torch.autograd.grad({arguments})")]


def _run(call: Call, scope: Scope) -> Results:
    cotangent = call.site.cotangent
    tensors = {name: as_tensor(each) for name, each in call.site.present.items()}
    wanted = [tensors[name].requires_grad_() for name in call.wanted if cotangent]
    reals = call.site.real if cotangent else []
    before = {x: (tensors[x]._version, _checksum(call.site.present[x])) for x in reals}
    function = scope.function(list(tensors), call.expression)
    with target_code():
        output = function(*tensors.values())
    result = require_own("the result", output, (torch.Tensor,))
    if cotangent is None:
        return [result]
    require_form("the result", result, cotangent.array.shape, None)
    seed = as_tensor(cotangent)
    with target_code():
        grads = torch.autograd.grad(output, wanted, seed, materialize_grads=True)
    # Whatever made an input may have saved it for its own backward, which then reads other values.
    for name, (version, checksum) in before.items():
        placed = call.site.present[name]
        if (
            _checksum(placed) != checksum
            and tensors[name]._version == version
            and placed.is_intact()
        ):
            problem = f"{name} is overwritten without autograd's knowledge"
            raise Failure("overwritten", problem, shown=name)
    return call.spread([require_array("a gradient", each) for each in grads])


def _checksum(placed: GuardedArray) -> int:
    """In place of a copy, which a huge tensor leaves no room for."""
    placed.refresh()
    return zlib.crc32(placed.buffer.view("u1").data)


def require_device() -> None:
    if current_device() == "cuda-host":
        raise UsageError("cuda-host stands in for CuPy, and has no torch tensors")
    if current_device() == "cuda" and not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise UsageError(f"torch {torch.__version__} cannot run on cuda: {cause}")


def as_tensor(placed: GuardedArray) -> torch.Tensor:
    """With the same strides and offset, in the same memory or in a copy of all of it."""
    require_hardware_format(placed, "torch")
    integers = torch.from_numpy(placed.buffer.view(f"i{placed.buffer.itemsize}"))
    buffer = integers.view(getattr(torch, placed.buffer.dtype.name))
    if current_device() != "cpu":
        require_device()
        with transferring():
            buffer = buffer.to(current_device())
        placed.follow(buffer)
    return buffer.as_strided(placed.array.shape, placed.strides, placed.offset)


class TorchOp(WrittenOp):
    def __init__(self, op: OpSignature, limits: Limits | None = None) -> None:
        super().__init__(op, TorchLibrary(), Scope("import torch"), limits or Limits())

    def _expression(self, site: Site) -> str:
        return site.as_declared(f"torch.{self.op.torch_name}", _as_torch_takes(site))


def _as_torch_takes(site: Site) -> dict[str, Any]:
    attributes = written_out(site)
    if site.op.family is families.MASKED:
        p = attributes.pop("p")
        attributes["scale"] = 0.0 if p == 1 else 1 / (1 - p)
    if site.op.family is families.SELECTION and not site.resolved["dim"]:
        attributes["dim"] = tuple(range(len(site.shapes[0]))) or 0
    return attributes
