"""A plain L-BFGS on NumPy arrays, with correct rewritings of it and planted faults."""

import math

import numpy as np

from truestep import spec


class Plain:
    """Every vector operation rounds to the dtype. The search bisects, and it shows no state."""

    trials = 26

    def __init__(
        self,
        params,
        lr=1.0,
        max_iter=20,
        max_eval=None,
        tolerance_grad=1e-7,
        tolerance_change=1e-9,
        history_size=100,
        line_search_fn=None,
    ):
        self.params, self.dtype, self.lr, self.max_iter = params, params[0].dtype, lr, max_iter
        self.max_eval, self.size = max_eval or max_iter * 5 // 4, history_size
        self.tolerance_grad, self.tolerance_change = tolerance_grad, tolerance_change
        self.searches, self.pairs, self.scale, self.last_grad = bool(line_search_fn), [], 1.0, None

    def step(self, closure):
        self.closure, self.count = closure, 0
        x = np.concatenate([p.ravel() for p in self.params])
        first, g = self.evaluate(x)
        f = first
        for iteration in range(1, 1 + self.max_iter * (not self.is_flat(g))):
            self.t = self.length(g)
            if self.last_grad is not None:
                self.remember(self.s, g - self.last_grad)
            self.d, self.last_grad = self.direction(g), g
            self.s = self.times(0.0, self.d)
            if not self.descends(self.dot(g, self.d)):
                break
            if self.searches:
                self.t, new_f, new_g = self.search(x, f, g)
            elif iteration < self.max_iter:
                new_f, new_g = self.evaluate(self.moved(x, self.t))
                if not self.is_finite(new_f, new_g):
                    break
            new_x = self.moved(x, self.t) if self.t else x
            self.s, x = self.displacement(x, new_x), new_x
            if iteration == self.max_iter or self.is_done(f, new_f, new_g):
                break
            f, g = new_f, new_g
        self.put(x)
        return self.returned(first, f)

    def returned(self, first, last):
        return first

    def put(self, x):
        for p, part in zip(self.params, np.split(x, self.ends()), strict=False):
            p[...] = part.reshape(p.shape)

    def ends(self):
        return np.cumsum([p.size for p in self.params])

    def evaluate(self, x):
        self.put(x)
        self.count += 1
        loss, grads = self.closure()
        pairs = zip(self.params, grads, strict=True)
        return loss, np.concatenate(
            [np.ravel(self.missing(p) if g is None else g) for p, g in pairs]
        )

    def missing(self, param):
        return np.zeros_like(param)

    def times(self, number, vector):
        return (number * vector.astype(float)).astype(self.dtype)

    def dot(self, left, right):
        wide = np.float64 if self.dtype == np.float64 else np.float32
        return np.float64(left.astype(wide) @ right.astype(wide))

    def moved(self, x, t):
        return x + self.times(t, self.d)

    def displacement(self, old, new):
        return self.times(self.t, self.d)

    def length(self, g):
        is_first = self.last_grad is None
        return self.lr * min(1, 1 / np.abs(g.astype(float)).sum()) if is_first else self.lr

    def is_curved(self, ys):
        return ys > 1e-10

    def remember(self, s, y):
        if self.is_curved(ys := self.dot(y, s)):
            self.pairs = self.kept([*self.pairs, (s, y, 1 / ys)])
            self.scale = self.new_scale(s, y)

    def kept(self, pairs):
        return pairs[-self.size :]

    def new_scale(self, s, y):
        return self.dot(y, s) / self.dot(y, y)

    def ordered(self):
        return self.pairs

    def direction(self, g):
        q, weights = -g, []
        for s, y, rho in reversed(self.ordered()):
            weights.append(rho * self.dot(s, q))
            q = q - self.times(weights[-1], y)
        q = self.times(self.scale, q)
        for s, y, rho in self.ordered():
            q = q + self.times(weights.pop() - rho * self.dot(y, q), s)
        return q

    def is_flat(self, g):
        return np.abs(g.astype(float)).max() <= self.tolerance_grad

    def descends(self, slope):
        return slope <= -self.tolerance_change

    def is_finite(self, f, g):
        return math.isfinite(f) and np.isfinite(g).all()

    def is_done(self, f, new_f, g):
        return self.is_spent() or self.is_flat(g) or self.is_short() or self.is_settled(f, new_f)

    def is_spent(self):
        return self.count >= self.max_eval

    def is_short(self):
        return np.abs(self.s.astype(float)).max() <= self.tolerance_change

    def is_settled(self, f, new_f):
        return abs(new_f - f) < self.tolerance_change

    def decreases(self, new_f, f, t, slope):
        return new_f <= f + 1e-4 * t * slope

    def flattens(self, new_slope, slope):
        return abs(new_slope) <= -0.9 * slope

    def search(self, x, f, g):
        slope, t = self.dot(g, self.d), self.t
        low, high, best = 0.0, math.inf, (0.0, f, g)
        for _ in range(self.trials):
            new_f, new_g = self.evaluate(self.moved(x, t))
            new_slope = self.dot(new_g, self.d)
            is_good = self.is_finite(new_f, new_g) and self.decreases(new_f, f, t, slope)
            if is_good and self.flattens(new_slope, slope):
                return t, new_f, new_g
            best = (t, new_f, new_g) if is_good and new_f < best[1] else best
            low, high = (t, high) if is_good and new_slope < 0 else (low, t)
            t = 2 * t if high == math.inf else (low + high) / 2
        return self.ran_out(best, (t, new_f, new_g))

    def ran_out(self, best, last):
        self.stop_reason = "the search ran out"
        return best


