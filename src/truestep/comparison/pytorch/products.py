"""Runs the linear layers of a torch module on quantised operands, however it calls them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from truestep.comparison.pytorch.dispatch import address, grouped_product
from truestep.core.recipes import Recipe
from truestep.impl.numbers import Array
from truestep.impl.scaled_linear import ScaledLinear, saved_bytes
from truestep.impl.torch_arrays import array_of, on_torchs_stream, tensor_of

COMPUTED = "(computed weights)"
_PRODUCTS = {torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__}
# These call linear layers, or may, through a checkpoint.
_ENTERED = {functional.multi_head_attention_forward, torch.Tensor.backward, torch.autograd.backward}
_GROUPED = {getattr(torch, "_grouped_mm", None), getattr(functional, "grouped_mm", None)}


def _multiply(left: Array, right: Array) -> Array:
    """By torch's kernel itself, which the mode below does not take for one more layer."""
    return array_of(torch.ops.aten.mm.default(tensor_of(left), tensor_of(right)))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Any, weight: Any, call: ScaledLinear) -> Any:
        context.call, context.shape = call, input.shape
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        with on_torchs_stream(input.device), torch.autocast(input.device.type, enabled=False):
            copy = rows.to(torch.float32, copy=True)  # the model may write to its input
            output = tensor_of(call.forward(array_of(copy), array_of(weight.float())))
        return output.to(input.dtype).reshape(*input.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        rows = cotangent.reshape(math.prod(cotangent.shape[:-1]), cotangent.shape[-1]).float()
        with on_torchs_stream(rows.device):
            grads = context.call.backward(array_of(rows), context.needs_input_grad)
            by_input, by_weight = (None if each is None else tensor_of(each) for each in grads)
        return None if by_input is None else by_input.reshape(context.shape), by_weight, None


class QuantisingMode(TorchFunctionMode):
    """`met` has the layers that were called. `saved` has the bytes of codes for the backward."""

    def __init__(self, recipe: Recipe, layers: Mapping[int, str]) -> None:
        super().__init__()
        self._recipe, self._layers, self.met, self.saved = recipe, layers, dict[str, None](), 0
        self._dtype = getattr(torch, recipe.compute.name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func in _PRODUCTS and not kwargs and self._is_weight(args[1]):
            return self._linear(args[0], args[1].T)
        if func is torch.addmm and not kwargs and self._is_weight(args[2]):
            return self._linear(args[1], args[2].T, args[0])
        if func in _GROUPED and kwargs.get("offs") is not None and address(args[1]) in self._layers:
            return grouped_product(lambda x, matrix: self._linear(x, matrix.T), *args, **kwargs)
        if func in _ENTERED and (entered := getattr(torch.overrides, "redispatch_function", None)):
            with self:
                return entered(func, types, args, kwargs)
        return func(*args, **kwargs)

    def _is_weight(self, tensor: Any) -> bool:
        return bool(tensor.ndim == 2 and address(tensor) in self._layers)

    def _linear(self, input: Any, weight: Any, bias: Any = None) -> Any:
        if weight.ndim != 2:
            return functional.linear(input, weight, bias)
        self.met[layer := self._layers.get(address(weight), COMPUTED)] = None
        if not (scheme := self._recipe.products_in(layer)):
            return functional.linear(input, weight, bias)
        if torch.is_grad_enabled():
            rows = math.prod(input.shape[:-1]), input.shape[-1]
            self.saved += saved_bytes(scheme, "input", rows) * weight.requires_grad
            self.saved += saved_bytes(scheme, "weight", tuple(weight.shape)) * input.requires_grad
        call = ScaledLinear(scheme, layer, _multiply)
        output = _Product.apply(input.to(self._dtype), weight, call)  # type: ignore[no-untyped-call]
        return output if bias is None else output + bias.to(self._dtype)
