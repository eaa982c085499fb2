"""Two SGD steps on a 1 -> 1 linear layer whose weight and bias start at 1 + 2^-100.

binary128 rounds nothing on the way, so its predictions are the true rationals. float64 loses the
2^-100 before the first step. The problem is TorchLean's test of typed training.
"""

from fractions import Fraction

import truestep
from truestep import nn

START = 1 + Fraction(1, 2**100)
INPUT, TARGET, RATE = [2], 0, "1/8"

graph = truestep.trace(nn.Linear(1, 1), INPUT)


def predict(state):
    return truestep.rationals(graph.forward(state, INPUT).output)[0]


def fit(format, steps=2):
    """The state before training and after each step."""
    states = [graph.init(format, fill=START)]
    for _ in range(steps):
        # The loss is residual^2 / 2, so the cotangent of the prediction is the residual.
        residual = predict(states[-1]) - TARGET
        grads = graph.vjp(states[-1], INPUT, [residual]).grads
        states.append(truestep.sgd_step(states[-1], grads, RATE))
    return states


if __name__ == "__main__":
    true = [predict(state) for state in fit("exact")]
    for format in ("binary128", "float64"):
        predictions = [predict(state) for state in fit(format)]
        print(f"{format} ({'exact' if predictions == true else 'not exact'})")
        print(f"  initial  {predictions[0]}")
        print(f"  trained  {predictions[-1]}")