class Showing(Plain):
    def state_dict(self):
        steps, changes, inverses = ([each[k] for each in self.pairs] for k in range(3))
        state = {"old_stps": steps, "old_dirs": changes, "ro": inverses, "H_diag": self.scale}
        return {"state": {**state, "d": self.d, "t": self.t if self.s.any() else 0.0}}


class Textbook(Showing):
    """s is the difference of the points, a move is fused, and ρ is never used."""

    def displacement(self, old, new):
        return new - old

    def moved(self, x, t):
        return (x.astype(float) + t * self.d.astype(float)).astype(self.dtype)

    def direction(self, g):
        q, weights = g, []
        for s, y, _ in reversed(self.pairs):
            weights.append(self.dot(s[::-1], q[::-1]) / self.dot(y, s))
            q = q - self.times(weights[-1], y)
        q = self.times(self.scale, q)
        for s, y, _ in self.pairs:
            q = q + self.times(weights.pop() - self.dot(y, q) / self.dot(y, s), s)
        return -q


class OtherNames(Showing):
    """`old_dirs` holds the steps, as in some ports."""

    def state_dict(self):
        state = super().state_dict()["state"]
        return {"state": {**state, "old_dirs": state["old_stps"], "old_stps": state["old_dirs"]}}


class OnTheSpec(Plain):
    state = None

    def step(self, closure):
        self.closure, self.count = closure, 0
        x, self.state, loss = spec.lbfgs_step(
            lambda x: self.evaluate(x.astype(float)),
            np.concatenate([p.ravel() for p in self.params]),
            self.state,
            arithmetic=spec.Rounded(self.dtype),
            lr=self.lr,
            max_iter=self.max_iter,
            max_eval=self.max_eval,
            tolerance_grad=self.tolerance_grad,
            tolerance_change=self.tolerance_change,
            history_size=self.size,
            line_search_fn="strong_wolfe" if self.searches else None,
        )
        self.put(x.astype(float))
        self.stop_reason = self.state["stop_reason"]
        return float(loss)


def _reset_each_call(self, closure):
    self.pairs, self.scale = [], 1.0
    return Plain.step(self, closure)


def _first_in_each_call(self, g):
    return self.lr * min(1, 1 / np.abs(g).sum()) if self.count == 1 else self.lr


def _first_by(norm):
    return lambda self, g: self.lr * min(1, 1 / norm(g)) if self.last_grad is None else self.lr


def _one_trial_in_silence(self, x, f, g):
    self.trials = 1 + self.max_eval - self.count
    return Plain.search(self, x, f, g)


def _never_ends(self, x, f, g):
    while True:
        self.evaluate(self.moved(x, self.t))


def _forgets_on_a_skip(self, s, y):
    if not self.is_curved(self.dot(y, s)):
        self.pairs, self.scale = [], 1.0
    Plain.remember(self, s, y)


def _takes_a_worse_point(self, x, f, g):
    self.trials, self.stop_reason = 1 + self.max_eval - self.count, "stated"
    t, new_f, new_g = Plain.search(self, x, f, g)
    return (t, new_f, new_g) if t else (self.t, new_f, new_g)


