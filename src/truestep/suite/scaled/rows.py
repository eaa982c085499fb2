"""The rows of `quantize` and `scaled_matmul`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from truestep.adapters.binding import named, signature_of
from truestep.adapters.inputs.layouts import GuardedArray, place
from truestep.adapters.inputs.space import fit_layouts
from truestep.bounds.verdict import Tally
from truestep.core.formats import HARDWARE_FORMATS
from truestep.core.options import Options
from truestep.core.schemes import E4M3, POWER_RULES
from truestep.core.shapes import Shape
from truestep.judge.arrays import Array, same_values
from truestep.judge.failure import Failure, Refusal
from truestep.judge.results import Counterexample, element_source
from truestep.judge.scaled import (
    FACTORS,
    QUANTIZED,
    Convention,
    judge_product,
    judge_quantize,
    other_options,
    result_array,
)
from truestep.judge.steps import Oracle
from truestep.suite.loop.base import LoopRow, LoopTarget, Misreading
from truestep.suite.row import Setup
from truestep.suite.scaled import cases
from truestep.suite.scaled.cases import Case

_WANTED = "return the codes and the scales as a tuple of arrays, or their product as one"
_UNITS = (1, 32, 128)  # a kernel may take only lengths that are multiples of one of these


@dataclass(frozen=True)
class ScaledTarget(LoopTarget):
    options: Mapping[str, Any] = field(default_factory=dict)  # the scheme and the convention
    held_as: Mapping[str, str] = field(default_factory=dict)  # a product's "codes" and "scales"
    # For our own, which takes every option: the cases take these in turn.
    variations: Sequence[Mapping[str, Any]] = ({},)
    is_ours: bool = False  # it works on whole arrays, and so needs no cases of other sizes
    given: Mapping[str, Any] | None = None  # the options that it is called with, if not `options`

    def convention(self, more: Mapping[str, Any]) -> Convention:
        return Convention.read(self.subject, {**self.options, **more})


class ScaledRow(LoopRow[Case]):
    _target: ScaledTarget

    def __init__(self, target: ScaledTarget, setup: Setup) -> None:
        super().__init__(target, setup)
        if self._format not in HARDWARE_FORMATS:
            raise Refusal(f"{target.subject} is not checked in {self._format}")
        self.convention = target.convention({})
        self._notes += self.convention.caveats
        if not target.is_ours:
            given = {**target.options, **target.held_as}
            self._notes.append(", ".join(f"{name}={x}" for name, x in given.items()))

    @abstractmethod
    def _result(self, case: Case) -> Any:
        """Calls the target. Gives what `_drive` needs of its inputs."""

    @abstractmethod
    def _cases_at(self, plain: Shape) -> Iterable[Case]: ...

    @cached_property
    def plain(self) -> Case:
        """The first that the target takes."""
        shape = cases.plain_shape(self._target.subject, self.convention.scheme)
        problems = []
        for unit in _UNITS:
            self._begin()
            try:
                self._result(case := Case(tuple(-(-x // unit) * unit for x in shape)))
            except Failure as failure:
                if failure.kind != "raised":
                    return case
                problems.append(failure.problem)
            else:
                return case
        raise Refusal(f"it does not take {self._format}: {problems[0]}")

    def _fixed_cases(self) -> Iterator[Case]:
        variations = self._target.variations
        for at, case in enumerate(self._cases_at(self.plain.shape)):
            (layout,) = fit_layouts((case.layout,), self._features)
            yield replace(case, layout=layout, options=variations[at % len(variations)])

    def _costly_cases(self) -> Iterable[Case]:
        large = cases.large_case(self._target.subject, self.plain.shape)
        return [] if self._target.is_ours else [large]

    def _generated_cases(self) -> Iterable[Case]:
        drawn = cases.drawn_cases(self._target.subject, self.plain.shape, self._setup.seed)
        return () if self._target.is_ours else drawn

    def _simpler(self, case: Case) -> Iterable[Case]:
        return case.smaller()

    def _checked_result(self, case: Case) -> Any:
        """Only a size or a layout may be turned down, and no value."""
        try:
            return self._result(case)
        except Failure as failure:
            if failure.kind != "raised" or (case.shape, case.layout) == (
                self.plain.shape,
                "contiguous",
            ):
                raise
            odd = "some other sizes" if case.layout == "contiguous" else "a strided input"
            raise Refusal(f"it raises on {odd}") from None

    def _define(self, name: str, values: Array, layout: str, conversion: str = "") -> GuardedArray:
        placed = place(values, layout)
        self._transcript.prepare(f"{name} = $array{conversion}", array=placed)
        self._given.append((name, placed))
        return placed

    def _options(self, case: Case) -> dict[str, Any]:
        return {**(self._target.given or self._target.options), **case.options}

    def _reproduced(self, failure: Failure, shown: str) -> Failure:
        failure.reproduce = partial(self._transcript.reproduction, failure, shown, self._format)
        return failure


class QuantizeRow(ScaledRow):
    _order: Sequence[int] = ()  # where it returns the codes, the scales and the tensor's scale

    def _cases_at(self, plain: Shape) -> Iterable[Case]:
        return cases.quantize_cases(plain, self.convention.scheme)

    def _result(self, case: Case) -> tuple[Array, list[Array]]:
        scheme = self._target.convention(case.options).scheme
        x = cases.input_of(case, scheme, self._format, self._setup.seed)
        placed = self._define("input", x, case.layout)
        self._call("result", ["input"], self._options(case))
        if not same_values(placed.array, x):
            self._hazards.add("the call overwrites input")
        result = self._transcript.evaluate("result")
        if not isinstance(result, tuple | list):
            if not isinstance(result, self._transcript.library.array_types()):
                raise Failure("form", f"the result is a {type(result).__name__}; {_WANTED}")
            return x, [result_array("the result", result)]
        if len(present := [at for at, each in enumerate(result) if each is not None]) not in (2, 3):
            raise Failure("form", f"the result has {len(present)} part(s); {_WANTED}")
        arrays = {at: result_array(f"result[{at}]", result[at]) for at in present}
        # The first call is a plain one, in which there are more codes than scales.
        if sorted(self._order) != present:
            self._order = sorted(arrays, key=lambda at: -arrays[at].size)
        return x, [arrays[at] for at in self._order]

    def results(self, case: Case) -> tuple[Array, list[Array]]:
        """The input, and the codes and scales as they were returned."""
        self._begin()
        return self._result(case)

    def _drive(self, case: Case, asked: Case, oracle: Oracle, tally: Tally) -> None:
        x, results = self._checked_result(case)
        convention = self._target.convention(asked.options)
        try:
            judge_quantize(x, results, convention, oracle.assumptions, tally)
        except Failure as failure:
            raise self._reproduced(failure, self._element(failure, x, results)) from None

    def _element(self, failure: Failure, x: Array, results: Sequence[Array]) -> str:
        """Source text for the element at fault, as the target holds it."""
        if (found := failure.violation) is None:
            return "result"
        if len(results) == 1:
            return element_source("result", failure)
        at = QUANTIZED.index(found.output)
        text, array = f"result[{self._order[at]}]", results[at]
        scheme = self.convention.scheme
        shape = (x.shape, scheme.scale_shape(x.shape), ())[at]
        if array.dtype == np.uint8 or array.size != np.prod(shape) or not array.ndim:
            return text
        index = np.unravel_index(np.ravel_multi_index(found.index, shape), array.shape)
        return f"{text}{list(map(int, index))}.item()"

    def _described(self, case: Case) -> tuple[Sequence[Shape], Options]:
        return [case.shape], self._options(case)

    def conforms_with(self, options: Mapping[str, Any], first: Sequence[Case] = ()) -> bool:
        """Whether it passes if it is held to these options too, which it is not given."""

        def misread(case: Case) -> Case:
            return replace(case, options={**case.options, **options})

        oracle = Misreading(self._setup.assumptions, misread=misread)
        return self._passes([*first, *self._fixed_cases()], oracle)

    def floors(self) -> Iterator[dict[str, Any]]:
        """Options that would explain the scales that it gives to tiny blocks."""
        with suppress(Failure):
            x, results = self.results(replace(self.plain, values="tiny"))
            found = other_options(x, results, self.convention)
            yield from ({name: value} for name, value in found if name.startswith("min_"))

    def faulty_outputs(self, last: Case) -> set[str]:
        """On ordinary values. It stops at any fault but one of the codes."""
        edges = (x for x in self._fixed_cases() if x.values in ("spread", "edges"))
        faults: set[str] = set()
        for case in (self.plain, *edges, last):
            try:
                self.try_out(case)
            except Failure as failure:
                faults.add(failure.violation.output if failure.violation else failure.kind)
                if faults != {"codes"}:
                    break
        return faults

    def _causes(self, case: Case) -> Iterable[str]:
        x, results = self.results(case)
        for name, value in other_options(x, results, self._target.convention(case.options)):
            if self.conforms_with({name: value}, [case]):
                return [f"it conforms with --set {name}={value}"]
        return []


class ProductRow(ScaledRow):
    _has_products = True

    def _cases_at(self, plain: Shape) -> Iterable[Case]:
        return cases.product_cases(plain)

    def _result(self, case: Case) -> tuple[list[Array | None], Array]:
        convention, binding = self._target.convention(case.options), self._binding
        given = cases.factors_of(case, convention.scheme, self._format, self._setup.seed)
        names = [x for x in given if x in FACTORS[:4] or x in binding.arguments]
        if "bias" in names and case.values != "normal" and self._may_lack_bias:
            names.remove("bias")
        inputs: dict[str, Array] = {}
        for name in names:
            inputs[name], dtype = self._as_held(name, given[name], convention)
            # cuBLAS takes its right operand in columns, and a kernel that follows it does too.
            is_in_columns = name == "other" and not convention.transposed
            self._define(name, inputs[name], "transposed" if is_in_columns else "contiguous", dtype)
        options = self._options(case) | {x: _Name(x) for x in names if x not in FACTORS[:4]}
        options["out_dtype"] = _Name(self._dtype(self._format.name))
        keywords = binding.all_keywords(options)
        texts = [f"{k}={keywords.pop(k)}" for k, x in [*keywords.items()] if isinstance(x, _Name)]
        line = f"result = $target({', '.join([*FACTORS[:4], *texts])}, **$options)"
        self._run(line, target=binding.origin, options=keywords)
        return [*map(inputs.get, FACTORS)], result_array(
            "the result", self._transcript.evaluate("result")
        )

    @cached_property
    def _may_lack_bias(self) -> bool:
        theirs = named(signature_of(self._binding.origin.value) or ())
        return all(
            x in theirs and theirs[x].default is None for x in self._binding.arguments["bias"]
        )

    def _dtype(self, name: str) -> str:
        if self._target.library == "torch":
            return f"torch.{name}"
        if hasattr(np, name):
            self._transcript.include("import numpy as np")
            return f"np.{name}"
        self._transcript.include("import ml_dtypes")
        return f"ml_dtypes.{name}"

    def _as_held(self, name: str, values: Array, convention: Convention) -> tuple[Array, str]:
        """An input in the target's convention, and the source text that gives it its dtype."""
        scheme, is_torch = convention.scheme, self._target.library == "torch"
        is_codes = name in FACTORS[:2]
        if convention.transposed and name in ("other", "scale_b"):
            values = values.T
        form = self._target.held_as["codes" if is_codes else "scales"]
        if name not in FACTORS[:4] or form == "floats":
            is_inverted = name.startswith("tensor_" if convention.is_two_level else "scale_")
            return np.asarray(1 / values if convention.reciprocal and is_inverted else values), ""
        dtype = scheme.format.dtype if is_codes else E4M3.dtype
        if not is_codes and scheme.scale_rule in POWER_RULES:
            dtype = np.dtype(ml_dtypes.float8_e8m0fnu)
        if form == "dtype" and not (is_codes and convention.packs and is_torch):
            return values, f".{'to' if is_torch else 'astype'}({self._dtype(dtype.name)})"
        bits = values.astype(dtype).view(np.uint8)
        if is_codes and convention.packs:
            bits = bits.T if (is_turned := name == "other" and not convention.transposed) else bits
            if bits.shape[-1] % 2:
                raise Refusal("an odd number of codes cannot be packed")
            low, high = (bits[:, ::2], bits[:, 1::2])[:: -1 if convention.high_first else 1]
            bits = np.asarray(low | high << 4, np.uint8)
            bits = bits.T if is_turned else bits
        return bits, ".view(torch.float4_e2m1fn_x2)" * (form == "dtype")

    def _drive(self, case: Case, asked: Case, oracle: Oracle, tally: Tally) -> None:
        inputs, result = self._checked_result(case)
        if result.dtype != self._format.dtype and result.dtype in (
            x.dtype for x in HARDWARE_FORMATS
        ):
            if "out_dtype" in self._binding.arguments:
                raise Failure("form", f"the result has dtype {result.dtype}, not {self._format}")
            raise Refusal(f"its result is in {result.dtype}, and it takes no out_dtype")
        convention = self._target.convention(asked.options)
        judge_product(inputs, result, convention, oracle.assumptions, tally)

    def _described(self, case: Case) -> tuple[Sequence[Shape], Options]:
        m, k, n = case.shape
        return [(m, k), (k, n)], self._options(case)

    def _counterexample(self, case: Case, failure: Failure, first: Case) -> Counterexample:
        found = super()._counterexample(case, failure, first)
        return replace(
            found,
            conditions=[
                x for x in found.conditions if "dtypes" not in x and x != "transposed other"
            ],
        )


class _Name(str):
    """Source text among the options of a call."""
