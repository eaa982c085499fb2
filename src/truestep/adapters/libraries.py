"""What truestep needs from an array library, and which library a name or a user's optimizer means.

Each library has one subclass of `Library`, in a module that is imported when it is first needed.
"""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from inspect import Parameter
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from truestep.adapters.base import OpTarget, OptimizerTarget, Results
from truestep.adapters.binding import (
    Binding,
    Names,
    argument_names,
    bind,
    named,
    require_known,
    signature_of,
)
from truestep.adapters.devices import require_cpu
from truestep.adapters.inputs.layouts import GuardedArray
from truestep.adapters.limits import Limits
from truestep.adapters.loading import Origin, import_keras, is_subclass, require_installed
from truestep.adapters.probed import Count, StateMap
from truestep.adapters.transcript import Scope
from truestep.adapters.watching import Phase, timed
from truestep.core.errors import UsageError
from truestep.core.options import Options
from truestep.core.shapes import Shape
from truestep.core.signatures import OpSignature
from truestep.spec.optim import RULES, get_rule
from truestep.spec.optim.rule import Rule

if TYPE_CHECKING:
    from truestep.adapters.op_calls import WrittenCall

# The module that holds each library's adapter. Ours goes by the name of its arrays.
ADAPTERS = {
    "numpy": "numpy",
    "torch": "torch",
    "jax": "jax",
    "optax": "jax.optax",
    "keras": "keras",
}
# A step function's first three arguments have none of these names, and a factory's are likely to.
_OPTION_WORDS = ("lr", "rate", "step_size", "beta", "b1", "b2", "eps", "decay", "momentum")
# The flags that choose among the paths that torch has for one step.
PATH_FLAGS = ("foreach", "fused")
_PATHS = {
    "loop": {"foreach": False, "fused": False},
    "foreach": {"foreach": True, "fused": False},
    "fused": {"foreach": False, "fused": True},
}

Texts = Mapping[str, str]
# Calls a function with the arguments of a plain forward call.
Example = Callable[[Callable[..., Any]], Any]


class HeldTensors(NamedTuple):
    shapes: Mapping[str, Shape]  # of each tensor, by its dotted name
    parameters: Collection[str]


