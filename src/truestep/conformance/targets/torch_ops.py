"""torch's own ops, and their gradients by autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from truestep.conformance.arrays import Array, to_numpy
from truestep.conformance.failure import target_code
from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.targets.base import OpTarget
from truestep.conformance.targets.scripts import keywords_source, torch_source
from truestep.conformance.targets.torch_arrays import as_tensor


class TorchOp(OpTarget):
    features = frozenset({"layouts"})

    def call(
        self, inputs: Sequence[Placed], cotangent: Placed | None, attributes: Mapping[str, Any]
    ) -> list[Array]:
        tensors = [as_tensor(each).requires_grad_(cotangent is not None) for each in inputs]
        with target_code(), torch.enable_grad():
            results = [getattr(torch, self.op.torch_name)(*tensors, **attributes)]
            if cotangent is not None:
                results = list(torch.autograd.grad(results, tensors, as_tensor(cotangent)))
        return [to_numpy(each, "a result") for each in results]

    def source(
        self, inputs: Sequence[Placed], cotangent: Placed | None, attributes: Mapping[str, Any]
    ) -> list[str]:
        suffix = "" if cotangent is None else ".requires_grad_()"
        lines = [
            "import torch",
            f"inputs = [{', '.join(torch_source(each) + suffix for each in inputs)}]",
            f"results = [torch.{self.op.torch_name}(*inputs{keywords_source(attributes)})]",
        ]
        if cotangent is not None:
            lines.append(
                f"results = torch.autograd.grad(results, inputs, {torch_source(cotangent)})"
            )
        return lines
