"""What an audit sees of each tensor, whichever library holds it, or why it cannot be judged."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.options import Options, rational
from truestep.core.shapes import Shape
from truestep.judge.sparse import Sparse
from truestep.spec.optim.rule import RANKED_SHAPES, Rule

if TYPE_CHECKING:
    from truestep.adapters.torch.quantised import Quantised

T = TypeVar("T")

# Remedies that several reasons share.
PLAIN_TENSORS = "audit a short run in which it is a plain, dense tensor of 16, 32 or 64 bits"
OWN_RULE = "define a rule that models it, and pass that as rule="
_IF_HARMLESS = "if it does not affect the result, list it in ignore="


class Unjudged(Exception):
    """A tensor's step cannot be judged: why, and what the user can do about it."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason = reason

    @staticmethod
    def of_option(name: str, rule: Rule) -> "Unjudged":
        return Unjudged(
            f"its option {name} is active, and {rule.name} has no such one",
            f"{_IF_HARMLESS}; else turn it off, or {OWN_RULE}",
        )

    @staticmethod
    def of_state(key: object, rule: Rule) -> "Unjudged":
        return Unjudged(
            f"its state {key!r} is no part of {rule.name}",
            f"{_IF_HARMLESS}; if it is the rule's state, map it in names=; else {OWN_RULE}",
        )


def or_reason(make: Callable[..., T], *arguments: Any) -> T | Unjudged:
    try:
        return make(*arguments)
    except Unjudged as why:
        return why.with_traceback(None)  # whose frames would keep the tensors alive


@dataclass(frozen=True, eq=False)
class Terms:
    """What the tensors of a group are held to in one step. `options` are resolved."""

    rule: Rule
    options: Options
    # The formats of the arrays that hold options. Coefficients may be worked out in any of them.
    option_formats: tuple[Format, ...] = ()
    rounding: str | None = None  # how the parameter is stored, where that is known
    decays_apart: bool = False  # the parameter is known to be rounded once for the decay alone
    judges_codes: bool = True  # or else quantised state is only read

    @cached_property
    def unused(self) -> frozenset[str]:
        """The buffers that these options leave out."""
        return frozenset(self.rule.buffers) - set(self.rule.buffers_in_use(self.options))


class View(NamedTuple):
    """The library's own arrays: "param", "grad" if there is one, and the rule's buffers."""

    terms: Terms
    arrays: Mapping[str, Any]
    numbers: Mapping[str, Fraction]
    shape: Shape  # that of arrays["param"]
    param_shape: Shape  # that of the whole parameter, of which the arrays may be a shard
    kind: Hashable  # equal for the tensors of a step that differ only in shape and values
    grad_scale: float | None  # what the step is to divide the gradient by
    shares_count: bool  # with other tensors, so that it rises without a gradient too
    stored_numbers: tuple[str, ...]  # running numbers that are held in the parameter's format
    quantised: Mapping[str, "Quantised"]  # the buffers that `arrays` lacks
    sparse: Mapping[str, Sparse]  # and so it does these, of which one may be the gradient

    @property
    def is_plain(self) -> bool:
        return not (self.quantised or self.sparse)

    @property
    def couples(self) -> bool:
        """Whether this step needs the whole tensor. A user's rule may in some steps only."""
        steps_taken = int(self.numbers.get("step", 0))
        return self.terms.rule.couples(self.param_shape, self.terms.options, steps_taken)


# Each tensor by its name, with the reason in place of a view if it cannot be judged.
Views = Mapping[str, View | Unjudged]


