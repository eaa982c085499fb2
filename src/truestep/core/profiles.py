"""What a verdict assumes about an implementation's arithmetic."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from truestep.core.errors import UsageError, unknown
from truestep.core.formats import FLOAT32, FLOAT64, Format, get_format
from truestep.core.options import rational
from truestep.core.recipes import ROUNDINGS

DEFAULT_ULPS = {
    "sqrt": Fraction(2),
    **dict.fromkeys(("exp", "log", "power", "tanh", "erf", "cos"), Fraction(8)),
}
# The CUDA C++ Programming Guide 13.0, "Mathematical Functions", tables 17 and 18: the ulps in
# float32 and in float64 from the correctly rounded result, which is itself half an ulp off.
# "sqrt" is rsqrt's and "erf" is erfc's, the worst of the functions that each name stands for.
_CUDA_ULPS = {
    "sqrt": (2, 1),
    "exp": (2, 1),
    "log": (1, 1),
    "power": (4, 2),
    "tanh": (2, 1),
    "erf": (4, 5),
    "cos": (2, 2),
}
# What a GPU does whoever wrote the kernel. Triton and Inductor divide with `div.full`, which is
# within 2 ulps.
_ON_A_GPU = "divide=2.5,tensor_cores=true"
_ROLES = ("storage", "compute", "accumulator", "coefficient")
_FLAGS = ("flush_to_zero", "tensor_cores", "noise")
_SETTINGS = (*_ROLES, "partial_sums", *_FLAGS, "rounding")


@dataclass(frozen=True)
class Profile:
    """The narrowest arithmetic that is admitted. A field left at None takes its default.

    storage: parameters, state, inputs and outputs. It is the dtype being checked.
    compute: elementwise intermediates. Default: the storage format.
    accumulator: the terms and partial sums of a sum. Default: at least float32.
    coefficient: options and what is derived from them, such as 1−βᵗ. Default: at least float32.
    flush_to_zero: whether a subnormal may be read as zero. Default: in formats with at least 8
        exponent bits.
    ulps: the error allowed to "sqrt", "exp", "log", "power", "tanh", "erf" and "cos", evaluated
        in at least float32, and to "divide" in float32, which is otherwise rounded correctly.
    rounding: how an optimizer stores a 16-bit parameter: "nearest", "kahan" or "stochastic".
    tensor_cores: whether a matrix product of narrow operands may truncate its terms.
    partial_sums: the format of the parts of a matrix product that is split along its sum.
    noise: whether an op is also judged by the noise of its roundings. False leaves only proofs.
    """

    storage: Format | str | None = None
    compute: Format | str | None = None
    accumulator: Format | str | None = None
    coefficient: Format | str | None = None
    flush_to_zero: bool | None = None
    ulps: Mapping[str, float | str] = field(default_factory=dict)
    rounding: str | None = None
    tensor_cores: bool | None = None
    partial_sums: Format | str | None = None
    noise: bool | None = None


@dataclass(frozen=True)
class Assumptions:
    """A profile with every default filled in for one storage format."""

    storage: Format
    compute: Format
    accumulator: Format
    coefficient: Format
    flush_to_zero: bool | None
    ulps: Mapping[str, Fraction]
    rounding: str = "nearest"
    tensor_cores: bool = False
    partial_sums: Format | None = None
    noise: bool = True
    # Where an op's tensors are not all in storage: that of its narrowest input, and of its result.
    operands: Format | None = None
    result: Format | None = None

    def __hash__(self) -> int:
        """They key many caches, and few of them are in use at once."""
        return self.storage.fraction_bits << 16 | self.compute.fraction_bits

    @property
    def result_format(self) -> Format:
        return self.result or self.storage

    @property
    def coarsest(self) -> Format:
        """Of the formats that a tensor may be rounded to."""
        formats = (self.storage, self.compute, self.accumulator, self.result, self.partial_sums)
        return min(filter(None, formats), key=lambda each: each.precision)

    def for_tensors(self, inputs: Iterable[Format], result: Format) -> "Assumptions":
        """For a result of inputs in any formats. Each role that had its default follows storage."""
        formats = [self.storage, *inputs]
        if all(each == result for each in formats):
            return self
        old, new = self.storage, storage_for([*formats, result])
        defaults = {"compute": (old, new)} | dict.fromkeys(
            _ROLES[2:], (at_least(old), at_least(new))
        )
        moved: dict[str, Any] = {
            x: now for x, (was, now) in defaults.items() if getattr(self, x) == was
        }
        return replace(
            self, storage=new, operands=narrowest([*formats, new]), result=result, **moved
        )

    @property
    def parameter_rounding(self) -> str:
        """Only a format below float32 has wider arithmetic at hand to round from."""
        return self.rounding if self.storage.precision < FLOAT32.precision else "nearest"

    def flushes(self, format: Format) -> bool:
        # In float16 and narrower, a flushed subnormal would leave the bounds vacuous.
        return format.exponent_bits >= 8 if self.flush_to_zero is None else self.flush_to_zero

    def describe(self) -> dict[str, Any]:
        return {
            **{role: getattr(self, role).name for role in _ROLES},
            "flush_to_zero": self.flushes(self.storage),
            "ulps": {name: float(count) for name, count in self.ulps.items()},
            "rounding": self.parameter_rounding,
            **({"tensor_cores": True} if self.tensor_cores else {}),
            **({"partial_sums": self.partial_sums.name} if self.partial_sums else {}),
            **({} if self.noise else {"noise": False}),
        }

    def changed(self, settings: str) -> "Assumptions":
        """These assumptions with text such as "compute=float32,sqrt=1" applied."""
        result = self
        for setting in settings.split(","):
            key, _, value = (part.strip() for part in setting.partition("="))
            result = result._with(key, value)
        return result

    def _with(self, key: str, value: Any) -> "Assumptions":
        if key == "storage":
            if get_format(value) != self.storage:
                raise UsageError(f"the profile is for {value}, but the dtype is {self.storage}")
            return self
        if key in (*_ROLES, "partial_sums"):
            formats: dict[str, Any] = {key: get_format(value)}
            return replace(self, **formats)
        if key in _FLAGS:
            if str(value).lower() not in ("true", "false"):
                raise UsageError(f"{key} must be true or false, not {value!r}")
            flags: dict[str, Any] = {key: str(value).lower() == "true"}
            return replace(self, **flags)
        if key == "rounding":
            if value not in ROUNDINGS:
                raise unknown("rounding", value, ROUNDINGS)
            return replace(self, rounding=value)
        if key not in (*DEFAULT_ULPS, "divide"):
            raise unknown("profile setting", key, [*_SETTINGS, *DEFAULT_ULPS, "divide"])
        count = rational(value, f"the ulps of {key}")
        if count < Fraction(1, 2):
            raise UsageError(f"{key} needs at least 0.5 ulp, which is correct rounding")
        return replace(self, ulps={**self.ulps, key: count})


def at_least(format: Format, floor: Format = FLOAT32) -> Format:
    return floor if floor.contains(format) else format


def narrowest(formats: Iterable[Format]) -> Format:
    """One whose rounding covers that of each: float16 beside bfloat16 gives e5m7."""
    listed = list(formats)
    for each in listed:
        if all(other.contains(each) for other in listed):
            return each
    exponent = min(each.exponent_bits for each in listed)
    return get_format(f"e{exponent}m{min(each.fraction_bits for each in listed)}")


def storage_for(formats: Iterable[Format]) -> Format:
    """What a call's intermediates may be kept in. Beside a wider tensor, none is kept in 8 bits."""
    listed = list(formats)
    return narrowest([x for x in listed if x.exponent_bits + x.precision > 8] or listed)


