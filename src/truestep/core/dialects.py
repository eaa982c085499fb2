"""Dialects: independent switches on one rule, and the rows of them that libraries follow."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.core.errors import UsageError, unknown

# Each value of a switch, with what it means. The first is the plain rule's.
Switch = Mapping[str, str]

_DECAY = {
    "coupled": "the decay is added to the gradient",
    "decoupled": "the decay is decoupled from the gradient",
    "unscaled": "the decay is not scaled by the rate",
    "after": "the decay is applied after the step",
    "after_unscaled": "the decay is applied after the step, without the rate",
}
_COUNT = {
    "tensor": "each tensor has its own step count",
    "shared": "one step count serves all tensors",
}
_ROOT = {"outside_root": "ε is added to the root", "inside_root": "ε is added inside the root"}
_RATE = {
    "outside": "the rate is outside the momentum",
    "inside": "the rate is inside the momentum",
    "inside_negated": "the rate is inside the momentum, whose buffer is negated",
}
_ADAM: dict[str, Switch] = {
    "eps": {
        "after_correction": "ε is added after the bias correction",
        "before_correction": "ε is added before the bias correction",
        "inside_root": _ROOT["inside_root"],
    },
    "correction": {
        "on": "there is a bias correction",
        "off": "there is no bias correction",
        "lagging": "the bias correction is one step behind",
    },
    "maximum": {
        "raw": "AMSGrad's maximum is taken before the bias correction",
        "corrected": "AMSGrad's maximum is taken after the bias correction",
    },
    "decay": _DECAY,
    "count": _COUNT,
}
_SCHEDULE_FREE: dict[str, Switch] = {
    "weights": {
        "rate": "the average is weighted by the rate",
        "uniform": "the averaging weight is 1/t",
        "with_start": "the averaging weight is 1/(t+1)",
    },
    "holds": {
        "y": "parameters hold y between steps",
        "x": "parameters hold x between steps",
        "y_to_x": "a step is handed y and leaves x",
    },
    "count": {"shared": _COUNT["shared"], **_COUNT},
}
SWITCHES: dict[str, dict[str, Switch]] = {
    "sgd": {
        "first_step": {
            "undamped": "the first momentum step is not damped",
            "damped": "the first momentum step is damped",
        },
        "rate": _RATE,
        "decay": _DECAY,
    },
    "adagrad": {
        "eps": _ROOT,
        "zero_sum": {
            "step": "a sum of zero still gives a step",
            "skip": "there is no step where the sum is zero",
        },
        "decay": _DECAY,
        "count": _COUNT,
    },
    "adam": _ADAM,
    "adamw": {**_ADAM, "decay": {"decoupled": _DECAY["decoupled"], **_DECAY}},
    "rmsprop": {
        "eps": _ROOT,
        "start": {"zero": "the mean square starts at 0", "one": "the mean square starts at 1"},
        "rate": _RATE,
        "decay": _DECAY,
    },
    "schedule_free_sgd": _SCHEDULE_FREE,
    "schedule_free_adamw": _SCHEDULE_FREE,
}
# Values that are one algorithm, and differ in what is stored or handed over.
READINGS = {"rate": ("inside", "inside_negated"), "holds": ("x", "y_to_x")}


@dataclass(frozen=True)
class Row:
    """Where a library differs from the plain rule: in switches, and in the defaults of options."""

    switches: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)


_SHARED = {"count": "shared"}
_INSIDE = {"eps": "inside_root"}
_EARLY_EPS = {"eps": "before_correction", **_SHARED}
_DECOUPLED = {"decay": "decoupled"}
_OPTAX_ADAM = {"maximum": "corrected", **_SHARED}
_ONNX_ADAM = {"correction": "lagging", **_EARLY_EPS}
_MLX_ADAM = {"correction": "off", **_SHARED}
_WARM_SUM = {"initial_accumulator_value": 0.1, "eps": 1e-7}

ROWS: dict[str, dict[str, Row]] = {
    "sgd": {
        "optax": Row(),
        "keras": Row({"rate": "inside_negated", **_DECOUPLED}, {"lr": 0.01}),
        "tf1": Row(),
        "onnx": Row(),
        "mlx": Row({"first_step": "damped"}),
    },
    "adagrad": {
        "optax": Row({"zero_sum": "skip", **_INSIDE, **_SHARED}, _WARM_SUM),
        "keras": Row({**_INSIDE, **_DECOUPLED, **_SHARED}, {"lr": 1e-3, **_WARM_SUM}),
        "tf1": Row(_SHARED, {**_WARM_SUM, "eps": 0.0}),
        "onnx": Row(_SHARED, {"eps": 1e-6}),
        "mlx": Row(_SHARED, {"eps": 1e-8}),
    },
    "adam": {
        "optax": Row(_OPTAX_ADAM),
        "keras": Row({**_EARLY_EPS, **_DECOUPLED}, {"eps": 1e-7}),
        "tf1": Row(_EARLY_EPS),
        "onnx": Row(_ONNX_ADAM, {"eps": 1e-6}),
        "mlx": Row(_MLX_ADAM),
    },
    "adamw": {
        "optax": Row(_OPTAX_ADAM, {"weight_decay": 1e-4}),
        "keras": Row(_EARLY_EPS, {"eps": 1e-7, "weight_decay": 0.004}),
        "onnx": Row({"decay": "after_unscaled", **_ONNX_ADAM}, {"eps": 1e-6, "weight_decay": 0.0}),
        "mlx": Row(_MLX_ADAM),
    },
    "rmsprop": {
        "optax": Row({"rate": "inside_negated", **_INSIDE}, {"alpha": 0.9}),
        "keras": Row(
            {"rate": "inside", **_INSIDE, **_DECOUPLED}, {"lr": 1e-3, "alpha": 0.9, "eps": 1e-7}
        ),
        "tf1": Row({"start": "one", "rate": "inside", **_INSIDE}, {"alpha": 0.9, "eps": 1e-10}),
        "mlx": Row(),
    },
    "schedule_free_sgd": {"cortex": Row({"weights": "with_start", "holds": "x"}, {"lr": 0.0025})},
    "schedule_free_adamw": {},
}


@dataclass(frozen=True)
class Dialect:
    """A rule, a named row or none, and the switches that differ from that row's."""

    rule: str
    row: str = ""
    changes: tuple[tuple[str, str], ...] = ()

    @property
    def label(self) -> str:
        """As it is written after the @."""
        return "+".join(filter(None, (self.row, *map("=".join, self.changes))))

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._row.defaults

    @property
    def switches(self) -> dict[str, str]:
        plain = {name: next(iter(values)) for name, values in SWITCHES[self.rule].items()}
        return {**plain, **self._row.switches, **dict(self.changes)}

    @property
    def _row(self) -> Row:
        return ROWS[self.rule][self.row] if self.row else Row()

    def changed(self, changes: Mapping[str, str]) -> "Dialect":
        known = SWITCHES[self.rule]
        for name, value in changes.items():
            if name not in known:
                raise unknown(f"{self.rule} switch", name, known)
            if value not in known[name]:
                raise unknown(f"value of {name}", value, known[name])
        own, wanted = Dialect(self.rule, self.row).switches, {**self.switches, **changes}
        return Dialect(
            self.rule, self.row, tuple(x for x in wanted.items() if x not in own.items())
        )

    def meaning(self, switch: str) -> str:
        return SWITCHES[self.rule][switch][self.switches[switch]]


