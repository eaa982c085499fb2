"""Each library's update rules as plain functions, written from its published equations.

The count of a plain function is its tensor's own. ONNX counts from 0.
"""

import numpy as np


def torch_sgd(p, g, state, *, lr, momentum, dampening, weight_decay, nesterov):
    return _sgd(p, g + weight_decay * p, state, lr, momentum, dampening, nesterov, 1)


def mlx_sgd(p, g, state, *, lr, momentum, dampening, weight_decay, nesterov):
    return _sgd(p, g + weight_decay * p, state, lr, momentum, dampening, nesterov, 1 - dampening)


def _sgd(p, g, state, lr, momentum, dampening, nesterov, first):
    if not momentum:
        return p - lr * g, {}
    old = state["momentum_buffer"]
    b = first * g if old is None else momentum * old + (1 - dampening) * g
    return p - lr * (g + momentum * b if nesterov else b), {"momentum_buffer": b}


def keras_sgd(p, g, state, *, learning_rate, momentum, weight_decay, nesterov):
    p = p - p * weight_decay * learning_rate
    if not momentum:
        return p - g * learning_rate, {}
    old = state["momentum_buffer"]
    u = (0 if old is None else old * momentum) - g * learning_rate
    return p + (u * momentum - g * learning_rate if nesterov else u), {"momentum_buffer": u}


def optax_adagrad(p, g, state, *, lr, eps=1e-7):
    s = state["sum"] + g * g
    return p - lr * np.where(s > 0, 1 / np.sqrt(s + eps), 0 * s) * g, {"sum": s}


def keras_adagrad(p, g, state, *, lr, epsilon, weight_decay):
    s = state["sum"] + g * g
    return p - p * weight_decay * lr - lr * g / np.sqrt(s + epsilon), {"sum": s}


def tf1_adagrad(p, g, state, *, lr):
    s = state["sum"] + g * g
    return p - lr * g / np.sqrt(s), {"sum": s}


def onnx_adagrad(p, g, state, *, lr, lr_decay, weight_decay):
    g = g + weight_decay * p
    s = state["sum"] + g * g
    return p - lr / (1 + state["step"] * lr_decay) * g / (np.sqrt(s) + 1e-6), {"sum": s}


def mlx_adagrad(p, g, state, *, lr):
    s = state["sum"] + g * g
    return p - lr * g / (np.sqrt(s) + 1e-8), {"sum": s}


def _moments(g, state, b1, b2):
    m, v = b1 * state["exp_avg"] + (1 - b1) * g, b2 * state["exp_avg_sq"] + (1 - b2) * g * g
    return m, v, state["step"] + 1, {"exp_avg": m, "exp_avg_sq": v}


