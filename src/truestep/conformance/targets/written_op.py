"""An op target whose call is source text, so that a reproduction is the call that was judged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from truestep.conformance.inputs.layouts import Placed
from truestep.conformance.targets.base import Attributes, Inputs, OpTarget, Results
from truestep.conformance.targets.scripts import call_source, literal
from truestep.core.signatures import OpSignature, Shapes


@dataclass(frozen=True)
class Call:
    """`expression` uses the names of the `inputs` that are present, and those of a `Scope`."""

    expression: str
    inputs: Mapping[str, Placed | None]
    wanted: Sequence[str]  # the inputs whose gradient is asked for
    cotangent: Placed | None

    @property
    def present(self) -> dict[str, Placed]:
        return {name: each for name, each in self.inputs.items() if each is not None}

    def spread(self, gradients: Sequence[Any]) -> list[Any]:
        """One entry for each input, from one for each that is wanted."""
        found = dict(zip(self.wanted, gradients, strict=True))
        return [found.get(name) for name in self.inputs]

    def results_source(self, gradients: str) -> list[str]:
        """Lines that do the same as `spread`."""
        if len(self.wanted) == len(self.inputs):
            return [f"results = {gradients}"]
        entries = self.spread([f"grads[{at}]" for at in range(len(self.wanted))])
        return [f"grads = {gradients}", f"results = [{', '.join(map(str, entries))}]"]


class Scope:
    """The names that an expression may use, and the lines by which a reproduction gets them."""

    def __init__(self, names: Mapping[str, Any], imports: Sequence[str]) -> None:
        self.names, self.imports = dict(names), tuple(imports)

    def function(self, arguments: Sequence[str], expression: str) -> Callable[..., Any]:
        function: Callable[..., Any] = eval(
            f"lambda {', '.join(arguments)}: {expression}", self.names
        )
        return function


class Library(ABC):
    """Makes a call on one library's arrays, and differentiates it in that library's way."""

    name: str
    features: frozenset[str]

    @abstractmethod
    def run(self, call: Call, scope: Scope) -> Results: ...

    @abstractmethod
    def imports(self, call: Call) -> list[str]: ...

    @abstractmethod
    def lines(self, call: Call) -> list[str]:
        """What `run` does, leaving its list in `results`."""


class WrittenOp(OpTarget):
    def __init__(self, op: OpSignature, library: Library, scope: Scope) -> None:
        super().__init__(op)
        self.features = library.features
        self._library, self._scope = library, scope

    @abstractmethod
    def _expression(self, shapes: Shapes, attributes: Attributes, is_vjp: bool) -> str:
        """`attributes` has every attribute. Raises Refusal for a call that is not offered."""

    def call(self, inputs: Inputs, cotangent: Placed | None, attributes: Attributes) -> Results:
        return self._library.run(self._write(inputs, cotangent, attributes), self._scope)

    def source(self, inputs: Inputs, cotangent: Placed | None, attributes: Attributes) -> list[str]:
        call = self._write(inputs, cotangent, attributes)
        imports = dict.fromkeys([*self._library.imports(call), *self._scope.imports])
        return [*imports, *self._library.lines(call)]

    def _write(self, inputs: Inputs, cotangent: Placed | None, attributes: Attributes) -> Call:
        inputs = self.op.complete(inputs)
        shapes = shapes_of(inputs)
        names = [each.name for each in self.op.declared(len(inputs))]
        roles = zip(names, self.op.roles(shapes), strict=True)
        return Call(
            self._expression(shapes, plain_attributes(self.op, attributes), cotangent is not None),
            dict(zip(names, inputs, strict=True)),
            [name for name, role in roles if role == "real"],
            cotangent,
        )


def shapes_of(inputs: Inputs) -> Shapes:
    return [None if each is None else each.array.shape for each in inputs]


def plain_attributes(op: OpSignature, given: Attributes) -> dict[str, Any]:
    """Every attribute as a user would write it: a real is a float, and `dim=1` is no tuple."""
    plain = {}
    for name, value in op.resolve(given).items():
        written = given.get(name, op.attributes[name].default)
        plain[name] = written if isinstance(value, tuple) else value
        if isinstance(value, Fraction):
            plain[name] = float(value)
    return plain


def input_sources(op: OpSignature, shapes: Shapes) -> dict[str, str]:
    """The text that stands for each tensor argument."""
    names = [each.name for each in op.declared(len(shapes))]
    if op.takes_list:
        return {op.inputs[0].name: f"[{', '.join(names)}]"}
    return {name: "None" if x is None else name for name, x in zip(names, shapes, strict=True)}


def signature_call(
    function: str,
    op: OpSignature,
    shapes: Shapes,
    attributes: Attributes,
    leading: Sequence[str] = (),
) -> str:
    """A call of a function that has the op's own signature: by name after the last tensor."""
    texts = input_sources(op, shapes) | {name: literal(x) for name, x in attributes.items()}
    tensors = op.parameters.index(op.inputs[-1]) + 1
    positional = [texts.pop(each.name) for each in op.parameters[:tensors]]
    return call_source(function, [*leading, *positional], texts)
