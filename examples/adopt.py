"""ADOPT (Taniguchi and others, 2024) as a rule of your own.

truestep check optax.contrib:adopt --rule examples/adopt.py:adopt
"""

from truestep.spec.equations import average, define_rule, maximum, minimum, sqrt


@define_rule("exp_avg", "exp_avg_sq")
def adopt(p, g, state, *, lr=1e-3, betas=(0.9, 0.9999), eps=1e-6):
    if state.step == 1:  # it only measures the gradient
        return p, {"exp_avg": state.exp_avg, "exp_avg_sq": g * g}
    limit = sqrt(sqrt(state.step - 1))
    scaled = g / maximum(sqrt(state.exp_avg_sq), eps)
    m = average(state.exp_avg, minimum(maximum(scaled, -limit), limit), betas[0])
    return p - lr * m, {"exp_avg": m, "exp_avg_sq": average(state.exp_avg_sq, g * g, betas[1])}
