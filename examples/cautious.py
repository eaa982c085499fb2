"""AdamW with a cautious mask (Liang and others, 2024), as timm scales it.

truestep check my_optimizers.py:CautiousAdamW --rule examples/cautious.py:cautious_adamw
"""

from truestep.spec.equations import average, define_rule, maximum, mean, sqrt, where


@define_rule("exp_avg", "exp_avg_sq")
def cautious_adamw(p, g, state, *, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    c1, c2 = (1 - beta**state.step for beta in betas)
    keep = where(m * g > 0, 1, 0)
    step = m * keep / maximum(mean(keep), 1e-3) / c1 / (sqrt(v / c2) + eps)
    return p * (1 - lr * weight_decay) - lr * step, {"exp_avg": m, "exp_avg_sq": v}
