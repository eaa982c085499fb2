"""What an audit needs to know of one tensor, whichever library holds it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.options import Options, rational
from truestep.core.shapes import Shape
from truestep.spec.optim.rule import RANKED_SHAPES, Rule

T = TypeVar("T")


class Unjudged(Exception):
    """A tensor's step cannot be judged. The message says why."""


@dataclass(frozen=True)
class Terms:
    """What the tensors of a group are held to in one step. `options` are resolved."""

    rule: Rule
    options: Options
    # The formats of the arrays that hold options. Coefficients may be worked out in any of them.
    option_formats: tuple[Format, ...] = ()
    rounding: str | None = None  # how the parameter is stored, where that is known
    decays_apart: bool = False  # the parameter is known to be rounded once for the decay alone


@dataclass(frozen=True)
class View:
    """The library's own arrays: "param", "grad" if there is one, and the rule's buffers."""

    terms: Terms
    arrays: Mapping[str, Any]
    numbers: Mapping[str, Fraction]
    grad_scale: float | None = None  # what the step is to divide the gradient by
    shares_count: bool = False  # with other tensors, so that it rises without a gradient too
    unsharded: Shape | None = None  # the whole parameter's shape, if the arrays are a shard

    @property
    def param_shape(self) -> Shape:
        return tuple(self.arrays["param"].shape) if self.unsharded is None else self.unsharded

    @property
    def reduces(self) -> bool:
        """Whether this step needs the whole tensor. A user's rule may in some steps only."""
        steps_taken = int(self.numbers.get("step", 0))
        return self.terms.rule.reduces(self.param_shape, self.terms.options, steps_taken)


# Each tensor by its name, with the reason in place of a view if it cannot be judged.
Views = Mapping[str, View | str]


def or_reason(make: Callable[..., T], *arguments: Any) -> T | str:
    try:
        return make(*arguments)
    except Unjudged as why:
        return str(why)


def checked_view(
    terms: Terms,
    param: Any,
    grad: Any,
    buffers: Mapping[str, Any],
    numbers: Mapping[str, Any],
    *,
    grad_scale: float | None = None,
    shares_count: bool = False,
) -> View:
    """Raises Unjudged unless the bounds hold for such arrays. Buffers not in use are dropped."""
    rule, format = terms.rule, _format(param, "it")
    if (rank := len(param.shape)) not in rule.ranks and rank < len(RANKED_SHAPES):
        raise Unjudged(f"{rule.name} is not defined for a rank of {rank}")
    arrays = {"param": param} if grad is None else {"param": param, "grad": grad}
    unused = set(rule.buffers) - set(rule.buffers_in_use(terms.options))
    arrays |= {name: x for name, x in buffers.items() if name not in unused and x is not None}
    for name, each in arrays.items():
        what = "its gradient" if name == "grad" else f"its state {name}"
        if tuple(getattr(each, "shape", [None])) != tuple(param.shape):
            raise Unjudged(f"{what} is no array of the parameter's shape")
        if not (own := _format(each, what)).contains(format) and name != "grad":
            raise Unjudged(f"{what} is quantised to {own}, which no rule models")
    try:
        exact = {name: rational(x, f"its {name}") for name, x in numbers.items()}
    except UsageError as error:
        raise Unjudged(str(error)) from None
    if (count := exact.get("step", 0)) < 0 or count != math.floor(count):
        raise Unjudged("its step count is no whole number")
    return View(terms, arrays, exact, grad_scale, shares_count or rule.shares_count)


def hardware_format(value: Any) -> Format | None:
    try:
        format = get_format(value.dtype)
    except (AttributeError, UsageError):
        return None
    return format if format in HARDWARE_FORMATS else None


def _format(array: Any, what: str) -> Format:
    if format := hardware_format(array):
        return format
    dtype = str(array.dtype).removeprefix("torch.")
    raise Unjudged(f"{what} is {dtype if 'complex' in dtype else f'quantised to {dtype}'}")
