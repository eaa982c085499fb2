"""Optimizers with one fault each, of kinds that people have really shipped."""

import copy

import ml_dtypes
import numpy as np
import torch

from truestep.impl import optim


def _moments(grad, state, betas):
    mean = betas[0] * state["exp_avg"] + (1 - betas[0]) * grad
    square = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * grad * grad
    step = state["step"] + 1
    new = {**state, "step": step, "exp_avg": mean, "exp_avg_sq": square}
    return mean, square, 1 - betas[0] ** step, 1 - betas[1] ** step, new


def eps_before_correction(param, grad, state, *, lr, betas, eps):
    mean, square, c1, c2, new = _moments(grad, state, betas)
    return param - lr * c2**0.5 / c1 * mean / (np.sqrt(square) + eps), new


def eps_inside_root(param, grad, state, *, lr, betas, eps):
    mean, square, c1, c2, new = _moments(grad, state, betas)
    return param - lr * (mean / c1) / np.sqrt(square / c2 + eps), new


def no_bias_correction(param, grad, state, *, lr, betas, eps):
    mean, square, _, _, new = _moments(grad, state, betas)
    return param - lr * mean / (np.sqrt(square) + eps), new


def maximum_after_correction(param, grad, state, *, lr, betas, eps, amsgrad):
    mean, square, c1, c2, new = _moments(grad, state, betas)
    square = square / c2
    if amsgrad:
        square = new["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], square)
    return param - lr * (mean / c1) / (np.sqrt(square) + eps), new


def beta_rounded_first(param, grad, state, *, lr, betas, eps):
    betas = (betas[0], float(ml_dtypes.bfloat16(betas[1])))
    mean, square, c1, c2, new = _moments(grad, state, betas)
    return param - lr * (mean / c1) / (np.sqrt(square / c2) + eps), new


def root_in_half_precision(param, grad, state, *, lr, betas, eps):
    mean, square, c1, c2, new = _moments(grad, state, betas)
    root = np.sqrt(square / c2).astype(ml_dtypes.bfloat16).astype(param.dtype)
    return param - lr * (mean / c1) / (root + eps), new


def decay_after_step(param, grad, state, *, lr, betas, eps, weight_decay):
    mean, square, c1, c2, new = _moments(grad, state, betas)
    return (param - lr * (mean / c1) / (np.sqrt(square / c2) + eps)) * (1 - lr * weight_decay), new


def decay_not_scaled(param, grad, state, *, lr, betas, eps, weight_decay):
    mean, square, c1, c2, new = _moments(grad, state, betas)
    return param * (1 - weight_decay) - lr * (mean / c1) / (np.sqrt(square / c2) + eps), new


def first_step_damped(param, grad, state, *, lr, momentum, dampening):
    if not momentum:
        return param - lr * grad, state
    old = 0 if state["momentum_buffer"] is None else state["momentum_buffer"]
    buffer = momentum * old + (1 - dampening) * grad
    return param - lr * buffer, {"momentum_buffer": buffer}


def decay_ignored(param, grad, state, *, lr, weight_decay):
    return param - lr * grad, state


def maximize_negates_decay(param, grad, state, *, lr, weight_decay, maximize):
    grad = grad + weight_decay * param
    return param + lr * grad if maximize else param - lr * grad, state


def only_the_tail(param, grad, state, *, lr):
    new = np.array(param - lr * grad, order="C")
    body = param.size // 16 * 16
    new.reshape(-1)[:body] = param.reshape(-1)[:body]
    return new, state


def _with_length_in(integer):
    def step(param, grad, state, *, lr):
        length = max(int(np.int64(param.size).astype(integer)), 0)
        new, flat = np.array(param, order="C"), grad.reshape(-1)
        new.reshape(-1)[:length] -= lr * flat[:length]
        return new, state

    return step


length_in_16_bits = _with_length_in(np.int16)
length_in_32_bits = _with_length_in(np.int32)


def assumes_contiguous(param, grad, state, *, lr):
    step = -grad.itemsize if grad.ndim and grad.strides[-1] < 0 else grad.itemsize
    flat = np.lib.stride_tricks.as_strided(grad, (grad.size,), (step,))
    return param - lr * flat.reshape(grad.shape), state


def writes_past_the_end(param, grad, state, *, lr):
    if param.flags.c_contiguous and param.size:
        np.lib.stride_tricks.as_strided(param, (param.size + 1,), (param.itemsize,))[-1] = 0
    return param - lr * grad, state


def widens_the_parameter(param, grad, state, *, lr):
    return param - np.float64(lr) * grad, state


class EmptyLastTensorCancels(torch.optim.SGD):
    def step(self):
        if self.param_groups[-1]["params"][-1].numel():
            super().step()


class SkippedStepTouchesState(torch.optim.SGD):
    """A step that is skipped still makes the buffer, so the first real one is damped."""

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None and group["momentum"]:
                    self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
        super().step()


class FirstGroupForAll(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["weight_decay"] = self.param_groups[0]["weight_decay"]
        super().step()


class FrozenGroupEndsTheStep(torch.optim.SGD):
    def step(self):
        if any(each.grad is not None for each in self.param_groups[0]["params"]):
            super().step()


class RateReadOnce(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["lr"] = group.setdefault("first_lr", group["lr"])
        super().step()


class OptionsLostOnLoad(torch.optim.SGD):
    def load_state_dict(self, state_dict):
        super().load_state_dict({**state_dict, "param_groups": self.state_dict()["param_groups"]})


class DecaysOncePerDtype(torch.optim.AdamW):
    """The kernel for each dtype's tensors decays the whole group."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            params = [each for each in group["params"] if each.grad is not None]
            for _ in list({each.dtype for each in params})[1:]:
                torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
        super().step()


class RateInTheFirstDtype(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate = torch.tensor(group["lr"], dtype=group["params"][0].dtype).item()
            for param in (each for each in group["params"] if each.grad is not None):
                param -= rate * param.grad


class Accumulating(torch.optim.Optimizer):
    """Right, until a subclass changes what a call does before its window is full, or after."""

    def __init__(self, params, lr=1e-3, weight_decay=0.0, accumulation_steps=1):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.window, self.calls, self.sums = accumulation_steps, 0, {}

    def wait(self, param, group):
        pass

    def mean(self, param):
        return self.sums.pop(param) / self.window

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for param in (each for each in group["params"] if each.grad is not None):
                self.sums[param] = self.sums.get(param, 0) + param.grad
                if self.calls % self.window:
                    self.wait(param, group)
                else:
                    param -= group["lr"] * (self.mean(param) + group["weight_decay"] * param)


class DecaysOnEachCall(Accumulating):
    def wait(self, param, group):
        param *= 1 - group["lr"] * group["weight_decay"]


class KeepsTheLastWindow(Accumulating):
    def mean(self, param):
        return (self.sums[param] if self.window > 1 else self.sums.pop(param)) / self.window


class SumsItsWindow(Accumulating):
    def mean(self, param):
        return self.sums.pop(param)


class _Adam(torch.optim.Optimizer):
    """Right, until a subclass changes how it counts or corrects."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def count(self, state, group):
        state["step"] = state.get("step", 0) + 1
        return state["step"]

    def correction(self, beta, step):
        return 1 - beta**step

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            beta1, beta2 = group["betas"]
            for param in (each for each in group["params"] if each.grad is not None):
                state, grad = self.state[param], param.grad
                step = self.count(state, group)
                state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * grad
                state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * grad * grad
                root = (state["v"] / self.correction(beta2, step)).sqrt()
                param -= (
                    group["lr"] / self.correction(beta1, step) * state["m"] / (root + group["eps"])
                )


class OneCountForAll(_Adam):
    def count(self, state, group):
        return group["calls"]


class CountInBfloat16(_Adam):
    def count(self, state, group):
        state["step"] = state.get("step", torch.zeros((), dtype=torch.bfloat16)) + 1
        return state["step"].item()


class CorrectionDroppedLate(_Adam):
    def correction(self, beta, step):
        return 1.0 if step > 4096 else 1 - beta**step


class HiddenCorrectionDroppedLate(CorrectionDroppedLate):
    """Its count is out of reach, so only a long run gets to the fault."""

    def count(self, state, group):
        counts = vars(self).setdefault("counts", {})
        counts[id(state)] = counts.get(id(state), 0) + 1
        return counts[id(state)]


class StateNarrowedOnLoad(optim.Adam):
    def load_state_dict(self, state_dict):
        narrowed = copy.deepcopy(state_dict)
        params = [param for group in self.param_groups for param in group["params"]]
        for index, state in narrowed["state"].items():
            state["exp_avg"] = state["exp_avg"].astype(params[index].dtype)
        super().load_state_dict(narrowed)


class LoadedStateIsShared(optim.Adam):
    """Its `state_dict` hands out the live buffers, and its loader keeps them."""

    def state_dict(self):
        saved = super().state_dict()
        for slot in self._slots:
            saved["state"][slot.index].update(slot.buffers)
        return {**saved, "slots": self._slots}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        if state_dict["slots"] is not self._slots:
            for mine, theirs in zip(self._slots, state_dict["slots"], strict=True):
                mine.buffers = theirs.buffers


# (target, rule, dtype, further arguments of `check`, words that the counterexample must hold)
FAULTS = [
    (eps_before_correction, "adam", "float32", {}, "ε is added before the bias correction"),
    (eps_inside_root, "adam", "float32", {}, "ε is added inside the root"),
    (no_bias_correction, "adam", "float32", {}, "there is no bias correction"),
    (maximum_after_correction, "adam", "float32", {}, "amsgrad=True"),
    (beta_rounded_first, "adam", "bfloat16", {}, "0.999"),
    (root_in_half_precision, "adam", "float32", {}, "param[0] is outside its bound"),
    (decay_after_step, "adamw", "float32", {}, "the decay is applied after the step"),
    (decay_not_scaled, "adamw", "float32", {}, "the decay is not scaled by the rate"),
    (first_step_damped, "sgd", "float32", {}, "the first momentum step is damped"),
    (decay_ignored, "sgd", "float32", {}, "weight_decay is ignored"),
    (maximize_negates_decay, "sgd", "float32", {}, "maximize negates the weight decay too"),
    (only_the_tail, "sgd", "bfloat16", {}, "shape (16,)"),
    (length_in_16_bits, "sgd", "float32", {}, "shape (32768,)"),
    (assumes_contiguous, "sgd", "float32", {}, "strided gradient"),
    (writes_past_the_end, "sgd", "float32", {}, "wrote outside param"),
    (widens_the_parameter, "sgd", "float32", {}, "dtype float64, not float32"),
    (EmptyLastTensorCancels, "sgd", "float32", {}, "shapes (1,), (0,)"),
    (SkippedStepTouchesState, "sgd", "float32", {}, "an absent gradient"),
    (FirstGroupForAll, "sgd", "float32", {}, "two groups"),
    (FrozenGroupEndsTheStep, "sgd", "float32", {"budget": 0}, "an absent gradient"),
    (RateReadOnce, "sgd", "float32", {}, "a change of rate"),
    (OptionsLostOnLoad, "sgd", "float32", {}, "lost on load"),
    (DecaysOncePerDtype, "adamw", "float32", {}, "mixed dtypes (float64, float32)"),
    (RateInTheFirstDtype, "sgd", "float32", {}, "mixed dtypes (bfloat16, float32)"),
    (DecaysOnEachCall, "sgd", "float32", {}, "moved in call 1 of a window of 2"),
    (KeepsTheLastWindow, "sgd", "float32", {}, "step 4"),
    (SumsItsWindow, "sgd", "bfloat16", {}, "it sums the gradients of a window"),
    (OneCountForAll, "adam", "float32", {}, "one step count serves all tensors"),
    (CountInBfloat16, "adam", "bfloat16", {}, "the step count is 256, not 257"),
    (CorrectionDroppedLate, "adam", "float32", {}, "a state set to step"),
    (
        StateNarrowedOnLoad,
        "adam",
        "bfloat16",
        {"options": {"state_dtype": "float32"}},
        "when it was saved and loaded",
    ),
    (LoadedStateIsShared, "adam", "float32", {}, "shares memory with its source"),
]
