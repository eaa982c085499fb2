"""What every optimizer does, whatever its rule."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from itertools import count
from typing import Any, ClassVar

import numpy as np

from truestep.core.errors import UsageError
from truestep.core.files import PathLike
from truestep.core.options import Options, RuleOptions
from truestep.core.shapes import Shape
from truestep.impl import files
from truestep.impl.devices import common_device
from truestep.impl.numbers import Array
from truestep.impl.optim import saving
from truestep.impl.optim.arguments import (
    FixedList,
    ParamGroup,
    Params,
    changed_options,
    listed,
    read_format,
    read_groups,
)
from truestep.impl.optim.slots import Slot, separate_footprint, wide_format

Gradients = Iterable[Array | None]
Closure = Callable[..., tuple[Any, Gradients]]
Evaluate = Callable[[], tuple[Any, Gradients]]

_KIND = "optimizer"


def passed_on(names: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`. Its signature is for users to read."""
    own = {x: value for x, value in names.items() if not x.startswith("__")}
    del own["self"]
    unknown = own.pop("unknown")
    return {**own, **unknown}


def _evaluate(closure: Closure, generator: np.random.Generator | None) -> tuple[Any, Gradients]:
    result: object = closure() if generator is None else closure(generator)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"the closure must return (loss, grads), not {type(result).__name__}")
    return result[0], result[1]


class Optimizer:
    """The base of the optimizers. A call that raises `UsageError` has changed nothing.

    `params` is a list of arrays, or of groups: dicts with "params" and any options of their own.
    `format` names the parameters' format. It is needed where their dtype does not tell it.
    """

    rule: ClassVar[str]
    _declared: ClassVar[RuleOptions]
    _keeps_options_exact: ClassVar[bool] = False  # even where doubles hold the parameters
    _slot_kind: ClassVar[type[Slot]] = Slot

    def __init__(self, params: Params, *, format: object = None, **options: Any) -> None:
        if not hasattr(self, "_declared"):
            raise UsageError("Optimizer has no rule of its own; build one such as SGD or AdamW")
        self._format = read_format(format)
        groups, indices = read_groups(params), count()
        self._members = [
            [self._slot_kind(next(indices), param, self._format) for param in arrays]
            for arrays, _ in groups
        ]
        self._slots = [slot for slots in self._members for slot in slots]
        self._wide_format = wide_format(self._slots)
        is_exact = self._keeps_options_exact or self._wide_format is not None
        self._changed = partial(self._change, is_exact)
        self._defaults = self._changed(self._declared.defaults, options)
        self._groups = [
            ParamGroup(self._changed, arrays, self._changed(self._defaults, changes))
            for arrays, changes in groups
        ]
        self._device = common_device((f"parameter {x.index}", x.param) for x in self._slots)
        self._footprint = separate_footprint(self._slots)

    @classmethod
    def declared_options(cls) -> RuleOptions:
        """The options of its rule, with their kinds and defaults."""
        return cls._declared

    @classmethod
    @abstractmethod
    def state_size(cls, options: Options, shape: Shape) -> int:
        """How many numbers it keeps for a parameter of this shape, under these options."""

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that the constructor was given, and the defaults of the rest."""
        return self._defaults.copy()

    @property
    def param_groups(self) -> list[MutableMapping[str, Any]]:
        """Each group's "params" and options. An option set here holds from the next step."""
        return FixedList(self._groups)

    @property
    def lr(self) -> float:
        """The rate, if all groups have the same one. Setting it sets every group's."""
        rates: set[float] = {group["lr"] for group in self._groups}
        if len(rates) > 1:
            raise UsageError("the groups have different rates; read them from param_groups")
        return rates.pop()

    @lr.setter
    def lr(self, value: float) -> None:
        for group in self._groups:
            group["lr"] = value

    def step(self, grads: Gradients | Closure, generator: np.random.Generator | None = None) -> Any:
        """Updates the parameters in place, given a gradient for each, in order across the groups.

        In place of the list, a closure may return `(loss, grads)` at the parameters as they stand.
        It is called with `generator` if there is one, and `step` returns its first loss.
        """
        if not callable(grads):
            if generator is not None:
                raise UsageError("a generator is for a closure, but step was given gradients")
            return self._step_with(grads)
        if not isinstance(generator, np.random.Generator | None):
            raise UsageError(f"generator must be a NumPy Generator, not {type(generator).__name__}")
        return self._step_through(partial(_evaluate, grads, generator))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options and the state."""
        return saving.save_groups(self._declared.rule, self._groups, self._members)

    @abstractmethod
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in the options and the state, if all of them fit. No buffer is narrowed."""

    def save(self, path: PathLike) -> None:
        """Writes `state_dict()` to a safetensors file, atomically. It replaces no other kind."""
        files.save(path, self.state_dict(), _KIND, saving.VERSION)

    def load(self, path: PathLike) -> None:
        """`load_state_dict` from a file that `save` wrote. The parameters are not in it."""
        saved = files.load(path, _KIND, saving.VERSION)
        try:
            self.load_state_dict(saved)
        except UsageError as error:
            raise UsageError(f"cannot load {path}: {error}") from None

    def _step_with(self, grads: Gradients) -> None:
        raise UsageError(f"{self.rule} steps through a closure that returns (loss, grads)")

    def _step_through(self, evaluate: Evaluate) -> Any:
        loss, grads = evaluate()
        self._step_with(grads)
        return loss

    def _saved_options(self, saved: object, *others: str) -> list[Options]:
        return saving.read_groups(saved, self._declared, self._changed, self._members, others)

    def _one_for_each(self, grads: object) -> list[Any]:
        given = listed(grads, "grads")
        if len(given) != len(self._slots):
            raise UsageError(f"got {len(given)} gradient(s) for {len(self._slots)} parameter(s)")
        return given

    @classmethod
    def _change(cls, is_exact: bool, options: Options, changes: Options) -> dict[str, Any]:
        # Groups hold this method and not the rule, which could not be pickled.
        return changed_options(cls._declared, is_exact, options, changes)
