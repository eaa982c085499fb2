"""What an op takes and gives. `op_table.py` lists the ops."""

import inspect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from truestep.core.attributes import Reader
from truestep.core.errors import UsageError, unknown
from truestep.core.families import Family
from truestep.core.shapes import Shape

Item = TypeVar("Item")
Shapes = Sequence[Shape | None]

# real: has a gradient. statistic: a real with none. index: integers. mask: booleans.
Role = Literal["real", "statistic", "index", "mask"]
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Input:
    """A tensor argument. `domain` steers the values that the suite generates for it."""

    name: str
    role: Role = "real"
    optional: bool = False
    domain: str = "any"
    # For an index: what it must stay below, given the shapes and the resolved attributes.
    limit: Callable[[Sequence[Any], Mapping[str, Any]], int] | None = None
    # An index in the shape of the first input holds probabilities instead.
    may_be_soft: bool = False
    # A real that is added to scores may be booleans instead, with False for −∞. See `roles_of`.
    may_be_boolean: bool = False
    keyword_only: bool = False
    # An extra argument is mentioned only in a call that uses it, since most code lacks it.
    is_extra: bool = False


@dataclass(frozen=True)
class Attribute:
    """Any other argument. The suite tries the default and each of `tries`."""

    name: str
    read: Reader
    default: Any = REQUIRED
    tries: tuple[Any, ...] = ()
    keyword_only: bool = False
    is_extra: bool = False  # as for an input


