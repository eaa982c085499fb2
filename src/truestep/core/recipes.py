"""Recipes: which format each part of a training step is held in."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from truestep.core.errors import UsageError, unknown
from truestep.core.formats import (
    BFLOAT16,
    BINARY128,
    FLOAT32,
    FLOAT64,
    HARDWARE_FORMATS,
    Format,
    get_format,
)
from truestep.core.schemes import SCHEMES

Rounding = Literal["nearest", "kahan", "stochastic"]
ROUNDINGS: tuple[Rounding, ...] = get_args(Rounding)

_ROLES = ("storage", "accumulator", "state")
_WORDS: dict[str, tuple[str, Any]] = {
    "mixed": ("storage", FLOAT32),
    "scaled": ("loss_scaling", True),
    "unscaled": ("loss_scaling", False),
    **{each: ("rounding", each) for each in ROUNDINGS},
}


@dataclass(frozen=True, init=False)
class Recipe:
    """The formats of a training step. Each may be given by name, and None means the default.

    storage       The parameters that the optimizer updates and keeps.
    compute       The graph: its data, its copy of the parameters, and each op's result and
                  gradient. By default `storage`.
    accumulator   The partial sums of the graph's sums and matrix products. By default
                  `working_format(compute)`, which is None where sums are exact.
    state         The optimizer's buffers, Kahan's compensation among them. By default `storage`.
    rounding      How a step stores a parameter: "nearest", "kahan" or "stochastic".
    loss_scaling  Whether the loss is scaled dynamically. By default it is where `compute` has less
                  range than both `storage` and float32, and does not saturate.
    products      The scheme, such as "mxfp8", in which each linear layer quantises the operands of
                  its three products. `compute` is then bfloat16 by default.
    keep          The linear layers that are not quantised. A name stands for all that is below it.
    """

    storage: Format
    compute: Format
    accumulator: Format | None
    state: Format
    rounding: Rounding
    loss_scaling: bool
    products: str | None = None
    keep: tuple[str, ...] = ()

    def __init__(
        self,
        storage: object,
        compute: object = None,
        accumulator: object = None,
        state: object = None,
        rounding: Rounding = "nearest",
        loss_scaling: bool | None = None,
        products: str | None = None,
        keep: Iterable[str] = (),
    ) -> None:
        stored, keep = get_format(storage), (keep,) if isinstance(keep, str) else tuple(keep)
        computed = (BFLOAT16 if products else stored) if compute is None else get_format(compute)
        if products is not None and products not in SCHEMES:
            raise unknown("scheme", products, SCHEMES)
        if products and (computed not in (BFLOAT16, FLOAT32) or accumulator is not None):
            raise UsageError(f"{products} computes in bfloat16 or float32, and adds in float32")
        if keep and not products:
            raise UsageError("only a recipe with quantised products, such as mxfp8, keeps layers")
        if rounding not in ROUNDINGS:
            raise unknown("rounding", rounding, ROUNDINGS)
        if loss_scaling is None:
            loss_scaling = _needs_scaling(stored, computed)
        if not isinstance(loss_scaling, bool):
            raise UsageError(f"loss_scaling must be True or False, not {loss_scaling!r}")
        if loss_scaling and computed.specials == "finite":
            raise UsageError(f"loss scaling must see an overflow, but {computed} saturates")
        vars(self).update(
            storage=stored,
            compute=computed,
            accumulator=accumulator_for(computed, accumulator),
            state=stored if state is None else get_format(state),
            rounding=rounding,
            loss_scaling=loss_scaling,
            products=products,
            keep=keep,
        )

    def products_in(self, layer: str) -> str | None:
        is_kept = any(f"{layer}.".startswith(f"{each}.") for each in self.keep)
        return None if is_kept else self.products

    def keeping(self, layers: Iterable[str]) -> "Recipe":
        """With these layers left out of the quantisation too."""
        given: dict[str, Any] = vars(self) | {"accumulator": None, "keep": (*self.keep, *layers)}
        return Recipe(**given)

    def require_layers(self, layers: Collection[str]) -> None:
        """`layers` are the linear ones that a run met."""
        if self.products and not layers:
            raise UsageError(f"{self} quantises linear layers, and the model called none")
        for name in self.keep:
            if not any(f"{each}.".startswith(f"{name}.") for each in layers):
                raise unknown("linear layer", name, layers)

    def __str__(self) -> str:
        """The shortest text that `get_recipe` reads as this recipe."""
        words = [self.products or self.compute.name]
        if self.products:
            words += [f"compute={self.compute}"] * (self.compute != BFLOAT16)
            words += [f"storage={self.storage}"] * (self.storage != FLOAT32)
        elif self.storage != self.compute:
            is_mixed = self.storage == FLOAT32 and FLOAT32.contains(self.compute)
            words.append("mixed" if is_mixed else f"storage={self.storage}")
        if self.rounding != "nearest":
            words.append(self.rounding)
        if self.loss_scaling != _needs_scaling(self.storage, self.compute):
            words.append("scaled" if self.loss_scaling else "unscaled")
        if self.accumulator != working_format(self.compute):
            words.append(f"accumulator={self.accumulator}")
        if self.state != self.storage:
            words.append(f"state={self.state}")
        if self.keep:
            words.append(f"keep={':'.join(self.keep)}")
        return "+".join(words)

    def __repr__(self) -> str:
        return f"<Recipe {self}>"


def get_recipe(text: object) -> Recipe:
    """The recipe meant by a format, or by its name and modifiers, as in "float16+mixed"."""
    if isinstance(text, Recipe):
        return text
    if not isinstance(text, str):
        return Recipe(text)
    name, *typed = (each.strip() for each in text.split("+"))
    words = [each.lower() for each in typed]
    for at in (at for at, x in enumerate(words) if f"{name.lower()}+{x}" in SCHEMES):
        name = f"{name}+{words.pop(at)}"
        del typed[at]
        break
    products = name.lower() if name.lower() in SCHEMES else None
    compute = BFLOAT16 if products else get_format(name.lower())
    given: dict[str, Any] = {}
    for word in typed:
        key, value = _modifier(word, products is not None)
        if key in given:
            raise UsageError(f"the recipe {text!r} sets its {key.replace('_', ' ')} twice")
        given[key] = value
    if "mixed" in words and (compute == FLOAT32 or not FLOAT32.contains(compute)):
        raise UsageError(
            f"mixed keeps a float32 copy of a narrower format, which {compute} is not; "
            f"name a wider one, as in {compute}+storage=binary128"
        )
    given = {"storage": FLOAT32 if products else compute, "compute": compute, **given}
    return Recipe(products=products, **given)


def working_format(format: Format) -> Format | None:
    """What an op on numbers of `format` computes in before it rounds. None if it is exact."""
    if format in HARDWARE_FORMATS:
        return FLOAT64 if format == FLOAT64 else FLOAT32
    if format == BINARY128:
        return BINARY128
    return FLOAT64 if is_emulated(format) else None


def is_emulated(format: Format) -> bool:
    """Whether numbers of `format` are held in float64, for want of arithmetic of their own."""
    return format not in HARDWARE_FORMATS and _rounds_through_a_double(format)


def accumulator_for(format: Format, accumulator: object) -> Format | None:
    """The format of the partial sums in a graph of `format`. None asks for the usual one."""
    usual = working_format(format)
    if accumulator is None or (chosen := get_format(accumulator)) == usual:
        return usual
    if not _rounds_through_a_double(format):
        raise UsageError(
            f"{format} takes no accumulator of its own; a format of at most 10 exponent and "
            f"24 fraction bits does"
        )
    if chosen != FLOAT64 and not _rounds_through_a_double(chosen):
        raise UsageError(
            f"an accumulator is float64, or has at most 10 exponent and 24 fraction bits, "
            f"unlike {chosen}"
        )
    return chosen


def _rounds_through_a_double(format: Format) -> bool:
    """With these margins, + − × ÷ and √ round by way of float64 as they would directly."""
    is_precise_enough = 2 * format.precision + 2 <= FLOAT64.precision
    return is_precise_enough and format.exponent_bits < FLOAT64.exponent_bits


def _needs_scaling(storage: Format, compute: Format) -> bool:
    is_short = compute.exponent_bits < min(storage.exponent_bits, FLOAT32.exponent_bits)
    return is_short and compute.specials != "finite"


def _modifier(word: str, has_products: bool) -> tuple[str, Any]:
    """The field that `word` sets, and its value. Only the names of layers keep their case."""
    role, equals, name = (each.strip() for each in word.partition("="))
    role, word = role.lower(), word.lower()
    if equals and role == "keep":
        return role, name.split(":")
    if equals and (role in _ROLES or (has_products and role == "compute")):
        return role, get_format(name.lower())
    if word not in _WORDS:
        raise unknown("recipe modifier", word, [*_WORDS, *(f"{x}=FORMAT" for x in _ROLES)])
    return _WORDS[word]