def optax_amsgrad(p, g, state, *, learning_rate, b1, b2, eps, amsgrad):
    m, v, t, new = _moments(g, state, b1, b2)
    v = v / (1 - b2**t)
    if amsgrad:
        v = new["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], v)
    return p - learning_rate * (m / (1 - b1**t)) / (np.sqrt(v) + eps), new


def optax_adamw(p, g, state, *, learning_rate, b1, b2, eps):
    m, v, t, new = _moments(g, state, b1, b2)
    direction = (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + eps)
    return p - learning_rate * (direction + 1e-4 * p), new


def tf1_adam(p, g, state, *, lr, beta1, beta2):
    return _early_eps(p, *_moments(g, state, beta1, beta2), lr, beta1, beta2, 1e-8)


def keras_adam(p, g, state, *, lr, beta_1, beta_2, epsilon, weight_decay=0.0):
    moments = _moments(g, state, beta_1, beta_2)
    return _early_eps(p - p * weight_decay * lr, *moments, lr, beta_1, beta_2, epsilon)


def keras_adamw(p, g, state, *, lr, beta_1, beta_2):
    return keras_adam(
        p, g, state, lr=lr, beta_1=beta_1, beta_2=beta_2, epsilon=1e-7, weight_decay=0.004
    )


def _early_eps(p, m, v, t, new, lr, b1, b2, eps):
    rate = lr * (1 - b2**t) ** 0.5 / (1 - b1**t) if t else lr
    return p - rate * m / (np.sqrt(v) + eps), new


def onnx_adam(p, g, state, *, lr, betas, eps, weight_decay):
    m, v, t, new = _moments(g + weight_decay * p, state, *betas)
    return _early_eps(p, m, v, t - 1, new, lr, *betas, eps)


def onnx_adamw(p, g, state, *, lr, betas, eps, weight_decay):
    p, new = onnx_adam(p, g, state, lr=lr, betas=betas, eps=eps, weight_decay=0)
    return (1 - weight_decay) * p, new


def mlx_adam(p, g, state, *, lr, betas, eps):
    m, v, _, new = _moments(g, state, *betas)
    return p - lr * m / (np.sqrt(v) + eps), new


def mlx_adamw(p, g, state, *, lr, betas, eps, weight_decay):
    return mlx_adam(p * (1 - lr * weight_decay), g, state, lr=lr, betas=betas, eps=eps)


def optax_rmsprop(p, g, state, *, lr, decay, eps, momentum, centered):
    v = decay * state["square_avg"] + (1 - decay) * g * g
    new = {"square_avg": v}
    if centered:
        a = new["grad_avg"] = decay * state["grad_avg"] + (1 - decay) * g
        v = v - a * a
    step = lr * g / np.sqrt(v + eps)
    if momentum:  # unlike optax's own, this buffer is not negated
        step = new["momentum_buffer"] = momentum * state["momentum_buffer"] + step
    return p - step, new


def keras_rmsprop(p, g, state, *, lr, rho, epsilon, momentum, centered, weight_decay):
    options = {"lr": lr, "decay": rho, "eps": epsilon, "momentum": momentum, "centered": centered}
    return optax_rmsprop(p - p * weight_decay * lr, g, state, **options)


def tf1_rmsprop(p, g, state, *, lr, decay, eps, momentum):
    state = state if state["step"] else {**state, "square_avg": np.ones_like(p)}
    return optax_rmsprop(
        p, g, state, lr=lr, decay=decay, eps=eps, momentum=momentum, centered=False
    )


def mlx_rmsprop(p, g, state, *, lr, alpha, eps):
    v = alpha * state["square_avg"] + (1 - alpha) * g * g
    return p - lr * g / (np.sqrt(v) + eps), {"square_avg": v}


def three_sequences(y, g, state, *, lr, momentum, weight_decay, warmup_steps, r, weight_lr_power):
    """Schedule-Free SGD by way of x, which it works out from y and z."""
    t, z = state["step"] + 1, y if state["z"] is None else state["z"]
    rate = lr * min(1, t / warmup_steps) if warmup_steps else lr
    greatest = max(rate, state["lr_max"])
    weight = t**r * greatest**weight_lr_power
    weight_sum = state["weight_sum"] + weight
    c = weight / weight_sum if weight_sum else 0
    x, z = (y - (1 - momentum) * z) / momentum, z - rate * (g + weight_decay * y)
    y = (1 - momentum) * z + momentum * ((1 - c) * x + c * z)
    return y, {"z": z, "weight_sum": weight_sum, "lr_max": greatest}


def cortex_step(y, g, state, *, lr, beta):
    """It is handed y, as after `pre_step`."""
    z, c = y if state["z"] is None else state["z"], 1 / (state["step"] + 2)
    x, z = (y - (1 - beta) * z) / beta, z - lr * g
    return (1 - c) * x + c * z, {"z": z}


def cortex_as_shipped(y, g, state, *, lr=0.0025, beta=0.9, warmup_steps=0, weight_decay=0.0):
    return cortex_step(y, g, state, lr=lr, beta=beta)


def keras_nadam(p, g, state, *, lr, beta_1, beta_2, epsilon, weight_decay):
    m, v, t, moments = _moments(g, state, beta_1, beta_2)
    u, next_u = (beta_1 * (1 - 0.5 * 0.96**each) for each in (t, t + 1))
    product = state["mu_product"] * u
    m_hat = next_u * m / (1 - product * next_u) + (1 - u) * g / (1 - product)
    new = p - p * weight_decay * lr - m_hat * lr / (np.sqrt(v / (1 - beta_2**t)) + epsilon)
    return new, {**moments, "mu_product": product}


def optax_nadam(p, g, state, *, lr, b1, b2, eps):
    m, v, t, moments = _moments(g, state, b1, b2)
    m_hat = b1 * (m / (1 - b1 ** (t + 1))) + (1 - b1) * (g / (1 - b1**t))
    return p - lr * (m_hat / (np.sqrt(v / (1 - b2**t)) + eps)), moments


def optax_adadelta(p, g, state, *, lr, rho, eps, weight_decay):
    g = g + weight_decay * p
    v = rho * state["square_avg"] + (1 - rho) * g * g
    u = np.sqrt(state["acc_delta"] + eps) / np.sqrt(v + eps) * g
    return p - lr * u, {"square_avg": v, "acc_delta": rho * state["acc_delta"] + (1 - rho) * u * u}


def keras_adadelta(p, g, state, *, lr, rho, eps, weight_decay):
    p = p - p * weight_decay * lr
    return optax_adadelta(p, g, state, lr=lr, rho=rho, eps=eps, weight_decay=0)


def _adamax(p, g, state, lr, b1, b2, inside, after):
    m = b1 * state["exp_avg"] + (1 - b1) * g
    u = np.maximum(b2 * state["exp_inf"], abs(g) + inside)
    return p - lr / (1 - b1 ** (state["step"] + 1)) * m / (u + after), {"exp_avg": m, "exp_inf": u}


def optax_adamax(p, g, state, *, lr, b1, b2, eps):
    return _adamax(p, g, state, lr, b1, b2, eps, 0)


def keras_adamax(p, g, state, *, lr, b1, b2, eps, weight_decay):
    return _adamax(p - p * weight_decay * lr, g, state, lr, b1, b2, 0, eps)


def optax_radam(p, g, state, *, lr, b1, b2, eps):
    m, v, t, new = _moments(g, state, b1, b2)
    most = 2 / (1 - b2) - 1
    rho, u = most - 2 * t * b2**t / (1 - b2**t), m / (1 - b1**t)
    if rho > 5:
        r = ((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho)) ** 0.5
        u = r * u / (np.sqrt(v / (1 - b2**t)) + eps)
    return p - lr * u, new


def optax_rprop(p, g, state, *, lr, etas, step_sizes):
    turn, size = np.sign(g) * np.sign(state["prev"]), state["step_size"]
    changed = np.clip(np.where(turn > 0, size * etas[1], size * etas[0]), *step_sizes)
    size = np.where(turn == 0, size, changed)
    step = np.where(turn < 0, 0, size * np.sign(g))
    return p - step, {"prev": step, "step_size": size}


def optax_lion(p, g, state, *, lr, b1, b2, weight_decay=1e-3):
    u = np.sign(b1 * state["exp_avg"] + (1 - b1) * g)
    return p - lr * (u + weight_decay * p), {"exp_avg": b2 * state["exp_avg"] + (1 - b2) * g}


def keras_lion(p, g, state, *, lr, b1, b2, weight_decay):
    return optax_lion(p - p * weight_decay * lr, g, state, lr=lr, b1=b1, b2=b2, weight_decay=0)


def _norm(x):
    return np.sqrt(np.sum(x * x))


def optax_lamb(p, g, state, *, lr, b1, b2, eps, weight_decay):
    m, v, t, new = _moments(g, state, b1, b2)
    u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * p
    return p - lr * (_norm(p) / _norm(u) if _norm(p) and _norm(u) else 1) * u, new


def keras_lamb(p, g, state, *, lr, b1, b2, eps, weight_decay):
    p = p - p * weight_decay * lr
    return optax_lamb(p, g, state, lr=lr, b1=b1, b2=b2, eps=eps, weight_decay=0)


def optax_ademamix(p, g, state, *, lr, betas, alpha, eps, weight_decay):
    m, v, t, new = _moments(g, state, *betas[:2])
    slow = new["exp_avg_slow"] = betas[2] * state["exp_avg_slow"] + (1 - betas[2]) * g
    u = (m / (1 - betas[0] ** t) + alpha * slow) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return p - lr * (u + weight_decay * p), new


def _orthogonal(d):
    x = d / (_norm(d) + 1e-7)
    x = x.T if d.shape[0] > d.shape[1] else x
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x.T if d.shape[0] > d.shape[1] else x


def jordan_muon(p, g, state, *, lr, momentum, weight_decay, nesterov):
    b = momentum * state["momentum_buffer"] + (1 - momentum) * g
    x = _orthogonal((1 - momentum) * g + momentum * b if nesterov else b)
    scale = max(1, p.shape[0] / (p.shape[1] or 1)) ** 0.5
    return p * (1 - lr * weight_decay) - lr * scale * x, {"momentum_buffer": b}


def moonshot_muon(p, g, state, *, lr, momentum, weight_decay, nesterov):
    b = momentum * state["momentum_buffer"] + g
    x = _orthogonal(g + momentum * b if nesterov else b)
    return p * (1 - lr * weight_decay) - lr * 0.2 * max(p.shape) ** 0.5 * x, {"momentum_buffer": b}


# For each named dialect, a function that follows it.
STEPS = {
    "adadelta@optax": optax_adadelta,
    "adadelta@keras": keras_adadelta,
    "adamax@optax": optax_adamax,
    "adamax@keras": keras_adamax,
    "radam@optax": optax_radam,
    "rprop@optax": optax_rprop,
    "lion@optax": optax_lion,
    "lion@keras": keras_lion,
    "lamb@optax": optax_lamb,
    "lamb@keras": keras_lamb,
    "ademamix@optax": optax_ademamix,
    "muon@jordan": jordan_muon,
    "muon@moonshot": moonshot_muon,
    "muon@keras": moonshot_muon,
    **dict.fromkeys(("sgd@optax", "sgd@tf1", "sgd@onnx"), torch_sgd),
    "sgd@keras": keras_sgd,
    "sgd@mlx": mlx_sgd,
    "adagrad@optax": optax_adagrad,
    "adagrad@keras": keras_adagrad,
    "adagrad@tf1": tf1_adagrad,
    "adagrad@onnx": onnx_adagrad,
    "adagrad@mlx": mlx_adagrad,
    "adam@optax": optax_amsgrad,
    "adam@keras": keras_adam,
    "adam@tf1": tf1_adam,
    "adam@onnx": onnx_adam,
    "adam@mlx": mlx_adam,
    "adamw@optax": optax_adamw,
    "adamw@keras": keras_adamw,
    "adamw@onnx": onnx_adamw,
    "adamw@mlx": mlx_adamw,
    "nadam@optax": optax_nadam,
    "nadam@keras": keras_nadam,
    "rmsprop@optax": optax_rmsprop,
    "rmsprop@keras": keras_rmsprop,
    "rmsprop@tf1": tf1_rmsprop,
    "rmsprop@mlx": mlx_rmsprop,
    "schedule_free_sgd": three_sequences,
    "schedule_free_sgd@cortex": cortex_step,
}
