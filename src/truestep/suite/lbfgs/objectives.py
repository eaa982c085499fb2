"""What the closures compute: a loss and its gradient, in Python floats.

A reproduction quotes one of these functions whole, so none uses an import or another of them.
Most have their minimum at 0, where a step stays large beside the rounding of the point.
"""


def bowl(x: list[float]) -> tuple[float, list[float]]:
    grad = [(i % 4 + 1) * v / 2 + sum(x) / 8 for i, v in enumerate(x)]
    return sum(v * g for v, g in zip(x, grad, strict=True)) / 2, grad


def valley(x: list[float]) -> tuple[float, list[float]]:
    grad = [8 ** (i % 4) * v / 16 for i, v in enumerate(x)]
    return sum(v * g for v, g in zip(x, grad, strict=True)) / 2, grad


def parabola(x: list[float]) -> tuple[float, list[float]]:
    return sum(8 * v * v for v in x), [16 * v for v in x]


def rosenbrock(x: list[float]) -> tuple[float, list[float]]:
    loss, grad = sum((1 - v) * (1 - v) for v in x), [2 * (v - 1) for v in x]
    for i in range(len(x) - 1):
        gap = x[i + 1] - x[i] * x[i]
        loss += 100 * gap * gap
        grad[i] -= 400 * gap * x[i]
        grad[i + 1] += 200 * gap
    return loss, grad


def wells(x: list[float]) -> tuple[float, list[float]]:
    return sum((v * v / 16 - 2) * v * v / 4 for v in x), [(v * v / 16 - 1) * v for v in x]


def plane(x: list[float]) -> tuple[float, list[float]]:
    grad = [(i % 3 + 1) / 16 for i in range(len(x))]
    return sum(v * g for v, g in zip(x, grad, strict=True)), grad


def plateau(x: list[float]) -> tuple[float, list[float]]:
    grad = [v - max(-0.5, min(v, 0.5)) for v in x]
    return sum(g * g for g in grad) / 2, grad


def flat(x: list[float]) -> tuple[float, list[float]]:
    return 1.0, [0.0] * len(x)


def kinks(x: list[float]) -> tuple[float, list[float]]:
    return sum(map(abs, x)), [1.0 if v >= 0 else -1.0 for v in x]


def ledge(x: list[float]) -> tuple[float, list[float]]:
    # Far out it is level, and higher than near 0.
    loss = sum(v * v / (1 + v * v) for v in x)
    return loss, [2 * v / (1 + v * v) / (1 + v * v) for v in x]


def nan_outside(x: list[float]) -> tuple[float, list[float]]:
    if all(abs(v) <= 2 for v in x):
        return sum(v * v for v in x), [2 * v for v in x]
    return float("nan"), [float("nan")] * len(x)


def infinite_outside(x: list[float]) -> tuple[float, list[float]]:
    is_inside = all(abs(v) <= 2 for v in x)
    return sum(v * v for v in x) if is_inside else float("inf"), [2 * v for v in x]


def nan_gradient_outside(x: list[float]) -> tuple[float, list[float]]:
    return sum(x), [1.0 if abs(v) <= 2 else float("nan") for v in x]


FINITE = (bowl, parabola, valley, rosenbrock, wells, plane, plateau, flat, kinks, ledge)
NOT_FINITE = (nan_outside, infinite_outside, nan_gradient_outside)
OBJECTIVES = {each.__name__: each for each in (*FINITE, *NOT_FINITE)}