def read_dialect(text: object) -> Dialect:
    """From text such as "adam", "adam@keras" or "adam@keras+decay=coupled"."""
    rule, at, label = text.partition("@") if isinstance(text, str) else ("", "", "")
    if rule not in SWITCHES:
        raise unknown("rule", rule or text, SWITCHES)
    parts = label.split("+") if at else []
    row = parts.pop(0) if parts and "=" not in parts[0] else ""
    plain = "schedulefree" if rule.startswith("schedule_free") else "torch"
    if row not in (known := [plain, *ROWS[rule]]) and (row or (at and not parts)):
        raise unknown(f"dialect of {rule}", row, known)
    if any("=" not in each for each in parts):
        raise UsageError(f"in {text!r}, each part after the first must be SWITCH=VALUE")
    changes = dict(each.split("=", 1) for each in parts)
    return Dialect(rule, "" if row == plain else row).changed(changes)


# Parameters alone cannot tell these from another value of their switch.
_UNSEEN = (("rate", "inside_negated"), ("holds", "y_to_x"), ("zero_sum", "skip"))


def neighbours(dialect: Dialect, count: int) -> Iterator[Dialect]:
    """Those that differ from it in so many switches."""
    others = [
        [(name, x) for x in values if x != dialect.switches[name] and (name, x) not in _UNSEEN]
        for name, values in SWITCHES[dialect.rule].items()
    ]
    for chosen in itertools.combinations(others, count):
        yield from (dialect.changed(dict(each)) for each in itertools.product(*chosen))
