"""The optimizers of TensorFlow 1, ONNX and MLX as step functions, for the table of findings.md.

Each hands its state to the library and takes it back, so all arithmetic is the library's own.
"""

from functools import cache

import numpy as np

_ONNX_DOMAIN = "ai.onnx.preview.training"


def _buffers(param, state, names):
    return [np.zeros_like(param) if state[each] is None else state[each] for each in names]


def _tf1(kernel, param, state, names, **inputs):
    """The kernel of a `tf.compat.v1.train` class. `names` maps our buffers to its arguments."""
    import tensorflow as tf

    buffers = dict(zip(names, map(tf.Variable, _buffers(param, state, names)), strict=True))
    variable = tf.Variable(param)
    handles = {names[name]: each.handle for name, each in buffers.items()}
    given = {x: y if isinstance(y, bool) else np.asarray(y, param.dtype) for x, y in inputs.items()}
    getattr(tf.raw_ops, f"ResourceApply{kernel}")(var=variable.handle, **handles, **given)
    return variable.numpy(), {name: each.numpy() for name, each in buffers.items()}


def tf1_sgd(p, g, state, *, lr, momentum, nesterov):
    options = {"lr": lr, "momentum": momentum, "use_nesterov": nesterov}
    return _tf1("Momentum", p, state, {"momentum_buffer": "accum"}, grad=g, **options)


def tf1_adagrad(p, g, state, *, lr):
    return _tf1("Adagrad", p, state, {"sum": "accum"}, grad=g, lr=lr)


def tf1_adam(p, g, state, *, lr, beta1, beta2, epsilon):
    t = state["step"] + 1
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    powers = {"beta1_power": beta1**t, "beta2_power": beta2**t}
    return _tf1("Adam", p, state, {"exp_avg": "m", "exp_avg_sq": "v"}, grad=g, **options, **powers)


def tf1_rmsprop(p, g, state, *, lr, decay, momentum, epsilon, centered):
    names = {"square_avg": "ms", "momentum_buffer": "mom"} | (
        {"grad_avg": "mg"} if centered else {}
    )
    options = {"lr": lr, "rho": decay, "momentum": momentum, "epsilon": epsilon}
    return _tf1("Centered" * centered + "RMSProp", p, state, names, grad=g, **options)


@cache
def _onnx_node(op, buffers, **attributes):
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    inputs, outputs = ["rate", "count", "p", "g", *buffers], [f"new {x}" for x in ("p", *buffers)]
    node = helper.make_node(op, inputs, outputs, domain=_ONNX_DOMAIN, **attributes)
    ends = ([*map(helper.make_empty_tensor_value_info, each)] for each in (inputs, outputs))
    return ReferenceEvaluator(helper.make_graph([node], op, *ends), opsets={_ONNX_DOMAIN: 1})


def _onnx(op, param, grad, state, names, lr, **attributes):
    """ONNX's reference evaluator. Its count starts at 0."""
    inputs = {"rate": np.array(lr, param.dtype), "count": np.array(state["step"])}
    inputs |= {"p": param, "g": grad} | dict(zip(names, _buffers(param, state, names), strict=True))
    new, *buffers = (
        x.astype(param.dtype) for x in _onnx_node(op, names, **attributes).run(None, inputs)
    )
    return new, dict(zip(names, buffers, strict=True))


def onnx_sgd(p, g, state, *, lr, momentum, dampening, weight_decay, nesterov):
    # torch's names leave the dampening unused with no momentum, where ONNX would apply it.
    options = {"alpha": momentum, "beta": 1 - dampening * bool(momentum)}
    options |= {"norm_coefficient": weight_decay, "mode": "nesterov" if nesterov else "standard"}
    return _onnx("Momentum", p, g, state, ("momentum_buffer",), lr, **options)


def onnx_adagrad(p, g, state, *, lr, lr_decay, weight_decay, eps):
    options = {"decay_factor": lr_decay, "norm_coefficient": weight_decay, "epsilon": eps}
    return _onnx("Adagrad", p, g, state, ("sum",), lr, **options)


def _onnx_adam(p, g, state, lr, betas, eps, **decay):
    options = {"alpha": betas[0], "beta": betas[1], "epsilon": eps, **decay}
    return _onnx("Adam", p, g, state, ("exp_avg", "exp_avg_sq"), lr, **options)


def onnx_adam(p, g, state, *, lr, betas, eps, weight_decay):
    return _onnx_adam(p, g, state, lr, betas, eps, norm_coefficient=weight_decay)


def onnx_adamw(p, g, state, *, lr, betas, eps, weight_decay):
    return _onnx_adam(p, g, state, lr, betas, eps, norm_coefficient_post=weight_decay)


def _mlx(kind, param, grad, state, names, **options):
    """A class of `mlx.optimizers`. `names` maps our buffers to its own."""
    import mlx.core as mx
    import mlx.optimizers

    try:
        optimizer = getattr(mlx.optimizers, kind)(**options)
    except ValueError as error:  # such as for an ε of 0
        raise NotImplementedError(error) from None
    params, grads = ({"w": mx.array(np.array(each))} for each in (param, grad))
    optimizer.init(params)
    held = optimizer.state
    held["step"] = mx.array(state["step"], mx.uint64)
    for name, each in zip(names.values(), _buffers(param, state, names), strict=True):
        held["w"][name] = mx.array(np.array(each))
    new = optimizer.apply_gradients(grads, params)["w"]
    return np.array(new), {ours: np.array(held["w"][theirs]) for ours, theirs in names.items()}


def mlx_sgd(p, g, state, *, lr, momentum, dampening, weight_decay, nesterov):
    options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
    names = {"momentum_buffer": "v"}
    return _mlx("SGD", p, g, state, names, learning_rate=lr, weight_decay=weight_decay, **options)


def mlx_adagrad(p, g, state, *, lr, eps):
    return _mlx("Adagrad", p, g, state, {"sum": "v"}, learning_rate=lr, eps=eps)


def mlx_rmsprop(p, g, state, *, lr, alpha, eps):
    return _mlx("RMSprop", p, g, state, {"square_avg": "v"}, learning_rate=lr, alpha=alpha, eps=eps)


def mlx_adam(p, g, state, *, lr, betas, eps):
    names = {"exp_avg": "m", "exp_avg_sq": "v"}
    return _mlx("Adam", p, g, state, names, learning_rate=lr, betas=betas, eps=eps)


def mlx_adamw(p, g, state, *, lr, betas, eps, weight_decay):
    names = {"exp_avg": "m", "exp_avg_sq": "v"}
    options = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
    return _mlx("AdamW", p, g, state, names, learning_rate=lr, **options)
