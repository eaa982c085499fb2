"""Lion (Chen and others, 2023) as a rule of your own.

truestep check lion_pytorch:Lion --rule examples/lion.py:lion
"""

from truestep.spec.equations import average, define_rule, sign


@define_rule("exp_avg")
def lion(p, g, state, *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
    direction = sign(average(state.exp_avg, g, betas[0]))
    new_p = p * (1 - lr * weight_decay) - lr * direction
    return new_p, {"exp_avg": average(state.exp_avg, g, betas[1])}
