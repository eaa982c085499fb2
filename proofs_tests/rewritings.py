"""Correct optimizers, each written another way. None may raise a false alarm."""

import ml_dtypes
import numpy as np
import torch


def _gradient(param, grad, weight_decay, maximize):
    return (-grad if maximize else grad) + weight_decay * param


def _state(state, **buffers):
    return {**state, **buffers, "step": state["step"] + 1}


def adam_as_in_the_paper(param, grad, state, *, lr, betas, eps, weight_decay, amsgrad, maximize):
    (beta1, beta2), step = betas, state["step"] + 1
    grad = _gradient(param, grad, weight_decay, maximize)
    mean = beta1 * state["exp_avg"] + (1 - beta1) * grad
    square = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad**2
    top = np.maximum(state["max_exp_avg_sq"], square) if amsgrad else square
    direction = mean / (1 - beta1**step) / (np.sqrt(top / (1 - beta2**step)) + eps)
    return param - lr * direction, _state(
        state, exp_avg=mean, exp_avg_sq=square, max_exp_avg_sq=top
    )


def adam_with_folded_scalars(param, grad, state, *, lr, betas, eps):
    (beta1, beta2), step = betas, state["step"] + 1
    mean = state["exp_avg"] + (grad - state["exp_avg"]) * (1 - beta1)
    square = state["exp_avg_sq"] + (grad * grad - state["exp_avg_sq"]) * (1 - beta2)
    root = (1 - beta2**step) ** 0.5
    param = param - (mean * (lr * root / (1 - beta1**step))) / (np.sqrt(square) + eps * root)
    return param, _state(state, exp_avg=mean, exp_avg_sq=square)


def adam_with_reciprocals(param, grad, state, *, lr, betas, eps):
    (beta1, beta2), step = betas, state["step"] + 1
    mean = (1 - beta1) * grad + beta1 * state["exp_avg"]
    square = ((1 - beta2) * grad) * grad + beta2 * state["exp_avg_sq"]
    scale = np.reciprocal(np.sqrt(square) * (1 - beta2**step) ** -0.5 + eps)
    param = param + scale * -lr * (1 / (1 - beta1**step)) * mean
    return param, _state(state, exp_avg=mean, exp_avg_sq=square)


def adam_with_float32_coefficients(param, grad, state, *, lr, betas, eps):
    """As on an accelerator: the options arrive in the working format, and all is done there."""
    work = np.promote_types(param.dtype, np.float32).type
    beta1, beta2, step = work(betas[0]), work(betas[1]), work(state["step"] + 1)
    p, g, m, v = (x.astype(work) for x in (param, grad, state["exp_avg"], state["exp_avg_sq"]))
    m, v = g + beta1 * (m - g), g * g + beta2 * (v - g * g)
    p = p - work(lr) * m / ((1 - beta1**step) * (np.sqrt(v / (1 - beta2**step)) + work(eps)))
    p, m, v = (x.astype(param.dtype) for x in (p, m, v))
    return p, _state(state, exp_avg=m, exp_avg_sq=v)


def adamw_with_decay_in_the_direction(param, grad, state, *, lr, betas, eps, weight_decay):
    (beta1, beta2), step = betas, state["step"] + 1
    mean = (1 - beta1) * grad + beta1 * state["exp_avg"]
    square = (1 - beta2) * grad**2 + beta2 * state["exp_avg_sq"]
    direction = (mean / (1 - beta1**step)) / (np.sqrt(square / (1 - beta2**step)) + eps)
    param = param + -lr * (direction + weight_decay * param)
    return param, _state(state, exp_avg=mean, exp_avg_sq=square)


def adamw_in_place(param, grad, state, *, lr, betas, eps, weight_decay):
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    state["step"] += 1
    param -= param * weight_decay * lr
    mean *= betas[0]
    mean += (1 - betas[0]) * grad
    square *= betas[1]
    square += (1 - betas[1]) * grad * grad
    root = np.sqrt(square) / (1 - betas[1] ** state["step"]) ** 0.5
    param -= lr / (1 - betas[0] ** state["step"]) * mean / (root + eps)
    return param, state


def adamw_in_long_double(param, grad, state, *, lr, betas, eps, weight_decay):
    """Only the results are rounded, and the parameter uses the unrounded state."""
    arrays = (param, grad, state["exp_avg"], state["exp_avg_sq"])
    p, g, m, v = (x.astype(np.float64).astype(np.longdouble) for x in arrays)
    beta1, beta2, step = *map(np.longdouble, betas), state["step"] + 1
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    p = p - lr * (weight_decay * p + m / (1 - beta1**step) / (np.sqrt(v / (1 - beta2**step)) + eps))
    p, m, v = (x.astype(np.float64).astype(param.dtype) for x in (p, m, v))
    return p, _state(state, exp_avg=m, exp_avg_sq=v)


def adamw_flushing_subnormals(param, grad, state, *, lr, betas, eps, weight_decay):
    smallest = 0 if param.dtype == np.float16 else ml_dtypes.finfo(param.dtype).smallest_normal

    def flush(x):
        return np.where(abs(x) < smallest, np.zeros_like(x), x)

    (beta1, beta2), step = betas, state["step"] + 1
    p, g, m, v = map(flush, (param, grad, state["exp_avg"], state["exp_avg_sq"]))
    m = flush(flush(beta1 * m) + flush((1 - beta1) * g))
    v = flush(flush(beta2 * v) + flush(flush((1 - beta2) * g) * g))
    update = flush(flush(lr / (1 - beta1**step) * m) / (np.sqrt(v / (1 - beta2**step)) + eps))
    return flush(flush(p * (1 - lr * weight_decay)) - update), _state(
        state, exp_avg=m, exp_avg_sq=v
    )


