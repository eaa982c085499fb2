"""An op's call as source text, so that a reproduction is the call that was judged.

Plain calls show what a target takes, before anything is judged.
"""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from truestep.adapters import attention
from truestep.adapters.base import Attributes, Cotangent, Inputs, OpTarget, Results, require_own
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.libraries import Library
from truestep.adapters.limits import Limits, aspects_of
from truestep.adapters.sizes import Sizes
from truestep.adapters.transcript import Scope, Transcript, call_source, literal
from truestep.core import families
from truestep.core.errors import UsageError
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import is_discrete
from truestep.judge.failure import Failure, Refusal, require_form


@dataclass(frozen=True)
class CallSite:
    """The arguments of one call."""

    op: OpSignature
    inputs: Mapping[str, GuardedArray | None]
    given: Attributes
    cotangent: Cotangent

    @cached_property
    def present(self) -> dict[str, GuardedArray]:
        return {name: each for name, each in self.inputs.items() if each is not None}

    @property
    def arrays(self) -> dict[str, GuardedArray]:
        return self.present | self.op.by_cotangent(self.cotangent)

    @property
    def cotangent_text(self) -> str:
        return f"({', '.join(names)})" if len(names := self.op.cotangents) > 1 else names[0]

    @cached_property
    def shapes(self) -> list[Any]:
        return [None if each is None else each.array.shape for each in self.inputs.values()]

    @cached_property
    def real(self) -> list[str]:
        """The inputs that have a gradient."""
        arrays = [each and each.array for each in self.inputs.values()]
        roles = zip(self.inputs, self.op.roles_of(arrays), strict=True)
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
    def extras(self) -> list[str]:
        """The extra arguments that this call uses."""
        used = {*self.present, *self.op.mentioned(self.resolved)}
        return [each.name for each in self.op.parameters if each.is_extra and each.name in used]

    @property
    def tensors(self) -> dict[str, str]:
        """The text that stands for each tensor argument."""
        if self.op.takes_list:
            return {self.op.inputs[0].name: f"[{', '.join(self.inputs)}]"}
        return {name: name if name in self.present else "None" for name in self.inputs}

    def as_declared(
        self, function: str, attributes: Attributes, *leading: str, lacking: Container[str] = ()
    ) -> str:
        """A call of a function that has the op's own signature: by name after the last tensor."""
        extra = {x.name for x in self.op.inputs if x.is_extra and x.name not in self.present}
        texts = {name: x for name, x in self.tensors.items() if name not in extra}
        texts |= {name: literal(value) for name, value in self.op.mentioned(attributes).items()}
        texts = {name: x for name, x in texts.items() if name not in lacking}
        last = [each for each in self.op.inputs if not (each.is_extra or each.keyword_only)][-1]
        count = self.op.parameters.index(last) + 1
        positional = [texts.pop(each.name) for each in self.op.parameters[:count]]
        return call_source(function, [*leading, *positional], texts)


@dataclass(frozen=True)
class WrittenCall:
    """`expression` uses the names of the inputs that are present, and those of a `Scope`."""

    site: CallSite
    expression: str
    wanted: Sequence[str]  # the inputs whose gradient is judged
    # The inputs as a hand-written VJP returns their gradients, if not as the op has them.
    order: Sequence[str] | None = None

    def outputs(self, returned: Any, kinds: tuple[type, ...]) -> list[Any]:
        """What a forward call returned, as an array for each output."""
        if len(names := self.site.op.outputs) == 1:
            return [require_own("the result", returned, kinds)]
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise Failure("form", f"the result must be a tuple of {', '.join(names)}")
        return [require_own(*each, kinds) for each in zip(names, returned, strict=True)]

    def results_line(self, text: str) -> str:
        """For a forward call, which `text` makes."""
        return f"results = [{text}]" if len(self.site.op.outputs) == 1 else f"results = {text}"

    def results(self, results: Any, kinds: tuple[type, ...]) -> list[Any]:
        """From what `results_line` left."""
        return self.outputs(results[0] if len(self.site.op.outputs) == 1 else results, kinds)

    def spread(self, gradients: Sequence[Any]) -> list[Any]:
        """One entry for each input, from one for each that is wanted."""
        found = dict(zip(self.wanted, gradients, strict=True))
        return [found.get(name) for name in self.site.inputs]

    def spread_line(self, entries: Sequence[str] = ()) -> str:
        """The line that does as `spread` does, with `grads` or with these entries of it."""
        entries = entries or [f"grads[{at}]" for at in range(len(self.wanted))]
        return f"results = [{', '.join(map(str, self.spread(entries)))}]"


