"""torchao's quantisers and products, and torch's, as plain functions for the table of findings.md.

Each only unpacks or builds the library's own tensors, so all arithmetic is the library's.
"""

import torch
from torchao.float8.config import ScalingGranularity
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.float8.float8_training_tensor import (
    Float8TrainingTensor,
    GemmInputRole,
    LinearMMConfig,
    ScaledMMConfig,
)
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.quantization import Float8Tensor, PerBlock, PerRow, PerTensor
from torchao.quantization.quantize_.common import KernelPreference

_EMULATED = LinearMMConfig(*[ScaledMMConfig(emulate=True)] * 3)
_MX_ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e3m2": "fp6_e3m2",
    "e2m3": "fp6_e2m3",
    "e2m1": torch.float4_e2m1fn_x2,
}
_MX_DEFAULTS = {"mxfp8": "e4m3", "mxfp6": "e3m2", "mxfp4": "e2m1"}


def float8_training(x, scheme, scale_rule="amax"):
    rows = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    made = hp_tensor_to_float8_dynamic(
        x,
        torch.float8_e4m3fn,
        _EMULATED,
        round_scales_to_power_of_2=scale_rule == "rceil",
        **(rows if scheme == "float8+rowwise" else {}),
    )
    return made._data, made._scale


def float8_inference(x, scheme, min_amax=None):
    blocks = {"tensorwise": PerTensor(), "rowwise": PerRow(), "blockwise": PerBlock([1, 128])}
    granularity = blocks[scheme.removeprefix("float8+")]
    made = Float8Tensor.from_hp(
        x, granularity=granularity, hp_value_lb=min_amax, kernel_preference=KernelPreference.TORCH
    )
    return made.qdata, made.scale


def mx(x, scheme, scale_rule="floor", format=None):
    mode = mx_tensor.ScaleCalculationMode(scale_rule)
    return mx_tensor.to_mx(x, _MX_ELEMENTS[format or _MX_DEFAULTS[scheme]], 32, mode)


def nvfp4(x):
    return nvfp4_tensor.nvfp4_quantize(x)


def nvfp4_two_level(x):
    outer = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return *nvfp4_tensor.nvfp4_quantize(x, per_tensor_scale=outer), outer


def float8_mm(a, b, scale_a, scale_b, out_dtype):
    left = Float8TrainingTensor(a, scale_a, out_dtype, _EMULATED, GemmInputRole.INPUT)
    right = Float8TrainingTensor(b, scale_b, out_dtype, _EMULATED, GemmInputRole.WEIGHT)
    return torch.mm(left, right)


def mx_mm(a, b, scale_a, scale_b, scheme, out_dtype):
    """`b` is (n, k), as a weight is."""

    def tensor(codes, scale):
        element = _MX_ELEMENTS[_MX_DEFAULTS[scheme]]
        codes = codes.view(element if scheme == "mxfp8" else torch.uint8)
        scale = scale.view(torch.float8_e8m0fnu)
        emulated = KernelPreference.EMULATED
        return mx_tensor.MXTensor(codes, scale, element, 32, out_dtype, emulated, None, False)

    return torch.mm(tensor(a, scale_a), tensor(b, scale_b).t())


def nvfp4_mm(a, b, scale_a, scale_b, tensor_scale_a, tensor_scale_b, out_dtype):
    """torchao has no emulated product for it, and its tests multiply what `dequantize` gives."""
    left = nvfp4_tensor.NVFP4Tensor(
        a, scale_a.view(torch.float8_e4m3fn), 16, out_dtype, tensor_scale_a
    )
    right = nvfp4_tensor.NVFP4Tensor(
        b, scale_b.view(torch.float8_e4m3fn), 16, out_dtype, tensor_scale_b
    )
    return left.dequantize() @ right.dequantize().t()


def scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
