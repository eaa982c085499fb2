"""A reference as an op, whose inputs are the tensors of a call."""

import importlib
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from truestep.adapters.references.arguments import Arguments, Path, identifier, leaves
from truestep.adapters.references.graph import Escaped, Tensor, Untraceable
from truestep.adapters.references.recording import Meaning, Recording, is_users, refusal
from truestep.core.errors import TruestepError, UsageError, summarize
from truestep.core.families import Family
from truestep.core.named_axes import NamedAxes
from truestep.core.shapes import Shape
from truestep.core.signatures import Input, OpSignature, Role
from truestep.judge.arrays import Array, is_real, to_numpy
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.ops.op import Equations, Op, Trace

_LIBRARIES = ("torch", "jax", "numpy")


def is_reference(op: object) -> TypeGuard[Callable[..., Any]]:
    return callable(op) and not isinstance(op, OpSignature)


def library_of(tensors: Sequence[Any]) -> str:
    roots = {kind.__module__.partition(".")[0] for x in tensors for kind in type(x).__mro__}
    return "torch" if "torch" in roots else "jax" if roots & {"jax", "jaxlib"} else "numpy"


def tracer_of(library: str) -> Any:
    return importlib.import_module(f"truestep.adapters.references.{library}")


@dataclass
class Recorded:
    """One call. `results` has the graph of each, or its values if they are integers."""

    recording: Recording
    results: dict[Path, Tensor | Array]
    inputs: tuple[tuple[str, Shape], ...]  # those that have a gradient

    @property
    def outputs(self) -> dict[Path, Tensor]:
        return {path: x for path, x in self.results.items() if isinstance(x, Tensor)}

    @cached_property
    def meaning(self) -> Meaning:
        return self.recording.meaning(tuple(self.outputs.values()), self.inputs)

    @cached_property
    def reals(self) -> dict[str, Array]:
        return self.meaning.reals(self.recording.values)

    @property
    def outline(self) -> "Outline":
        shapes = tuple(each.shape for each in self.meaning.forward)
        return Outline(shapes, self.meaning.work, len(self.meaning.nodes))


class Outline(NamedTuple):
    """The size of a call, which is far less to keep than its meaning."""

    shapes: tuple[Shape, ...]  # of the outputs
    work: int
    nodes: int


class Reference:
    """A function or a module, with the arguments of a call. `parameters` of it are inputs too."""

    draws_random_numbers = False  # True only where the kernel's generator states are known

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, parameters: Mapping[str, Any]
    ) -> None:
        self.function, self.arguments, self._parameters = function, arguments, list(parameters)
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self.names = [*arguments.names, *map(identifier, parameters)]
        self._like = [*arguments.tensors, *parameters.values()]
        if len({*self.names}) < len(self.names):
            raise UsageError(f"two inputs of {self.name} have one name: {', '.join(self.names)}")
        self.example = [np.array(to_numpy(each, "an input")) for each in self._like]
        # It may be written for another library than the kernel, such as NumPy.
        order = dict.fromkeys([library_of(self._like), *_LIBRARIES])
        self._libraries = [each for each in order if each in sys.modules]

    @cached_property
    def recorded(self) -> Recorded:
        """Its call on the example."""
        return self.record(self.example)

    def record(self, inputs: Sequence[Array], made: Mapping[int, Array] | None = None) -> Recorded:
        errors, reached = [], []
        for library in self._libraries:
            recording = Recording(made or {}, draws=[] if self.draws_random_numbers else None)
            try:
                found = self._recorded(library, inputs, recording)
            except TruestepError as error:
                reached.append(_progress(error))
                if isinstance(error, Untraceable) and not str(error).startswith("cannot trace"):
                    error = refusal(error, [*traceback.walk_tb(error.__traceback__)][::-1])
                errors.append(error)
                if not isinstance(error, Escaped):  # another library might read it otherwise
                    break
            except Exception as error:
                reached.append(_progress(error))
                errors.append(UsageError(f"it raises {summarize(error)}"))
                errors[-1].__cause__ = error
            else:
                self._libraries = [library]
                return found
        first = errors[reached.index(max(reached))]
        raise type(first)(f"the reference {self.name}: {first}") from first.__cause__

    def _recorded(self, library: str, inputs: Sequence[Array], recording: Recording) -> Recorded:
        tracer, count, paths = tracer_of(library), len(self.arguments.names), list[Path]()

        def flat(*tensors: Any) -> list[Any]:
            args, kwargs = self.arguments.filled(tensors[:count])
            held = dict(zip(self._parameters, tensors[count:], strict=True))
            if held or (library == "torch" and hasattr(self.function, "named_modules")):
                found = [*leaves(tracer.with_parameters(self.function, held, args, kwargs))]
            else:
                found = [*leaves(self.function(*args, **kwargs))]
            paths[:] = [path for path, _ in found]
            return [each for _, each in found]

        values = list(map(recording.input, self.names, inputs))
        real = tuple((name, x.shape) for name, x in recording.values.items())
        tensors = list(map(tracer.from_numpy, inputs, self._like))
        results = tracer.trace(flat, values, tensors, recording)
        recorded = Recorded(recording, dict(zip(paths, results, strict=True)), real)
        if not recorded.outputs:
            raise UsageError("it must return a tensor of a floating dtype")
        return recorded