OUTSIDE, WENT_ON, SEARCH = "is outside its bound", "went on", "meets the Wolfe conditions"

# The methods that a fault replaces, and words of the failure that it must give.
FIXED_FAULTS = {
    "history in the wrong order": ({"ordered": lambda self: self.pairs[::-1]}, OUTSIDE),
    "H not rescaled": ({"new_scale": lambda self, s, y: 1.0}, OUTSIDE),
    "H is s·s/y·s": ({"new_scale": lambda self, s, y: self.dot(s, s) / self.dot(y, s)}, OUTSIDE),
    "no curvature test": ({"is_curved": lambda self, ys: ys != 0}, ""),
    "curvature above 0": ({"is_curved": lambda self, ys: ys > 0}, OUTSIDE),
    "curvature above 1e-8": ({"is_curved": lambda self, ys: ys > 1e-8}, OUTSIDE),
    "oldest pair never dropped": ({"kept": lambda self, pairs: pairs}, OUTSIDE),
    "newest pair dropped": ({"kept": lambda self, pairs: pairs[: self.size]}, OUTSIDE),
    "history lost between calls": ({"step": _reset_each_call}, OUTSIDE),
    "history lost on a skipped pair": ({"remember": _forgets_on_a_skip}, OUTSIDE),
    "first step not scaled": ({"length": lambda self, g: self.lr}, OUTSIDE),
    "first step by the 2-norm": ({"length": _first_by(np.linalg.norm)}, OUTSIDE),
    "first step scaled in each call": ({"length": _first_in_each_call}, OUTSIDE),
    "s lacks the length": ({"displacement": lambda self, old, new: self.d}, OUTSIDE),
    "a missing gradient is not 0": ({"missing": lambda self, p: p / 64}, OUTSIDE),
    "last loss returned": ({"returned": lambda self, first, last: last}, "not its first loss"),
    "max_eval ignored": ({"is_spent": lambda self: False}, "budget"),
    "tolerance_grad ignored": ({"is_flat": lambda self, g: not g.any()}, WENT_ON),
    "no test of g·d": ({"descends": lambda self, slope: slope < 0}, WENT_ON),
    "no test of the step": ({"is_short": lambda self: False}, WENT_ON),
    "no test of the loss": ({"is_settled": lambda self, f, new_f: False}, WENT_ON),
    "stops early": ({"is_settled": lambda self, f, new_f: abs(f - new_f) < 1e-3}, ""),
    "NaN accepted": ({"is_finite": lambda self, f, g: True}, "not finite"),
    "infinity accepted": ({"is_finite": lambda self, f, g: np.isfinite(g).all()}, "not finite"),
    "NaN gradient accepted": ({"is_finite": lambda self, f, g: math.isfinite(f)}, "not finite"),
}
_NAN_PASSES_TESTS = {
    "is_finite": lambda self, f, g: True,
    "decreases": lambda self, new_f, f, t, slope: not new_f > f + 1e-4 * t * slope,
    "flattens": lambda self, new_slope, slope: not abs(new_slope) > -0.9 * slope,
}
SEARCH_FAULTS = {
    "history in the wrong order": (FIXED_FAULTS["history in the wrong order"][0], ""),
    "Armijo only": ({"flattens": lambda self, new_slope, slope: True}, SEARCH),
    "weak Wolfe": ({"flattens": lambda self, new_slope, slope: new_slope >= 0.9 * slope}, SEARCH),
    "no Armijo": ({"decreases": lambda self, new_f, f, t, slope: True}, SEARCH),
    "gives up early": ({"trials": 3}, SEARCH),
    "budget overrun": ({"trials": 40}, ""),
    "endless search": ({"search": _never_ends}, "budget"),
    "NaN accepted": (_NAN_PASSES_TESTS, "not finite"),
}
# Under the budget of lbfgs@torch.
SHORT_SEARCH_FAULTS = {
    "silent stall": (
        {"search": _one_trial_in_silence, "ran_out": lambda self, best, last: best},
        "gave no reason",
    ),
    "takes a worse point": ({"search": _takes_a_worse_point}, "as low as its start"),
}


class ShortSearch(Plain):
    """Python torch's budget, but it says why it did not move."""

    search = _one_trial_in_silence
