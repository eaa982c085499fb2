"""Two hand-written AdamW steps. `allclose` cannot tell them apart at everyday settings.

truestep check examples/my_adamw.py:right --rule adamw
truestep check examples/my_adamw.py:wrong --rule adamw
"""

import numpy as np


def moments(grad, state, betas):
    mean = betas[0] * state["exp_avg"] + (1 - betas[0]) * grad
    square = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * grad * grad
    return {"step": state["step"] + 1, "exp_avg": mean, "exp_avg_sq": square}


def direction(state, betas, eps):
    bias1, bias2 = (1 - beta ** state["step"] for beta in betas)
    return state["exp_avg"] / bias1 / (np.sqrt(state["exp_avg_sq"] / bias2) + eps)


def right(param, grad, state, *, lr, betas, eps, weight_decay):
    state = moments(grad, state, betas)
    return param * (1 - lr * weight_decay) - lr * direction(state, betas, eps), state


def wrong(param, grad, state, *, lr, betas, eps, weight_decay):
    state = moments(grad, state, betas)
    return (param - lr * direction(state, betas, eps)) * (1 - lr * weight_decay), state