def _progress(error: BaseException) -> list[float]:
    """How far into the reference it came. Its own library gets the furthest."""
    places, at = list[float](), error.__traceback__
    while at:
        places += [at.tb_lasti] * is_users(at.tb_frame)
        at = at.tb_next
    return places or [math.inf if isinstance(error, Untraceable) else -1]


class _Trace(Trace):
    def __init__(self, op: Op, recorded: Recorded) -> None:
        self._op, self._meaning = op, recorded.meaning
        self.names, self.reals = [each.name for each in op.inputs], recorded.reals

    def forward(self) -> dict[str, Expression]:
        own = self._meaning
        return {
            name: (own.finite if at in own.infinite else own.forward)[at]
            for at, name in enumerate(self._op.outputs)
        }

    def infinite(self) -> dict[str, Array]:
        return {self._op.outputs[at]: x for at, x in self._meaning.infinite.items()}

    def vjp(self, *cotangents: Shape) -> dict[str, Expression]:
        self._op.check_cotangents(cotangents, [each.shape for each in self._meaning.forward])
        return {
            f"grad_{name}": x for name, x in self._meaning.gradients(self._op.cotangents).items()
        }


@dataclass(frozen=True, eq=False, repr=False)
class ReferenceOp(Op):
    recorded: Callable[[Sequence[Array]], Recorded] = field(kw_only=True)

    @property
    def reads_values(self) -> bool:
        return True

    def trace(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Trace:
        return _Trace(self, self.recorded(inputs))


def op_of(
    reference: Reference,
    example: Recorded,
    recorded: Callable[[Sequence[Array]], Recorded] | None = None,
    outline: Callable[[Sequence[Shape]], Outline] | None = None,
    axes: NamedAxes | None = None,
    inputs: Sequence[Input] = (),
) -> ReferenceOp:
    """Without the other arguments, it takes the `example` alone."""
    outlined = outline or (lambda shapes: example.outline)

    def shapes(given: Sequence[Shape], attributes: Any) -> tuple[Shape, ...]:
        return outlined(given).shapes

    def terms(given: Sequence[Shape], attributes: Any) -> int:
        return -(-outlined(given).work // max(math.prod(shapes(given, attributes)[0]), 1))

    family = Family(
        "named_axes",
        lambda *call: shapes(*call)[0],
        terms,
        lambda *call: shapes(*call)[1:],
        has_products=example.meaning.has_products,
        axes=axes or NamedAxes({}, {}),
    )
    return ReferenceOp(
        reference.name,
        "",
        family,
        tuple(inputs or map(Input, reference.names, map(role_of, reference.example))),
        outputs=tuple(map(output_name, example.outputs)),
        equations=Equations(reference.function),
        recorded=recorded or (lambda arrays: example),
    )


def role_of(values: Array) -> Role:
    return "real" if is_real(values) else "mask" if values.dtype == bool else "index"


def output_name(path: Path) -> str:
    return identifier(*path) if path and isinstance(path[0], str) else identifier("output", *path)
