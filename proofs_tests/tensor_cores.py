"""Matrix products as mmasim's models of NVIDIA's tensor cores give them."""

import importlib
import sys
from typing import NamedTuple
from unittest import mock

import torch

# This module compiles a C++ extension as it is imported, and serves only float64.
sys.modules.setdefault("mmasim.arithmetic.fma", mock.Mock())
sim = importlib.import_module("mmasim.nv_ptx.sim")


class Unit(NamedTuple):
    model: object
    dtype: torch.dtype


UNITS = {
    "A100 f16": Unit(sim.MMA("Ampere", "m16n8k16.f32.f16.f16.f32"), torch.float16),
    "A100 bf16": Unit(sim.MMA("Ampere", "m16n8k16.f32.bf16.bf16.f32"), torch.bfloat16),
    "A100 tf32": Unit(sim.MMA("Ampere", "m16n8k8.f32.tf32.tf32.f32"), torch.float32),
    "Ada e4m3": Unit(sim.MMA("Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"), torch.float8_e4m3fn),
    "H100 f16": Unit(sim.WGMMA("Hopper", "m64n8k16.f32.f16.f16"), torch.float16),
    "H100 bf16": Unit(sim.WGMMA("Hopper", "m64n8k16.f32.bf16.bf16"), torch.bfloat16),
    "H100 tf32": Unit(sim.WGMMA("Hopper", "m64n8k8.f32.tf32.tf32"), torch.float32),
    "H100 e4m3": Unit(sim.WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3"), torch.float8_e4m3fn),
    "H100 e5m2": Unit(sim.WGMMA("Hopper", "m64n8k32.f32.e5m2.e5m2"), torch.float8_e5m2),
    "B200 bf16": Unit(sim.MMA("Blackwell", "m16n8k16.f32.bf16.bf16.f32"), torch.bfloat16),
}


def product(unit, a, b):
    """In float32, with one instruction after another along the sum, which is padded with zeros."""
    model = UNITS[unit].model
    padding = -len(b) % model.k
    left, right = (torch.nn.functional.pad(x.float(), (0, padding)).to(a.dtype) for x in (a, b.T))
    total = torch.zeros(len(left), len(right))
    for x, y in zip(left.split(model.k, 1), right.split(model.k, 1), strict=True):
        total = model(x, y.T, total)
    return total