def checked_view(
    terms: Terms,
    param: Any,
    grad: Any,
    buffers: Mapping[str, Any],
    numbers: Mapping[str, Any],
    *,
    grad_scale: float | None = None,
    shares_count: bool = False,
    unsharded: Shape | None = None,
    stored_numbers: tuple[str, ...] = (),
    quantised: Mapping[str, "Quantised"] | None = None,
    sparse: Mapping[str, Sparse] | None = None,
) -> View:
    """Raises Unjudged unless the bounds hold for such arrays. Buffers not in use are dropped.

    It runs twice for each tensor in each step, so each distinct form is checked only once.
    """
    rule, unused = terms.rule, terms.unused
    arrays = {"param": param} if grad is None else {"param": param, "grad": grad}
    for name, each in buffers.items():
        if each is not None and name not in unused:
            arrays[name] = np.array(each) if type(each) is float else each
    forms = [(k, getattr(x, "dtype", None), getattr(x, "shape", None)) for k, x in arrays.items()]
    shape, dtypes = _checked_forms(rule, *forms)
    if len(dtypes) < len(arrays):
        arrays = {name: arrays[name] for name, _ in dtypes}
    given = tuple([(name, _plain(each)) for name, each in numbers.items()])
    device = str(getattr(param, "device", None))
    return View(
        terms,
        arrays,
        _checked_numbers(given),
        shape,
        shape if unsharded is None else unsharded,
        (terms, dtypes, given, device, grad_scale, shares_count, stored_numbers),
        grad_scale,
        shares_count or rule.shares_count,
        stored_numbers,
        {name: x for name, x in quantised.items() if name not in unused} if quantised else {},
        {name: x for name, x in sparse.items() if name not in unused} if sparse else {},
    )


@lru_cache(maxsize=4096)
def _checked_forms(
    rule: Rule, *forms: tuple[str, Any, Any]
) -> tuple[Shape, tuple[tuple[str, Any], ...]]:
    """The parameter's shape, and the name and dtype of each array that such a parameter has."""
    format, whole = _format(forms[0][1], "it"), tuple(forms[0][2])
    if (rank := len(whole)) not in rule.ranks and rank < len(RANKED_SHAPES):
        remedy = "give such tensors to another optimizer, and audit both"
        raise Unjudged(f"{rule.name} is not defined for a rank of {rank}", remedy)
    shapes = rule.buffer_shapes(whole)
    kept = [each for each in forms if each[0] in shapes or each[0] not in rule.buffers]
    for name, dtype, own_shape in kept:
        what = "its gradient" if name == "grad" else f"its state {name}"
        if own_shape != (shape := shapes.get(name, whole)):
            wanted = "the parameter's shape" if shape == whole else f"the shape {shape}"
            remedy = f"if names= points to other state, correct it; else {OWN_RULE}"
            raise Unjudged(f"{what} is no array of {wanted}", remedy)
        if not (own := _format(dtype, what)).contains(format) and name != "grad":
            remedy = f"audit a short run that keeps the state in {format}"
            raise Unjudged(f"{what} is quantised to {own}, which no rule models", remedy)
    return whole, tuple(each[:2] for each in kept)


def _plain(number: Any) -> Hashable:
    """What is no number goes on as text, to be refused."""
    try:
        return number.item()  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError, ValueError):
        is_plain = isinstance(number, Hashable) and not hasattr(number, "shape")
        return number if is_plain else repr(number)


@lru_cache(maxsize=256)
def _checked_numbers(numbers: tuple[tuple[str, Any], ...]) -> Mapping[str, Fraction]:
    remedy = "give the key that holds it in names="
    try:
        exact = {name: rational(each, f"its {name}") for name, each in numbers}
    except UsageError as error:
        raise Unjudged(str(error), remedy) from None
    if (count := exact.get("step", 0)) < 0 or count != math.floor(count):
        raise Unjudged("its step count is no whole number", remedy)
    return exact


def hardware_format(value: Any) -> Format | None:
    return _hardware_format(getattr(value, "dtype", None))


@lru_cache(maxsize=64)
def _hardware_format(dtype: Any) -> Format | None:
    try:
        format = get_format(dtype)
    except UsageError:
        return None
    return format if format in HARDWARE_FORMATS else None


def _format(dtype: Any, what: str) -> Format:
    if format := _hardware_format(dtype):
        return format
    name = str(dtype).removeprefix("torch.")
    state = name if "complex" in name else f"quantised to {name}"
    raise Unjudged(f"{what} is {state}", PLAIN_TENSORS)
