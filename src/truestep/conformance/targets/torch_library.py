"""Calls on torch tensors, with their gradients by autograd."""

import torch

from truestep.conformance.failure import require_array, require_form, target_code
from truestep.conformance.targets.base import Results
from truestep.conformance.targets.scripts import torch_source
from truestep.conformance.targets.torch_arrays import as_tensor
from truestep.conformance.targets.written_op import Call, Library, Scope


class TorchLibrary(Library):
    name = "torch"
    features = frozenset({"layouts"})

    def run(self, call: Call, scope: Scope) -> Results:
        tensors = {name: as_tensor(each) for name, each in call.present.items()}
        function = scope.function(list(tensors), call.expression)
        with torch.enable_grad():
            wanted = [tensors[x].requires_grad_() for x in call.wanted if call.cotangent]
            with target_code():
                output = function(*tensors.values())
            result = require_array("the result", output)
            if call.cotangent is None:
                return [result]
            require_form("the result", result, call.cotangent.array.shape, None)
            cotangent = as_tensor(call.cotangent)
            with target_code():
                grads = torch.autograd.grad(output, wanted, cotangent, materialize_grads=True)
        return call.spread([require_array("a gradient", each) for each in grads])

    def imports(self, call: Call) -> list[str]:
        return ["import torch"]

    def lines(self, call: Call) -> list[str]:
        tracked = call.wanted if call.cotangent else ()
        lines = [
            f"{name} = {torch_source(each)}{'.requires_grad_()' * (name in tracked)}"
            for name, each in call.present.items()
        ]
        if call.cotangent is None:
            return [*lines, f"results = [{call.expression}]"]
        lines += [f"cotangent = {torch_source(call.cotangent)}", f"output = {call.expression}"]
        arguments = f"output, [{', '.join(call.wanted)}], cotangent, materialize_grads=True"
        return [*lines, *call.results_source(f"torch.autograd.grad({arguments})")]