@dataclass(frozen=True, eq=False)
class OpSignature:
    """`parameters` are in torch's order. `torch_name` is the function's path below `torch`.

    A call is held as its inputs, which are the tensor arguments in that order with None for an
    absent one, and its attributes. An op that `takes_list` has any number of inputs.
    """

    name: str
    torch_name: str
    family: Family
    parameters: tuple[Input | Attribute, ...]
    aliases: tuple[str, ...] = ()
    takes_list: bool = False
    outputs: tuple[str, ...] = ("output",)

    @property
    def is_built_in(self) -> bool:
        """Only then does its name say what it is."""
        return self.family.axes is None

    @property
    def reads_values(self) -> bool:
        """Whether its equations may depend on the values of its real inputs."""
        return False

    @property
    def cotangents(self) -> tuple[str, ...]:
        """The name of each output's cotangent."""
        is_single = len(self.outputs) == 1
        return ("cotangent",) if is_single else tuple(f"cotangent_{x}" for x in self.outputs)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(each for each in self.parameters if isinstance(each, Input))

    @cached_property
    def attributes(self) -> dict[str, Attribute]:
        return {each.name: each for each in self.parameters if isinstance(each, Attribute)}

    @property
    def needed(self) -> dict[str, Any]:
        """A value for each attribute that has test values and no default."""
        attributes = self.attributes.items()
        return {name: x.tries[0] for name, x in attributes if x.default is REQUIRED and x.tries}

    @property
    def has_products(self) -> bool:
        return self.family.has_products

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.Signature(list(map(_parameter, self.parameters)))

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The inputs and the attributes of a call that is written as in torch."""
        for name in kwargs:
            if name not in self.signature.parameters:
                raise unknown(f"{self.name} attribute", name, self.attributes)
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"{self.name}: {error}") from None
        inputs = [given.pop(each.name, None) for each in self.inputs]
        if self.takes_list and not isinstance(inputs[0], tuple | list):
            raise UsageError(f"{self.name} takes a list, not {type(inputs[0]).__name__}")
        return self.complete(inputs[0] if self.takes_list else inputs), given

    def keywords(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The reverse of `split`: the whole call by name."""
        values = [list(inputs)] if self.takes_list else self.complete(inputs)
        pairs = zip(self.inputs, values, strict=True)
        return {**{x.name: y for x, y in pairs if y is not None or not x.is_extra}, **attributes}

    def complete(self, inputs: Sequence[Item | None]) -> list[Item | None]:
        """`inputs`, with None for each optional one that is left off the end."""
        declared = self.declared(max(len(inputs), 1))
        padded = [*inputs, *[None] * (len(declared) - len(inputs))]
        pairs = zip(declared, padded, strict=False)
        if len(inputs) > len(declared) or any(x is None and not y.optional for y, x in pairs):
            names = ", ".join(each.name for each in self.inputs)
            count = sum(x is not None or at >= len(declared) for at, x in enumerate(inputs))
            raise UsageError(f"{self.name} takes {len(declared)} input(s) ({names}), not {count}")
        return padded

    def declared(self, count: int) -> tuple[Input, ...]:
        """The declaration of each input, in a call that has `count` of them."""
        if self.takes_list:
            return tuple(Input(f"{self.inputs[0].name}_{at}") for at in range(count))
        return self.inputs

    def roles(self, shapes: Shapes, booleans: Container[int] = ()) -> list[Role | None]:
        """The role of each input in this call, or None where it is absent.

        `booleans` are the positions of the inputs that hold booleans.
        """
        shapes = self.complete(shapes)

        def role(at: int, input: Input) -> Role:
            if input.may_be_boolean and at in booleans:
                return "mask"
            return "real" if input.may_be_soft and shapes[at] == shapes[0] else input.role

        declared = enumerate(self.declared(len(shapes)))
        return [None if shapes[at] is None else role(at, each) for at, each in declared]

    def roles_of(self, inputs: Sequence[Any]) -> list[Role | None]:
        """As `roles`, for arrays."""
        booleans = [at for at, x in enumerate(inputs) if getattr(x, "dtype", None) == np.bool_]
        shapes = [
            x if x is None else x.shape if hasattr(x, "shape") else np.shape(x) for x in inputs
        ]
        return self.roles(shapes, booleans)

    def biases(self, inputs: Sequence[Item | None]) -> list[Item]:
        """Those of `inputs` that `may_be_boolean`. A trace depends on where they hide a score."""
        pairs = zip(self.inputs, inputs, strict=False)
        return [given for x, given in pairs if x.may_be_boolean and given is not None]

    def count_mentioned(self, inputs: Sequence[Any]) -> int:
        """How many inputs a call has, without the extra ones that are absent at its end."""
        inputs = self.complete(inputs)
        pairs = enumerate(zip(self.declared(len(inputs)), inputs, strict=True), 1)
        return max(at for at, (x, given) in pairs if given is not None or not x.is_extra)

    def mentioned(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """`attributes`, without the extra ones that are at their defaults."""
        unused = [x for x in self.attributes.values() if x.is_extra]
        names = {x.name for x in unused if attributes.get(x.name, x.default) == x.default}
        return {name: value for name, value in attributes.items() if name not in names}

    def resolve(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, checked and in its normal form. Reals are Fractions."""
        for name in given:
            if name not in self.attributes:
                raise unknown(f"{self.name} attribute", name, self.attributes)
        resolved = {}
        for name, attribute in self.attributes.items():
            if (value := given.get(name, attribute.default)) is REQUIRED:
                raise UsageError(f"{self.name} needs the attribute {name}")
            resolved[name] = attribute.read(f"{self.name}: {name}", value)
        return resolved

    def output_shape(self, shapes: Shapes, attributes: Mapping[str, Any]) -> Shape:
        """Of the first output."""
        return self.output_shapes(shapes, attributes)[0]

    def output_shapes(self, shapes: Shapes, attributes: Mapping[str, Any]) -> tuple[Shape, ...]:
        """The shape of each output, or an error that names the shapes at fault."""
        call = self.complete(shapes), self.resolve(attributes)
        try:
            found = self.family.shape(*call), *self.family.further_shapes(*call)
            return found[: len(self.outputs)]
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from error.__cause__

    def is_elementwise(self, shapes: Shapes, attributes: Mapping[str, Any]) -> bool:
        """Whether this call is one function at each element, and so takes any number of them."""
        shapes = self.complete(shapes)
        return len(set(shapes)) == 1 and self.family.is_elementwise(
            shapes, self.resolve(attributes)
        )

    def work(self, shapes: Shapes, attributes: Mapping[str, Any]) -> int:
        """How many terms one evaluation handles."""
        output = math.prod(self.output_shape(shapes, attributes))
        terms = self.family.terms(self.complete(shapes), self.resolve(attributes))
        return max(output * max(terms, 1), *(math.prod(x) for x in shapes if x is not None))

    def check_cotangents(self, given: Sequence[Shape], outputs: Sequence[Shape]) -> None:
        """That the shapes of the cotangents are those of the outputs."""
        if len(given) != len(outputs):
            names = ", ".join(self.outputs)
            raise UsageError(f"{self.name}_vjp takes a cotangent for each output ({names})")
        for name, cotangent, output in zip(self.cotangents, given, outputs, strict=True):
            if cotangent != output:
                raise UsageError(
                    f"{self.name}_vjp: the {name} has shape {cotangent}, "
                    f"but the result of {self.name} has {output}"
                )

    def packed(self, items: Sequence[Any]) -> Any:
        """The reverse of `per_output`."""
        return items[0] if len(self.outputs) == 1 else tuple(items)

    def by_cotangent(self, given: Any) -> dict[str, Any]:
        """Each cotangent by its name. None stands for a forward call."""
        items = [] if given is None else self.per_output(given, "cotangent")
        return dict(zip(self.cotangents, items, strict=False))

    def per_output(self, given: Any, what: str) -> list[Any]:
        """A caller's outputs or cotangents, which come as a tuple only if there are several."""
        if len(self.outputs) == 1:
            return [given]
        if not isinstance(given, tuple | list) or len(given) != len(self.outputs):
            names = ", ".join(self.outputs)
            raise UsageError(f"the {what} of {self.name} must be a tuple, for its outputs {names}")
        return list(given)

    def discrete(
        self, position: int, values: Any, shapes: Shapes, resolved: Mapping[str, Any]
    ) -> np.ndarray[Any, Any]:
        """The input at `position`, an index or a mask, as a checked array of int64 or bool."""
        input, array = self.inputs[position], np.asarray(values)
        role = "mask" if input.may_be_boolean else input.role
        check_discrete(array, role, f"{self.name}: {input.name}")
        if input.limit is None:
            return array.astype(bool, copy=False)
        limit = input.limit(shapes, resolved)
        # Read without its sign, a negative index is large too, so one pass finds that none is.
        if array.dtype == np.int64 and array.view(np.uint64).max(initial=0) < limit:
            return array
        outside = (array < 0) | (array >= limit)
        if "ignore_index" in resolved:
            outside = outside & (array != resolved["ignore_index"])
        if outside.any():
            raise UsageError(
                f"{self.name}: {input.name} holds {array[outside].flat[0]}, "
                f"but must be at least 0 and below {limit}"
            )
        return array.astype(np.int64, copy=False)


def check_discrete(array: Any, role: str, what: str) -> None:
    """That its dtype suits an index or a mask. An empty list has none of its own."""
    kinds, wanted = ("b", "booleans") if role == "mask" else ("iu", "integers")
    if array.dtype.kind not in kinds and array.size:
        raise UsageError(f"{what} must hold {wanted}, not {array.dtype}")


def _parameter(each: Input | Attribute) -> inspect.Parameter:
    usual = inspect.Parameter.POSITIONAL_OR_KEYWORD
    kind = inspect.Parameter.KEYWORD_ONLY if each.keyword_only else usual
    if isinstance(each, Input):
        return inspect.Parameter(each.name, kind, default=None if each.optional else REQUIRED)
    return inspect.Parameter(each.name, kind, default=each.default)
