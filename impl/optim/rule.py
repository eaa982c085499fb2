"""What the file of each update rule supplies, and the lines that the rules share."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import gmpy2

from truestep.core.formats import Format
from truestep.core.options import Option, Options, RuleOptions, declare, rational, with_epsilon
from truestep.core.shapes import Shape
from truestep.impl.tracing import Axes, Constants, Scalar

# The value that each buffer starts with. None: it holds nothing until the update first writes it.
Buffers = Mapping[str, float | None]


class Move(NamedTuple):
    """The new parameter, and its change worked out without that, for compensated summation."""

    result: Scalar
    change: Scalar


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule, apart from any device. Its functions take options as floats and bools.

    For the widest formats the floats are long mpfr numbers, so `constants` must keep to operators.
    """

    options: RuleOptions
    buffer_names: tuple[str, ...]  # every buffer that some choice of options uses
    buffers: Callable[[Options], Buffers]
    constants: Callable[[Options, int], Constants]  # for the step of this number, from 1
    update: Callable[..., Move]  # as `tracing` describes, but for its result
    # Numbers that each parameter keeps beside its count, as they start, and their values after the
    # step of this number. One that starts as None holds nothing until then. `constants` finds the
    # new values among the options, and the old ones under "before".
    numbers: Mapping[str, float | None] = field(default_factory=dict)
    advance: Callable[[Options, int], Mapping[str, float]] = lambda options, step: {}
    is_staged: bool = False  # its update has sums or matrix products
    buffer_axes: Mapping[str, Axes] = field(default_factory=dict)  # if not the parameter's

    def for_tensor(self, options: Options, shape: Shape, format: Format) -> Options:
        """The options that its functions get. A staged rule also finds the "shape" among them."""
        if not self.is_staged:
            return options
        return with_epsilon(options, _epsilon(format)) | {"shape": shape}

    def buffer_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Those that are not the parameter's own."""
        return {
            name: (*shape[:-2], *(n if x else 1 for n, x in zip(shape[-2:], axes[1:], strict=True)))
            for name, axes in self.buffer_axes.items()
            if len(shape) > 1
        }


@cache
def _epsilon(format: Format) -> Any:
    gap = 2 * format.roundoff
    return float(gap) if float(gap) == gap else gap


def options_of(
    rule: str,
    constructor: Callable[..., None],
    conflict: Callable[[Options], str | None] = lambda options: None,
    **kinds: Option,
) -> RuleOptions:
    """A constructor's options, with its defaults. `kinds` has those that a default cannot tell."""
    arguments = inspect.signature(constructor).parameters.values()
    defaults: dict[str, Any] = {
        x.name: replace(kinds[x.name], default=x.default) if x.name in kinds else x.default
        for x in arguments
        if x.default is not x.empty and x.name not in ("format", "state_dtype", "rounding", "seed")
    }
    return RuleOptions(rule, declare(**defaults), conflict)


def root(value: float) -> float:
    """The square root of a coefficient, to its own precision."""
    return math.sqrt(value) if type(value) is float else gmpy2.sqrt(value)


def descend(param: Scalar, amount: Scalar) -> Move:
    return Move(param - amount, -amount)


def shrink_and_descend(param: Scalar, amount: Scalar, shrink: Scalar, decay: Scalar) -> Move:
    """`shrink` is 1 − `decay`."""
    return Move(shrink * param - amount, -(decay * param + amount))


def gradient_constants(options: Options) -> dict[str, float | None]:
    """The constants of `descent_gradient`."""
    return {
        "sign": -1.0 if options["maximize"] else 1.0,
        "weight_decay": options["weight_decay"] or None,
    }


def decay_constants(options: Options, is_decoupled: bool = True) -> dict[str, float | None]:
    """The constants of `descent_gradient` and `shrink_and_descend`. Only one of the two decays."""
    constants, decay = gradient_constants(options), 0.0
    if is_decoupled:
        constants["weight_decay"], decay = None, options["lr"] * options["weight_decay"]
    constants["shrink"], constants["decay"] = 1 - decay, decay
    return constants


_AVERAGES = [(f"beta{number}", f"gain{number}") for number in (1, 2, 3)]


def average_constants(betas: Sequence[float]) -> dict[str, float]:
    """`beta1` and `gain1`, which is 1 − β₁, and so on."""
    constants = {}
    for (keep, gain), beta in zip(_AVERAGES, betas, strict=False):
        constants[keep], constants[gain] = beta, 1 - beta
    return constants


def descent_gradient(
    param: Scalar, grad: Scalar, sign: Scalar, weight_decay: Scalar | None
) -> Scalar:
    """±g + λp. Maximizing turns the gradient round, and not the decay."""
    return with_decay(param, sign * grad, weight_decay)


def with_decay(param: Scalar, grad: Scalar, weight_decay: Scalar | None) -> Scalar:
    """g + λp. No decay is no term: 0·∞ would be NaN."""
    return grad if weight_decay is None else grad + weight_decay * param


_GUARD_BITS = 128  # 1 − βᵗ cancels at most 54, since β is below 1 as a double too


def precisely(format: Format, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function that is written for floats on long mpfr numbers. They return as Fractions.

    Every number in a mapping among the arguments is converted.
    """
    span = 2 << max(format.exponent_bits, 15)  # what lies beyond is 0 or infinite in `format` too
    with gmpy2.context(precision=format.precision + _GUARD_BITS, emin=-span, emax=span):
        return _exact(function(*(_long(x) if isinstance(x, Mapping) else x for x in arguments)))


def _long(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _long(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_long, value))
    return value if isinstance(value, bool | str | None) else gmpy2.mpfr(value)


def _exact(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _exact(each) for name, each in value.items()}
    if not isinstance(value, gmpy2.mpfr):
        return value
    return rational(value, "a coefficient") if gmpy2.is_finite(value) else float(value)