class WrittenOp(OpTarget):
    def __init__(self, op: OpSignature, library: Library, scope: Scope, limits: Limits) -> None:
        super().__init__(op)
        self.features, self.limits, self.sizes = library.features, limits, limits.lengths
        self.is_torch = library.name == "torch"
        self.has_vjp = "vjp" not in limits.without
        self.notes = limits.describe(op)
        self._library, self._scope = library, scope

    @abstractmethod
    def _expression(self, site: CallSite) -> str:
        """Raises Refusal for a call that is not offered."""

    def fit(self, case: OpCase) -> OpCase | None:
        return self.limits.fit(self.op, case)

    def call(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> Results:
        return self._run(self._write(inputs, cotangent, attributes))

    def source(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> list[str]:
        call = self._write(inputs, cotangent, attributes)
        transcript = Transcript(self._library, self._scope)
        for name, each in call.site.arrays.items():
            transcript.write(f"{name} = $array", array=each)
        return [*transcript.source(), *self._lines(call)]

    def _run(self, call: WrittenCall) -> Results:
        return self._library.run_op(call, self._scope)

    def _lines(self, call: WrittenCall) -> list[str]:
        return self._library.op_lines(call)

    def _write(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> WrittenCall:
        site = site_of(self.op, inputs, cotangent, attributes)
        wanted = self.limits.wanted(site.real)
        if cotangent is not None and not wanted:
            raise Refusal("every gradient was left out")
        needed = [name for name in wanted if not site.present[name].is_frozen]
        is_chosen = needed and "frozen-inputs" in self.features
        expression = self._expression(site)
        if self.draws_dropout and "dropout_mask" in site.present:
            expression = self._library.seeded(expression)
        return WrittenCall(site, expression, needed if is_chosen else wanted)


def site_of(op: OpSignature, inputs: Inputs, cotangent: Cotangent, given: Attributes) -> CallSite:
    inputs = op.complete(inputs)
    names = [each.name for each in op.declared(len(inputs))]
    return CallSite(op, dict(zip(names, inputs, strict=True)), given, cotangent)


def plain_value(op: OpSignature, name: str, written: Any) -> Any:
    """An attribute, checked, as a user would write it: a float for a real, and 1 not as (1,)."""
    value = op.attributes[name].read(f"{op.name}: {name}", written)
    if isinstance(value, tuple):
        return value if isinstance(written, list) else written
    return float(value) if isinstance(value, Fraction) else value


def written_out(site: CallSite) -> dict[str, Any]:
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


# NumPy is last, since code for any library may take a constant from it.
LIBRARY_NAMES = ("torch", "jax", "numpy")
_MOST_RANK = 8


@dataclass(frozen=True)
class OpRequest:
    op: OpSignature
    settings: Mapping[str, Any] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    rank: int | None = None
    without: frozenset[str] = frozenset()
    library: str | None = None
    sizes: Sizes = field(default_factory=dict)

    @property
    def held(self) -> dict[str, Any]:
        """The settings that are attributes of the op, checked."""
        declared = self.op.attributes
        return {x: plain_value(self.op, x, y) for x, y in self.settings.items() if x in declared}

    @property
    def extra(self) -> dict[str, Any]:
        return {name: x for name, x in self.settings.items() if name not in self.op.attributes}

    @property
    def limits(self) -> Limits:
        ranks = () if self.rank is None else (self.rank,)
        return Limits(self.held, ranks=ranks, without=self.without, lengths=self.sizes)


def read_rank(rank: Any) -> int | None:
    if rank is not None and not (type(rank) is int and 0 <= rank <= _MOST_RANK):
        raise UsageError(f"the rank must be an integer from 0 to {_MOST_RANK}, not {rank!r}")
    return rank


def omissions(op: OpSignature) -> list[str]:
    """What `--without` can leave out of this op."""
    graded = (x for x in op.inputs if x.role == "real" or x.may_be_soft)
    own = [word for each in aspects_of(op).values() for word in each.omissions.values()]
    own += attention.OMISSIONS if op.family is families.ATTENTION else ()
    return ["vjp", *(f"{each.name}-gradient" for each in graded if not op.takes_list), *own]


Caller = Callable[[Inputs, Cotangent, Attributes], Results]

# The sizes differ, so that a target with its axes in another order does not take them by chance.
# Lower ranks come from merging the leading axes.
_ROWS = (2, 3, 4, 8)
_PLAIN: dict[str, tuple[tuple[Any, ...], Attributes]] = {
    "reshape": ((_ROWS,), {"shape": (12, 16)}),
    "transpose": ((_ROWS,), {"dim0": 0, "dim1": -1}),
    "concatenate": ((_ROWS, _ROWS), {}),
    "gather": ((_ROWS, (2, 3, 4, 5)), {"dim": -1}),
    "embedding": (((2, 3, 1, 5), (4, 8)), {}),
    "matmul": ((_ROWS, (2, 3, 8, 5)), {}),
    "linear": ((_ROWS, (5, 8), (5,)), {}),
    "convolution": (((2, 4, 7, 8), (6, 4, 3, 3), (6,)), {}),
    "pooling": (((2, 3, 6, 8),), {"kernel_size": 2}),
    "norm": ((_ROWS, (8,), (8,)), {}),
    "batch_norm": (((2, 8, 3, 4), *[(8,)] * 4), {}),
    "group_norm": (((2, 12, 3, 5), (12,), (12,)), {"num_groups": 4}),
    "rope": (((2, 3, 5, 8), (5, 4), (5, 4)), {}),
    "linear_cross_entropy": ((_ROWS, (5, 8), _ROWS[:-1], (5,)), {}),
    "attention": ((_ROWS, _ROWS, _ROWS, None, None), {}),
    "cross_entropy": (((2, 8, 3, 4), (2, 3, 4)), {}),
}


def plain_case(op: OpSignature) -> OpCase:
    if axes := op.family.axes:
        return OpCase(axes.shapes({}), attributes=op.needed)
    shapes, given = _PLAIN.get(op.family.name, ((_ROWS,) * len(op.inputs), {}))
    shapes = shapes if op.takes_list else shapes[: len(op.inputs)]
    return OpCase(shapes, attributes={**op.needed, **given})


def plain_arrays(op: OpSignature, case: OpCase, dtype: Any) -> tuple[Inputs, Cotangent]:
    """Inputs and a cotangent with values from 1/4 to 3/4, which lie in every domain."""
    random = np.random.default_rng(0)

    def array(shape: Any, role: str | None) -> GuardedArray:
        values = np.asarray(random.uniform(0.25, 0.75, shape))
        if role == "mask":
            return place(np.asarray(values < 0.5))
        return place(values.astype(np.int64 if role == "index" else dtype))

    pairs = zip(op.complete(case.shapes), op.roles(case.shapes, case.booleans), strict=True)
    inputs = [None if shape is None else array(shape, role) for shape, role in pairs]
    outputs = op.output_shapes(case.shapes, case.attributes)
    return inputs, op.packed([array(shape, "real") for shape in outputs])


def probe(op: OpSignature, call: Caller, case: OpCase, dtype: Any, is_vjp: bool = False) -> Results:
    """Raises Refusal, or Failure if the call raises or its result has the wrong shape."""
    inputs, cotangent = plain_arrays(op, case, dtype)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        outputs = call(inputs, None, case.attributes)
        if is_vjp:
            pairs = zip(op.per_output(cotangent, "cotangent"), outputs, strict=True)
            cast = [x if y is None else place(x.array.astype(y.dtype)) for x, y in pairs]
            return call(inputs, op.packed(cast), case.attributes)
    require_shapes(op, outputs, op.output_shapes(case.shapes, case.attributes))
    return outputs


def require_shapes(op: OpSignature, outputs: Results, shapes: Sequence[Shape]) -> None:
    for name, got, shape in zip(op.outputs, outputs, shapes, strict=False):
        if got is not None:
            require_form(name if len(shapes) > 1 else "the result", got, shape, None)


def problem_of(attempt: Callable[[], object]) -> Failure | None:
    try:
        attempt()
    except Refusal as refusal:
        return Failure("raised", str(refusal))
    except Failure as failure:
        return failure
    return None


def refusing_unsupported_formats(
    target: OpTarget,
    call: Caller,
    inputs: Inputs,
    cotangent: Cotangent,
    attributes: Attributes,
    plain: OpCase | None = None,
) -> Results:
    """Makes the call. If even the plain case raises in this format, that is not offered."""
    try:
        return call(inputs, cotangent, attributes)
    except Failure as failure:
        case = plain or target.fit(plain_case(target.op))
        if failure.kind != "raised" or case is None:
            raise
        dtype = next(x.array.dtype for x in inputs if x and not is_discrete(x.array))
        here = problem_of(lambda: probe(target.op, call, case, dtype))
        if here is not None and here.kind == "raised":
            raise Refusal(f"it does not take {dtype}: {here.problem}") from None
        raise