def sgd_term_by_term(
    param, grad, state, *, lr, momentum, dampening, weight_decay, nesterov, maximize
):
    grad = -grad if maximize else grad
    if not momentum:
        return param * (1 - lr * weight_decay) - lr * grad, state
    buffer = state["momentum_buffer"]
    if buffer is None:
        buffer = grad + weight_decay * param
    else:
        buffer = (1 - dampening) * weight_decay * param + momentum * buffer + (1 - dampening) * grad
    if nesterov:
        param = param - lr * weight_decay * param - lr * grad - lr * momentum * buffer
        return param, {"momentum_buffer": buffer}
    return param - buffer * lr, {"momentum_buffer": buffer}


def adagrad_dividing_last(param, grad, state, *, lr, lr_decay, weight_decay, eps, maximize):
    grad = _gradient(param, grad, weight_decay, maximize)
    squares = np.square(grad) + state["sum"]
    divisor = (eps + np.sqrt(squares)) * (1 + state["step"] * lr_decay)
    return param - lr * grad / divisor, _state(state, sum=squares)


def rmsprop_by_interpolation(
    param, grad, state, *, lr, alpha, eps, weight_decay, momentum, centered
):
    grad = grad + weight_decay * param
    square = state["square_avg"] + (1 - alpha) * (grad * grad - state["square_avg"])
    mean = alpha * state["grad_avg"] + (1 - alpha) * grad
    spread = np.maximum(square - mean**2, 0) if centered else square
    direction = grad * (1 / (spread**0.5 + eps))
    if momentum:
        direction = direction + momentum * state["momentum_buffer"]
    return param - lr * direction, _state(
        state, square_avg=square, grad_avg=mean, momentum_buffer=direction
    )


class _Adam(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                self.update(param, param.grad, self.state[param], group)


class RenamedState(_Adam):
    """Its count starts at 1, and its buffers carry each other's usual names."""

    def update(self, param, grad, state, group):
        (beta1, beta2), step = group["betas"], state.get("next", 1)
        mean = state.setdefault("exp_avg_sq", torch.zeros_like(param)).lerp_(grad, 1 - beta1)
        square = state.setdefault("exp_avg", torch.zeros_like(param)).lerp_(grad * grad, 1 - beta2)
        param.mul_(1 - group["lr"] * group["weight_decay"])
        root = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
        param.addcdiv_(mean, root, value=-group["lr"] / (1 - beta1**step))
        state["next"] = step + 1


class DebiasedMoments(_Adam):
    """Under torch's names, it keeps m/c₁ and v/c₂."""

    def update(self, param, grad, state, group):
        step = state["step"] = state.get("step", 0) + 1
        weight1, weight2 = ((1 - beta) / (1 - beta**step) for beta in group["betas"])
        mean = state.setdefault("exp_avg", torch.zeros_like(param)).lerp_(grad, weight1)
        square = state.setdefault("exp_avg_sq", torch.zeros_like(param))
        square.mul_(1 - weight2).addcmul_(grad, grad, value=weight2)
        param.mul_(1 - group["lr"] * group["weight_decay"])
        param.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-group["lr"])


class MasterCopy(_Adam):
    """It works on a wider copy of the parameter, with running products for the corrections."""

    def update(self, param, grad, state, group):
        beta1, beta2 = group["betas"]
        master, grad = state.setdefault("master", param.double().clone()), grad.double()
        state["power1"], state["power2"] = (
            state.get("power1", 1) * beta1,
            state.get("power2", 1) * beta2,
        )
        state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * grad
        state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * grad * grad
        root = (state["v"] / (1 - state["power2"])).sqrt() + group["eps"]
        master -= group["lr"] * (
            state["m"] / (1 - state["power1"]) / root + group["weight_decay"] * master
        )
        param.copy_(master)


class WideState(RenamedState):
    """It keeps float32 state for 16-bit parameters, which torch's loader narrows."""

    def update(self, param, grad, state, group):
        work = torch.promote_types(param.dtype, torch.float32)
        state.update({key: x.to(work) for key, x in state.items() if torch.is_tensor(x)})
        wide = param.to(work)
        super().update(wide, grad.to(work), state, group)
        param.copy_(wide)


REWRITINGS = [
    (adam_as_in_the_paper, "adam"),
    (adam_with_folded_scalars, "adam"),
    (adam_with_reciprocals, "adam"),
    (adam_with_float32_coefficients, "adam"),
    (adamw_with_decay_in_the_direction, "adamw"),
    (adamw_in_place, "adamw"),
    (adamw_in_long_double, "adamw"),
    (adamw_flushing_subnormals, "adamw"),
    (sgd_term_by_term, "sgd"),
    (adagrad_dividing_last, "adagrad"),
    (rmsprop_by_interpolation, "rmsprop"),
    (RenamedState, "adamw"),
    (WideState, "adamw"),
    (DebiasedMoments, "adamw"),
    (MasterCopy, "adamw"),
]
