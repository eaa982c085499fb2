"""Typical Triton kernels, for real_kernels.py. With no GPU they run under Triton's interpreter."""

import os

import torch

os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


def mend_interpreter() -> None:
    """It computes on the bits of bfloat16, has no libdevice, and passes floats as Python's."""
    builder, usual_argument = interpreter.InterpreterBuilder, interpreter._implicit_cvt
    usual_binary, usual_total = builder.binary_op, interpreter.ReduceOps.sum

    def values(x):
        return x.data.view(ml_dtypes.bfloat16) if x.dtype.scalar == tl.bfloat16 else x.data

    def handle(array, kind):
        if kind == tl.bfloat16:
            return TensorHandle(array.astype(ml_dtypes.bfloat16).view(np.uint16), kind)
        return TensorHandle(array.astype(interpreter._get_np_dtype(kind)), kind)

    def binary(self, x, y, op):
        if x.dtype.scalar != tl.bfloat16:
            return usual_binary(self, x, y, op)
        result = op(values(x), values(y))
        return handle(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def total(self, x):
        if x.dtype != tl.bfloat16:
            return usual_total(self, x)
        return usual_total(self, x.to(tl.float32)).to(tl.bfloat16)

    def argument(x):
        if not isinstance(x, float):
            return usual_argument(x)
        return tl.tensor(TensorHandle(np.array([x], np.float32), tl.float32), tl.float32)

    def tanh(x):
        return tl.tensor(TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)

    builder.binary_op, interpreter._implicit_cvt = binary, argument
    interpreter.ReduceOps.sum = total
    builder.unary_op = lambda self, x, op: handle(op(values(x)), x.dtype.scalar)
    builder.cast_impl = lambda self, x, kind: handle(values(x), kind.scalar)
    libdevice.tanh, libdevice.rsqrt = tanh, lambda x: tl.rsqrt(x)


if not torch.cuda.is_available():
    mend_interpreter()


@triton.jit
def _softmax(x_ptr, y_ptr, length, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.program_id(0) * length + at
    x = tl.load(x_ptr + row, at < length, -float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + row, weights / tl.sum(weights, 0), at < length)


def softmax(x):
    y = torch.empty_like(x)
    _softmax[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def _norm(x_ptr, w_ptr, b_ptr, y_ptr, statistics, length, eps, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0), at < length
    x = tl.load(x_ptr + row * length + at, inside, 0).to(tl.float32)
    mean = tl.sum(x, 0) / length
    centred = tl.where(inside, x - mean, 0)
    scale = tl.rsqrt(tl.sum(centred * centred, 0) / length + eps)
    tl.store(statistics + 2 * row, mean)
    tl.store(statistics + 2 * row + 1, scale)
    w, b = tl.load(w_ptr + at, inside).to(tl.float32), tl.load(b_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + row * length + at, centred * scale * w + b, inside)


@triton.jit
def _norm_back(u_ptr, x_ptr, w_ptr, statistics, dx_ptr, sums, length, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0), at < length
    x = tl.load(x_ptr + row * length + at, inside, 0).to(tl.float32)
    u = tl.load(u_ptr + row * length + at, inside, 0).to(tl.float32)
    scale = tl.load(statistics + 2 * row + 1)
    normal = tl.where(inside, (x - tl.load(statistics + 2 * row)) * scale, 0)
    v = u * tl.load(w_ptr + at, inside, 0).to(tl.float32)
    dx = (v - (normal * tl.sum(normal * v, 0) + tl.sum(v, 0)) / length) * scale
    tl.store(dx_ptr + row * length + at, dx, inside)
    tl.atomic_add(sums + at, u * normal, inside)
    tl.atomic_add(sums + length + at, u, inside)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        y, length = torch.empty_like(x), len(weight)
        statistics = torch.empty(len(x), 2, device=x.device)
        block = triton.next_power_of_2(length)
        _norm[(len(x),)](x, weight, bias, y, statistics, length, 1e-5, block)
        ctx.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx, u):
        x, weight, statistics = ctx.saved_tensors
        dx, length = torch.empty_like(x), len(weight)
        sums = torch.zeros(2, length, device=x.device)
        block = triton.next_power_of_2(length)
        _norm_back[(len(x),)](u.contiguous(), x, weight, statistics, dx, sums, length, block)
        return dx, *sums.to(x.dtype)


@triton.jit
def _swiglu(a_ptr, b_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.load(a_ptr + at, at < count).to(tl.float32)
    b = tl.load(b_ptr + at, at < count).to(tl.float32)
    tl.store(y_ptr + at, a * tl.sigmoid(a) * b, at < count)


def swiglu(a, b):
    y = torch.empty_like(a)
    _swiglu[(triton.cdiv(a.numel(), 8192),)](a, b, y, a.numel(), 8192)
    return y


@triton.jit
def _matmul(a_ptr, b_ptr, c_ptr, m, n, k, BLOCK: tl.constexpr, IS_NARROW: tl.constexpr):
    at = tl.arange(0, BLOCK)
    rows, columns = tl.program_id(0) * BLOCK + at[:, None], tl.program_id(1) * BLOCK + at[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK):
        across, down = start + at[None, :], start + at[:, None]
        a = tl.load(a_ptr + rows * k + across, (rows < m) & (across < k), 0)
        b = tl.load(b_ptr + down * n + columns, (down < k) & (columns < n), 0)
        total += tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
        if IS_NARROW:
            total = total.to(c_ptr.dtype.element_ty).to(tl.float32)
    tl.store(c_ptr + rows * n + columns, total, (rows < m) & (columns < n))


def matmul(a, b, is_narrow=False):
    """`is_narrow` plants a fault: the sum is kept in the dtype of the result."""
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _matmul[triton.cdiv(m, 64), triton.cdiv(n, 64)](a, b, c, m, n, k, 64, is_narrow)
    return c