class ModuleKind(ABC):
    """How to find the tensors of a kind of module, and to call it with others.

    The methods that return text write source, in which `lines` have been run.
    """

    library: str
    lines: Sequence[str]
    forward: str  # the method whose signature a call has
    modes: Sequence[str] = ()  # the attributes that `converted` sets

    @abstractmethod
    def held(self, module: Any, scope: Scope, example: Example) -> HeldTensors: ...

    @abstractmethod
    def call(self, module: str, held: Texts, positional: Sequence[str], named: Texts) -> str: ...

    @abstractmethod
    def converted(self, module: str, dtype: str, training: bool | None) -> str:
        """A module that is ours to change, in this format and mode."""

    def supplied(self, signature: Sequence[Parameter], dtype: str, scope: Scope) -> Texts:
        """The arguments of a constructor that only say how to fill its tensors."""
        return {}

    def building(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def only_format(self, instance: Any) -> str | None:
        """The format that it computes in, whatever its tensors are."""
        return None


class Library(ABC):
    """A library's arrays, and those of its ops, modules and optimizers that it has."""

    name: str
    features: frozenset[str] = frozenset()  # the kinds of op case that its arrays can show
    has_ops = False
    # The module of its optimizers: its name, the name in a reproduction, and the line for that.
    optimizer_module: tuple[str, str, str] | None = None
    submodules: tuple[str, ...] = ()  # of that, with more of them

    def __str__(self) -> str:
        return f"{self.name} arrays"

    def require_device(self) -> None:
        """Raises UsageError unless it can run on the current device."""
        require_cpu(self.name)

    @abstractmethod
    def array(self, placed: GuardedArray) -> Any:
        """One of its arrays on the current device, in the same layout if it has layouts."""

    @abstractmethod
    def source(self, placed: GuardedArray) -> str:
        """An expression for what `array` gives."""

    @abstractmethod
    def imports(self) -> tuple[str, ...]:
        """The names that every line may use."""

    def preamble(self, dtypes: Collection[np.dtype[Any]]) -> Sequence[str]:
        """The first lines of a reproduction that has arrays of these dtypes."""
        return self.imports()

    def array_types(self) -> tuple[type, ...]:
        """Those that a result may have."""
        raise NotImplementedError

    def op(self, op: OpSignature, limits: Limits) -> OpTarget:
        """Its own version of an op."""
        raise NotImplementedError

    def op_lines(self, call: "WrittenCall") -> list[str]:
        """Lines that make the call on its named arrays, and leave the list `results`."""
        raise NotImplementedError

    def run_op(self, call: "WrittenCall", scope: Scope) -> Results:
        """Runs `op_lines`, and checks the form of what they give."""
        raise NotImplementedError

    def seeded(self, expression: str) -> str:
        """So that it draws the same random numbers each time, if the library has a global seed."""
        return expression

    def without_jit(self) -> "Library | None":
        """The same library with each op called eagerly, if it compiles them."""
        return None

    def module_kind(self, kind: type) -> ModuleKind | None:
        return None

    def member(self, path: str) -> Origin:
        """Something in the module of its optimizers."""
        assert self.optimizer_module
        module, alias, line = self.optimizer_module
        return Origin(attrgetter(path)(importlib.import_module(module)), f"{alias}.{path}", (line,))

    @cached_property
    def optimizers(self) -> dict[str, Origin]:
        """Its optimizer for each rule that it has, by the rule's title.

        It is spelled as the rule is, but for case and underscores. A dialect may stand before that,
        as in CortexScheduleFreeSGD. Another library than ours must have a dialect of the rule.
        """
        if self.optimizer_module is None:
            return {}
        module, found = importlib.import_module(self.optimizer_module[0]), {}
        spelled = {
            _plain(name): f"{inner}.{name}".lstrip(".")
            for inner in (*self.submodules, "")
            for name, each in vars(getattr(module, inner, module)).items()
            if callable(each)
        }
        for rule in RULES:
            if (own := in_own_dialect(self.name, rule)) == rule and self.name != "numpy":
                continue
            for key in sorted((x for x in spelled if x.endswith(_plain(rule))), key=len):
                dialect = key.removesuffix(_plain(rule))
                if _is_rule(title := f"{rule}@{dialect}" if dialect else own):
                    found[get_rule(title).title] = self.member(spelled[key])
        return found

    def optimizer(self, rule: Rule) -> Origin:
        """That for the rule's dialect, or else the first for the rule."""
        alike = (x for title, x in self.optimizers.items() if get_rule(title).name == rule.name)
        return self.optimizers.get(rule.title.partition("+")[0]) or next(alike)

    def state_map(self, rule: Rule) -> StateMap | None:
        """Where its optimizer keeps the rule's state. None leaves that to probing."""
        return None

    def argument_names(self, rule: Rule) -> list[str]:
        """What `--set` can hold of its optimizer."""
        return argument_names(self.optimizer(rule))

    def own_targets(
        self, rule: Rule, settings: Options, renames: Names
    ) -> Mapping[str, OptimizerTarget | str]:
        """Its optimizer on each path that the settings leave open, or why it lacks that path."""
        raise NotImplementedError

    def users_target(
        self, origin: Origin, rule: Rule, settings: Options, renames: Names
    ) -> OptimizerTarget:
        """A user's optimizer that is written for this library."""
        raise NotImplementedError


class FactoryLibrary(Library):
    """As in optax and Keras, an optimizer is built from its options alone."""

    state_names: ClassVar[Names]  # its word for each buffer
    count_name: str

    def state_map(self, rule: Rule) -> StateMap | None:
        if (
            rule.running
            or rule.may_read_shape
            or not rule.buffers.keys() <= self.state_names.keys()
        ):
            return None
        buffers = {each: self.state_names[each] for each in rule.buffers}
        return StateMap(buffers, Count(self.count_name, shared=True))

    def argument_names(self, rule: Rule) -> list[str]:
        """Under its own names, and under the rule's."""
        origin = self.optimizer(rule)
        ours = bind(origin, rule, {}, {}, is_factory=True).arguments
        return [*argument_names(origin, is_factory=True), *ours]

    def _bind_own(self, origin: Origin, rule: Rule, settings: Options, renames: Names) -> Binding:
        binding = bind(origin, rule, settings, renames, is_factory=True)
        # Keras's `**kwargs` only serve to turn a name down, and a library has no option built in.
        unpassed = [name for name in binding.fixed if name not in binding.arguments]
        given = (*binding.extra, *binding.keywords(binding.fixed), *unpassed)
        require_known(f"option of {origin.name}", given, self.argument_names(rule))
        return replace(binding, advice=None)


def get_library(name: str, user: str | None = None) -> Library:
    """`user` is what needs it, for the error where it is not installed."""
    if name == "keras":
        import_keras()
    require_installed(name, user or f"the {name} target")
    library: Library = importlib.import_module(f"truestep.adapters.{ADAPTERS[name]}").LIBRARY
    return library


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _is_rule(title: str) -> bool:
    try:
        get_rule(title)
    except UsageError:
        return False
    return True


def in_own_dialect(library: str, name: Any) -> Any:
    """A library is held to its own dialect of a rule, unless one is named."""
    is_plain = isinstance(name, str) and name in RULES
    return f"{name}@{library}" if is_plain and _is_rule(f"{name}@{library}") else name


def chosen_paths(settings: Mapping[str, Any]) -> dict[str, dict[str, bool]]:
    paths = {
        path: flags
        for path, flags in _PATHS.items()
        if all(settings.get(flag, value) is value for flag, value in flags.items())
    }
    if not paths:
        raise UsageError("foreach and fused must be true or false, and not both true")
    return paths


def module_kind_of(origin: Origin) -> ModuleKind | None:
    """None if the target is no module, as a class or an instance."""
    kind = origin.unwrapped if origin.is_class else type(origin.value)
    loaded = (get_library(name) for name in ("torch", "jax") if sys.modules.get(name))
    return next(filter(None, (each.module_kind(kind) for each in loaded)), None)


def users_optimizer(
    origin: Origin, rule: Rule, settings: Options, renames: Names
) -> OptimizerTarget:
    """Tells for which library a user's class or function is written, and binds it."""
    if is_subclass(origin.unwrapped, "torch.optim", "Optimizer"):
        name = "torch"
    elif is_subclass(origin.unwrapped, "keras.optimizers", "Optimizer"):
        name = "keras"
    elif origin.is_class and not is_subclass(origin.unwrapped, "truestep.impl.optim", "Optimizer"):
        bases = "torch.optim.Optimizer or keras.optimizers.Optimizer"
        raise UsageError(f"the class {origin.name} must be a subclass of {bases}")
    else:
        name = "optax" if is_optax_factory(origin) else "numpy"
    library = get_library(name, f"the factory {origin.name}")
    library.require_device()
    return library.users_target(origin, rule, settings, renames)


def is_optax_factory(origin: Origin) -> bool:
    """Found by a call, which a function that reads like `step(param, grad, state)` is spared."""
    if origin.is_class or (signature := signature_of(origin.value)) is None:
        return False
    needed = [x for x in named(signature).values() if x.default is x.empty]
    first = [each.name for each in needed if each.kind is not each.KEYWORD_ONLY][:3]
    if len(first) == 3 and not any(word in name for name in first for word in _OPTION_WORDS):
        return False
    options = {x.name: (0.5, 0.5) if x.name == "betas" else 0.5 for x in needed}
    try:
        with timed(Phase.CALL):
            made = origin.value(**options)
    except (Exception, SystemExit):
        # It may only have turned these values down.
        return "optax" in getattr(getattr(origin.unwrapped, "__code__", None), "co_names", ())
    return all(callable(getattr(made, name, None)) for name in ("init", "update"))
