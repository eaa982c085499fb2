"""What the suite needs from a target."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, ClassVar, Self

from truestep.adapters.binding import Binding
from truestep.adapters.inputs.actions import Inject, Start
from truestep.adapters.inputs.cases import OpCase
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.inputs.space import Space
from truestep.adapters.sizes import Sizes
from truestep.adapters.transcript import Transcript
from truestep.core.formats import HARDWARE_FORMATS, Format, get_format
from truestep.core.signatures import OpSignature
from truestep.judge.arrays import Array, is_discrete
from truestep.judge.encoded import Encoded
from truestep.judge.failure import Failure, Refusal, require_array
from truestep.judge.results import element_source
from truestep.spec.optim.rule import Rule

Inputs = Sequence[GuardedArray | None]
# None for a forward call, and a tuple for an op with several outputs.
Cotangent = GuardedArray | tuple[GuardedArray, ...] | None
Attributes = Mapping[str, Any]
Results = list[Array | None]


@dataclass(frozen=True)
class State:
    """One tensor's state under the rule's names. `count` is None where the target shows none."""

    count: float | None
    buffers: Mapping[str, Array]
    numbers: Mapping[str, Array] = field(default_factory=dict)  # the running ones that it shows
    encoded: Mapping[str, Encoded] = field(default_factory=dict)  # what `buffers` has decoded


class Run(ABC):
    """A live optimizer, driven by lines that keep its parameters in `params`.

    Each method raises Failure if the target's own code raises.
    """

    transcript: Transcript

    @abstractmethod
    def step(self, grads: Sequence[GuardedArray | None]) -> None: ...

    @abstractmethod
    def params(self) -> list[Array]: ...

    @abstractmethod
    def states(self) -> list[State]: ...

    @abstractmethod
    def inject(self, late: Inject) -> None: ...

    @abstractmethod
    def set_rate(self, rate: float) -> None: ...

    @abstractmethod
    def zero_params(self) -> None: ...

    @abstractmethod
    def group_settings(self) -> Mapping[str, Any]:
        """What each group holds for itself, under the target's names."""

    def switch(self, mode: str) -> None:
        """Calls the method of that name: "train", "eval" or "pre_step"."""
        raise Refusal("it has no modes")

    def reloaded(self, space: Space) -> "Run":
        """A new optimizer over the same parameters, which has loaded this one's state."""
        raise Refusal("it cannot save its state")

    def reproduction(self, failure: Failure, format: Format) -> str:
        """The lines that were run, and one that prints what is at fault."""
        return self.transcript.reproduction(failure, self._shown_source(failure), format)

    def _shown_source(self, failure: Failure) -> str:
        tensor = failure.tensor or 0
        shown = param = self._param_source(tensor)
        if failure.violation is None:
            shown = f"repr({param}), {self._state_source(tensor, None)}"
        elif (name := failure.violation.output) != "param":
            shown = self._state_source(tensor, name)
        return element_source(shown, failure)

    def _param_source(self, tensor: int) -> str:
        return f"params[{tensor}]"

    @abstractmethod
    def _state_source(self, tensor: int, name: str | None) -> str:
        """An expression for one buffer of a tensor, or for its whole state."""


@dataclass(frozen=True)
class OptimizerTarget(ABC):
    binding: Binding
    variant: str = ""

    takes_sparse: ClassVar[bool] = False  # its runs can be given a `SparseGradient`

    @property
    @abstractmethod
    def features(self) -> frozenset[str]: ...

    @property
    def notes(self) -> Sequence[str]:
        return ()

    @property
    def most_generated(self) -> int | None:
        """A cap on the generated cases, for a target that compiles each one. Its notes say so."""
        return None

    def held_to(self, rule: Rule) -> Self:
        """The same target, for another dialect of its rule."""
        return replace(self, binding=replace(self.binding, rule=rule))

    def blind(self) -> Self:
        """For a caller that looks at nothing but the parameters."""
        return replace(self, binding=replace(self.binding, is_blind=True))

    @property
    def window_argument(self) -> str | None:
        return self.binding.window_argument

    def accumulating(self, window: int) -> Self | None:
        """The same target, told to step once in so many calls. None if it cannot be told."""
        name, extra = self.window_argument, self.binding.extra
        if name is None or name in extra:
            return None
        return replace(self, binding=replace(self.binding, extra={**extra, name: window}))

    @property
    def shows_state(self) -> bool:
        return True

    @property
    def loads_as_torch_does(self) -> bool:
        """Whether its loader is documented to share memory and to cast to the parameter's dtype."""
        return False

    @abstractmethod
    def start(self, start: Start) -> Run:
        """Raises Refusal if the target does not take these parameters or options."""


class OpTarget(ABC):
    """An absent input is None. An index is an array of int64, and a mask one of bool."""

    features: frozenset[str] = frozenset({"layouts", "negative-strides"})
    has_vjp = True
    formats: Collection[Format] | None = None  # those of its rows, unless others are named
    is_torch = False
    draws_dropout = False  # attention's, whose mask it is then not given
    backward: "OpTarget | None" = None  # what the VJP is judged on, if not on this
    keeps_format = True  # it promises results in the format of its inputs
    notes: Sequence[str] = ()  # how it was bound, and what was not varied
    causes: Sequence[str] = ()  # of a wrong value, where probing has shown them
    sizes: Sizes = MappingProxyType({})  # by axis, if it takes only some

    def __init__(self, op: OpSignature) -> None:
        self.op = op

    def fit(self, case: OpCase) -> OpCase | None:
        """The case adapted to what the target takes, or None. A fitted case fits as it is."""
        return case

    def fit_values(self, inputs: Sequence[Array | None]) -> Sequence[Array | None]:
        """The nearest inputs that the target can be given exactly."""
        return inputs

    @abstractmethod
    def call(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> Results:
        """The outputs or, given a cotangent, each input's gradient, with None where it has none."""

    @abstractmethod
    def source(self, inputs: Inputs, cotangent: Cotangent, attributes: Attributes) -> list[str]:
        """Lines that make the same call and leave its list in `results`."""


def require_hardware_format(placed: GuardedArray, library: str) -> None:
    if is_discrete(placed.array):
        return
    if (format := get_format(placed.array.dtype)) not in HARDWARE_FORMATS:
        raise Refusal(f"{library} does no arithmetic in {format}")


def require_own(name: str, got: Any, kinds: tuple[type, ...]) -> Array:
    """A result as a NumPy array. It must be of the library that the inputs were of."""
    if not isinstance(got, kinds):
        raise Failure("form", f"{name} is of type {type(got).__name__}, not {kinds[0].__name__}")
    return require_array(name, got)
