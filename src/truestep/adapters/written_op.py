"""An op target whose call is source text, so that a reproduction is the call that was judged."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from truestep.adapters.base import Attributes, Inputs, OpTarget, Results
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.limits import Limits
from truestep.adapters.scripts import call_source, literal
from truestep.core import families
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import is_discrete
from truestep.judge.failure import Refusal


@dataclass(frozen=True)
class Site:
    """The arguments of one call."""

    op: OpSignature
    inputs: Mapping[str, GuardedArray | None]
    given: Attributes
    cotangent: GuardedArray | None

    @cached_property
    def present(self) -> dict[str, GuardedArray]:
        return {name: each for name, each in self.inputs.items() if each is not None}

    @property
    def arrays(self) -> dict[str, GuardedArray]:
        return self.present | ({} if self.cotangent is None else {"cotangent": self.cotangent})

    @cached_property
    def shapes(self) -> list[Any]:
        return [None if each is None else each.array.shape for each in self.inputs.values()]

    @cached_property
    def real(self) -> list[str]:
        """The inputs that have a gradient."""
        roles = zip(self.inputs, self.op.roles(self.shapes), strict=True)
        return [name for name, role in roles if role == "real"]

    @property
    def example(self) -> GuardedArray:
        """An input in the format that is being checked."""
        return next(each for each in self.present.values() if not is_discrete(each.array))

    @cached_property
    def resolved(self) -> dict[str, Any]:
        return self.op.resolve(self.given)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Every attribute, in its plain form."""
        written = {name: each.default for name, each in self.op.attributes.items()}
        return {x: plain_value(self.op, x, y) for x, y in (written | dict(self.given)).items()}

    @property
    def tensors(self) -> dict[str, str]:
        """The text that stands for each tensor argument."""
        if self.op.takes_list:
            return {self.op.inputs[0].name: f"[{', '.join(self.inputs)}]"}
        return {name: name if name in self.present else "None" for name in self.inputs}

    def as_declared(self, function: str, attributes: Attributes, *leading: str) -> str:
        """A call of a function that has the op's own signature: by name after the last tensor."""
        texts = self.tensors | {name: literal(value) for name, value in attributes.items()}
        count = self.op.parameters.index(self.op.inputs[-1]) + 1
        positional = [texts.pop(each.name) for each in self.op.parameters[:count]]
        return call_source(function, [*leading, *positional], texts)


@dataclass(frozen=True)
class Call:
    """`expression` uses the names of the inputs that are present, and those of a `Scope`."""

    site: Site
    expression: str
    wanted: Sequence[str]  # the inputs whose gradient is judged

    def spread(self, gradients: Sequence[Any]) -> list[Any]:
        """One entry for each input, from one for each that is wanted."""
        found = dict(zip(self.wanted, gradients, strict=True))
        return [found.get(name) for name in self.site.inputs]

    def results_source(self, gradients: str) -> list[str]:
        """Lines that do the same as `spread`."""
        if len(self.wanted) == len(self.site.inputs):
            return [f"results = {gradients}"]
        entries = self.spread([f"grads[{at}]" for at in range(len(self.wanted))])
        return [f"grads = {gradients}", f"results = [{', '.join(map(str, entries))}]"]


class Scope:
    """The names that an expression may use, and the lines by which a reproduction gets them."""

    def __init__(self, *lines: str) -> None:
        self._names: dict[str, Any] = {}
        self.lines: list[str] = []
        self.run(*lines)

    def run(self, *lines: str) -> None:
        exec("\n".join(lines), self._names)
        self.lines += lines

    def hold(self, name: str, value: Any, lines: Sequence[str]) -> None:
        """Adds an object that exists already. The lines are not run."""
        self._names[name] = value
        self.lines += [each for each in lines if each not in self.lines]

    def function(self, arguments: Sequence[str], expression: str) -> Callable[..., Any]:
        source = f"lambda {', '.join(arguments)}: {expression}"
        function: Callable[..., Any] = eval(source, self._names)
        return function


class Library(ABC):
    """Makes a call on one library's arrays, and differentiates it in that library's way."""

    name: str
    features: frozenset[str]

    def __str__(self) -> str:
        return f"{self.name} arrays"

    @abstractmethod
    def run(self, call: Call, scope: Scope) -> Results: ...

    @abstractmethod
    def imports(self, site: Site) -> list[str]: ...

    @abstractmethod
    def lines(self, call: Call) -> list[str]:
        """What `run` does, leaving its list in `results`."""


class WrittenOp(OpTarget):
    def __init__(self, op: OpSignature, library: Library, scope: Scope, limits: Limits) -> None:
        super().__init__(op)
        self.features, self.limits = library.features, limits
        self.is_torch = library.name == "torch"
        self.has_vjp = "vjp" not in limits.without
        self.notes = limits.describe(op)
        self._library, self._scope = library, scope

    @abstractmethod
    def _expression(self, site: Site) -> str:
        """Raises Refusal for a call that is not offered."""

    def fit(self, case: OpCase) -> OpCase | None:
        return self.limits.fit(self.op, case)

    def call(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> Results:
        return self._run(self._write(inputs, cotangent, attributes))

    def source(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> list[str]:
        call = self._write(inputs, cotangent, attributes)
        imports = dict.fromkeys([*self._library.imports(call.site), *self._scope.lines])
        return [*imports, *self._lines(call)]

    def _run(self, call: Call) -> Results:
        return self._library.run(call, self._scope)

    def _lines(self, call: Call) -> list[str]:
        return self._library.lines(call)

    def _write(
        self, inputs: Inputs, cotangent: GuardedArray | None, attributes: Attributes
    ) -> Call:
        site = site_of(self.op, inputs, cotangent, attributes)
        wanted = self.limits.wanted(site.real)
        if cotangent is not None and not wanted:
            raise Refusal("every gradient was left out")
        needed = [name for name in wanted if not site.present[name].is_frozen]
        is_chosen = needed and "frozen-inputs" in self.features
        return Call(site, self._expression(site), needed if is_chosen else wanted)


def site_of(
    op: OpSignature, inputs: Inputs, cotangent: GuardedArray | None, given: Attributes
) -> Site:
    inputs = op.complete(inputs)
    names = [each.name for each in op.declared(len(inputs))]
    return Site(op, dict(zip(names, inputs, strict=True)), given, cotangent)


def plain_value(op: OpSignature, name: str, written: Any) -> Any:
    """An attribute, checked, as a user would write it: a float for a real, and 1 not as (1,)."""
    value = op.attributes[name].read(f"{op.name}: {name}", written)
    if isinstance(value, tuple):
        return value if isinstance(written, list) else written
    return float(value) if isinstance(value, Fraction) else value


def written_out(site: Site) -> dict[str, Any]:
    """The attributes, with none of the short forms that only our own ops take."""
    attributes = dict(site.attributes)
    if site.op.family is families.NORM:
        attributes["normalized_shape"] = families.normalized_shape(site.shapes, site.resolved)
    if site.op.family is families.RESHAPE:
        attributes["shape"] = site.resolved["shape"]
    if attributes.get("dim") == ():
        attributes["dim"] = None
    if attributes.get("threshold", 0) is None:
        attributes["threshold"] = math.inf
    return attributes
