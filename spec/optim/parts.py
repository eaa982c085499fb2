"""The parts that a rule is declared with: its state, its equations, their variants and dialects."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import partial, update_wrapper
from typing import Any

from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.spec.arithmetic.expression import Expression
from truestep.spec.arithmetic.forms import any_of

Equations = Callable[..., Any]
# What a definition returns: the new parameter, and the new value of each part of the state.
Update = tuple[Expression, dict[str, Any]]


def scalar(shape: Shape) -> Shape:
    """For `Buffer(shape=scalar)`: one number for each tensor, such as a mean of its squares."""
    return ()


@dataclass(frozen=True)
class Buffer:
    """One tensor of state."""

    # Its value before the first step: a number, the name of an option, or None for "not yet made".
    initial: str | float | None = 0
    _: KW_ONLY
    # The option that switches it on, if it is not always in use.
    needs: str | None = None
    # Its shape, from the parameter's. None: a parameter of that shape has no such buffer.
    shape: Callable[[Shape], Shape | None] = tuple

    def start(self, options: Options) -> Any:
        return options[self.initial] if isinstance(self.initial, str) else self.initial


@dataclass(frozen=True)
class RunningNumber:
    """A number of state that follows the options and the count alone, and so is a coefficient."""

    initial: str | float = 0
    _: KW_ONLY
    # Its value for a state that the suite sets to a late step, from the options and that count.
    # The default is what the definition has made of it by then, or by step 16 if that is sooner.
    after: Callable[[Options, int], float] | None = None

    def start(self, options: Options) -> Any:
        return options[self.initial] if isinstance(self.initial, str) else self.initial


Part = Buffer | RunningNumber


@dataclass(frozen=True)
class Values:
    """The values that an option may have, and those that the suite tries beside 0 and its default.

    The first should round in no format, so that bounds stay tight, and be large enough to matter.
    An option whose default is text or None is a choice between that and these.
    """

    tries: tuple[Any, ...] = ()
    _: KW_ONLY
    signed: bool = False
    whole: bool = False  # the definition then gets it as a Python int


class Equation:
    """One line of a definition, named so that other forms and switches can refer to it."""

    def __init__(self, function: Equations) -> None:
        update_wrapper(self, function)
        self._forms = [function]

    def form(self, function: Equations) -> Equations:
        """Decorates an algebraically equal form, which an implementation may use instead."""
        self._forms.append(function)
        return function

    def best_form(self, function: Equations) -> Equations:
        """As `form`, for the most accurate one. A simulation of a format evaluates that."""
        self._forms.insert(0, function)
        return function

    def __call__(self, *arguments: Any) -> Any:
        call: Equations = self._any_form
        for variant in _variants.get():
            if self in variant.equations:
                call = partial(variant.equations[self], call)
        return call(*arguments)

    def _any_form(self, *arguments: Any) -> Any:
        values = [each(*arguments) for each in self._forms]
        return any_of(*values) if values[1:] else values[0]


def equation(function: Equations) -> Equation:
    """Decorates a function that a definition calls, with arguments by position."""
    return Equation(function)


@dataclass(frozen=True, eq=False)
class Variant:
    """One value of a switch. `meaning` is how a report says that an optimizer has it.

    `equations` gives what stands in for some of the definition's, and `step` for the whole of it.
    Each stand-in is called with the usual function, and then with that function's arguments.
    """

    meaning: str
    equations: Mapping[Equation, Equations] = field(default_factory=dict)
    _: KW_ONLY
    step: Equations | None = None
    # These take the place of what `define_rule` was given. A state of None is not kept.
    state: Mapping[str, Part | None] = field(default_factory=dict)
    moves: Mapping[str, Equations] | None = None
    uses_step: Callable[[Options], bool] | None = None
    # Another value that is the same algorithm, and differs in what is stored or handed over.
    reading_of: str | None = None
    is_rare: bool = False  # it differs on so few inputs that `identify` does not search for it

    @property
    def is_seen(self) -> bool:
        """Whether the parameters of a short run tell it from the switch's other values."""
        return not (self.reading_of or self.is_rare)


@dataclass(frozen=True)
class Dialect:
    """Where a library differs from the plain rule: in switches, and in the defaults of options."""

    switches: Mapping[str, str] = field(default_factory=dict)
    defaults: Options = field(default_factory=dict)


_variants: ContextVar[Sequence[Variant]] = ContextVar("variants", default=())


def under(variants: Sequence[Variant], definition: Equations) -> Equations:
    """The definition as these values of its switches change it. A later one wraps an earlier."""
    for each in variants:
        definition = partial(each.step, definition) if each.step else definition
    replacing = [each for each in variants if each.equations]

    def update(*arguments: Any, **options: Any) -> Any:
        token = _variants.set(replacing)
        try:
            return definition(*arguments, **options)
        finally:
            _variants.reset(token)

    return update