def resolve_profile(
    profile: Profile | str | None, storage: Format, is_on_gpu: bool = False
) -> Assumptions:
    """`profile` is a Profile, or text: a name, KEY=VALUE settings, or both, with commas between."""
    wide = at_least(storage)
    result = Assumptions(storage, storage, wide, wide, None, DEFAULT_ULPS)
    result = result.changed(_ON_A_GPU) if is_on_gpu else result
    if isinstance(profile, Profile):
        given = {key: getattr(profile, key) for key in _SETTINGS}
        for key, value in {**given, **profile.ulps}.items():
            result = result if value is None else result._with(key, value)
        return result
    if not isinstance(profile, str | None):
        raise UsageError(f"a profile is a Profile or its text, not {profile!r}")
    functions = (f"{name}={x[wide != FLOAT32]}.5" for name, x in _CUDA_ULPS.items())
    named = {
        "default": f"storage={storage}",
        "strict": f"compute={wide},coefficient={at_least(storage, FLOAT64)},flush_to_zero=false",
        "loose": f"accumulator={storage},coefficient={storage},flush_to_zero=true",
        "cuda": ",".join([*functions, _ON_A_GPU]),
    }
    for part in (each.strip() for each in (profile or "default").split(",")):
        if "=" not in part and part not in named:
            raise unknown("profile", part, named)
        result = result.changed(named.get(part, part))
    return result
