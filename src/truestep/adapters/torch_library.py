"""Calls on torch tensors, with their gradients by autograd."""

import zlib

import torch

from truestep.adapters.base import Results, require_own
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.scripts import torch_source
from truestep.adapters.torch_arrays import as_tensor
from truestep.adapters.watching import target_code
from truestep.adapters.written_op import Call, Library, Scope, Site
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
