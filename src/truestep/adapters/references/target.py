"""A kernel that the suite checks against a reference. It is called just as the example is."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truestep.adapters.base import Attributes, Cotangent, Inputs, Results
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import place
from truestep.adapters.libraries import get_library
from truestep.adapters.loading import Origin, load_value
from truestep.adapters.op_calls import CallSite, OpRequest, WrittenOp, require_shapes, site_of
from truestep.adapters.references.arguments import Arguments
from truestep.adapters.references.op import Reference, library_of, tracer_of
from truestep.adapters.references.varied import Variations
from truestep.adapters.transcript import Scope, call_source, dict_source, literal
from truestep.adapters.users.callee import RESERVED, first_bound, hold, likely_libraries
from truestep.adapters.watching import target_code
from truestep.core.errors import UsageError
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, is_real
from truestep.judge.failure import Failure, Refusal

_PLAIN_SHAPE = (5, 7)


def referenced_op(
    kernel: Origin,
    function: Callable[..., Any],
    example: Any,
    options: Mapping[str, Any],
    library: str | None,
    request_for: Callable[[OpSignature], OpRequest],
) -> "ReferencedOp":
    """`example` is a tuple of arguments, a function that returns one, or text that names either.

    Without one, each argument that the reference requires is taken for a tensor of one shape.
    """
    example = load_value(example, "example") if isinstance(example, str) else example
    example = example() if callable(example) else example
    if example is not None:
        return ReferencedOp(kernel, function, Arguments(function, example, options), request_for)

    def guessed(library: str) -> ReferencedOp:
        tracer, random = tracer_of(library), np.random.default_rng(0)
        drawn = (
            random.standard_normal(_PLAIN_SHAPE, np.float32) for _ in _required(function, options)
        )
        tensors = [tracer.from_numpy(each) for each in drawn]
        tensors = [each.requires_grad_() for each in tensors] if library == "torch" else tensors
        found = ReferencedOp(kernel, function, Arguments(function, tensors, options), request_for)
        found.formats = None
        return found

    libraries = [library] if library else likely_libraries(kernel)
    try:
        return first_bound(partial(guessed, each) for each in libraries)
    except UsageError as error:
        raise UsageError(f"{error}; unless its inputs all have one shape, give --example") from None


def _required(function: Callable[..., Any], options: Mapping[str, Any]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:
        raise UsageError("the reference has no signature") from None
    plain = (x for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD)
    return [each.name for each in plain if each.default is each.empty and each.name not in options]


class ReferencedOp(WrittenOp):
    keeps_format = False

    def __init__(
        self,
        kernel: Origin,
        function: Callable[..., Any],
        arguments: Arguments,
        request_for: Callable[[OpSignature], OpRequest],
    ) -> None:
        name = library_of(arguments.tensors)
        tracer, scope = tracer_of(name), Scope()
        self._kernel, self._arguments, self._tracer = kernel, arguments, tracer
        ours, theirs = tracer.parameters(function), tracer.parameters(kernel.value)
        shared = {
            x: each for x, each in ours.items() if x in theirs and theirs[x].shape == each.shape
        }
        arguments.names = [
            f"{x}_" if x in RESERVED or x == kernel.name else x for x in arguments.names
        ]
        reference = Reference(function, arguments, shared)
        self._parameters = dict(zip(shared, reference.names[len(arguments.names) :], strict=True))
        self._example = reference.example
        self._name = hold(scope, kernel, reference.names)
        tensors = zip(reference.example, [*arguments.tensors, *shared.values()], strict=True)
        wants = {
            at: getattr(y, "requires_grad", True) for at, (x, y) in enumerate(tensors) if is_real(x)
        }
        held = [at for at, is_wanted in wants.items() if not is_wanted and any(wants.values())]
        if (problem := self._problem(reference.example)) is not None:
            raise UsageError(f"{kernel.name} on the example: {problem}")
        self._varied = varied = Variations(reference, held, lambda x: self._problem(x) is None)
        if any(
            len(path) > 1 or isinstance(x, str) for path in varied.recorded.results for x in path
        ):
            raise UsageError(
                f"{reference.name} must return a tensor or a tuple of them; try check_call"
            )
        limits = replace(request_for(varied.op), settings={}).limits
        without = limits.without | {f"{reference.names[at]}-gradient" for at in held}
        super().__init__(
            varied.op, get_library(name, "the example"), scope, replace(limits, without=without)
        )
        self.has_vjp &= name != "numpy" and any(wants.values())
        self.formats = [varied.format]
        self.notes = [
            *varied.notes,
            *self.notes,
            *["not judged: the gradients"] * (not self.has_vjp),
        ]
        self.notes += [
            f"not judged: the gradient of {x}, which the kernel lacks"
            for x in ours
            if x not in shared
        ]

    def _problem(self, inputs: Sequence[Array]) -> str | None:
        tensors = map(self._tracer.from_numpy, inputs, self._arguments.tensors)
        args, kwargs = self._arguments.filled(list(tensors))
        try:
            with target_code():
                self._kernel.value(*args, **kwargs)
        except (Failure, Refusal) as problem:
            return getattr(problem, "problem", str(problem))
        return None

    def fit(self, case: OpCase) -> OpCase | None:
        """Any case may be of a real size, since the example may fix the axes.

        A kernel may multiply by 0 where its reference selects, so a NaN may spread further in it.
        """
        if case.values == "not_finite" and not self.op.is_elementwise(case.shapes, {}):
            return None
        return (fitted := super().fit(case)) and replace(fitted, is_sized=True)

    def fit_values(self, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
        return self._varied.fitted(inputs)

    def _expression(self, site: CallSite) -> str:
        args, kwargs = self._arguments.filled(list(map(_Name, self._arguments.names)))
        positional, named = (
            list(map(self._text, args)),
            {k: self._text(x) for k, x in kwargs.items()},
        )
        text = call_source(self._name, positional, named)
        if self._parameters:
            prefix = "_orig_mod." * hasattr(self._kernel.value, "_orig_mod")
            held = dict_source({prefix + name: x for name, x in self._parameters.items()})
            given = f"({' '.join(f'{x},' for x in positional)}), {dict_source(named)}"
            text = f"torch.func.functional_call({self._name}, {held}, {given})"
        return text + "[0]" * ([*self._varied.recorded.results] == [(0,)])

    def _text(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            inner = "".join(f"{self._text(each)}, " for each in value)
            return f"[{inner}]" if isinstance(value, list) else f"({inner})"
        if isinstance(value, Mapping):
            return dict_source({key: self._text(each) for key, each in value.items()})
        if isinstance(value, _Name):
            return str(value)
        if value is None or type(value) in (bool, int, float, str):
            return literal(value)
        name = f"argument_{id(value):x}"
        self._scope.hold(name, value, [f"# with {name} as in the example"])
        return name

    def call(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> Results:
        """What raises on other sizes or values than the example's does not take them."""
        try:
            results = super().call(inputs, cotangent, attributes)
        except Failure as failure:
            if failure.kind != "raised":
                raise
            if cotangent is None:
                is_plain = all(each and each.layout == "contiguous" for each in inputs)
                raise Refusal(
                    f"it raises on {'a size or a value' if is_plain else 'a layout'}"
                ) from None
            self.call(inputs, None, attributes)
            arrays, seeds = (
                [x.array for x in y if x] for y in (inputs, self.op.per_output(cotangent, ""))
            )
            shapes = [each.shape for each in self._varied.recorded.outputs.values()]
            usual = [np.ones(x, y.dtype) for x, y in zip(shapes, seeds, strict=True)]
            if self._vjp_raises(arrays, seeds) and not self._vjp_raises(self._example, usual):
                raise Refusal("its VJP raises on a size or a value") from None
            raise
        if cotangent is None:
            shapes = site_of(self.op, inputs, None, attributes).shapes
            require_shapes(self.op, results, self.op.output_shapes(shapes, attributes))
        return results

    def _vjp_raises(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> bool:
        """With contiguous tensors that all need their gradients."""
        try:
            super().call([*map(place, inputs)], self.op.packed([*map(place, cotangents)]), {})
        except Failure:
            return True
        return False


class _Name(str):
    """Of a variable, where other text is a value."""
