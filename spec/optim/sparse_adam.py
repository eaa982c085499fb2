"""SparseAdam."""

from typing import Any

from truestep.spec.equations import Expression, Update, Variant, average, define_rule, sqrt
from truestep.spec.optim.adam import correction, descend


def sparse_adam(
    p: Expression,
    g: Expression,
    state: Any,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    maximize: bool = False,
) -> Update:
    """Adam on the elements that a sparse gradient stores, as in torch's SparseAdam.

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        p ← p − η·(√c₂/c₁)·m/(√v + ε), where cᵢ = 1 − βᵢᵗ

    g is the sum of the terms that are stored at an index, and a stored zero counts. Every other
    element keeps its p, m and v. t rises with each gradient, even an empty one. ε is added before
    the correction, as in TF1 and unlike in torch's Adam.
    """
    g = -g if maximize else g
    m = average(state.exp_avg, g, betas[0])
    v = average(state.exp_avg_sq, g * g, betas[1])
    c1, c2 = correction(betas[0], state.step), correction(betas[1], state.step)
    return descend(p, lr, m, c1, v, c2, eps / sqrt(c2)), {"exp_avg": m, "exp_avg_sq": v}


SPARSE_ADAM = define_rule(
    exp_avg=0,
    exp_avg_sq=0,
    elementwise=True,
    # The judge reads this, since an expression does not know which elements are stored.
    switches={
        "unstored": {
            "kept": "an element that the gradient does not store takes no step",
            "zero": Variant(
                "an element that is not stored steps with a gradient of 0", is_rare=True
            ),
        }
    },
)(sparse_adam)
